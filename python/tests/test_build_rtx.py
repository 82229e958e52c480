"""`build` with TensorRT-RTX, a real builder for IPluginV3 that needs no GPU.

It loads no engine without one. But an engine names each plugin layer's type, and holds its fields.
"""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from support import run_python
from support_folder import inputs_and_profile, save_sliced_mlp, tensorrt_rtx, weights_of
from support_onnx import EXPORTS, stock_export

from trt_allreduce._folder.layout import Layout
from trt_allreduce.onnx import make_node, shard

# It refuses the first's RotaryEmbedding and the second's Squeeze in the whole model too.
REFUSED = ["llama-dynamo-23", "pixart-torchscript"]
NAMES = sorted({path.stem for path in EXPORTS.glob("*.onnx")} - {*REFUSED})
CACHED = ["gemma-optimum", "llama-optimum-float16"]
SLICES = {"ends": "zero, n", "starts": "n, last"}
# A process has one TensorRT, and pytest's may have another.
BUILD_ALL = """
import json, sys
import trt_allreduce as ta
from trt_allreduce.onnx import build
for folder, shapes in json.loads(sys.argv[1]).items():
    try:
        outcome = build(folder, level=0, **shapes)
    except (ta.Error, ValueError) as error:
        outcome = str(error)
    print(json.dumps([folder, outcome]))
"""
FP8 = """<ir_version: 10, opset_import: ["": 21]>
block (float[rows, 16] x) => (float[rows, 16] y) {
    product = MatMul(x, up)
    hidden = Relu(product)
    sum = MatMul(hidden, down)
    residual = Add(sum, x)
    normed = LayerNormalization(residual, weight, weight)
    scale = Constant<value = float {0.25}>()
    zero = Constant<value = float8e4m3fn {0}>()
    narrow = QuantizeLinear(normed, scale, zero)
    wide = DequantizeLinear(narrow, scale, zero)
    y = Add(wide, residual)
}"""


def with_rtx(program, *arguments):
    program = f"import tensorrt_rtx_bindings as trt\n{program}"
    return run_python(program, *arguments, path=tensorrt_rtx(), timeout=900)


def save_fp8_block(path):
    model, weights = parser.parse_model(FP8), [*weights_of(1), np.ones(16, np.float32)]
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, ["up", "down", "weight"]))
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """By name: the folder, and the ranks that were built or the error."""
    root, jobs = tmp_path_factory.mktemp("rtx"), {}

    def add(name, model, **shapes):
        (root / name).mkdir()
        if name in REFUSED:
            shutil.copy(model, root / name / "rank0.onnx")
        else:
            shard(model, root / name, 2)
        jobs[str(root / name)] = shapes

    for name in NAMES + REFUSED:
        model = stock_export(name, root)
        _, profile = inputs_and_profile(model)
        add(name, model, **profile)
    for name in CACHED:
        add(f"cached-{name}", stock_export(name, root), cache="4x512")
    add("fp8", save_fp8_block(root / "model.onnx"), min_shapes="x:1x16", max_shapes="x:8x16")
    for name, bounds in SLICES.items():
        model = save_sliced_mlp(root / "model.onnx", bounds)
        add(name, model, min_shapes="all:1x16", max_shapes="all:8x16")
    printed = [
        json.loads(it) for it in with_rtx(BUILD_ALL, json.dumps(jobs)) if it.startswith('["')
    ]
    return {folder.rpartition("/")[2]: (root / folder, outcome) for folder, outcome in printed}


@pytest.mark.parametrize("name", [*NAMES, "fp8", *SLICES])
def test_each_ranks_engine_has_all_its_plugin_layers_and_its_splits_id(built, name):
    folder, outcome = built[name]
    assert outcome == [0, 1]
    split = Layout.load(folder, "plan").id
    for rank in 0, 1:
        engine = (folder / f"rank{rank}.plan").read_bytes()
        ours = [it for it in onnx.load(folder / f"rank{rank}.onnx").graph.node if it.domain]
        assert engine.count(b"_pluginType") == len(ours) > 0
        assert engine.count(split.encode()) == engine.count(b"trtar_state") >= len(ours)
        assert all(f"{node.op_type}\0".encode() in engine for node in ours)
    assert name != "fp8" or "out_scale" in [it.name for it in ours[0].attribute]


@pytest.mark.parametrize("name", CACHED)
def test_a_decoder_builds_for_a_cache(built, name):
    folder, outcome = built[f"cached-{name}"]
    assert outcome == [0, 1] and b"cache.slots" in (folder / "rank1.plan").read_bytes()


@pytest.mark.parametrize("name", REFUSED)
def test_the_exports_that_are_left_out_fail_unsplit(built, name):
    assert "TensorRT cannot" in built[name][1]


def test_real_engines_of_two_splits_are_told_apart_with_no_other_file(built, tmp_path):
    for rank, name in enumerate(SLICES):
        shutil.copy(built[name][0] / f"rank{rank}.plan", tmp_path)
    with pytest.raises(ValueError, match="rank1.plan is of another split"):
        Layout.load(tmp_path, "plan")


def test_a_programs_own_parser_takes_every_plugin_and_the_helpers_point_to_it(tmp_path):
    """TensorRT-RTX is imported first. Its networks have no method that adds a plugin."""
    nodes = [
        make_node("AllReduce", ["x"], ["a"]),
        make_node("AllReduceRmsNorm", ["a", "x", "weight"], ["b", "r"]),
        make_node("AllReduceLayerNorm", ["b", "r", "weight", "weight"], ["c", "s"]),
        make_node("AllToAll", ["c"], ["d"]),
        make_node("AllGather", ["d"], ["e"], world_size=2, axis=1),
        make_node("ReduceScatter", ["e"], ["y"], world_size=2),
    ]
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "trt_allreduce": 1]>
        all (bfloat16[4, 64] x, bfloat16[64] weight) => (bfloat16[?, ?] y) {}""")
    model.graph.node.extend(nodes)
    onnx.save(model, tmp_path / "model.onnx")
    program = """
import sys, trt_allreduce as ta
ta.tensorrt.load_plugin()
builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
parser = trt.OnnxParser(network := builder.create_network(), logger)
assert parser.parse_from_file(sys.argv[1])
engine = bytes(builder.build_serialized_network(network, builder.create_builder_config()))
print(network.get_output(0).shape, engine.count(b"_pluginType"))
try:
    ta.tensorrt.add_all_reduce(network, network.get_input(0))
except ta.UnavailableError as error:
    print(error)
"""
    *_, built, refusal = with_rtx(program, tmp_path / "model.onnx")
    assert built == "(2, 128) 6" and "parse an ONNX model" in refusal
