"""Q/DQ in the types and forms that ONNX Runtime lacks, which include those of TensorRT's domain."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ..graph.nodes import attribute, blocks_of

Array = Any
_FP8, _FP4 = ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT4E2M1
# Each with the type that it gives if the node names none.
_QUANTISERS = {
    "QuantizeLinear": ir.DataType.UINT8,
    "TRT_FP8QuantizeLinear": _FP8,
    "TRT_INT4QuantizeLinear": ir.DataType.INT4,
    "TRT_MXFP8QuantizeLinear": _FP8,
}
# MXFP8 stores a scale as its exponent of two, plus this.
_EXPONENT_BIAS = 127


def run(node: ir.Node, inputs: list[Array], smooth: bool) -> list[Array]:
    """The node's outputs. `smooth` is as for `quantised`."""
    x, scale, zero, *_ = *inputs, None, None
    wide, given = x.astype(np.float32), attribute(node, "output_dtype")
    if node.op_type == "TRT_FP4DynamicQuantize":
        return _in_blocks_of_fp4(node, wide, scale, smooth)
    if node.op_type == "TRT_MXFP8DynamicQuantize":
        return _in_blocks_of_fp8(node, wide, smooth)
    factor = _spread(node, _from_exponents(scale) if scale.dtype == np.uint8 else scale, x.shape)
    origin = None if zero is None else _spread(node, zero, x.shape)
    if default := _QUANTISERS.get(node.op_type):
        dtype = ir.DataType(given or default) if zero is None else _type_of(zero)
        saturates = bool(attribute(node, "saturate", 1))
        return [quantised(wide / factor, dtype, smooth, origin, saturates)]
    if node.op_type == "DequantizeLinear" and node.domain and _type_of(x).is_floating_point():
        # Here ModelOpt leaves the weight as it was, and rounds it to INT4 in a later step.
        wide = quantised(wide / factor, ir.DataType.INT4, False).astype(np.float32)
    if origin is not None:
        wide -= origin
    wide *= factor
    dtype = ir.DataType(given or _type_of(scale))
    return [wide.astype(dtype.numpy()) if dtype.bitwidth == 16 and not smooth else wide]


def quantised(
    x: Array, dtype: ir.DataType, smooth: bool, zero: Array = None, saturates: bool = True
) -> Array:
    """`x`, which has been divided by its scale, in the narrow type.

    With `smooth` it is clipped but not rounded, and stays in float32. Rounding would turn two runs'
    last bit into a whole step, and no tolerance could then tell that from a fault. A small fixed
    offset takes its place, so that the result still depends on the scale.
    """
    is_float = dtype.is_floating_point()
    limits: Any = (ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(dtype.numpy())
    least, most = float(limits.min), float(limits.max)
    x = x if smooth or is_float else np.rint(x)
    x = x if zero is None else x + zero
    x = np.clip(x, least, most) if saturates or not is_float else x
    offset = np.float32(min(most / 512, 0.25))
    return np.asarray(x + offset, np.float32) if smooth else np.asarray(x).astype(dtype.numpy())


def _in_blocks_of_fp4(node: ir.Node, x: Array, scale: Array, smooth: bool) -> list[Array]:
    """NVFP4's activations. Each block's own scale is quantised to FP8 by the given one."""
    scales = quantised(_largest_of_blocks(node, x) / (6 * scale.astype(np.float32)), _FP8, smooth)
    factor = _spread(node, scales, x.shape) * scale.astype(np.float32)
    return [quantised(np.where(factor > 0, x / factor, 0), _FP4, smooth), scales]


def _in_blocks_of_fp8(node: ir.Node, x: Array, smooth: bool) -> list[Array]:
    """MXFP8's activations. A block's scale is rounded up to a power of two, unless `smooth`."""
    stored = scales = _largest_of_blocks(node, x) / np.float32(448)
    if not smooth:
        stored = np.clip(np.ceil(np.log2(scales)) + _EXPONENT_BIAS, 0, 254).astype(np.uint8)
        scales = _from_exponents(stored)
    factor = _spread(node, scales, x.shape)
    return [quantised(np.where(factor > 0, x / factor, 0), _FP8, smooth), stored]


def _largest_of_blocks(node: ir.Node, x: Array) -> Array:
    axis, size = blocks_of(node)
    return np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], size), axis)


def _from_exponents(stored: Array) -> Array:
    return np.ldexp(np.float32(1), stored.astype(np.int32) - _EXPONENT_BIAS)


def _spread(node: ir.Node, parameter: Array, shape: tuple[int, ...]) -> Array:
    """A scale or a zero point, so that it broadcasts with the data."""
    wide, block = parameter.astype(np.float32), blocks_of(node)[1]
    if wide.size == 1:
        return wide.reshape(())
    if wide.ndim == 1 and not block:
        # TensorRT's own operators have another default than ONNX's.
        axis = attribute(node, "axis", 0 if node.domain else 1) % len(shape)
        return wide.reshape(-1, *[1] * (len(shape) - axis - 1))
    # TensorRT finds the blocked axis by the shapes, and ModelOpt's attribute may name another.
    for axis, (own, extent) in enumerate(zip(wide.shape, shape, strict=True)):
        if own not in (1, extent):
            wide = wide.take(np.arange(extent) // (block or extent // own), axis)
    return wide


def _type_of(array: Array) -> ir.DataType:
    return ir.DataType.from_numpy(array.dtype)
