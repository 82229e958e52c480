"""Makes a norm, the products that read it, their biases and their activations NormMatMul nodes."""

import math
from typing import Any

import onnx_ir as ir

from ..._native.library import limits
from ..graph import plugins
from ..graph.nodes import Unsupported, attribute, is_op, label, require
from . import activations
from .dataflow import Dataflow
from .norms import Norm, zero_shift
from .products import (
    Product,
    added_to,
    has_rows_of,
    is_bias,
    is_product,
    joined_biases,
    joined_weights,
    product_of,
)


def readers_of(flow: Dataflow, norm: Norm) -> list[ir.Node]:
    """Gemm takes only matrices, so exporters put a Reshape before it. This looks through that."""
    found = []
    for node in flow.data_readers(norm.result):
        inner = flow.only_reader(node.outputs[0]) if is_op(node, "Reshape") else None
        found.append(inner or node)
    return found


def fuse(flow: Dataflow, x: ir.Value, norm: Norm, fields: dict[str, Any]) -> list[ir.Node]:
    """Fuses all readers of the norm of x, and returns them, or raises Unsupported and fuses none.

    Each activation gets a node, and the products that have none share one. Every node norms x for
    itself. `fields` are those of a collective of the same group.
    """
    readers = readers_of(flow, norm)
    is_private = readers and all(is_product(flow, it) for it in readers)
    require(
        is_private and not flow.is_output(norm.result),
        "its norm's result has other readers than products, as in a post-norm model",
    )
    try:
        products = [product_of(flow, it) for it in readers]
    except Unsupported as reason:
        raise Unsupported(f"its norm has a product that cannot be fused: {reason}") from None
    _require_plain(flow, x, norm, products[0])
    products = [_with_bias(flow, _in_rows_of(flow, norm.result, it)) for it in products]

    shift = norm.shift
    if norm.is_layer_norm and shift is None:
        shift = zero_shift(flow, norm, products[0].depth)
    fields = fields | {"eps": norm.eps, "weight_offset": norm.weight_offset or None}
    fields |= {"norm": "layer" if norm.is_layer_norm else "rms"}

    def add(joined: list[Product], gate: list[Product], activation: str | None) -> ir.Value:
        operands: dict[str, ir.Value | None] = {"x": x, "norm_weight": norm.weight, "shift": shift}
        operands |= {"weight": joined_weights(flow, joined), "bias": joined_biases(flow, joined)}
        if gate:
            operands |= {"gate": joined_weights(flow, gate), "gate_bias": joined_biases(flow, gate)}
        first, own = joined[0].node, fields | {"activation": activation}
        first.prepend(fused := plugins.product_node("NormMatMul", operands, own, label(first)))
        return fused.outputs[0]

    plain = {it.node: it for it in products}
    for activation, gate, up in _activations_of(flow, products):
        result = add([up or gate], [gate] if up else [], activation.name)
        flow.declare(activation.result, gate.dtype, x, len(gate.columns))
        flow.replace([], {activation.result: result})
        flow.move_shape_readers(activation.inner, result)
        plain = {node: it for node, it in plain.items() if node not in (gate.node, up and up.node)}
    if joined := list(plain.values()):
        _split(flow, add(joined, [], None), x, joined)
    flow.move_shape_readers([norm.result], x)
    flow.replace([*norm.nodes, *readers], {})
    return readers


def _require_plain(flow: Dataflow, x: ir.Value, norm: Norm, product: Product) -> None:
    fits = 0 <= norm.eps < math.inf and math.isfinite(norm.weight_offset)
    require(fits, "its norm's eps or its weight's offset is out of range")
    require(flow.type_of(x) == product.dtype, "its norm's input is of another type")
    parameters = [it for it in (norm.weight, norm.shift) if it is not None]
    fits = all(flow.shape_of(it) == [product.depth] for it in parameters)
    fits = fits and flow.row_length(x) == product.depth
    require(fits, "its norm's weight or shift is not a vector as long as a row")
    most = limits().hidden
    require(product.depth <= most, f"its norm's rows are longer than {most}")
    fits = set(map(flow.type_of, parameters)) in ({product.dtype}, {ir.DataType.FLOAT})
    require(fits, "its norm's weight and shift are not both of its own type, or both float32")


