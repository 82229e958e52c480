"""Recognises RMSNorm over the last axis, as one operator or as the nodes that exporters write."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from .dataflow import Dataflow, NoMatch, require
from .graphs import ONNX_DOMAINS, attribute, is_op
from .plugin_node import ELEMENT_TYPES


class RmsNorm(NamedTuple):
    # The last gives the result. A leading cast to float32 is not listed, as others may read it.
    nodes: list[NodeProto]
    weight: str
    eps: float


def match(flow: Dataflow, x: str) -> RmsNorm:
    """The first RMSNorm of the tensor. Raises NoMatch if it has none."""
    reasons = []
    for first in _first_nodes(flow, x):
        try:
            if _is_operator(first):
                return _match_operator(flow, x, first)
            return _match_decomposed(flow, x, first)
        except NoMatch as reason:
            reasons.append(reason)
    raise reasons[0] if reasons else NoMatch(f"no RMSNorm reads {x}")


def _first_nodes(flow: Dataflow, x: str) -> Iterator[NodeProto]:
    """The nodes with which a norm of x could begin."""
    for reader in flow.readers(x):
        if _is_operator(reader) or _may_square(flow, reader, x):
            yield reader
        elif is_op(reader, "Cast") and attribute(reader, "to", None) == TensorProto.FLOAT:
            widened = reader.output[0]
            yield from (it for it in flow.readers(widened) if _may_square(flow, it, widened))


def _is_operator(node: NodeProto) -> bool:
    if node.op_type == "SimplifiedLayerNormalization":
        return node.domain in (*ONNX_DOMAINS, "com.microsoft")
    return is_op(node, "RMSNormalization")


def _may_square(flow: Dataflow, node: NodeProto, x: str) -> bool:
    operands = flow.operands(node)
    by_power = is_op(node, "Pow") and len(operands) == 2 and operands[0] == x
    return by_power or (is_op(node, "Mul") and operands == [x, x])


def _match_operator(flow: Dataflow, x: str, node: NodeProto) -> RmsNorm:
    operands = flow.operands(node)
    require(len(operands) == 2 and operands[0] == x, f"the norm's inputs are not {x} and a weight")
    require(len(node.output) == 1, "the norm has more than one output")
    require(
        attribute(node, "stash_type", TensorProto.FLOAT) in ELEMENT_TYPES,
        "the norm's stash_type is not float32 or narrower",
    )
    _require_last_axis(flow, x, [attribute(node, "axis", -1)])
    return RmsNorm([node], operands[1], attribute(node, "epsilon", 1e-5))


def _match_decomposed(flow: Dataflow, residual: str, square: NodeProto) -> RmsNorm:
    """Matches x / sqrt(mean(x^2) + eps) * weight, where x is the residual or its float32 cast."""
    x, exponent = flow.operands(square)
    require(
        x == residual or flow.type_of(residual) != TensorProto.UNDEFINED,
        f"the type of {residual} cannot be inferred, and the norm casts it",
    )
    if is_op(square, "Pow"):
        require(flow.scalar(exponent, "the norm's exponent") == 2, "the norm's exponent is not 2")
    nodes = [square]

    def step(*op_types: str) -> str:
        """Appends the only reader of the last node, and returns its other input."""
        node, other = flow.follow(nodes[-1].output[0], *op_types)
        nodes.append(node)
        return other

    # ReduceMean's axes are an attribute until opset 18, and an input from then on.
    axis = step("ReduceMean")
    axes = [flow.scalar(axis, "the norm's axis")] if axis else attribute(nodes[-1], "axes", [])
    _require_last_axis(flow, x, axes)
    require(attribute(nodes[-1], "keepdims", 1) == 1, "the norm's mean does not keep its axis")
    eps = flow.scalar(step("Add"), "the norm's eps")
    step("Sqrt")
    numerator = step("Div", "Reciprocal")
    unscaled = f"the norm does not divide {x} by its root mean square"
    require(not numerator or flow.operands(nodes[-1])[0] == numerator, unscaled)
    if numerator != x:
        require(not numerator or flow.scalar(numerator, "the norm's numerator") == 1, unscaled)
        require(step("Mul") == x, unscaled)
    # A cast has no other input, so after one it takes another step to reach the weight.
    weight = step("Cast", "Mul") or step("Mul")
    return RmsNorm(nodes, weight, eps)


def _require_last_axis(flow: Dataflow, x: str, axes: list[float]) -> None:
    last = len(flow.shape_of(x) or ()) - 1
    require(axes in ([-1], [last]), "the norm is not known to be over the last axis alone")
