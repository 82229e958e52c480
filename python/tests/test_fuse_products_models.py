"""`shard(fuse_products=True)` on what exporters write, and on random graphs."""

import os
from collections import Counter

import numpy as np
import onnx
import pytest
from random_graphs import RandomGraph
from support_onnx import EXPORTS
from support_products import assert_near, narrow_export, narrowed, operators_of

import trt_allreduce as ta
from trt_allreduce.onnx import evaluator, shard, verify

SEED = int(os.environ.get("TRTAR_TEST_SEED", 1))
GRAPHS = 120 * int(os.environ.get("TRTAR_TEST_EFFORT", 1))
# The nodes NormMatMul and MatMulAllReduce of two layers and an output layer, and the products left.
USUAL = 5, 4, 0
UNUSUAL = {
    # Each norm's result is also the next residual.
    "bert": (0, 0, 12),
    # Its attention is not split, and its head is tied to its embedding, as are the next two's.
    "bloom": (4, 1, 4),
    "gemma-optimum": (4, 3, 2),
    # Attention and the MLP share one sum.
    "falcon": (4, 0, 5),
    "gpt_neox": (5, 0, 4),
    # The norms follow the sums.
    "olmo2": (1, 4, 10),
    # The time step scales and shifts each norm's result.
    "pixart": (0, 6, 20),
    # In these, no product reads the last norm directly, so the last sum keeps it.
    "gpt2-optimum": (4, 3, 2),
    "t5": (23, 21, 2),
    "vit": (4, 3, 1),
    # The keys have no bias, and those of cross-attention read the encoder's output.
    "whisper": (4, 3, 2),
    # Only the attentions end in one product, and a router reads the norm behind each.
    "mixtral": (3, 0, 4),
}
NAMES = [*sorted(path.stem for path in EXPORTS.glob("*.onnx")), "whisper-optimum", "mixtral-dynamo"]


@pytest.mark.parametrize("name", NAMES)
def test_an_export_is_fused_and_matches_the_whole(tmp_path, name):
    """The exports had a batch of 2 and a length of 5 or 16, and `verify` takes others."""
    model = narrow_export(name, tmp_path)
    report = shard(model, tmp_path, 2, fuse_products=True).fusion
    onnx.checker.check_model(tmp_path / "rank1.onnx")
    counts = operators_of(tmp_path / "rank1.onnx")
    found = counts["NormMatMul"], counts["MatMulAllReduce"], len(report.products_left)
    assert found == UNUSUAL.get(name, UNUSUAL.get(name.split("-")[0], USUAL))
    if found == USUAL:
        assert not counts.keys() & {"Sigmoid", "Erf", "Tanh", "Gelu", "AllReduce"}
        assert not report.residuals_left
    verdict = verify(model, tmp_path)
    assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("name", "ranks", "batch", "length", "past"),
    [
        ("llama_3_groups-optimum", 8, 3, 1, 9),
        ("phi3-optimum", 3, 1, 11, 0),
        ("gpt2-dynamo", 3, 4, 17, 0),
    ],
)
def test_uneven_heads_match_at_other_shapes(tmp_path, name, ranks, batch, length, past):
    model = narrow_export(name, tmp_path)
    assert not shard(model, tmp_path, ranks, fuse_products=True).fusion.products_left
    shapes = {"input_ids": [batch, length]}
    for value in onnx.load(model).graph.input:
        if len(extents := value.type.tensor_type.shape.dim) == 4:
            shapes[value.name] = [batch, extents[1].dim_value, past, extents[3].dim_value]
    verdict = verify(model, tmp_path, shapes=shapes)
    assert verdict.passed, verdict


class PreNormGraph(RandomGraph):
    """Most blocks start with a norm, half are MLPs, and many products have an activation."""

    def block(self, x):
        normed = (self.chance(0.8) and self.norm(x)) or x
        if self.chance(0.5):
            return super().block(normed)
        inner = self.product(normed, self.pick([8, 12, 13]))
        y = self.product(inner, x.shape[-1], activates=False)
        return self.node("Add", [x, y], x.shape)

    def product(self, x, columns, activates=True):
        y = super().product(x, columns)
        self.observe(y)
        if self.chance(0.4):
            bias = self.operand(self.pick([y.shape[-1:], y.shape[-1:], (1,)]))
            y = self.node("Add", [y, bias], y.shape)
        if activates and self.chance(0.5):
            self.observe(sigmoid := self.node("Sigmoid", [y], y.shape))
            y = self.node("Mul", [y, sigmoid], y.shape)
            if self.chance(0.7):
                y = self.node("Mul", [super().product(x, columns), y], y.shape)
        return y


def check(number, folder):
    """Counts the plugins that were compared with the whole model."""
    random = np.random.default_rng([SEED, number])
    graph, ranks = PreNormGraph(random), int(random.integers(2, 5))
    onnx.save(model := narrowed(graph.model()), folder / "model.onnx")
    try:
        shard(folder / "model.onnx", folder, ranks, fuse_products=True)
    except ValueError as error:
        assert "nothing in" in str(error)
        return Counter()
    inputs = {name: it.astype(np.float16) for name, it in graph.feeds(3).items()}
    try:
        with np.errstate(all="raise", under="ignore"):
            wanted = evaluator(model).run(None, inputs)
    except Exception:
        return Counter()
    for rank in range(ranks):
        onnx.checker.check_model(folder / f"rank{rank}.onnx")
    with ta.tensorrt.Session(folder, "host", timeout=60, workspace_bytes=1 << 20) as session:
        assert_near(session.run(inputs).values(), wanted, steps=16)
    nodes = [it for it in onnx.load(folder / "rank0.onnx").graph.node if it.domain]
    return Counter([it.op_type for it in nodes] + [a.name for it in nodes for a in it.attribute])


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_the_ranks_of_random_graphs_match_the_whole(tmp_path):
    compared = Counter()
    for number in range(GRAPHS):
        try:
            compared += check(number, tmp_path)
        except Exception as error:
            text = onnx.printer.to_text(onnx.load(tmp_path / "model.onnx"))
            raise AssertionError(f"graph {number} of seed {SEED}:\n{text}") from error
    assert min(compared["NormMatMul"], compared["MatMulAllReduce"]) > GRAPHS / 10, compared
    assert min(compared[it] for it in ("has_bias", "has_gate", "has_residual")) > 2, compared
