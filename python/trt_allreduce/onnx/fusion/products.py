"""Recognises a product of a tensor and a stored weight, and lays out weights for the plugins."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.nodes import Unsupported, attribute, constant, is_op, require
from .dataflow import Dataflow

# NumPy transposes a large matrix four times as fast in strips, which stay in the cache.
_STRIP = 64


class Product(NamedTuple):
    """Some columns of x times a weight, plus a bias. `result` is the tensor that holds them."""

    node: ir.Node
    x: ir.Value
    weight: ir.Value
    # Whether the weight is stored as [width, depth], as the plugins take it.
    is_transposed: bool
    depth: int
    columns: range
    dtype: ir.DataType
    bias: ir.Value | None
    result: ir.Value


def is_product(flow: Dataflow, node: ir.Node | None) -> bool:
    """Whether it multiplies by one matrix. Attention's own products have one for each head."""
    operands = flow.operands(node) if node and is_op(node, "MatMul", "Gemm") else []
    return len(operands) >= 2 and len(flow.shape_of(operands[1]) or ()) == 2


def product_of(flow: Dataflow, node: ir.Node) -> Product:
    """Raises Unsupported if no plugin can do the node's work, whatever surrounds it."""
    x, weight, bias, *_ = *flow.operands(node), None
    assert x is not None and weight is not None
    is_transposed = bool(attribute(node, "transB", 0))
    while (it := weight.producer()) and is_op(it, "Transpose"):
        is_transposed ^= list(attribute(it, "perm", [1, 0])) == [1, 0]
        (weight,) = flow.operands(it)
    source = _source_of(flow, weight)
    require(not is_op(source.producer(), "DequantizeLinear"), "its weight is quantised")
    kind = flow.type_of(weight)
    name = kind.numpy().name if kind else "of an unknown type"
    if kind not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        raise Unsupported(f"it is {name}, not float16 or bfloat16")
    is_tied = constant(source) is not None and not _is_only_multiplied(flow, source)
    require(not is_tied, "its weight is tied to another layer, and would be stored twice")
    if (tensor := constant(weight)) is None:
        raise Unsupported("its weight is not a constant")
    depth, width = tensor.shape.numpy()[:: -1 if is_transposed else 1]
    require(depth and width, "its weight is empty")
    is_plain = attribute(node, "alpha", 1) == 1 and not attribute(node, "transA", 0)
    require(is_plain, "it scales or transposes its input")
    if bias is not None:
        is_plain = attribute(node, "beta", 1) == 1 and is_bias(bias, width)
        require(is_plain, "its bias is scaled, or is not a constant vector")
    return Product(node, x, weight, is_transposed, depth, range(width), kind, bias, node.outputs[0])


def _source_of(flow: Dataflow, value: ir.Value) -> ir.Value:
    """The tensor of which a weight is a part, or a copy in another form."""
    while (it := value.producer()) and is_op(it, "Transpose", "Slice", "Reshape", "Cast"):
        value = flow.operands(it)[0]
    return value


def _is_only_multiplied(flow: Dataflow, value: ir.Value) -> bool:
    return not flow.is_output(value) and all(
        _is_only_multiplied(flow, it.outputs[0])
        if is_op(it, "Transpose", "Slice", "Reshape", "Cast")
        else is_op(it, "MatMul", "Gemm")
        for it in flow.readers(value)
    )


def is_bias(value: ir.Value, width: int) -> bool:
    return (tensor := constant(value)) is not None and tensor.shape == [width]


def added_to(flow: Dataflow, value: ir.Value) -> tuple[ir.Node, ir.Value] | None:
    """The Add that is the tensor's only reader, and its other input."""
    try:
        return flow.follow(value, "Add")
    except Unsupported:
        return None


def has_rows_of(flow: Dataflow, value: ir.Value, other: ir.Value) -> bool:
    """Whether two tensors are known to differ in no extent but the last."""
    own, others = flow.shapes.of(value), flow.shapes.of(other)
    return bool(own and others and own[:-1] == others[:-1])


def joined_weights(flow: Dataflow, products: Sequence[Product]) -> ir.Value:
    """A constant with a row for each column of each product. It is made only when it is read."""
    kind, depth = products[0].dtype, products[0].depth
    shape = sum(len(it.columns) for it in products), depth

    def join() -> ir.TensorProtocol:
        joined, start = np.empty(shape, np.uint16), 0
        for it in products:
            whole = _bits_of(it.weight)
            rows = (whole if it.is_transposed else whole.T)[_slice_of(it.columns)]
            for at in range(0, depth, _STRIP):
                joined[start : start + len(rows), at : at + _STRIP] = rows[:, at : at + _STRIP]
            start += len(rows)
        return ir.Tensor(joined.view(kind.numpy()), kind)

    key = tuple((it.weight, it.is_transposed, it.columns) for it in products)
    tensor = ir.LazyTensor(join, kind, ir.Shape(shape))
    return flow.store(products[0].result, "weight", tensor, key)


def joined_biases(flow: Dataflow, products: Sequence[Product]) -> ir.Value | None:
    """None if no product has one. Whisper's keys have none beside queries that do."""
    if not any(it.bias for it in products):
        return None
    parts = [
        _bits_of(it.bias)[_slice_of(it.columns)] if it.bias else np.zeros(len(it.columns), "u2")
        for it in products
    ]
    kind = products[0].dtype
    tensor = ir.Tensor(np.concatenate(parts).view(kind.numpy()), kind)
    return flow.store(products[0].result, "bias", tensor)


def _bits_of(value: ir.Value) -> np.typing.NDArray[np.uint16]:
    tensor = constant(value)
    assert tensor is not None
    return tensor.numpy().view(np.uint16)


def _slice_of(columns: range) -> slice:
    return slice(columns.start, columns.stop, columns.step)
