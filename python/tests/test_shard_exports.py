"""`shard` and `verify` on what exporters write for each architecture."""

import cProfile
import pstats
from collections import Counter

import numpy as np
import onnx
import pytest
from support_onnx import EXPORTS, stock_export

from trt_allreduce.onnx import shard, verify

NAMES = sorted(path.stem for path in EXPORTS.glob("*.onnx"))
# Each has two layers: so many attention blocks and MLPs are split, and so many norms fused.
USUAL = 2, 2, 4
UNUSUAL = {
    # Two attentions a layer, and MLPs for the time and the caption. A gate follows most sums.
    "pixart": (4, 4, 2),
    # Attention and the MLP run side by side, and share a sum.
    "gpt_neox": (2, 2, 2),
    "falcon": (2, 2, 2),
    # Its bias has one axis for the batch and the heads.
    "bloom": (0, 2, 2),
    # It norms each sum before the residual.
    "olmo2": (2, 2, 0),
    # Two layers of encoder, and six of decoder.
    "t5": (14, 8, 22),
}

# The residuals that are expanded for a fused norm, since a mask may stretch the sum beside them.
EXPANDED = {"gpt2-optimum": 1, "t5-torchscript": 2}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", NAMES)
def test_the_blocks_are_split_and_fused_and_match_the_whole(tmp_path, name, ranks):
    """The exports had a batch of 2 and a length of 5 or 16, and `verify` takes a length of 7."""
    model = stock_export(name, tmp_path)
    report = shard(model, tmp_path / "ranks", ranks)
    kinds = Counter(block.kind for block in report.blocks)
    found = kinds["attention"], kinds["MLP"], len(report.fusion.fused)
    assert found == UNUSUAL.get(name.split("-")[0], USUAL)
    onnx.checker.check_model(last := tmp_path / f"ranks/rank{ranks - 1}.onnx")
    graph = onnx.load(last).graph
    copies = {it.output[0] for it in graph.node if it.op_type == "Expand"}
    copied = [name for it in graph.node if it.domain for name in it.input if name in copies]
    assert len(copied) == EXPANDED.get(name, 0)
    verdict = verify(model, tmp_path / "ranks")
    assert verdict.passed and 0 < max(it.error for it in verdict.errors), verdict


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("llama_3_groups-optimum", 3),
        ("gpt2-dynamo", 3),
        ("phi3-optimum", 3),
        ("llama_3_groups-optimum", 8),
    ],
)
@pytest.mark.parametrize(("batch", "length", "past"), [(3, 1, 9), (1, 11, 0)])
def test_uneven_heads_match_at_other_shapes(tmp_path, name, ranks, batch, length, past):
    model = stock_export(name, tmp_path)
    assert Counter(it.kind for it in shard(model, tmp_path, ranks).blocks)["attention"] == 2
    shapes = {"input_ids": [batch, length]}
    for value in onnx.load(model).graph.input:
        if len(extents := value.type.tensor_type.shape.dim) == 4:
            shapes[value.name] = [batch, extents[1].dim_value, past, extents[3].dim_value]
    assert verify(model, tmp_path, shapes=shapes).passed


def test_padding_is_still_masked(tmp_path):
    model = stock_export("bert-optimum", tmp_path)
    shard(model, tmp_path, 2)
    ids = np.arange(12).reshape(3, 4)
    inputs = {
        "input_ids": ids,
        "attention_mask": ids % 4 < [[1], [3], [4]],
        "token_type_ids": ids % 2,
    }
    assert verify(model, tmp_path, inputs).passed


@pytest.mark.parametrize(
    ("name", "ranks", "heads"),
    [
        ("llama-optimum", 2, [1, 1]),
        ("llama-optimum", 4, [1, 1, 1, 1]),
        ("llama_3_groups-optimum", 2, [2, 1]),
        ("gemma-optimum", 2, [1, 1]),
    ],
)
def test_a_rank_has_a_cache_of_its_own_heads_only(tmp_path, name, ranks, heads):
    shard(stock_export(name, tmp_path), tmp_path, ranks)
    for rank, count in enumerate(heads):
        graph = onnx.load(tmp_path / f"rank{rank}.onnx").graph
        shapes = [value.type.tensor_type.shape.dim for value in (*graph.input, *graph.output)]
        assert [shape[1].dim_value for shape in shapes if len(shape) == 4] == [count] * 8


def test_names_mean_nothing(tmp_path):
    model = onnx.load(stock_export("phi3-optimum", tmp_path))
    graph, numbers = model.graph, {}
    kept = {"", *(value.name for value in (*graph.input, *graph.output))}

    def renamed(name):
        return name if name in kept else numbers.setdefault(name, str(len(numbers)))

    for node in graph.node:
        node.name, node.input[:], node.output[:] = (
            "",
            [*map(renamed, node.input)],
            [*map(renamed, node.output)],
        )
    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    del graph.value_info[:]
    onnx.save(model, tmp_path / "model.onnx")
    assert shard(tmp_path / "model.onnx", tmp_path, 2).block_shares == [0.5, 0.5]
    assert verify(tmp_path / "model.onnx", tmp_path).passed


def test_what_stays_whole_is_reported_with_the_node_that_stopped_it(tmp_path):
    """Both products of an attention get its reason, although only the last ends a block."""
    report = shard(stock_export("bloom-optimum", tmp_path), tmp_path, 2)
    assert len(report.left_whole) == 4
    assert len({it.stopped_by for it in report.left_whole}) == 2
    (attentions,) = (
        it for it in report.whole_weights if "stopped it" in it.reason and it.bytes > 99
    )
    assert (len(attentions.tensors), attentions.bytes) == (4, 2 * 4 * 48 * 48 * 4)
    report = shard(stock_export("gpt2-optimum", tmp_path), tmp_path, 5)
    assert sum("do not go round 5 ranks" in it.reason for it in report.left_whole) == 4


def test_the_work_is_linear_in_the_number_of_layers(tmp_path):
    layer = onnx.load(stock_export("bert-dynamo", tmp_path))

    def calls(copies):
        """Of that many encoders, side by side."""
        model = onnx.ModelProto(ir_version=layer.ir_version, opset_import=layer.opset_import)
        model.graph.input.extend(layer.graph.input)
        for copy in range(copies):
            graph = onnx.compose.add_prefix_graph(layer.graph, f"{copy}/", rename_inputs=False)
            model.graph.MergeFrom(
                onnx.GraphProto(node=graph.node, initializer=graph.initializer, output=graph.output)
            )
        onnx.save(model, tmp_path / "model.onnx")
        with cProfile.Profile() as profile:
            assert len(shard(tmp_path / "model.onnx", tmp_path, 2).blocks) == 4 * copies
        return pstats.Stats(profile).total_calls

    # The first run fills caches.
    _, small, large = map(calls, (1, 2, 6))
    assert large < 3.1 * small
