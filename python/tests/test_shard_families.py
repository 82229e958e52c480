"""`shard` on diffusion transformers, mixtures of experts, caches and quantised weights."""

from collections import Counter
from itertools import product

import numpy as np
import onnx
import pytest
import support_shard as models
from support_onnx import FAMILIES
from support_shard import BY_HAND, any_model, quantised_mlp

import trt_allreduce as ta
from trt_allreduce._folder.layout import Layout
from trt_allreduce.onnx import shard, verify

# The all-reduces and the all-gathers of a run.
COLLECTIVES = {
    # The embedders share one, as do the two streams' MLPs. One gather has all the modulations.
    "flux": (5, 1),
    "sd3": (7, 1),
    # Two embedders, an MLP, and two attentions with a norm across the queries' and the keys' heads.
    "wan": (9, 1),
    # A layer has one sum for its attention, and one for all its experts.
    "mixtral": (4, 1),
    "gpt_oss": (4, 1),
    "deepseek_v3": (4, 1),
    "qwen3_moe": (2, 1),
    # The tied embedding has a sum too.
    "whisper-dynamo": (6, 1),
    "whisper-optimum": (3, 1),
}


def collectives_in(path):
    nodes = onnx.load(path, load_external_data=False).graph.node
    kinds = Counter(it.op_type[:9] for it in nodes if it.domain == "trt_allreduce")
    return kinds["AllReduce"], kinds["AllGather"]


UNEVEN = "flux-dynamo", "wan-dynamo-23", "gpt_oss-dynamo", "whisper-optimum"


@pytest.mark.parametrize(("name", "ranks"), [*product(FAMILIES, [4]), *product(UNEVEN, [3])])
def test_an_export_is_split_in_full_and_matches_the_whole(tmp_path, name, ranks):
    """The exports had lengths of 5, 6 or 16, and `verify` takes a length of 7."""
    report = shard(model := any_model(name, tmp_path), tmp_path, ranks)
    wanted = COLLECTIVES.get(name) or COLLECTIVES[name.split("-")[0]]
    assert (report.all_reduces, report.all_gathers) == wanted
    assert collectives_in(tmp_path / f"rank{ranks - 1}.onnx") == wanted
    assert ranks == 3 or max(report.block_shares) < 0.35
    verdict = verify(model, tmp_path)
    assert verdict.passed and 0 < max(it.error for it in verdict.errors), verdict


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("name", BY_HAND)
def test_a_handmade_model_is_split_in_full_and_matches_the_whole(tmp_path, name, ranks):
    report = shard(model := any_model(name, tmp_path), tmp_path, ranks)
    # Six key-value heads do not go evenly round four ranks.
    most = 1 / min(ranks, 3) if "attention" in name else 1 / ranks
    assert max(report.block_shares) == pytest.approx(most) and not report.left_whole
    assert (verdict := verify(model, tmp_path)).passed, verdict


def test_a_modulation_leaves_a_fused_qkv_product_to_its_attention(tmp_path):
    """As in DiT, where one product gives the shifts, the scales and the gates of a layer."""
    body = """m = MatMul(c, modulation) \n shift, scale, gate, rest = Split<axis=-1>(m, parts)
        scaled = Mul(x, scale) \n n = Add(scaled, shift) \n fused = MatMul(n, qkv)
        q, k, v = Split<axis=-1, num_outputs=3>(fused)
        a = Attention<q_num_heads=4, kv_num_heads=4>(q, k, v) \n o = MatMul(a, out)
        y = Mul(o, gate)"""
    signature = """(float[batch, length, 16] x, float[batch, 1, 16] c)
        => (float[batch, length, 16] y, float[batch, 1, 48] rest)"""
    shapes = dict(modulation=(16, 96), qkv=(16, 48), out=(16, 16))
    arrays = {name: models.normal(*it) for name, it in shapes.items()} | {"parts": [16, 16, 16, 48]}
    report = shard(
        model := models.save(tmp_path / "m.onnx", signature, body, 23, **arrays), tmp_path, 2
    )
    assert [(it.kind, it.node) for it in report.blocks] == [("modulation", "m"), ("attention", "o")]
    assert report.block_shares == [0.5, 0.5] and verify(model, tmp_path).passed


@pytest.mark.parametrize(
    ("name", "count"), [("attention-past", 4), ("attention-scatter", 4), ("whisper-optimum", 4)]
)
def test_a_cache_stays_split_by_heads(tmp_path, name, count):
    shard(any_model(name, tmp_path), tmp_path, 2)
    splits = Layout.load(tmp_path, "onnx").splits.values()
    assert [it.axis for it in splits] == [1] * count
    assert all(it.indices[0] + it.indices[1] == [*range(it.extent)] for it in splits)


