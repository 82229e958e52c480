"""A view of a main graph for matching patterns in it, and for replacing the matches."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.nodes import Unsupported, constant, is_op, nested, require, scalar, stored, take_over
from ..graph.plugins import NAMESPACE
from ..graph.shapes import Shapes


class Dataflow:
    """It shows a sorted graph as it was given: replacements take effect only at `commit`.

    Exporters leave Identity nodes, casts to a tensor's own type and divisions by 1 anywhere. Their
    outputs are aliases of their inputs, and every query looks through them.
    """

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self.shapes, self.type_of = shapes, shapes.type_of
        self._graph, self._nodes = graph, list(graph)
        # A node in a subgraph has the place of the main graph's node that holds it.
        self._places = {it: at for at, node in enumerate(graph) for it in (node, *nested(node))}
        self._origins: dict[ir.Value, ir.Value] = {}
        self._aliases: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._row_lengths: dict[ir.Value, int | None] = {}
        self._replaced: set[ir.Node] = set()
        self._successors: dict[ir.Value, ir.Value] = {}
        self._stored: dict[Hashable, ir.Value] = {}
        for node in (it for it in graph if it.outputs and any(it.inputs)):
            operands, result = self.operands(node), node.outputs[0]
            self._row_lengths[result] = self._result_row_length(node, operands)
            if self._changes_nothing(node, operands):
                self._origins[result] = operands[0]
                self._aliases[operands[0]].append(result)

    def _changes_nothing(self, node: ir.Node, operands: list[ir.Value]) -> bool:
        if is_op(node, "Cast", "CastLike") and (kind := self.type_of(node.outputs[0])):
            return kind == self.type_of(node.inputs[0])
        if is_op(node, "Div"):
            return scalar(constant(operands[-1])) == 1
        return is_op(node, "Identity")

    def _result_row_length(self, node: ir.Node, operands: list[ir.Value]) -> int | None:
        """Inference loses all of a shape after a custom operator. These nodes give its end back."""
        if is_op(node, "MatMul") and len(self.shape_of(operands[-1]) or ()) >= 2:
            return self.row_length(operands[-1])
        if is_op(node, "Identity", "Cast", "Add", "Sub", "Mul", "Div"):
            return next((it for it in map(self.row_length, operands) if it and it > 1), None)
        return None

    def operands(self, node: ir.Node) -> list[ir.Value]:
        """The inputs that are given. For an alias, it is the tensor that the alias stands for."""
        return [self._origins.get(it, it) for it in node.inputs if it is not None]

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """In the graph's order. A node whose subgraph reads the tensor counts as a reader."""
        uses = (use for it in (value, *self._aliases[value]) for use in it.uses())
        reading = (node for node, at in uses if at or self._origins.keys().isdisjoint(node.outputs))
        places = {self._places[node] for node in reading if node in self._places}
        return [self._nodes[place] for place in sorted(places)]

    def data_readers(self, value: ir.Value) -> list[ir.Node]:
        """The readers that need more of the tensor than its shape."""
        return [it for it in self.readers(value) if not is_op(it, "Shape")]

    def is_output(self, value: ir.Value) -> bool:
        return any(it.is_graph_output() for it in (value, *self._aliases[value]))

    def only_reader(self, value: ir.Value) -> ir.Node | None:
        """None if the tensor has several, or is an output of the model."""
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and not self.is_output(value) else None

    def follow(self, value: ir.Value, *op_types: str) -> tuple[ir.Node, Any]:
        """The tensor's only reader, which must be of such a type, and its other input if any."""
        name, readers = value.name, self.readers(value)
        require(not self.is_output(value), f"{name} is an output of the model")
        require(len(readers) == 1, f"{name} has {len(readers)} readers, not one")
        (node,) = readers
        found = f"{node.domain}.{node.op_type}".lstrip(".")
        require(is_op(node, *op_types), f"{name} is read by {found}, not {' or '.join(op_types)}")
        require(node not in self._replaced, f"the reader of {name} is fused with another sum")
        operands = self.operands(node)
        require(operands.count(value) == 1, f"{node.op_type} reads {name} twice")
        return node, next((other for other in operands if other is not value), None)

    def shape_of(self, value: ir.Value) -> list[int | None] | None:
        """None stands for an extent, or a whole shape, that is not fixed or cannot be inferred."""
        shape = self.shapes.of(value)
        return None if shape is None else [int(it) if it.is_Integer else None for it in shape]

    def row_length(self, value: ir.Value) -> int | None:
        """The extent of the last axis, if it is known to be fixed."""
        for shape in self.shape_of(value), value.shape:
            if shape and isinstance(shape[-1], int) and shape[-1] > 0:
                return shape[-1]
        return self._row_lengths.get(value)

    @staticmethod
    def name_for(owner: ir.Value, role: str) -> str:
        """The name of a new tensor or node that helps to compute an old tensor."""
        return f"{NAMESPACE}/{owner.name}/{role}"

    def add(
        self, owner: ir.Value, role: str, op_type: str, *inputs: ir.Value, **attributes: Any
    ) -> ir.Value:
        """Inserts a node before the owner's, and returns its output."""
        output, place = ir.val(self.name_for(owner, role)), owner.producer()
        assert place is not None
        place.prepend(ir.node(op_type, inputs, attributes, outputs=[output], name=""))
        return output

    def store(
        self, owner: ir.Value, role: str, tensor: ir.TensorProtocol, key: Hashable = None
    ) -> ir.Value:
        """A new initializer, or the earlier one of that key, since layers may share a weight."""
        name = self.name_for(owner, role)
        if (key := key or name) not in self._stored:
            self._stored[key] = ir.val(name, const_value=tensor)
            self._graph.register_initializer(self._stored[key])
        return self._stored[key]

    def integers(self, owner: ir.Value, role: str, values: list[int]) -> ir.Value:
        return self.store(owner, role, ir.tensor(np.array(values, np.int64)))

    def declare(self, value: ir.Value, kind: ir.DataType, like: ir.Value, width: int) -> None:
        """ONNX cannot infer what a plugin gives, and `build` needs the types behind one."""
        value.type = ir.TensorType(kind)
        if value.shape is None and (shape := self.shape_of(like)):
            value.shape = ir.Shape([*shape[:-1], width])

    def move_shape_readers(self, values: list[ir.Value], like: ir.Value) -> None:
        """The Shape nodes of tensors that are fused away then read one of the same shape."""
        for node in (it for value in values for it in self.readers(value) if is_op(it, "Shape")):
            (old,) = node.outputs
            self.replace([node], {old: self.add(old, "moved", "Shape", like, **node.attributes)})

    def is_replaced(self, node: ir.Node) -> bool:
        return node in self._replaced

    def replace(self, old: list[ir.Node], successors: dict[ir.Value, ir.Value]) -> None:
        """`successors` maps the results of the old nodes to those of new ones, already inserted."""
        self._replaced.update(old)
        self._successors |= successors

    def commit(self) -> None:
        if not self._replaced:
            return
        for old, new in self._successors.items():
            take_over(old, new)
        # The aliases, casts and additions around a match may have had no other reader.
        for node in reversed(self._graph):
            if node in self._replaced or is_op(node, "Identity", "Cast", "CastLike", "Add", "Div"):
                if not any(it.uses() or it.is_graph_output() for it in node.outputs):
                    self._graph.remove(node, safe=True)
        # A new node may stand before a Constant that only a later one of the old nodes read.
        self._graph.sort()


def number(value: ir.Value, role: str) -> float:
    """A number that no run of the model can change. `role` names it in the reason if not."""
    subject = f"{role}, {value.name},"
    require(stored(value) is not None, f"{subject} is not a constant")
    require(not value.is_graph_input(), f"{subject} is an input that a run may override")
    if (found := scalar(stored(value))) is None:
        raise Unsupported(f"{subject} is not a scalar")
    return found
