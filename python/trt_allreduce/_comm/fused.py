"""Checks the arrays of a fused norm or a product, and prepares its call, as calls.py does."""

import math

from .._arrays.view import Form, Metadata
from .._errors import InvalidArgumentError
from .._native.arguments import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FP8,
    DType,
    element_type,
    require_summable,
)
from .._native.library import (
    NCCL_STRATEGY,
    NORMS,
    ColumnParallel,
    Norm,
    RowParallel,
    library,
    packer,
)
from .calls import cached
from .rank import Prepared
from .shapes import Shape, alike

# CuPy and NumPy have no FP8 of their own.
_FP8_TYPES = FP8, element_type("uint8")
Given = Metadata | None


@cached
def prepare_norm(
    kind: str,
    eps: float,
    weight_offset: float,
    out_scale: float | None,
    strategy: int,
    tag: int,
    device: str,
    x: Given,
    residual: Given,
    bias: Given,
    weight: Given,
    shift: Given,
    out: Given,
    residual_out: Given,
) -> Prepared:
    """An output that is None is written in place."""
    source, scale = Form(x), Form(weight)
    own = (require_summable(source.dtype),)
    hidden = source.shape[-1] if source.shape else scale.count
    whole = source.shape, f"like `x`, which holds {source}"
    row = (hidden,), f"one row of `x`, which holds {source}"
    source.require("x", device, written=False)
    _require("residual", residual, device, *whole, own)
    _require("weight", weight, device, *row, (*own, FLOAT32))
    if source.count % max(hidden, 1):
        raise InvalidArgumentError(f"`weight` holds {scale}, but `x` is a scalar")
    if kind == "layer_norm":
        _require("shift", shift, device, *row, (scale.dtype,))
    if bias:
        _require("bias", bias, device, *row, own)
    _require("out", out or x, device, *whole, own if out_scale is None else _FP8_TYPES)
    _require("residual_out", residual_out or residual, device, *whole, own)
    settings = eps, weight_offset, out_scale is not None, out_scale or 0
    extents = source.count // max(hidden, 1), hidden
    pack = packer(Norm, NORMS[kind], source.dtype.code, scale.dtype.code, *settings, *extents)
    return Prepared(
        lambda comm, at, stream: library().trtar_all_reduce_norm(
            comm, pack(*at), strategy, tag, stream
        ),
        strategy == NCCL_STRATEGY,
    )


def product_shape(x: Form, weight: Form) -> Shape:
    """That of `x` times the transpose of `weight`. The extents may be PyTorch's symbolic ones."""
    _require_type("x", x, (FLOAT16, BFLOAT16))
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise InvalidArgumentError(
            f"`x` has the shape {x.shape} and `weight` {weight.shape}, but they must be "
            "(..., depth) and (width, depth)"
        )
    return *x.shape[:-1], weight.shape[0]


class _Product:
    """The arrays that both products have."""

    def __init__(self, device: str, x: Given, weight: Given, bias: Given, out: Given) -> None:
        source, matrix = Form(x), Form(weight)
        source.require("x", device, written=False)
        self.shape = product_shape(source, matrix)
        self.dtype, self._device, self._matrix = source.dtype, device, matrix.shape
        width, depth = matrix.shape
        self.extents = math.prod(source.shape[:-1]), depth, width
        self.scratch_bytes: int = library().trtar_product_scratch_bytes(*self.extents)
        self.require("weight", weight, matrix.shape)
        self.require("bias", bias, (width,))
        self.require("out", out, self.shape)

    def require(self, name: str, given: Given, shape: Shape, *types: DType) -> None:
        """An array that is given must have that shape, and the type of `x` unless told others."""
        if given:
            wanted = f"of shape {shape}, as `weight` has the shape {self._matrix}"
            _require(name, given, self._device, shape, wanted, types or (self.dtype,))


@cached
def prepare_row_parallel(
    strategy: int,
    tag: int,
    device: str,
    x: Given,
    weight: Given,
    bias: Given,
    residual: Given,
    out: Given,
) -> Prepared:
    product = _Product(device, x, weight, bias, out)
    product.require("residual", residual, product.shape)
    pack, nbytes = packer(RowParallel, product.dtype.code, *product.extents), product.scratch_bytes
    return Prepared(
        lambda comm, at, stream: library().trtar_matmul_all_reduce(
            comm, pack(*at, nbytes), strategy, tag, stream
        ),
        shape=product.shape,
        scratch_bytes=nbytes,
    )


@cached
def prepare_column_parallel(
    norm: int,
    activation: int,
    eps: float,
    weight_offset: float,
    device: str,
    x: Given,
    norm_weight: Given,
    shift: Given,
    weight: Given,
    bias: Given,
    gate: Given,
    gate_bias: Given,
    out: Given,
) -> Prepared:
    product = _Product(device, x, weight, bias, out)
    norm_dtype, (_, depth, width) = Form(norm_weight).dtype, product.extents
    product.require("norm_weight", norm_weight, (depth,), product.dtype, FLOAT32)
    product.require("shift", shift, (depth,), norm_dtype)
    product.require("gate", gate, (width, depth))
    product.require("gate_bias", gate_bias, (width,))
    settings = product.dtype.code, norm, norm_dtype.code, activation, eps, weight_offset
    pack, nbytes = packer(ColumnParallel, *settings, *product.extents), product.scratch_bytes
    return Prepared(
        lambda comm, at, stream: library().trtar_norm_matmul(comm, pack(*at, nbytes), stream),
        shape=product.shape,
        scratch_bytes=nbytes,
    )


def _require(
    name: str, given: Given, device: str, shape: Shape, wanted: str, types: tuple[DType, ...]
) -> None:
    """`wanted` puts `shape` in words."""
    (form := Form(given)).require(name, device, written=name.endswith("out"))
    if form.count != math.prod(shape) or not alike(form.shape, shape):
        raise InvalidArgumentError(f"`{name}` holds {form}, but must be {wanted}")
    _require_type(name, form, types)


def _require_type(name: str, form: Form, allowed: tuple[DType, ...]) -> None:
    # PyTorch's and NumPy's uint8 have different names.
    if all(form.dtype.name.removeprefix("torch.") != it.name for it in allowed):
        wanted = " or ".join(dict.fromkeys(it.name for it in allowed))
        why = ", since `out_scale` is set" if allowed is _FP8_TYPES else ""
        raise InvalidArgumentError(f"`{name}` holds {form}, but must be {wanted}{why}")
