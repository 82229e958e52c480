"""Adds the nodes of a rewrite to a graph."""

from typing import Any

import numpy as np
import onnx_ir as ir


class NewNodes:
    """Appends nodes to a graph, which must then be sorted."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    def __call__(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=f"cache/{len(self._graph)}/{op_type}")
        node.outputs[0].name = node.name
        self._graph.append(node)
        return node.outputs[0]

    def constant(self, value: Any, dtype: Any = np.int32) -> ir.Value:
        return self("Constant", value=ir.tensor(np.array(value, dtype)))
