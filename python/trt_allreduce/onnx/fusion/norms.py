"""Recognises a norm over the last axis, as one operator or as the nodes that exporters write."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.nodes import Unsupported, attribute, constant, is_op, require, scalar, stored
from ..graph.plugins import ELEMENT_TYPES
from .dataflow import Dataflow, number


@dataclass
class Norm:
    is_layer_norm: bool
    # The last gives the result. A leading cast to float32 is not listed, as others may read it.
    nodes: list[ir.Node]
    eps: float = 0.0
    weight: Any = None
    shift: Any = None
    weight_offset: float = 0.0

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def step(self, flow: Dataflow, *op_types: str) -> Any:
        """Appends the only reader of the last node, and returns its other input if it has one."""
        node, other = flow.follow(self.result, *op_types)
        self.nodes.append(node)
        return other


def match(flow: Dataflow, x: ir.Value) -> Norm:
    """The first norm of the tensor. Raises Unsupported if it has none."""
    reasons = []
    widened = [it.outputs[0] for it in flow.readers(x) if _casts_to(it, ir.DataType.FLOAT)]
    for source, first in ((it, node) for it in (x, *widened) for node in flow.readers(it)):
        try:
            if _may_start(flow, first, source):
                return _match_from(flow, x, source, first)
        except Unsupported as reason:
            reasons.append(reason)
    raise reasons[0] if reasons else Unsupported(f"no norm reads {x.name}")


def find_all(flow: Dataflow, nodes: list[ir.Node]) -> Iterator[tuple[ir.Value, Norm]]:
    """The norms among sorted nodes, each after the tensor that it reads."""
    # The end of a LayerNorm looks like an RMSNorm.
    seen: set[ir.Node] = set()
    for first in (it for it in nodes if any(it.inputs) and it not in seen):
        if _may_start(flow, first, source := flow.operands(first)[0]):
            with suppress(Unsupported):
                norm = _match_from(flow, x := _before_widening(flow, source), source, first)
                seen.update(norm.nodes)
                yield x, norm


def zero_shift(flow: Dataflow, norm: Norm, length: int) -> ir.Value:
    """The plugins' LayerNorm always has a shift."""
    zeros = np.zeros(length, (flow.type_of(norm.weight) or ir.DataType.FLOAT).numpy())
    return flow.add(norm.result, "shift", "Constant", value=ir.tensor(zeros))


def _may_start(flow: Dataflow, node: ir.Node, x: ir.Value) -> bool:
    return _is_operator(node) or is_op(node, "ReduceMean") or _squares(flow, node, x)


def _match_from(flow: Dataflow, x: ir.Value, source: ir.Value, first: ir.Node) -> Norm:
    """`source`, which the first node reads, is x or its cast to float32."""
    require(not flow.is_replaced(first), "its norm is fused with the next product")
    untyped = f"the type of {x.name} cannot be inferred, and the norm casts it"
    require(source is x or flow.type_of(x), untyped)
    matcher = _match_operator if _is_operator(first) else _match_decomposed
    return _with_plain_parameters(flow, x, matcher(flow, source, first))


def _casts_to(node: ir.Node | None, element_type: ir.DataType | None) -> bool:
    return node is not None and is_op(node, "Cast") and attribute(node, "to") == element_type


def _is_operator(node: ir.Node) -> bool:
    if node.op_type == "SimplifiedLayerNormalization":
        return node.domain in ("", "com.microsoft")
    return is_op(node, "RMSNormalization", "LayerNormalization")


def _squares(flow: Dataflow, node: ir.Node, x: ir.Value) -> bool:
    """Whether it may: the exponent is checked later, so that a wrong one gets its own reason."""
    operands = flow.operands(node)
    by_power = is_op(node, "Pow") and len(operands) == 2 and operands[0] == x
    return by_power or (is_op(node, "Mul") and operands == [x, x])


def _match_operator(flow: Dataflow, x: ir.Value, node: ir.Node) -> Norm:
    is_layer_norm = node.op_type == "LayerNormalization"
    first, *parameters = flow.operands(node)
    fits = first == x and 1 <= len(parameters) <= 1 + is_layer_norm
    require(fits, f"the norm's inputs are not {x.name} and a weight")
    require(not any(it.name for it in node.outputs[1:]), "the norm has more than one output")
    stash_type = attribute(node, "stash_type", ir.DataType.FLOAT)
    require(stash_type in ELEMENT_TYPES, "the norm's stash_type is not float32 or narrower")
    _require_last_axis(flow, x, [attribute(node, "axis", -1)])
    weight, shift, *_ = *parameters, None
    return Norm(is_layer_norm, [node], attribute(node, "epsilon", 1e-5), weight, shift)


