"""The two products, on the host device, against float64."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import OnlyDLPack, on_host, terms

import trt_allreduce as ta

each_dtype = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
# The longest has scratch memory.
each_batch = pytest.mark.parametrize("batch", [(), (2, 3), (0,), (130,)], ids=str)
ACTIVATIONS = {
    None: lambda y: y,
    "silu": lambda y: y / (1 + np.exp(-y)),
    "gelu": lambda y: y / 2 * (1 + np.vectorize(math.erf, otypes="d")(y / math.sqrt(2))),
    "gelu_tanh": lambda y: y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
}


def wide(array):
    return array.astype(np.float64)


def assert_rounded(found, wanted, dtype, scale):
    """`scale` is the size of the values that were rounded on the way."""
    assert (found.dtype, found.shape) == (dtype, wanted.shape)
    assert (abs(wide(found) - wanted) <= float(ml_dtypes.finfo(dtype).eps) * scale).all()


@each_dtype
@each_batch
def test_a_row_parallel_product_is_summed_with_its_bias_and_residual(dtype, batch):
    # The ranks differ in depth, and the last one's is no multiple of 8.
    xs = [terms(rank, (*batch, depth), dtype) for rank, depth in enumerate([32, 16, 21])]
    weights = [terms(3 + rank, (24, x.shape[-1]), dtype) for rank, x in enumerate(xs)]
    bias, residual = terms(7, 24, dtype), terms(8, (*batch, 24), dtype)

    def body(comm):
        given, own = (xs[comm.rank], weights[comm.rank]), residual.copy()
        renewed = comm.matmul_all_reduce(*given, bias=bias, residual=own, out=own, tag=3)
        assert renewed is own
        return comm.matmul_all_reduce(*given, strategy="twoshot"), renewed

    products = [wide(x) @ wide(weight).T for x, weight in zip(xs, weights, strict=True)]
    scale, outcomes = sum(map(abs, products)) + 1e-2, on_host(3, body)
    added = wide(bias) + wide(residual)
    assert_rounded(outcomes[0][0], sum(products), dtype, scale)
    assert_rounded(outcomes[0][1], sum(products) + added, dtype, scale + abs(added))
    assert len({plain.tobytes() + renewed.tobytes() for plain, renewed in outcomes}) == 1


@each_dtype
@each_batch
@pytest.mark.parametrize(
    ("norm", "activation", "gated", "norm_dtype"),
    [
        ("rms", None, False, None),
        ("rms", "silu", True, None),
        ("rms", "gelu_tanh", True, np.float32),
        ("layer", "gelu", False, np.float32),
        ("layer", None, True, None),
    ],
)
def test_a_column_parallel_product_follows_its_norm(
    dtype, batch, norm, activation, gated, norm_dtype
):
    x, (weight, gate) = terms(0, (*batch, 40), dtype), terms(1, (2, 24, 40), dtype) / dtype(8)
    scale, shift = terms(2, (2, 40), norm_dtype or dtype)
    bias, gate_bias = terms(3, (2, 24), dtype)
    given = dict(norm=norm, activation=activation, bias=bias, eps=0.25, weight_offset=1)
    given |= dict(gate=gate, gate_bias=gate_bias) if gated else {}
    given |= dict(shift=shift) if norm == "layer" else {}
    (found,) = on_host(1, lambda comm: comm.norm_matmul(x, scale, weight, **given))

    centred = wide(x) - (norm == "layer") * wide(x).mean(-1, keepdims=True)
    normed = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 0.25) * (wide(scale) + 1)
    normed += (norm == "layer") * wide(shift)
    up, gating = normed @ wide(weight).T + wide(bias), normed @ wide(gate).T + wide(gate_bias)
    wanted = ACTIVATIONS[activation](gating) * up if gated else ACTIVATIONS[activation](up)
    assert_rounded(found, wanted, dtype, 3 * (1 + abs(up)) * (1 + gated * abs(gating)))


@pytest.mark.parametrize(("norm", "eps"), [("rms", 1e-6), ("layer", 1e-5)])
def test_each_norm_has_its_own_default_eps(norm, eps):
    x, shift = np.array([1e-3, -1e-3], np.float16), ones(2) * 0 if norm == "layer" else None

    def body(comm):
        return comm.norm_matmul(x, ones(2), np.eye(2, dtype=np.float16), norm=norm, shift=shift)

    assert_rounded(on_host(1, body)[0], wide(x) / np.sqrt(wide(x) ** 2 + eps), np.float16, 2)


@pytest.mark.parametrize("tokens", [2, 130])
def test_arrays_of_an_unknown_library_need_an_output(tokens):
    def body(comm):
        x, weight, out = OnlyDLPack(ones(tokens, 8)), OnlyDLPack(ones(4, 8)), ones(tokens, 4)
        with pytest.raises(ta.InvalidArgumentError, match="like a OnlyDLPack: pass `out`"):
            comm.matmul_all_reduce(x, weight)
        comm.matmul_all_reduce(x, weight, out=OnlyDLPack(out))
        return set(out.flat)

    assert on_host(2, body) == [{16}] * 2


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


BAD_FOR_BOTH = [
    (dict(x=ones(2, 8, dtype="f")), r"`x` holds 16 float32 .* must be float16 or bfloat16"),
    (dict(x=ones()), r"`x` has the shape \(\) and `weight` \(4, 8\)"),
    (dict(weight=ones(8, 4)), r"`x` has the shape \(2, 8\) and `weight` \(8, 4\)"),
    (dict(weight=ones(8)), r"`weight` \(8,\)"),
    (dict(weight=None), "NoneType"),
    (dict(weight=ones(8, 4).T), "`weight` is not contiguous"),
    (dict(weight=ones(4, 8, dtype=ml_dtypes.bfloat16)), "32 bfloat16 .* must be float16"),
    (dict(bias=ones(8)), r"`bias` holds 8 float16, but must be of shape \(4,\)"),
    (dict(out=ones(4, 2)), r"`out` holds .*\(4, 2\), but must be of shape \(2, 4\)"),
    (dict(out=np.broadcast_to(ones(2, 4), (2, 4))), "`out` is read-only"),
    (dict(x=(square := ones(8, 8)), weight=ones(8, 8), out=square), "overlap"),
]
BAD_FOR_ONE = {
    "matmul_all_reduce": [
        (dict(residual=ones(4)), r"`residual` holds 4 float16, but must be of shape \(2, 4\)"),
        (dict(strategy="ring"), "cannot use ring"),
        (dict(tag=-1), "`tag` is -1"),
    ],
    "norm_matmul": [
        (dict(norm_weight=ones(4)), r"`norm_weight` holds 4 float16, but must be of shape \(8,\)"),
        (dict(norm_weight=ones(8, dtype="d")), "8 float64, but must be float16 or float32"),
        (dict(norm_weight=None), "NoneType"),
        (dict(norm="layer"), "shift"),
        (dict(shift=ones(8)), "shift"),
        (dict(norm="layer", shift=ones(8, dtype="f")), "`shift` holds 8 float32"),
        (dict(norm="batch"), "`norm` is 'batch'"),
        (dict(gate=ones(8, 4)), r"`gate` holds .*\(8, 4\), but must be of shape \(4, 8\)"),
        (dict(gate_bias=ones(4)), "no gate"),
        (dict(activation="relu"), "`activation` is 'relu': use None, 'silu'"),
        (dict(eps=-1), "`eps` is -1"),
    ],
}


@pytest.mark.parametrize("method", BAD_FOR_ONE)
def test_a_bad_product_says_why_and_counts_as_one_refusal(method):
    good = dict(x=ones(2, 8), weight=ones(4, 8))
    good |= dict(norm_weight=ones(8)) if method == "norm_matmul" else {}

    def body(comm):
        for changes, message in BAD_FOR_BOTH + BAD_FOR_ONE[method]:
            if comm.rank:
                comm.refuse("to keep in step")
            else:
                with pytest.raises(ta.InvalidArgumentError, match=message):
                    getattr(comm, method)(**good | changes)
            assert comm.all_reduce(ones(1)) == 2

    on_host(2, body)
