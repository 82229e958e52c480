"""Makes a row-parallel product, its all-reduce, a bias and a residual one MatMulAllReduce."""

import onnx_ir as ir

from ..graph import plugins
from ..graph.nodes import attribute, is_op, label, require
from .dataflow import Dataflow
from .products import (
    Product,
    added_to,
    has_rows_of,
    is_bias,
    is_product,
    joined_weights,
    product_of,
)

_PLUGIN = "MatMulAllReduce"


def product_before(flow: Dataflow, reduce: ir.Node) -> ir.Node | None:
    """Gemm takes only matrices, so exporters put a Reshape after it."""
    node = next((it.producer() for it in flow.operands(reduce)), None)
    if node and is_op(node, "Reshape"):
        node = flow.operands(node)[0].producer()
    return node if is_product(flow, node) else None


def fuse(
    flow: Dataflow, node: ir.Node, reduce: ir.Node, differing: dict[ir.Value, str]
) -> str | None:
    """Returns why an addition stays behind the new node, if one does. Raises Unsupported."""
    product, term, fields = (
        product_of(flow, node),
        flow.operands(reduce)[0],
        plugins.fields_of(reduce),
    )
    width, old = len(product.columns), [node, reduce]
    strategy = fields.get("strategy", "auto")
    is_known = plugins.strategy_for(_PLUGIN, strategy) == strategy
    require(is_known, f"{_PLUGIN} has no strategy {strategy}")
    require(not fields.get("plan"), "its sum has an execution plan")
    require(not product.bias, "it adds a bias before the sum")
    require(not flow.is_replaced(node), "it is fused with its norm")
    is_private = flow.only_reader(term) is reduce and flow.only_reader(product.result)
    require(is_private, "its result has other readers than the sum")
    x = product.x if term is product.result else _input_like(flow, product, term)

    result, bias, residual, reason = reduce.outputs[0], None, None, None
    if (found := added_to(flow, result)) and is_bias(found[1], width):
        old.append(found[0])
        result, bias = found[0].outputs[0], found[1]
    if found := added_to(flow, result):
        add, addend = found
        # In a two-shot, a rank adds only its part of the residual, and gets the rest from peers.
        if addend in differing:
            reason = "it may differ between ranks"
        elif flow.shapes.may_stretch(result, addend) or flow.shapes.may_stretch(addend, result):
            reason = "it is not known to have the sum's shape, and may be broadcast"
        else:
            old.append(add)
            result, residual = add.outputs[0], addend
    operands = {"x": x, "weight": joined_weights(flow, [product]), "bias": bias}
    fused = plugins.product_node(_PLUGIN, operands | {"residual": residual}, fields, label(node))
    reduce.prepend(fused)
    flow.declare(result, product.dtype, result, width)
    flow.replace(old, {result: fused.outputs[0]})
    return reason


def _input_like(flow: Dataflow, product: Product, term: ir.Value) -> ir.Value:
    """The product's input in such a shape that its result needs no Reshape to become the term."""
    reshape = term.producer()
    assert reshape is not None
    target, allows_zero = flow.operands(reshape)[1], attribute(reshape, "allowzero", 0)
    # A zero in the target may copy the last extent, in which the input differs from the result.
    entries, axes = flow.shapes.integers(target), len(flow.shape_of(product.x) or ())
    copies_no_width = allows_zero or (
        entries is not None and axes and 0 not in entries[axes - 1 : -1]
    )
    keeps_rows = flow.row_length(term) == len(product.columns)
    require(keeps_rows and copies_no_width, "its result is reshaped into other rows")
    if (flatten := product.x.producer()) and is_op(flatten, "Reshape"):
        if has_rows_of(flow, source := flow.operands(flatten)[0], term):
            return source
    start, end, depth = (
        flow.integers(term, role, [it])
        for role, it in (("start", 0), ("end", -1), ("depth", product.depth))
    )
    leading = flow.add(term, "leading", "Slice", target, start, end)
    target = flow.add(term, "target", "Concat", leading, depth, axis=0)
    return flow.add(term, "input", "Reshape", product.x, target, allowzero=allows_zero or None)
