"""`verify --engines`. The host device stands in for the engines where there is no GPU."""

import os
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support_onnx import stock_export
from support_shard import normal, save
from support_verify import converted, damaged

from trt_allreduce._native import driver
from trt_allreduce.onnx import build, evaluator, shard, verify
from trt_allreduce.onnx.command import main
from trt_allreduce.onnx.verifying import decoders, engines, evaluation, made_up
from trt_allreduce.tensorrt import Session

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


def test_engines_for_a_cache_get_a_prompt_and_a_token(tmp_path, monkeypatch):
    def like_such_engines(folder, devices):
        session = Session(folder, devices)
        session.inputs = {"input_ids": session.inputs["input_ids"]}
        return session

    monkeypatch.setattr(engines, "Session", like_such_engines)
    model = stock_export("llama-optimum", tmp_path)
    folders = right_and_damaged(tmp_path, model)
    right, wrong = (verify(model, it, engines=True, devices="host") for it in folders)
    assert right.passed and [it.output for it in right.errors] == ["logits"] and not wrong.passed


def test_cuda_starts_so_that_ranks_can_share_a_gpu(tmp_path, monkeypatch):
    seen = []
    monkeypatch.delenv("CUDA_MODULE_LOADING", raising=False)
    monkeypatch.setattr(
        driver, "gpu_count", lambda: seen.append(os.getenv("CUDA_MODULE_LOADING")) or 2
    )
    monkeypatch.setattr(engines, "Session", lambda _, devices: devices)
    for rank in range(3):
        (tmp_path / f"rank{rank}.plan").touch()
    assert engines.open_session(tmp_path, None) == [0, 1, 0]
    assert seen == ["EAGER"] and "CUDA_MODULE_LOADING" not in os.environ


def test_a_decoders_made_up_past_is_its_own(tmp_path):
    model = ir.load(stock_export("llama-optimum", tmp_path))
    whole, inputs = evaluator(model), next(made_up.attempts(model.graph, {}))
    own = decoders.with_own_past(model.graph, inputs, partial(evaluation.run, whole))
    wanted = evaluation.run(whole, decoders.prompt(model.graph, inputs, 3))["present.1.value"]
    np.testing.assert_array_equal(own["past_key_values.1.value"], wanted, strict=True)


def test_inputs_that_the_whole_model_does_not_take_are_no_fault_of_the_ranks(tmp_path):
    """The two lengths must be equal, which their names do not say."""
    signature = "(float[batch, length, 8] x, float[other, 8] shift) => (float[batch, length, 8] y)"
    body = "s = Add(x, shift) \n a = MatMul(s, up) \n y = MatMul(a, down)"
    model = save(tmp_path / "m.onnx", signature, body, up=normal(8, 12), down=normal(12, 8))
    shard(model, tmp_path, 2)
    on_host = partial(verify, model, tmp_path, engines=True, devices="host")
    assert (verdict := on_host()).passed and verdict.shapes["shift"][0] in (
        1,
        verdict.shapes["x"][1],
    )
    with pytest.raises(ValueError, match="^the Add s fails"):
        on_host(shapes="x:1x3x8,shift:2x8")


def test_a_model_that_overflows_its_own_type_is_no_pass(tmp_path):
    model = converted(stock_export("vit-dynamo", tmp_path), "float16")
    shard(model, tmp_path / "ranks", 2)
    pixels = {"pixel_values": np.full((1, 3, 8, 8), 6e4)}
    with pytest.raises(ValueError, match="rounding or overflow changes"):
        verify(model, tmp_path / "ranks", pixels, engines=True, devices="host")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["float32", "float16", "cache"])
def test_real_engines_pass_with_no_flags_and_damaged_ones_fail(tmp_path, with_builder, case):
    model = stock_export("llama-optimum" + "-float16" * (case != "float32"), tmp_path)
    shapes = {"cache": "1x64"} if case == "cache" else SHAPES
    for status, folder in enumerate(right_and_damaged(tmp_path, model)):
        build(folder, level=0, timing_cache=tmp_path / "timing.cache", **shapes)
        assert main(["verify", str(model), str(folder), "--engines"]) == status


@pytest.mark.gpu
def test_an_engine_of_one_shape_gets_that_shape(tmp_path, with_builder):
    model = stock_export("bert-optimum", tmp_path)
    assert onnx.load(model).graph.input[0].type.tensor_type.shape.dim[0].dim_param
    shard(model, tmp_path / "ranks", 2)
    build(tmp_path / "ranks", opt_shapes="*:4x9", level=0)
    assert (verdict := verify(model, tmp_path / "ranks", engines=True)).passed, verdict
