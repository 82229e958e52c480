"""Checks the arrays of a fused norm or a product. The checks are cached, as those of calls.py."""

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
from .._native.library import library
from .calls import cached
from .shapes import Shape, alike

# CuPy and NumPy have no FP8 of their own.
_FP8_TYPES = FP8, element_type("uint8")
Given = Metadata | None


@cached
def check_norm(
    device: str,
    has_shift: bool,
    has_scale: bool,
    x: Given,
    residual: Given,
    bias: Given,
    weight: Given,
    shift: Given,
    out: Given,
    residual_out: Given,
) -> tuple[int, int, int, int]:
    """The codes of the input's and the weight's types, the rows, and the elements in a row.

    An output that is None is written in place.
    """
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
    if has_shift:
        _require("shift", shift, device, *row, (scale.dtype,))
    if bias:
        _require("bias", bias, device, *row, own)
    _require("out", out or x, device, *whole, _FP8_TYPES if has_scale else own)
    _require("residual_out", residual_out or residual, device, *whole, own)
    return source.dtype.code, scale.dtype.code, source.count // max(hidden, 1), hidden


class Product:
    """`x`, of shape [..., depth], times the transpose of `weight`, of shape [width, depth]."""

    def __init__(self, device: str, x: Given, weight: Given, bias: Given, out: Given) -> None:
        source, matrix = Form(x), Form(weight)
        source.require("x", device, written=False)
        _require_type("x", source, (FLOAT16, BFLOAT16))
        if len(matrix.shape) != 2 or source.shape[-1:] != matrix.shape[1:]:
            raise InvalidArgumentError(
                f"`x` has the shape {source.shape} and `weight` {matrix.shape}, but they must be "
                "(..., depth) and (width, depth)"
            )
        self.dtype, self._device, self._matrix = source.dtype, device, matrix.shape
        width, depth = matrix.shape
        self.shape = *source.shape[:-1], width
        self.extents = math.prod(source.shape[:-1]), depth, width
        self.scratch_bytes: int = library().trtar_product_scratch_bytes(*self.extents)
        self.norm_dtype = self.dtype
        self.require("weight", weight, matrix.shape)
        self.require("bias", bias, (width,))
        self.require("out", out, self.shape)

    def require(self, name: str, given: Given, shape: Shape, *types: DType) -> None:
        """An array that is given must have that shape, and the type of `x` unless told others."""
        if given:
            wanted = f"of shape {shape}, as `weight` has the shape {self._matrix}"
            _require(name, given, self._device, shape, wanted, types or (self.dtype,))


@cached
def check_row_parallel(
    device: str, x: Given, weight: Given, bias: Given, residual: Given, out: Given
) -> Product:
    product = Product(device, x, weight, bias, out)
    product.require("residual", residual, product.shape)
    return product


@cached
def check_column_parallel(
    device: str,
    x: Given,
    norm_weight: Given,
    shift: Given,
    weight: Given,
    bias: Given,
    gate: Given,
    gate_bias: Given,
    out: Given,
) -> Product:
    product = Product(device, x, weight, bias, out)
    product.norm_dtype, (_, depth, width) = Form(norm_weight).dtype, product.extents
    product.require("norm_weight", norm_weight, (depth,), product.dtype, FLOAT32)
    product.require("shift", shift, (depth,), product.norm_dtype)
    product.require("gate", gate, (width, depth))
    product.require("gate_bias", gate_bias, (width,))
    return product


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
