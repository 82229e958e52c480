"""Ranks with fused products in TensorRT. TensorRT-RTX can build them with no GPU."""

import json

import numpy as np
import onnx
import pytest
from support import run_python
from support_folder import inputs_and_profile, tensorrt_rtx
from support_products import assert_near, narrow_export

import trt_allreduce as ta
from trt_allreduce.onnx import build, evaluator, shard

# Between them: both types, both norms, a float32 norm weight, biases, a gate and a joined weight.
NAMES = ["llama-optimum-float16", "llama-dynamo-bfloat16", "gemma-dynamo-float16", "gpt2-optimum"]
# A process has one TensorRT, and pytest's may have another.
BUILD = """
import json, sys, tensorrt_rtx_bindings
from trt_allreduce.onnx import build
build(sys.argv[1], level=0, **json.loads(sys.argv[2]))
"""


def fused(name, folder):
    """The whole model, inputs of two shapes, and the options of `build` that allow those."""
    model = narrow_export(name, folder)
    shard(model, folder, 2, fuse_products=True)
    return model, *inputs_and_profile(model)


@pytest.mark.parametrize("name", NAMES)
def test_tensorrt_rtx_builds_every_plugin_layer(tmp_path, name):
    *_, shapes = fused(name, tmp_path)
    run_python(BUILD, tmp_path, json.dumps(shapes), path=tensorrt_rtx(), timeout=900)
    for rank in 0, 1:
        engine = (tmp_path / f"rank{rank}.plan").read_bytes()
        ours = [it for it in onnx.load(tmp_path / f"rank{rank}.onnx").graph.node if it.domain]
        assert engine.count(b"_pluginType") == len(ours)
        assert b"NormMatMul\0" in engine and b"MatMulAllReduce\0" in engine


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-optimum-float16", "vit-torchscript"])
def test_engines_give_the_whole_models_outputs(with_builder, tmp_path, name):
    model, runs, shapes = fused(name, tmp_path)
    build(tmp_path, level=0, **shapes)
    with ta.tensorrt.Session(tmp_path, [0, 0]) as session:
        for inputs in runs:
            found = session.run(inputs)
            assert_near(found.values(), evaluator(onnx.load(model)).run(list(found), inputs))


def mlp_engine(rank, norm_weight, up, gate, down):
    import tensorrt as trt

    builder = trt.Builder(trt.Logger(trt.Logger.ERROR))
    is_version_8 = not hasattr(trt, "IPluginV3")
    # An explicit batch in TensorRT 8.6, and strong types in later versions.
    flags = trt.NetworkDefinitionCreationFlag
    network = builder.create_network(
        1 << int(flags.EXPLICIT_BATCH if is_version_8 else flags.STRONGLY_TYPED)
    )
    x, place = network.add_input("x", trt.float16, (3, 64)), {"world_size": 2, "rank": rank}
    norm_weight, up, gate, down = (
        network.add_constant(it.shape, it).get_output(0) for it in (norm_weight, up, gate, down)
    )
    first = ta.tensorrt.add_norm_matmul(
        network, x, norm_weight, up, gate=gate, activation="silu", **place
    )
    last = ta.tensorrt.add_matmul_all_reduce(
        network, first.get_output(0), down, residual=x, **place
    )
    network.mark_output(y := last.get_output(0))
    y.name, config = "y", builder.create_builder_config()
    if is_version_8:
        y.dtype = trt.float16
        config.set_flag(trt.BuilderFlag.FP16)
        config.set_tactic_sources(0)
    return builder.build_serialized_network(network, config)


@pytest.mark.gpu
def test_the_helpers_make_an_mlp_of_two_layers(with_builder, tmp_path):
    random = np.random.default_rng(0)
    shapes = (3, 64), (64,), (2, 40, 64), (2, 40, 64), (2, 64, 40)
    x, scale, up, gate, down = (random.normal(0, 0.3, it).astype(np.float16) for it in shapes)
    for rank in 0, 1:
        engine = mlp_engine(rank, scale, up[rank], gate[rank], down[rank])
        (tmp_path / f"rank{rank}.plan").write_bytes(engine)
    wide = x.astype(float)
    normed = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True) + 1e-6) * scale
    gates, ups = normed @ gate.swapaxes(1, 2), normed @ up.swapaxes(1, 2)
    wanted = wide + (gates / (1 + np.exp(-gates)) * ups @ down.swapaxes(1, 2)).sum(0)
    with ta.tensorrt.Session(tmp_path, [0, 0]) as session:
        assert_near(session.run({"x": x}).values(), [wanted.astype(np.float16)])
