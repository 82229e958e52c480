"""The ranks of random graphs give what the whole model gives.

`TRTAR_TEST_SEED` changes the seed, and `TRTAR_TEST_EFFORT` multiplies the number of graphs.
"""

import os
from collections import Counter

import numpy as np
import onnx
import pytest
from random_graphs import RandomGraph
from support_shard_quantised import QuantisedGraph

import trt_allreduce as ta
from trt_allreduce.onnx import evaluator, shard
from trt_allreduce.onnx.graph import passes
from trt_allreduce.onnx.graph.nodes import operator_of
from trt_allreduce.onnx.sharding.plan import plan_for
from trt_allreduce.onnx.sharding.preparing import prepare

onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")

SEED = int(os.environ.get("TRTAR_TEST_SEED", 1))
GRAPHS = 600 * int(os.environ.get("TRTAR_TEST_EFFORT", 1))
# What few graphs have, and what must still be compared in some.
RARE = """shared_sum embedding Attention Concat DequantizeLinear GatherND ReduceMean
    RMSNormalization RotaryEmbedding ScatterElements ScatterND TensorScatter Where""".split()
OF_TRT = """DequantizeLinear TRT_FP4DynamicQuantize TRT_FP8DequantizeLinear TRT_FP8QuantizeLinear
    TRT_INT4DequantizeLinear TRT_INT4QuantizeLinear TRT_MXFP8DequantizeLinear
    TRT_MXFP8DynamicQuantize""".split()


def oracle(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def assert_near(found, wanted):
    for array, expected in zip(found, wanted, strict=True):
        tolerance = 1e-4 * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(array, expected, 0, tolerance, strict=True)


def runs_by_onnx_runtime(graph, path):
    """Inputs and ONNX Runtime's outputs, without the runs that say nothing about a split.

    Many graphs have no result for empty tensors. And the ranks run in our evaluator, so that
    must agree with ONNX Runtime on the whole model.
    """
    whole, reference = oracle(path), evaluator(onnx.load(path))
    for tokens in 5, 1, 0:
        inputs = graph.feeds(tokens)
        try:
            outputs = whole.run(None, inputs)
            with np.errstate(all="raise"):
                assert_near(reference.run(None, inputs), outputs)
        except Exception:
            continue
        yield inputs, outputs


def stable_runs(graph, path):
    """Inputs and our evaluator's outputs, since ONNX Runtime lacks the domain `trt`.

    The ranks may differ from the whole model in a last bit, which a quantiser could make a whole
    step. So a run counts only if a far larger change of the inputs, either way, crosses no step.
    """
    whole = evaluator(onnx.load(path))
    for tokens in 5, 1:
        inputs = graph.feeds(tokens)
        changes = {name: graph.values(it.shape) * 1e-5 for name, it in inputs.items()}
        try:
            outputs = whole.run(None, inputs)
            for sign in 1, -1:
                nudged = {
                    name: np.asarray(it + sign * changes[name]) for name, it in inputs.items()
                }
                assert_near(whole.run(None, nudged), outputs)
        except (AssertionError, ValueError):
            continue
        yield inputs, outputs


def split_operators(path, ranks):
    """The types of the nodes that read a shard, or that carry a partial sum with an addend."""
    prepare(model := passes.load(path))
    plan = plan_for(model, ranks, 1)
    nodes = [node for block in plan.blocks for node in block.reads]
    return {operator_of(it) for it in nodes + [node for node, _ in plan.partials.added_once]}


def check(number, folder, draw, runs_of):
    """Counts what was compared, which is nothing if the graph cannot be split."""
    random = np.random.default_rng([SEED, number])
    graph, ranks = draw(random), int(random.integers(2, 5))
    onnx.save(graph.model(), path := folder / "model.onnx")
    try:
        report = shard(path, folder / "ranks", ranks)
    except ValueError as error:
        assert "nothing in" in str(error)
        return Counter()
    for rank in range(ranks):
        onnx.checker.check_model(folder / f"ranks/rank{rank}.onnx", full_check=True)
    runs = list(runs_of(graph, path))
    with ta.tensorrt.Session(folder / "ranks", "host", timeout=20, workspace_bytes=1 << 20) as own:
        for inputs, outputs in runs:
            assert_near(own.run(inputs).values(), outputs)
    return Counter(
        split=bool(runs),
        fused=bool(runs and report.fusion.fused),
        split_tensors=bool(runs and report.split_tensors),
        runs=len(runs),
        shared_sum=bool(runs and len({it.tag for it in report.blocks}) < len(report.blocks)),
        embedding=bool(runs and "embedding" in [it.kind for it in report.blocks]),
    ) + Counter(split_operators(path, ranks) if runs else ())


def check_all(count, folder, draw, runs_of):
    compared = Counter()
    for number in range(count):
        try:
            compared += check(number, folder, draw, runs_of)
        except Exception as error:
            text = onnx.printer.to_text(onnx.load(folder / "model.onnx"))
            raise AssertionError(f"graph {number} of seed {SEED}:\n{text}") from error
    return compared


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_the_ranks_of_random_graphs_match_onnx_runtime(tmp_path):
    compared = check_all(GRAPHS, tmp_path, RandomGraph, runs_by_onnx_runtime)
    assert compared["split"] > GRAPHS / 3 and compared["runs"] > 2 * compared["split"], compared
    assert min(compared["fused"], compared["split_tensors"]) > GRAPHS / 40, compared
    assert all(compared[it] for it in RARE), compared


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_the_ranks_of_random_quantised_graphs_match_the_whole(tmp_path):
    compared = check_all(count := GRAPHS // 5, tmp_path, QuantisedGraph, stable_runs)
    assert compared["split"] > count / 4 and compared["runs"] > 1.5 * compared["split"], compared
    assert all(compared[f"trt.{it}"] for it in OF_TRT), compared
