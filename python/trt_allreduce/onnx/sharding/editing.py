"""Adds nodes and constants to a copy of a model."""

from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from ..files import weights
from ..graph.nodes import constant, take_over
from ..graph.plugins import NAMESPACE
from .placements import Selection


class Editor:
    def __init__(self, whole: ir.Model) -> None:
        self.model = whole.clone()
        graph = self.model.graph
        # A plan is in terms of the whole model's nodes and values. These give their copies.
        self.nodes = dict(zip(whole.graph, graph, strict=True))
        self.values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        # The name of the initializer from which each new one has been cut.
        self.origins: dict[ir.Value, str] = {}
        self._parts: dict[Any, ir.Value] = {}
        self._numbers = count()

    def cut(self, value: Any, masks: Selection, before: ir.Node) -> Any:
        """A part of the value. That of a constant is stored, and any other is cut in each run."""
        if masks and constant(value) is not None:
            # Layers may share a weight, and then share its parts too.
            key = value, *((axis, mask.tobytes()) for axis, mask in sorted(masks.items()))
            if key not in self._parts:
                self._parts[key] = self._stored(weights.part(value.const_value, masks), value.name)
                self.origins[self._parts[key]] = value.name
            return self._parts[key]
        for axis, mask in masks.items():
            value = self.take(value, np.flatnonzero(mask), axis, before)
        return value

    def take(self, value: ir.Value, indices: Any, axis: int, before: ir.Node) -> ir.Value:
        if (np.diff(indices) == 1).all():
            return self.add(before, "Slice", value, indices[:1], indices[-1:] + 1, [axis])
        return self.add(before, "Gather", value, indices, axis=axis)

    def append(self, node: ir.Node, op_type: str, *others: Any) -> ir.Node:
        """Passes the node's output through a new node, which its readers then read."""
        node.append(new := self._node(op_type, [None, *others], {}))
        take_over(node.outputs[0], new.outputs[0])
        new.replace_input_with(0, node.outputs[0])
        return new

    def add(self, before: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        before.prepend(new := self._node(op_type, inputs, attributes))
        return new.outputs[0]

    def constant(self, numbers: Any, kind: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        """A type that could not be inferred is taken for float32."""
        kind = kind or ir.DataType.FLOAT
        return self._stored(ir.Tensor(np.array(numbers, kind.numpy()), kind), "constant")

    def _node(self, op_type: str, inputs: Any, attributes: dict[str, Any]) -> ir.Node:
        """An input may also be a list of integers, which becomes a constant."""
        values = [it if isinstance(it, ir.Value | None) else self.constant(it) for it in inputs]
        name = self._name(op_type)
        return ir.node(op_type, values, attributes, name=name, outputs=[ir.val(name)])

    def _stored(self, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        value = ir.val(self._name(name), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def _name(self, stem: str) -> str:
        return f"{NAMESPACE}/{next(self._numbers)}/{stem}"
