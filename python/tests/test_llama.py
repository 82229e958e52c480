"""The Llama example, on small random exports."""

import json
import sys

import numpy as np
import pytest
from support import ROOT, mpirun, run
from support_onnx import stock_export

import trt_allreduce as ta
from trt_allreduce.onnx import evaluation

tokenizers = pytest.importorskip("tokenizers")

from generate import generate  # noqa: E402
from prepare import build_engines, split  # noqa: E402

PROGRAM = sys.executable, ROOT / "examples/llama/generate.py"
PROMPT = [5, 1, 30]


def with_no_cache(model, tokens):
    """The whole model's next token at each position."""
    whole, ids = evaluation.load(model), np.array([tokens])
    inputs = dict(input_ids=ids, attention_mask=ids * 0 + 1, position_ids=np.arange(ids.size)[None])
    for value in whole.graph.input:
        if value.name not in inputs:
            _, heads, _, size = (it.dim_value for it in value.type.tensor_type.shape.dim)
            inputs[value.name] = np.zeros((1, heads, 0, size), np.float32)
    inputs = {value.name: inputs[value.name] for value in whole.graph.input}
    return evaluation.run(evaluation.evaluator(whole), inputs)["logits"][0].argmax(-1).tolist()


def assert_greedy(model, tokens):
    assert tokens == with_no_cache(model, PROMPT + tokens[:-1])[len(PROMPT) - 1 :]


@pytest.mark.parametrize("device", ["host", pytest.param("0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma"])
def test_it_picks_the_whole_models_tokens_and_keeps_its_ranks(request, tmp_path, name, device):
    """The text outgrows Mistral's sliding window."""
    if device != "host":
        request.getfixturevalue("with_builder")
    model, folder = stock_export(f"{name}-optimum", tmp_path), tmp_path / "split"

    def prepare():
        split(tmp_path, folder, 2, True)
        if device != "host":
            build_engines(tmp_path, folder, 16, 0)
        return {path: path.stat().st_mtime_ns for path in folder.iterdir()}

    assert prepare() == prepare()
    with ta.tensorrt.Session(folder, [device] * 2) as session:
        tokens, _ = generate(session, PROMPT, 8, [])
        assert generate(session, PROMPT, 8, [tokens[0]])[0] == tokens[:1]
    assert len(tokens) == 8
    assert_greedy(model, tokens)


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
def test_the_program_takes_its_flags_alone_and_under_mpirun(export, launch, devices):
    flags = f"--tokens 4 --dtype float32 --unfused --level 0 --devices {devices}".split()
    printed = launch(*PROGRAM, export, "5 1 30", *flags, "--keep", export.parent / "kept")
    text, speed = printed.splitlines()
    tokens = list(map(int, text.split()))
    assert tokens[:3] == PROMPT and len(tokens) == 7
    assert_greedy(export / "model.onnx", tokens[3:])
    assert speed.endswith(f"ms a token on {devices.count('host')} ranks")
