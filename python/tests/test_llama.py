"""The Llama example's sharding, on a small random checkpoint and with no GPU."""

import json

import numpy as np
import pytest
from support import on_host, terms

# Only a missing third-party package is a reason to skip. The example's own modules must import.
onnx = pytest.importorskip("onnx")
save_file = pytest.importorskip("safetensors.numpy").save_file

from llama_host import HostDecoder  # noqa: E402

from checkpoint import Shard  # noqa: E402
from model import Llama  # noqa: E402
from trt_allreduce.onnx import rewrite  # noqa: E402

CONTEXT, TOKENS = 8, [5, 1, 30, 17, 9]


@pytest.fixture
def folder(tmp_path):
    config = {
        "model_type": "llama",
        "hidden_size": 48,
        "intermediate_size": 50,
        "rms_norm_eps": 1e-5,
    }
    config |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3}
    shapes = {"model.embed_tokens": (31, 48), "model.norm": 48}
    for layer in "model.layers.0", "model.layers.1":
        for name, rows in dict(q=48, k=24, v=24, o=48).items():
            shapes[f"{layer}.self_attn.{name}_proj"] = rows, 48
        for name, shape in dict(gate=(50, 48), up=(50, 48), down=(48, 50)).items():
            shapes[f"{layer}.mlp.{name}_proj"] = shape
        shapes |= {f"{layer}.{place}_layernorm": 48 for place in ("input", "post_attention")}
    weights = {
        f"{name}.weight": terms(i, shapes[name], np.float32) / 3 for i, name in enumerate(shapes)
    }
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def last_logits(folder, ranks, fused, steps):
    """After the tokens have been fed in steps of these lengths."""

    def decode(comm):
        decoder, start = HostDecoder(folder, comm, "float32", CONTEXT, fused), 0
        for step in steps:
            logits = decoder.step(TOKENS[start : start + step], start)
            start += step
        return logits[:31]

    return on_host(ranks, decode)


@pytest.mark.parametrize(("ranks", "fused"), [(2, True), (2, False), (3, True), (6, True)])
def test_shards_with_a_cache_give_what_the_whole_gives_at_once(folder, ranks, fused):
    (whole,) = last_logits(folder, 1, False, [5])
    assert whole.std() > 0.1
    np.testing.assert_allclose(
        last_logits(folder, ranks, fused, [3, 1, 1]), [whole] * ranks, atol=1e-5
    )


@pytest.mark.parametrize("fused", [True, False])
def test_every_collective_names_the_rank_whose_weights_the_model_holds(folder, fused):
    for rank in range(3):
        nodes = Llama(Shard(folder, rank, 3), "float32", CONTEXT, fused).to_onnx().graph.node
        ours = [node for node in nodes if node.domain == "trt_allreduce"]
        assert [onnx.helper.get_node_attr_value(node, "rank") for node in ours] == [rank] * 5


def test_heads_that_do_not_fit_are_refused(folder):
    with pytest.raises(ValueError, match="6 heads and 3 key-value heads do not fit 4 ranks"):
        Shard(folder, 0, 4)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_rewriter_finds_every_norm_of_the_unfused_model(folder, dtype):
    model = Llama(Shard(folder, 0, 2), dtype, CONTEXT, fused=False).to_onnx()
    onnx.save(model, folder / "in.onnx", save_as_external_data=True, size_threshold=0)
    assert rewrite(folder / "in.onnx", folder / "out.onnx").fused == [1, 2, 3, 4]
    onnx.checker.check_model(folder / "out.onnx")
