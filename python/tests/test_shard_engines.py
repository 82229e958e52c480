"""Real builders on the ranks of diffusion transformers, experts, caches and quantised weights."""

import json
import shutil

import onnx
import pytest
from support_onnx import FAMILIES
from support_shard import BY_HAND, any_model
from support_verify import converted
from test_build_rtx import BUILD_ALL, with_rtx

from trt_allreduce.onnx import build, shard
from trt_allreduce.onnx.command import main
from trt_allreduce.onnx.files import protos
from trt_allreduce.onnx.verifying import made_up

# TensorRT-RTX refuses these unsplit too: for an Attention's cache, for a weight that ModelOpt has
# yet to round, and for NonZero.
REFUSED = ["attention-past", "modelopt-int4", "qwen3_moe-optimum"]
# It has kernels for few Attention nodes in float32.
HALVED = ["attention-3d", "attention-scatter", "wan-dynamo-23"]


def shapes_for(model):
    inputs = next(made_up.attempts(protos.load(model).graph, {}))
    return {name: it.shape for name, it in inputs.items()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """By name: the folder, and the ranks that TensorRT-RTX built or its error."""
    root, jobs = tmp_path_factory.mktemp("rtx"), {}
    for name in *FAMILIES, *BY_HAND:
        model, folder = any_model(name, root), root / name
        model = converted(model, "float16") if name in HALVED else model
        folder.mkdir()
        if name in REFUSED:
            shutil.copy(model, folder / "rank0.onnx")
        else:
            shard(model, folder, 2)
        jobs[str(folder)] = {"opt_shapes": shapes_for(model)}
    lines = (it for it in with_rtx(BUILD_ALL, json.dumps(jobs)) if it.startswith('["'))
    return {path.rpartition("/")[2]: (root / path, it) for path, it in map(json.loads, lines)}


@pytest.mark.parametrize("name", [*FAMILIES, *BY_HAND])
def test_tensorrt_rtx_builds_the_ranks_of_all_that_it_builds_whole(built, name):
    folder, outcome = built[name]
    if name in REFUSED:
        assert "TensorRT cannot" in outcome
        return
    assert outcome == [0, 1]
    ours = [
        it for it in onnx.load(folder / "rank1.onnx").graph.node if it.domain == "trt_allreduce"
    ]
    assert (folder / "rank1.plan").read_bytes().count(b"_pluginType") == len(ours) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sd3-torchscript"])
def test_a_diffusion_transformers_engines_match_the_whole(tmp_path, with_builder, name):
    shard(model := any_model(name, tmp_path), folder := tmp_path / "ranks", 2)
    build(folder, level=0, opt_shapes=shapes_for(model))
    assert main(["verify", str(model), str(folder), "--engines"]) == 0
