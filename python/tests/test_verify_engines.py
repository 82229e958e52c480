"""`verify --engines`. The host device stands in for the engines where there is no GPU."""

import numpy as np
import onnx
import pytest
from support_onnx import stock_export
from support_verify import converted, damaged

from trt_allreduce.onnx import build, shard, verify
from trt_allreduce.onnx.command import main

SHAPES = {
    "min_shapes": "*_ids:1x1,attention_mask:1x1,past*:1x2x0x12",
    "max_shapes": "*_ids:1x16,attention_mask:1x32,past*:1x2x16x12",
}


def right_and_damaged(folder, model, fault="zeroed", **fusion):
    report = shard(model, folder / "right", 2, **fusion)
    assert damaged(folder / "right", folder / "damaged", report.blocks[-2].tag, fault)
    return folder / "right", folder / "damaged"


def test_the_tolerance_follows_the_models_rounding(tmp_path):
    tolerances = []
    for variant in "float16", "bfloat16", "fp8":
        model = converted(stock_export("llama-dynamo", tmp_path), variant)
        folders = right_and_damaged(tmp_path, model, fuse_products=variant == "bfloat16")
        right, wrong = (verify(model, it, engines=True, devices="host") for it in folders)
        assert right.passed and right.errors[0].error > right.tolerance / 20, right
        assert not wrong.passed and "further from the whole model's" in wrong.failure
        tolerances.append(right.tolerance)
    assert tolerances == sorted(tolerances) and tolerances[0] < 0.02


def test_a_model_that_overflows_its_own_type_is_no_pass(tmp_path):
    model = converted(stock_export("vit-dynamo", tmp_path), "float16")
    shard(model, tmp_path / "ranks", 2)
    pixels = {"pixel_values": np.full((1, 3, 8, 8), 6e4)}
    with pytest.raises(ValueError, match="rounding or overflow changes"):
        verify(model, tmp_path / "ranks", pixels, engines=True, devices="host")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-optimum", "llama-optimum-float16"])
def test_real_engines_pass_with_no_flags_and_damaged_ones_fail(tmp_path, with_builder, name):
    model = stock_export(name, tmp_path)
    for status, folder in enumerate(right_and_damaged(tmp_path, model)):
        build(folder, level=0, timing_cache=tmp_path / "timing.cache", **SHAPES)
        assert main(["verify", str(model), str(folder), "--engines"]) == status


@pytest.mark.gpu
def test_an_engine_of_one_shape_gets_that_shape(tmp_path, with_builder):
    model = stock_export("bert-optimum", tmp_path)
    assert onnx.load(model).graph.input[0].type.tensor_type.shape.dim[0].dim_param
    shard(model, tmp_path / "ranks", 2)
    build(tmp_path / "ranks", opt_shapes="*:4x9", level=0)
    assert (verdict := verify(model, tmp_path / "ranks", engines=True)).passed, verdict