def _in_rows_of(flow: Dataflow, normed: ir.Value, product: Product) -> Product:
    """Takes in a Reshape before the product, and the one after it that restores the rows."""
    if product.x is normed:
        return product
    reshape = flow.only_reader(product.result)
    restored = reshape.outputs[0] if reshape and is_op(reshape, "Reshape") else product.result
    fits = flow.row_length(normed) == product.depth and has_rows_of(flow, restored, normed)
    require(fits, "a Reshape after its norm is not known to be undone after it")
    return product._replace(result=restored)


def _with_bias(flow: Dataflow, product: Product) -> Product:
    found = None if product.bias else added_to(flow, product.result)
    if found and is_bias(found[1], len(product.columns)):
        return product._replace(bias=found[1], result=found[0].outputs[0])
    return product


def _activations_of(
    flow: Dataflow, products: list[Product]
) -> list[tuple[activations.Activation, Product, Product | None]]:
    """Each with the product that it is applied to, and the one that it gates if there is one."""
    found = []
    for parts in products, *(_halves_of(flow, it) for it in products):
        by_result = {it.result: it for it in parts}
        for it in activations.find(flow, list(by_result), products[0].dtype):
            # The other half would lose its product.
            if it.up or parts is products:
                found.append((it, by_result[it.gate], by_result[it.up] if it.up else None))
    return found


def _halves_of(flow: Dataflow, product: Product) -> list[Product]:
    """The two parts into which a result is cut, as that of Phi-3's one weight for gate and up."""
    axes, halves = ([-1], [len(flow.shape_of(product.result) or ()) - 1]), []
    for node in flow.readers(product.result):
        if is_op(node, "Split") and [attribute(node, "axis", 0)] in axes:
            middle = flow.row_length(node.outputs[0]) or 0
            cuts = [slice(middle), slice(middle, None)]
        elif is_op(node, "Slice") and flow.shapes.given(node, "axes", 3) in axes:
            starts, ends = flow.shapes.given(node, "starts", 1), flow.shapes.given(node, "ends", 2)
            steps = flow.shapes.given(node, "steps", 4, [1])
            is_known = starts and ends and steps and steps[0] > 0
            cuts = [slice(starts[0], ends[0], steps[0])] if is_known else []
        else:
            return []
        if len(cuts) != len(node.outputs):
            return []
        for cut, result in zip(cuts, node.outputs, strict=True):
            halves.append(product._replace(columns=product.columns[cut], result=result))
    fits = len(halves) == 2 and all(it.columns for it in halves)
    return halves if fits and not flow.is_output(product.result) else []


def _split(flow: Dataflow, joined: ir.Value, x: ir.Value, products: list[Product]) -> None:
    """Gives the readers of each product its columns of the joined result."""
    parts, widths, first = [joined], [len(it.columns) for it in products], products[0]
    if len(products) > 1:
        joined.name = flow.name_for(first.result, "joined")
        flow.declare(joined, first.dtype, x, sum(widths))
        # The widths are an attribute until opset 13, and an input from then on.
        is_new = flow.shapes.opset >= 13
        inputs = [joined, flow.integers(first.result, "widths", widths)] if is_new else [joined]
        attributes: dict[str, Any] = {"axis": -1, "split": None if is_new else widths}
        name = flow.name_for(first.result, "Split")
        split = ir.node("Split", inputs, attributes, num_outputs=len(widths), name=name)
        first.node.prepend(split)
        parts = list(split.outputs)
    for product, part, width in zip(products, parts, widths, strict=True):
        flow.declare(product.result, product.dtype, x, width)
        flow.replace([], {product.result: part})
