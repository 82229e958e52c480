"""The attention that `build --cache` gives TensorRT 8.6, on the host device."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_ir import to_proto
from onnx_ir.passes.common import RemoveUnusedNodesPass
from support_cache import Texts
from support_folder import mock_builder
from support_onnx import stock_export

import trt_allreduce as ta
from trt_allreduce.onnx import build, shard
from trt_allreduce.onnx.caching.attention import remove_copies
from trt_allreduce.onnx.graph import passes
from trt_allreduce.tensorrt._session import host


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("llama_3_groups-optimum", 1e-4),
        ("gemma-optimum", 1e-4),
        ("gpt_neox-optimum", 1e-4),
        ("llama-optimum-float16", 1e-2),
    ],
)
def test_steps_give_the_whole_models_logits(tmp_path, monkeypatch, name, tolerance):
    """Gemma has one group, and GPT-NeoX rotates only a part of each head."""

    def rewrite(model, real=host.rewrite_for_cache):
        remove_copies(model)
        rewritten.append(real(model))
        return model

    rewritten = []
    monkeypatch.setattr(host, "rewrite_for_cache", rewrite)
    shard(model := stock_export(name, tmp_path), tmp_path, 2, fuse_products="float16" in name)
    with ta.tensorrt.Session(tmp_path, "host", workspace_bytes=1 << 20) as session:
        texts = Texts(session, model, 2, 64, tolerance)
        for counts in (3, 20), (1, 1):
            texts.append(*counts)
    assert rewritten and not any(it.op_type == "Neg" for own in rewritten for it in own.graph)


@pytest.mark.parametrize(("version", "copies"), [("8.6.1", 0), ("10.16.1", 4)])
def test_only_version_8_gets_it(tmp_path, monkeypatch, version, copies):
    trt = mock_builder(monkeypatch)
    trt.__version__ = version
    shard(stock_export("llama-optimum", tmp_path), tmp_path, 2)
    build(tmp_path, cache="1x64")
    nodes = onnx.load_from_string(trt.OnnxParser().parse.call_args.args[0]).graph.node
    counts = Counter(it.op_type for it in nodes if "self_attn" in it.name)
    assert (counts["Expand"], counts["Neg"]) == (copies, copies)


ATTENTION = """<ir_version: 8, opset_import: ["": 17]>
attention (float[1, 4, 3, 4] q, float[1, 2, 4, 4] k) => (float[{batch}, 4, 3, 4] y) {{
    zero = Constant<value_ints = [0]>()
    half = Constant<value_ints = [{half}]>()
    end = Constant<value_ints = [99]>()
    last = Constant<value_ints = [-1]>()
    low = Slice(q, zero, half, last)
    high = Slice(q, half, end, last)
    negated = Neg({negated})
    rotated = Concat<axis = -1>(negated, {kept})
    axis = Constant<value_ints = [{axis}]>()
    five = Constant<value_ints = [{batch}, 2, 2, 4, 4]>()
    four = Constant<value_ints = [{batch}, 4, 4, 4]>()
    unsqueezed = Unsqueeze(k, axis)
    expanded = Expand(unsqueezed, five)
    repeated = Reshape(expanded, four)
    keys = Transpose<perm = {perm}>(repeated)
    scale = Constant<value_floats = {scale}>()
    scaled = Mul(keys, scale)
    y = MatMul(rotated, scaled)
}}"""
USUAL = dict(batch=1, half=2, negated="high", kept="low", axis=2, perm=[0, 1, 3, 2], scale=[2.0])


@pytest.mark.parametrize(
    ("change", "left"),
    [
        ({}, []),
        ({"half": 1}, ["Neg"]),
        ({"negated": "low", "kept": "high"}, ["Neg"]),
        ({"batch": 3}, ["Expand"]),
        ({"axis": 1}, ["Expand"]),
        ({"perm": [0, 2, 1, 3]}, ["Expand"]),
        ({"scale": [1.0, 2.0, 3.0, 4.0]}, ["Expand"]),
    ],
    ids=str,
)
def test_what_only_looks_alike_stays(tmp_path, change, left):
    before = onnx.parser.parse_model(ATTENTION.format(**USUAL | change))
    onnx.save(before, path := tmp_path / "model.onnx")
    remove_copies(model := passes.load(path))
    RemoveUnusedNodesPass()(model)
    assert [it.op_type for it in model.graph if it.op_type in ("Neg", "Expand")] == left
    inputs = {"q": np.arange(48.0).reshape(1, 4, 3, 4), "k": np.arange(32.0).reshape(1, 2, 4, 4)}
    inputs = {name: np.float32(it) for name, it in inputs.items()}
    found, wanted = (ReferenceEvaluator(it).run(None, inputs) for it in (to_proto(model), before))
    np.testing.assert_array_equal(found, wanted)
