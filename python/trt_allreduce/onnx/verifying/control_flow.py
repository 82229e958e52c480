"""If, Loop and Scan. ONNX Runtime could not call our collectives from their subgraphs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.inputs import declared
from ..graph.nodes import attribute
from .runtime import Array

OPERATORS = "If", "Loop", "Scan"
# Gives a subgraph's outputs for its inputs.
Body = Callable[[ir.Graph, list[Array]], list[Array]]


def run(node: ir.Node, inputs: list[Array], body: Body) -> list[Array]:
    if node.op_type == "If":
        return body(attribute(node, "then_branch" if inputs[0].item() else "else_branch"), [])
    return (_loop if node.op_type == "Loop" else _scan)(node, inputs, body)


def _loop(node: ir.Node, inputs: list[Array], body: Body) -> list[Array]:
    most, condition, *state = inputs + [None] * (2 - len(inputs))
    graph, rows = attribute(node, "body"), list[list[Array]]()
    goes_on = np.array(True) if condition is None else condition
    while goes_on.item() and (most is None or len(rows) < most.item()):
        goes_on, *results = body(graph, [np.array(len(rows), np.int64), goes_on, *state])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *_stacked(rows, graph.outputs[1 + len(state) :])]


def _scan(node: ir.Node, inputs: list[Array], body: Body) -> list[Array]:
    def listed(name: str, count: int) -> Any:
        return attribute(node, name, [0] * count)

    count = attribute(node, "num_scan_inputs")
    graph, state, rows = attribute(node, "body"), inputs[:-count], []
    ways = listed("scan_input_axes", count), listed("scan_input_directions", count)
    scanned = [
        np.moveaxis(it, axis, 0)[:: -1 if back else 1]
        for it, axis, back in zip(inputs[-count:], *ways, strict=True)
    ]
    for elements in zip(*scanned, strict=True):
        results = body(graph, [*state, *map(np.asarray, elements)])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    stacked = _stacked(rows, graph.outputs[len(state) :])
    ways = listed("scan_output_axes", len(stacked)), listed("scan_output_directions", len(stacked))
    return state + [
        np.moveaxis(it[:: -1 if back else 1], 0, axis)
        for it, axis, back in zip(stacked, *ways, strict=True)
    ]


def _stacked(rows: list[list[Array]], outputs: list[ir.Value]) -> list[Array]:
    if rows:
        return [np.stack(it) for it in zip(*rows, strict=True)]
    # With no iteration, only the subgraph's declaration says what the outputs would have been.
    return [
        np.empty([0, *(n if isinstance(n, int) else 0 for n in declared(it))], dtype.numpy())
        for it in outputs
        for dtype in [it.dtype or ir.DataType.FLOAT]
    ]
