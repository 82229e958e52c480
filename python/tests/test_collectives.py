"""The fused norms and the exchanges, on the host device."""

import ml_dtypes
import numpy as np
import pytest
from support import exact_sum, on_host, terms

import trt_allreduce as ta


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("strategy", ["oneshot", "twoshot"])
def test_the_norm_follows_the_sum_the_bias_and_the_residual(dtype, strategy):
    shape = (2, 3, 100)
    residual, weight, bias = terms(7, shape, dtype), terms(8, 100, dtype), terms(9, 100, dtype)

    def both(comm):
        x, kept = terms(comm.rank, shape, dtype), residual.copy()
        outputs = {"out": np.empty_like(x), "residual_out": np.empty_like(x)}
        apart = comm.all_reduce_rms_norm(
            x, kept, weight, bias, eps=0.5, strategy=strategy, **outputs
        )
        comm.all_reduce_rms_norm(x, kept, weight, bias, eps=0.5, strategy=strategy)
        return apart, (x, kept)

    addends = [*(terms(rank, shape, dtype) for rank in range(3)), bias, residual]
    renewed = sum(addend.astype(np.float32) for addend in addends).astype(dtype)
    wide = renewed.astype(np.float64)
    wanted = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True) + 0.5) * weight.astype(np.float64)
    for normed, new_residual in sum(on_host(3, both), ()):
        np.testing.assert_array_equal(new_residual, renewed)
        rounding = max(float(ml_dtypes.finfo(dtype).eps), 5e-7)
        np.testing.assert_allclose(normed.astype(np.float64), wanted, rtol=rounding, atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_layer_norm_takes_a_float32_weight_with_an_offset_and_survives_a_large_mean(dtype):
    residual = (1000 + 8 * terms(7, (3, 768), np.float32)).astype(dtype)
    weight, shift = terms(8, (2, 768), np.float32)

    def norm(comm):
        x = terms(comm.rank, (3, 768), dtype)
        return comm.all_reduce_layer_norm(x, residual.copy(), weight, shift, weight_offset=1)

    for normed, new_residual in on_host(2, norm):
        wide = new_residual.astype(np.float64)
        unit = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
        product = unit * (weight.astype(np.float64) + 1)
        allowed = float(ml_dtypes.finfo(dtype).eps) / 2 * abs(product + shift)
        allowed += 2**-22 * (abs(product) + abs(weight + 1))
        assert (abs(normed.astype(np.float64) - product - shift) <= allowed).all()


@pytest.mark.parametrize("method", ["all_reduce_rms_norm", "all_reduce_layer_norm"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("scale", [0.0037, 1.0, 300.0])
def test_fp8_is_the_cast_of_ml_dtypes_bit_for_bit(method, dtype, scale):
    """Small integers are exact in every type, so a float32 call gives the same values unrounded."""
    shape = (64, 128)
    parameters = terms(8, (1 + ("layer" in method), 128), np.float32)

    def both(comm):
        x = np.random.default_rng(comm.rank).integers(-30, 30, shape)
        out, norm = np.empty(shape, ml_dtypes.float8_e4m3fn), getattr(comm, method)
        norm(x.astype(dtype), np.zeros(shape, dtype), *parameters, out_scale=scale, out=out)
        return out, norm(x.astype(np.float32), np.zeros(shape, np.float32), *parameters)[0]

    for got, floats in on_host(2, both):
        wanted = (floats / np.float32(scale)).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        np.testing.assert_array_equal(got.view(np.uint8), wanted.view(np.uint8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"out_scale": 1}, "`out` holds 8 float32, but must be float8_e4m3fn or uint8, since"),
        ({"out": np.empty(8, np.uint8)}, "`out` holds 8 uint8, but must be float32"),
        ({"out": np.empty(8, ml_dtypes.float8_e5m2), "out_scale": 1}, "8 float8_e5m2"),
        ({"out": np.empty(8, np.uint8), "out_scale": 0}, "`out_scale` is 0"),
        ({"out": np.empty(8, np.uint8), "out_scale": 1e-60}, "`out_scale` is 1e-60"),
        ({"out": np.empty(8, np.uint8), "out_scale": float("nan")}, "`out_scale` is nan"),
        ({"weight_offset": float("inf")}, "`weight_offset` is inf"),
        ({"weight_offset": "1"}, "`weight_offset` is a str"),
    ],
)
def test_a_bad_epilogue_is_refused_with_its_values(settings, message):
    def refuse(comm):
        with pytest.raises(ta.InvalidArgumentError, match=message):
            comm.all_reduce_rms_norm(ones(8), ones(8), ones(8), **settings)

    on_host(1, refuse)


@pytest.mark.parametrize("dtype", ["int8", "bool", "int64", "float16", "complex128", "S3"])
def test_copies_keep_every_bit_of_any_type(dtype):
    def bits(rank):
        noise = np.random.default_rng(rank).choice([0, 1, 254, 255], (3, 35 * 48))
        return noise.astype(np.uint8)

    def both(comm):
        x = bits(comm.rank).view(dtype)
        gathered = comm.all_gather(x, np.empty((3, *x.shape), dtype))
        return gathered.view(np.uint8), comm.all_to_all(x).view(np.uint8)

    everything = np.stack([bits(rank) for rank in range(3)])
    for rank, (gathered, swapped) in enumerate(on_host(3, both)):
        np.testing.assert_array_equal(gathered, everything)
        np.testing.assert_array_equal(swapped, everything[:, rank])


def test_reduce_scatter_gives_each_rank_its_part_of_the_exact_sum():
    def scatter(comm):
        x, out = terms(comm.rank, (3, 50), np.float16), np.empty((2, 50), np.float16)
        comm.reduce_scatter(x, out[0])
        comm.reduce_scatter(x.ctypes.data, out[1].ctypes.data, count=50, dtype="half")
        return out

    wanted = exact_sum(3, (3, 50), np.float16)
    np.testing.assert_array_equal(on_host(3, scatter), np.stack([wanted, wanted], 1))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("method", "arrays", "message"),
    [
        (
            "all_gather",
            [ones(2, 3), ones(2, 5)],
            r"1 equal shards to 2, on the first axis: .*\(2, 3\).*\(2, 5\)",
        ),
        ("all_gather", [ones(2, 2), ones(2, 4)], r"on the first axis: .*\(2, 2\).*\(2, 4\)"),
        ("all_gather", [ones(2), ones(4, dtype=np.int32)], "2 float32, but `out` holds 4 int32"),
        ("all_gather", [ones(2, dtype=object), ones(4, dtype=object)], "not plain bytes"),
        (
            "all_to_all",
            [ones(3, 3)],
            r"2 equal shards to 2, on the first axis: `x` holds 9 float32 of shape \(3, 3\)",
        ),
        ("all_to_all", [ones(3, 4)], r"\(3, 4\)"),
        ("reduce_scatter", [ones(3, 4), ones(3, 2)], r"\(3, 4\).*\(3, 2\)"),
        ("reduce_scatter", [ones(5), ones(2)], "`x` holds 5 float32, but `out` holds 2"),
        ("reduce_scatter", [ones(4, dtype=np.int8), ones(2, dtype=np.int8)], "cannot sum"),
        ("all_reduce_rms_norm", [ones(2, 8), ones(2, 8), ones(4)], r"`weight` holds 4 .*\(2, 8\)"),
        ("all_reduce_rms_norm", [ones(2, 8), ones(8, 2), ones(8)], r"`residual` .*\(8, 2\)"),
        ("all_reduce_rms_norm", [ones(8), ones(8), ones(8), ones(8, dtype=np.half)], "8 float16"),
        ("all_reduce_rms_norm", [ones(2, 3, 8), ones(3, 2, 8), ones(8)], r"\(3, 2, 8\)"),
        ("all_reduce_rms_norm", [ones(2, 8), ones(2, 8), ones(2, 4)], r"`weight` .*\(2, 4\)"),
        ("all_reduce_rms_norm", [ones(8), None, ones(8)], "NoneType"),
        ("all_reduce_layer_norm", [ones(8), ones(8), ones(8), None], "NoneType"),
        ("all_reduce_layer_norm", [ones(8), ones(8), ones(8), ones(7)], "`shift` holds 7"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_shape(method, arrays, message):
    def refuse(comm):
        with pytest.raises(ta.InvalidArgumentError, match=message):
            getattr(comm, method)(*arrays)
        return comm.all_reduce(ones(1))[0]

    assert on_host(2, refuse) == [2, 2]
