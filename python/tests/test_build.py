"""`build`, with a mock of TensorRT's builder. test_build_rtx.py has a real one."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support_folder import change_in_place, mock_builder, save_sliced_mlp, weights_of
from support_onnx import stock_export
from support_rewrite import model_of, ours

import trt_allreduce as ta
from trt_allreduce._native import driver
from trt_allreduce.onnx import build, shard
from trt_allreduce.onnx.command import main

SHAPES = (
    "input_ids:{0}x{1},position_ids:{0}x{1},attention_mask:{0}x{2},past_key_values.*:{0}x3x{3}x8"
)
LARGEST = {"*_ids": [2, 8], "attention_mask": [2, 16], "past_*": [2, 3, 8, 8]}


@pytest.fixture
def folder(tmp_path):
    shard(stock_export("llama_3_groups-optimum", tmp_path), tmp_path, 2)
    return tmp_path


@pytest.fixture
def trt(monkeypatch):
    return mock_builder(monkeypatch)


def test_each_rank_gets_its_own_shapes_one_stream_and_the_cache_of_the_last(folder, trt, capsys):
    flags = (
        f"--minShapes={SHAPES.format(1, 1, 1, 0)} --maxShapes={SHAPES.format(4, 8, 24, 16)} "
        "--noTF32"
    )
    assert main(["build", str(folder), *flags.split()]) == 0
    calls = trt.builder.create_optimization_profile().set_shape.call_args_list
    assert [it.args[1:] for it in calls if it.args[0] == "past_key_values.1.value"] == [
        ([1, heads, 0, 8], [4, heads, 16, 8], [4, heads, 16, 8]) for heads in (2, 1)
    ]
    trt.builder.create_network.assert_called_with(2)
    trt.config.clear_flag.assert_called_with(trt.BuilderFlag.TF32)
    assert trt.config.max_aux_streams == 0 and (folder / "timing.cache").read_bytes() == b"++"
    assert (folder / "rank1.plan").read_bytes() == b"engine"
    assert "rank1.plan, 2 of 2" in capsys.readouterr().out


def test_a_cache_of_one_sequence_has_a_profile_for_steps(folder, trt):
    assert main(["build", str(folder), "--cache", "1x2048"]) == 0
    calls = trt.builder.create_optimization_profile().set_shape.call_args_list
    assert [it.args[1:] for it in calls if it.args[0] == "input_ids"] == 2 * [
        ([1, 1], [1, 64], [1, 256]),
        ([1, 1], [1, 1], [1, 1]),
    ]


def test_a_cache_of_several_sequences_has_one_profile(folder, trt):
    assert main(["build", str(folder), "--cache", "4x2048"]) == 0
    calls = trt.builder.create_optimization_profile().set_shape.call_args_list
    assert [it.args[1:] for it in calls if it.args[0] == "input_ids"] == 2 * [
        ([1, 1], [4, 64], [4, 256])
    ]
    assert [it.args[3] for it in calls if it.args[0] == "cache.past.3"] == [
        [1 + 4 * 2047, heads, 8] for heads in (2, 1)
    ]
    assert [build(folder, cache=it) for it in ((4, 2048), " 4X2048", "4x64")] == [[], [], [0, 1]]


def test_only_what_is_out_of_date_is_built(folder, trt):
    def built(**settings):
        return build(folder, max_shapes=LARGEST, **settings)

    assert [built(), built(), built(level=0), built(level=0)] == [[0, 1], [], [0, 1], []]
    (data,) = folder.glob("rank1.*.data")
    data.touch()
    assert built(level=0) == []
    change_in_place(data)
    assert built(level=0) == [1]
    (folder / "rank0.plan").write_bytes(b"enigma")
    assert built(level=0) == [0]
    trt.__version__ = "11.4.0"
    assert built(level=0) == [0, 1]


def test_a_failed_build_keeps_the_engine_that_was_there(folder, trt):
    build(folder, max_shapes=LARGEST)
    trt.builder.build_serialized_network.return_value = None
    with pytest.raises(ta.Error, match="cannot build .*rank0.onnx"):
        build(folder, max_shapes=LARGEST, level=5)
    assert (folder / "rank0.plan").read_bytes() == b"engine"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"input_ids has the dynamic shape .*batch_size"),
        (
            {"max_shapes": LARGEST | {"past_*": [2, 2, 8, 8]}},
            r"cannot have the shape \[2, 2, 8, 8\]",
        ),
        ({"max_shapes": LARGEST, "min_shapes": {"input_ids": [3, 1]}}, "not in order"),
        ({"max_shapes": LARGEST, "level": 6}, "level is 6"),
        ({"max_shapes": LARGEST, "cache": (1, 8)}, "give one or the other"),
        ({"cache": 4096}, "give its batch and its length, such as 1x4096"),
        ({"cache": (0, 8)}, "give its batch and its length"),
    ],
)
def test_bad_settings_are_refused_before_any_build(folder, trt, settings, message):
    with pytest.raises(ValueError, match=message):
        build(folder, **settings)
    assert not list(folder.glob("*.plan"))


def test_a_misspelt_field_in_a_hand_made_rank_is_refused(tmp_path, trt):
    node = ours("x", "y", 1)
    node.attribute.append(onnx.helper.make_attribute("rnak", 0))
    onnx.save(model_of(node), tmp_path / "rank0.onnx")
    with pytest.raises(ValueError, match="the AllReduce y has no field 'rnak'"):
        build(tmp_path, max_shapes="x:2x4")
    assert not list(tmp_path.glob("*.plan"))


@pytest.fixture
def sliced(tmp_path, trt):
    """Shards a model whose input `n` TensorRT takes for a shape tensor."""
    network = trt.builder.create_network()
    network.num_inputs = 1
    network.get_input.return_value = SimpleNamespace(name="n", is_shape_tensor=True)

    def make(bounds):
        shard(save_sliced_mlp(tmp_path / "model.onnx", bounds), tmp_path, 2)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("bounds", "flags", "values"),
    [
        ("zero, n", {}, [-(2**30), 2**30, 2**30]),
        ("n, last", {}, [-(2**30), 0, 2**30]),
        ("zero, n", {"min_shapes": "n:1", "opt_shapes": "n:4"}, [1, 4, 4]),
    ],
)
def test_a_bound_of_a_slice_gets_a_range_of_values(sliced, trt, bounds, flags, values):
    build(sliced(bounds), max_shapes="*:8x16", **flags)
    profile = trt.builder.create_optimization_profile()
    profile.set_shape_input.assert_called_with("n", *([it] for it in values))


@pytest.mark.parametrize(
    ("bounds", "shapes", "message"),
    [
        ("zero, last", "all:8x16", "n decides a shape: give its least and largest values"),
        ("zero, n", "all:8x16,n:1x2", "n decides a shape, and has 1 values, not 2"),
    ],
)
def test_a_shape_tensor_with_no_usable_range_is_named(sliced, bounds, shapes, message):
    with pytest.raises(ValueError, match=message):
        build(sliced(bounds), max_shapes=shapes)


@pytest.mark.gpu
@pytest.mark.usefixtures("with_builder")
@pytest.mark.parametrize("bounds", ["zero, n", "n, last"])
def test_an_engine_takes_a_bound_of_a_slice_as_an_input(tmp_path, bounds):
    shard(save_sliced_mlp(tmp_path / "model.onnx", bounds), tmp_path, 2)
    build(tmp_path, min_shapes="all:1x16", max_shapes="all:8x16", level=0, tf32=False)
    rows, (up, down) = np.arange(96, dtype=np.float32).reshape(6, 16) % 5, weights_of(1)
    with ta.tensorrt.Session(tmp_path, [0, 1 % len(driver.gpu_names())], timeout=20) as session:
        # A value that comes a third time is replayed from a graph.
        for n in 2, 5, -2, 2, 2, 5, 2:
            kept = rows[:n] if bounds == "zero, n" else rows[n:]
            found = session.run({"all": rows, "n": np.array([n])})["y"]
            np.testing.assert_array_equal(found, np.maximum(kept @ up, 0) @ down)