def _match_decomposed(flow: Dataflow, x: ir.Value, first: ir.Node) -> Norm:
    """Matches x / sqrt(mean(x^2) + eps) * weight. LayerNorm first takes the mean from x."""
    norm = Norm(is_op(first, "ReduceMean"), [first])
    if norm.is_layer_norm:
        x = _match_centering(flow, x, norm)
    if is_op(square := norm.nodes[-1], "Pow"):
        exponent = number(flow.operands(square)[1], "the norm's exponent")
        require(exponent == 2, "the norm's exponent is not 2")
    norm.step(flow, "ReduceMean")
    _require_row_mean(flow, x, norm.nodes[-1])
    norm.eps = number(norm.step(flow, "Add"), "the norm's eps")
    norm.step(flow, "Sqrt")
    numerator = norm.step(flow, "Div", "Reciprocal")
    unscaled = f"the norm does not divide {x.name} by its root mean square"
    require(not numerator or flow.operands(norm.nodes[-1])[0] == numerator, unscaled)
    if numerator != x:
        require(not numerator or number(numerator, "the norm's numerator") == 1, unscaled)
        require(norm.step(flow, "Mul") == x, unscaled)
    # A cast has no other input, so after one it takes another step to reach the weight.
    norm.weight = norm.step(flow, "Cast", "Mul") or norm.step(flow, "Mul")
    if norm.is_layer_norm and (last := flow.only_reader(norm.result)) and is_op(last, "Add"):
        addends = [it for it in flow.operands(last) if it != norm.result]
        if addends and stored(_before_widening(flow, addends[0])) is not None:
            norm.shift = norm.step(flow, "Add")
    return norm


def _match_centering(flow: Dataflow, x: ir.Value, norm: Norm) -> ir.Value:
    """Goes from the mean to the square of x minus it, and returns that difference."""
    _require_row_mean(flow, x, norm.nodes[0])
    minuend = norm.step(flow, "Sub")
    is_centered = minuend == x == flow.operands(norm.nodes[-1])[0]
    require(is_centered, f"the norm does not take the mean of {x.name} from it")
    centered, readers = norm.result, flow.readers(norm.result)
    squares = [it for it in readers if _squares(flow, it, centered)]
    is_private = len(readers) == 2 and not flow.is_output(centered)
    require(is_private and len(squares) == 1, f"{centered.name} is not just squared and divided")
    norm.nodes += squares
    return centered


def _with_plain_parameters(flow: Dataflow, x: ir.Value, norm: Norm) -> Norm:
    """Takes in what the plugin does itself: Gemma's 1 + weight, and casts to and from float32."""
    if (added := norm.weight.producer()) and is_op(added, "Add"):
        addends = flow.operands(added)
        offset, norm.weight = sorted(addends, key=lambda it: scalar(stored(it)) is None)
        norm.weight_offset = number(offset, "the weight's offset")
    plain = [_before_widening(flow, it) for it in (norm.weight, norm.shift)]
    if not norm.shift or flow.type_of(plain[0]) == flow.type_of(plain[1]):
        norm.weight, norm.shift = plain
    if _casts_to(flow.only_reader(norm.result), flow.type_of(x)):
        norm.step(flow, "Cast")
    return norm


def _before_widening(flow: Dataflow, value: Any) -> Any:
    cast = value and value.producer()
    return flow.operands(cast)[0] if _casts_to(cast, ir.DataType.FLOAT) else value


def _require_row_mean(flow: Dataflow, x: ir.Value, mean: ir.Node) -> None:
    # ReduceMean's axes are an attribute until opset 18, and an input from then on.
    given = [number(axis, "the norm's axis") for axis in flow.operands(mean)[1:]]
    _require_last_axis(flow, x, given or list(attribute(mean, "axes", [])))
    require(attribute(mean, "keepdims", 1) == 1, "the norm's mean does not keep its axis")


def _require_last_axis(flow: Dataflow, x: ir.Value, axes: list[float]) -> None:
    last = len(flow.shape_of(x) or ()) - 1
    require(axes in ([-1], [last]), "the norm is not known to be over the last axis alone")


def quantisers_of(flow: Dataflow, x: ir.Value) -> tuple[list[ir.Node], float | None]:
    """The readers of a norm's result and their scale, if the fused norm can do their work.

    There may be several, since a quantiser gives each of the query, key and value products its own.
    """
    readers = flow.readers(x)
    scales = {_scale_of(flow, x, reader) for reader in readers}
    if len(scales) == 1 and (scale := scales.pop()) and not flow.is_output(x):
        return readers, scale
    return [], None


def _scale_of(flow: Dataflow, x: ir.Value, node: ir.Node) -> float | None:
    """None unless the node quantises x as the plugin does: to saturated, symmetric E4M3."""
    source, scale, zero, *_ = *flow.operands(node), None, None, None
    if not is_op(node, "QuantizeLinear") or source is not x or attribute(node, "saturate", 1) != 1:
        return None
    element_type = flow.type_of(zero) if zero else attribute(node, "output_dtype")
    if element_type != ir.DataType.FLOAT8E4M3FN or (zero and scalar(constant(zero)) != 0):
        return None
    return value if 0 < (value := scalar(constant(scale)) or 0) < math.inf else None