@pytest.mark.parametrize("name", [it for it in BY_HAND if "attention" not in it])
def test_a_rank_has_the_quantised_models_own_nodes_and_types(tmp_path, name):
    """So nothing has come between a weight, its dequantisation and its product."""
    whole = onnx.load(path := any_model(name, tmp_path)).graph
    shard(path, tmp_path, 4)
    own = onnx.load(tmp_path / "rank1.onnx").graph
    kinds = [Counter(it.op_type for it in graph.node) for graph in (own, whole)]
    assert kinds[0] - kinds[1] == {"AllReduce": 1} and set(kinds[1] - kinds[0]) == {"Identity"}
    assert {it.data_type for it in own.initializer} == {it.data_type for it in whole.initializer}


def block_sizes(path):
    nodes = onnx.load(path).graph.node
    return [it.i for node in nodes for it in node.attribute if it.name == "block_size"]


def test_blocks_of_scales_stay_whole_where_the_ranks_get_unequal_parts(tmp_path):
    model = quantised_mlp(tmp_path / "model.onnx", models.in_blocks(np.int8, 32), hidden=160)
    shard(model, tmp_path, 4)
    rows = [
        it.dims[0]
        for rank in range(4)
        for it in onnx.load(tmp_path / f"rank{rank}.onnx").graph.initializer
        if it.name.endswith("dw")
    ]
    assert rows == [64, 32, 32, 32] and block_sizes(tmp_path / "rank3.onnx") == [32, 32]
    assert verify(model, tmp_path).passed


@pytest.mark.parametrize("layer", [models.modelopt_int4, models.in_blocks(models.INT4, 128)])
def test_too_few_blocks_of_128_are_halved_and_no_more(tmp_path, layer):
    model = quantised_mlp(tmp_path / "model.onnx", layer, hidden=256)
    for ranks, sizes in (2, [128, 128]), (4, [128, 64]):
        assert max(shard(model, tmp_path, ranks).block_shares) < 1.05 / ranks
        assert block_sizes(tmp_path / "rank1.onnx") == sizes and verify(model, tmp_path).passed
    with pytest.raises(ValueError, match="blocks of scales do not go round 8 ranks"):
        shard(model, tmp_path, 8)


def test_square_blocks_of_128_are_not_halved(tmp_path):
    def layer(name, rows, columns):
        nodes = "#d = trt.TRT_FP8DequantizeLinear<block_size=128>(#w, #s) \n #y = MatMul(#x, #d)"
        scales = models.scales(rows // 128, columns // 128)
        return models.named(name, nodes, w=models.levels(models.FP8, rows, columns), s=scales)

    model = quantised_mlp(tmp_path / "model.onnx", layer, hidden=256)
    assert shard(model, tmp_path, 2).block_shares == [0.5, 0.5] and verify(model, tmp_path).passed
    with pytest.raises(ValueError, match="blocks of scales do not go round 4 ranks"):
        shard(model, tmp_path, 4)


def told_by_shape(operator, kind, scales):
    """`scales(rows, columns)` gives their shape, for a weight that is stored transposed."""

    def layer(name, rows, columns):
        nodes = f"#d = trt.{operator}(#w, #s) \n #t = Transpose(#d) \n #y = MatMul(#x, #t)"
        arrays = dict(w=models.levels(kind, columns, rows), s=models.scales(*scales(columns, rows)))
        return models.named(name, nodes, **arrays)

    return layer


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize(
    "layer",
    [
        told_by_shape("TRT_INT4DequantizeLinear", models.INT4, lambda a, b: (a, b // 64)),
        told_by_shape("TRT_FP8DequantizeLinear", models.FP8, lambda a, b: (a // 32, b // 32)),
        told_by_shape("TRT_FP8DequantizeLinear", models.FP8, lambda a, b: (1, b)),
    ],
)
def test_scales_are_split_where_only_their_shape_tells_the_blocks(tmp_path, layer, ranks):
    shard(model := quantised_mlp(tmp_path / "model.onnx", layer), tmp_path, ranks)
    stored = {it.name: onnx.numpy_helper.to_array(it) for it in onnx.load(model).graph.initializer}

    def weight(name):
        levels, scales = stored[f"{name}w"].astype(np.float32), stored[f"{name}s"]
        return (levels * np.kron(scales, np.ones(np.floor_divide(levels.shape, scales.shape)))).T

    x = models.normal(3, 128)
    with ta.tensorrt.Session(tmp_path, "host") as session:
        wanted = np.maximum(x @ weight("u"), 0) @ weight("d")
        np.testing.assert_allclose(session.run({"x": x})["y"], wanted, atol=1e-5)
