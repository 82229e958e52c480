"""What a rule is given, and how it is registered."""

from collections.abc import Callable

import onnx_ir as ir

from ..graph.nodes import Unsupported, operator_of, require
from ..graph.shapes import Shape, Shapes
from .placements import Selection
from .stops import NO_RULE, Stopped


class Operation:
    """A node, with the part that is wanted of its output."""

    def __init__(self, node: ir.Node, want: Selection, shapes: Shapes) -> None:
        self.node, self.want, self.shapes = node, want, shapes

    def shape(self, index: int) -> Shape:
        return known_shape(self.node.inputs[index], self.shapes)

    @property
    def result(self) -> Shape:
        return known_shape(self.node.outputs[0], self.shapes)

    def axis(self, default: int, of: Shape) -> int:
        return self.node.attributes.get_int("axis", default) % len(of)

    def axes(self, index: int, of: Shape, default: range | None = None) -> list[int]:
        axes = self.shapes.given(self.node, "axes", index, default)
        require(axes is not None, "its axes are not constant")
        return [axis % len(of) for axis in axes]

    def broadcast(self, index: int, want: Selection | None = None) -> Selection:
        """The part of an input that is broadcast to the output."""
        if self.node.inputs[index] is None:
            return {}
        shape, selection = self.shape(index), {}
        for axis, mask in (self.want if want is None else want).items():
            own = axis + len(shape) - len(self.result)
            if own >= 0 and shape[own] != 1:
                # A dynamic extent could be 1 in one run and the output's in another.
                is_proven = shape[own] == self.result[axis] and (shape[own] / len(mask)).is_integer
                doubt = f"its input {index} may or may not be broadcast on the split axis"
                require(is_proven, doubt)
                selection[own] = mask
        return selection

    def keep_apart(self, axes: range | list[int], verb: str) -> None:
        require(not self.want.keys() & set(axes), f"it {verb} the axis that would be split")


def known_shape(value: ir.Value | None, shapes: Shapes) -> Shape:
    """If it is unknown, this blames the first node on the way here whose result's shape is."""
    if (shape := shapes.of(value)) is not None:
        return shape
    node = None
    while value is not None and (producer := value.producer()):
        node = producer
        value = next((it for it in node.inputs if it and shapes.of(it) is None), None)
    if node is None or value is not None:
        raise Unsupported("the model states no shape for one of the inputs that it depends on")
    is_custom = node.domain and operator_of(node) not in RULES
    raise Stopped(node, NO_RULE if is_custom else "the shape of its result cannot be inferred")


# A rule returns a selection for each input, in order. Inputs beyond its list are needed whole.
Rule = Callable[[Operation], list[Selection]]
RULES: dict[str, Rule] = {}


def rule(operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), function))
        return function

    return register
