"""Recognises a norm over the last axis, as one operator or as the nodes that exporters write."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from onnx import NodeProto, TensorProto

from .dataflow import Dataflow, NoMatch, require
from .graphs import ONNX_DOMAINS, attribute, is_op
from .plugin_node import ELEMENT_TYPES


@dataclass
class Norm:
    is_layer_norm: bool
    # The last gives the result. A leading cast to float32 is not listed, as others may read it.
    nodes: list[NodeProto] = field(default_factory=list)
    eps: float = 0.0
    weight: str = ""
    weight_offset: float = 0.0
    shift: str = ""

    @property
    def result(self) -> str:
        return self.nodes[-1].output[0]

    def step(self, flow: Dataflow, *op_types: str) -> str:
        """Appends the only reader of the last node, and returns its other input."""
        node, other = flow.follow(self.result, *op_types)
        self.nodes.append(node)
        return other


def match(flow: Dataflow, x: str) -> Norm:
    """The first norm of the tensor. Raises NoMatch if it has none."""
    reasons = []
    for source, first in _first_nodes(flow, x):
        try:
            require(
                source == x or flow.type_of(x) != TensorProto.UNDEFINED,
                f"the type of {x} cannot be inferred, and the norm casts it",
            )
            matcher = _match_operator if _is_operator(first) else _match_decomposed
            return _with_plain_parameters(flow, x, matcher(flow, source, first))
        except NoMatch as reason:
            reasons.append(reason)
    raise reasons[0] if reasons else NoMatch(f"no norm reads {x}")


def _first_nodes(flow: Dataflow, x: str) -> Iterator[tuple[str, NodeProto]]:
    """The nodes with which a norm could begin, each with what it reads: x, or its float32 cast."""
    widened = (it.output[0] for it in flow.readers(x) if _casts_to(it, TensorProto.FLOAT))
    for source in (x, *widened):
        for reader in flow.readers(source):
            if (
                _is_operator(reader)
                or is_op(reader, "ReduceMean")
                or _squares(flow, reader, source)
            ):
                yield source, reader


def _casts_to(node: NodeProto | None, element_type: int) -> bool:
    return node is not None and is_op(node, "Cast") and attribute(node, "to", None) == element_type


def _is_operator(node: NodeProto) -> bool:
    if node.op_type == "SimplifiedLayerNormalization":
        return node.domain in (*ONNX_DOMAINS, "com.microsoft")
    return is_op(node, "RMSNormalization", "LayerNormalization")


def _squares(flow: Dataflow, node: NodeProto, x: str) -> bool:
    """Whether it may: the exponent is checked later, so that a wrong one gets its own reason."""
    operands = flow.operands(node)
    by_power = is_op(node, "Pow") and len(operands) == 2 and operands[0] == x
    return by_power or (is_op(node, "Mul") and operands == [x, x])


def _match_operator(flow: Dataflow, x: str, node: NodeProto) -> Norm:
    is_layer_norm = node.op_type == "LayerNormalization"
    first, *parameters = filter(None, flow.operands(node))
    fits = first == x and 1 <= len(parameters) <= 1 + is_layer_norm
    require(fits, f"the norm's inputs are not {x} and a weight")
    require(not any(node.output[1:]), "the norm has more than one output")
    require(
        attribute(node, "stash_type", TensorProto.FLOAT) in ELEMENT_TYPES,
        "the norm's stash_type is not float32 or narrower",
    )
    _require_last_axis(flow, x, [attribute(node, "axis", -1)])
    weight, shift, *_ = *parameters, ""
    return Norm(is_layer_norm, [node], attribute(node, "epsilon", 1e-5), weight, shift=shift)


def _match_decomposed(flow: Dataflow, x: str, first: NodeProto) -> Norm:
    """Matches x / sqrt(mean(x^2) + eps) * weight. LayerNorm first takes the mean from x."""
    norm = Norm(is_op(first, "ReduceMean"), [first])
    if norm.is_layer_norm:
        x = _match_centering(flow, x, norm)
    if is_op(square := norm.nodes[-1], "Pow"):
        exponent = flow.scalar(square.input[1], "the norm's exponent")
        require(exponent == 2, "the norm's exponent is not 2")
    norm.step(flow, "ReduceMean")
    _require_row_mean(flow, x, norm.nodes[-1])
    norm.eps = flow.scalar(norm.step(flow, "Add"), "the norm's eps")
    norm.step(flow, "Sqrt")
    numerator = norm.step(flow, "Div", "Reciprocal")
    unscaled = f"the norm does not divide {x} by its root mean square"
    require(not numerator or flow.operands(norm.nodes[-1])[0] == numerator, unscaled)
    if numerator != x:
        require(not numerator or flow.scalar(numerator, "the norm's numerator") == 1, unscaled)
        require(norm.step(flow, "Mul") == x, unscaled)
    # A cast has no other input, so after one it takes another step to reach the weight.
    norm.weight = norm.step(flow, "Cast", "Mul") or norm.step(flow, "Mul")
    if norm.is_layer_norm and (last := flow.only_reader(norm.result)) and is_op(last, "Add"):
        addends = [it for it in flow.operands(last) if it != norm.result]
        if addends and flow.is_stored(_before_widening(flow, addends[0])):
            norm.shift = norm.step(flow, "Add")
    return norm


def _match_centering(flow: Dataflow, x: str, norm: Norm) -> str:
    """Goes from the mean to the square of x minus it, and returns that difference."""
    _require_row_mean(flow, x, norm.nodes[0])
    minuend = norm.step(flow, "Sub")
    is_centered = minuend == x == flow.operands(norm.nodes[-1])[0]
    require(is_centered, f"the norm does not take the mean of {x} from it")
    centered, readers = norm.result, flow.readers(norm.result)
    squares = [it for it in readers if _squares(flow, it, centered)]
    is_private = len(readers) == 2 and not flow.is_output(centered)
    require(is_private and len(squares) == 1, f"{centered} is not just squared and divided")
    norm.nodes += squares
    return centered


def _with_plain_parameters(flow: Dataflow, x: str, norm: Norm) -> Norm:
    """Takes in what the plugin does itself: Gemma's 1 + weight, and casts to and from float32."""
    if (sum_node := flow.producer(norm.weight)) and is_op(sum_node, "Add"):
        offset, norm.weight = sorted(flow.operands(sum_node), key=lambda it: not flow.is_scalar(it))
        norm.weight_offset = flow.scalar(offset, "the weight's offset")
    plain = [_before_widening(flow, it) for it in (norm.weight, norm.shift)]
    if not norm.shift or flow.type_of(plain[0]) == flow.type_of(plain[1]):
        norm.weight, norm.shift = plain
    if _casts_to(flow.only_reader(norm.result), flow.type_of(x)):
        norm.step(flow, "Cast")
    return norm


def _before_widening(flow: Dataflow, name: str) -> str:
    cast = flow.producer(name)
    return flow.operands(cast)[0] if cast and _casts_to(cast, TensorProto.FLOAT) else name


def _require_row_mean(flow: Dataflow, x: str, mean: NodeProto) -> None:
    # ReduceMean's axes are an attribute until opset 18, and an input from then on.
    given = [flow.scalar(axis, "the norm's axis") for axis in mean.input[1:] if axis]
    _require_last_axis(flow, x, given or attribute(mean, "axes", []))
    require(attribute(mean, "keepdims", 1) == 1, "the norm's mean does not keep its axis")


def _require_last_axis(flow: Dataflow, x: str, axes: list[float]) -> None:
    last = len(flow.shape_of(x) or ()) - 1
    require(axes in ([-1], [last]), "the norm is not known to be over the last axis alone")
