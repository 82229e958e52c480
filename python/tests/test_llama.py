"""The Llama example, on small random exports."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import mpirun, run
from support_cache import whole_model
from support_folder import X, change_in_place, outputs_of, save_mlp
from support_onnx import stock_export
from support_release import each_version

import trt_allreduce as ta
from trt_allreduce.onnx import build

tokenizers = pytest.importorskip("tokenizers")

from generate import generate  # noqa: E402
from prepare import exported, split  # noqa: E402

PROMPT = [5, 1, 30]


def assert_greedy(model, tokens):
    assert tokens == whole_model(model)(PROMPT + tokens[:-1]).argmax(-1).tolist()[len(PROMPT) - 1 :]


@pytest.mark.parametrize("device", ["host", pytest.param("0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma"])
def test_it_picks_the_whole_models_tokens_and_keeps_its_ranks(request, tmp_path, name, device):
    """The text outgrows Mistral's sliding window."""
    if device != "host":
        request.getfixturevalue("with_builder")
    model, folder = stock_export(f"{name}-optimum", tmp_path), tmp_path / "split"

    def prepare():
        split(tmp_path, folder, 2, "products")
        if device != "host":
            build(folder, cache=(1, 16), level=0, tf32=False)
        return {path: path.stat().st_mtime_ns for path in folder.iterdir()}

    assert prepare() == prepare()
    with ta.tensorrt.Session(folder, [device] * 2) as session:
        tokens, _ = generate(session, PROMPT, 8, [])
        assert generate(session, PROMPT, 8, [tokens[0]])[0] == tokens[:1]
    assert len(tokens) == 8
    assert_greedy(model, tokens)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_follow_weights_that_keep_their_dates(tmp_path, ranks):
    for version in 1, 2, 1:
        (data := tmp_path / "export/data").unlink(missing_ok=True)
        model = save_mlp(
            data.with_name("model.onnx"), version, save_as_external_data=True, location="data"
        )
        for path in model, data:
            os.utime(path, (0, 0))
        split(model.parent, tmp_path / "ranks", ranks, "norms")
        with ta.tensorrt.Session(tmp_path / "ranks", "host") as session:
            np.testing.assert_array_equal(session.run({"x": X})["y"], outputs_of(version)["y"])


def test_the_export_follows_a_checkpoints_content_and_the_hubs_commit(tmp_path, monkeypatch):
    """With mocks of Optimum, Transformers and the Hub."""
    tools = mock.Mock()
    for name in "optimum.exporters.onnx", "transformers", "huggingface_hub":
        monkeypatch.setitem(sys.modules, name, tools)
    tools.onnx_export_from_model = lambda _, to, *__, **___: Path(to, "model.onnx").touch()

    def exports(model):
        tools.reset_mock()
        exported(str(model), "float16", tmp_path / "kept")
        return tools.AutoModelForCausalLM.from_pretrained.called

    (checkpoint := tmp_path / "checkpoint").mkdir()
    (checkpoint / "weights").write_bytes(b"first")
    assert exports(checkpoint) and not exports(checkpoint)
    change_in_place(checkpoint / "weights")
    tools.AutoTokenizer.from_pretrained.side_effect = [KeyboardInterrupt, *[mock.Mock()] * 3]
    with pytest.raises(KeyboardInterrupt):
        exports(checkpoint)
    change_in_place(checkpoint / "weights")
    assert exports(checkpoint)
    for commit in "abc", "def":
        tools.hf_hub_download.return_value = f"snapshots/{commit}/config.json"
        assert exports("owner/name") and not exports("owner/name")


@pytest.fixture
def export(tmp_path):
    """With a tokenizer whose words are their own numbers."""
    (folder := tmp_path / "my export").mkdir()
    stock_export("qwen2-optimum", folder)
    words = tokenizers.models.WordLevel({str(it): it for it in range(101)})
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({}))
    return folder


@pytest.mark.parametrize(
    ("launch", "devices"), [(run, "host"), (lambda *command: mpirun(2, *command), "host,host")]
)
@pytest.mark.parametrize("folder", each_version("examples/llama"))
def test_the_program_takes_its_flags_alone_and_under_mpirun(export, folder, launch, devices):
    program = sys.executable, folder / "generate.py"
    flags = f"--tokens 4 --dtype float32 --unfused --level 0 --devices {devices}".split()
    printed = launch(*program, export, "5 1 30", *flags, "--keep", export.parent / "kept")
    text, speed = printed.splitlines()
    tokens = list(map(int, text.split()))
    assert tokens[:3] == PROMPT and len(tokens) == 7
    assert_greedy(export / "model.onnx", tokens[3:])
    assert speed.endswith(f"ms a token on {devices.count('host')} ranks")
