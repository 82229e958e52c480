"""Refuses a model that onnx-ir loads, but that the passes could not read or write back."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
from onnx import defs

from .nodes import describe

_OPTION = defs.OpSchema.FormalParameterOption


def check(model: ir.Model, source: Path) -> None:
    """It is less strict than ONNX's checker, which refuses some models that TensorRT takes."""
    graphs = [*model.graphs()]
    graphs += (it for own in model.functions.values() for it in (own.graph, *own.subgraphs()))
    # Protobuf gives bytes for a string that is not UTF-8, and then refuses to write them.
    for text in (it for it in _texts_of(model, graphs) if isinstance(it, bytes)):
        raise ValueError(f"{source} is malformed: the text {text[:80]!r} is not UTF-8")
    for node in (it for graph in graphs for it in graph if not it.domain):
        with suppress(defs.SchemaError):
            schema = defs.get_schema(node.op_type, model.opset_imports.get("", 1))
            if missing := _missing_from(node, schema):
                raise ValueError(f"{source} is malformed: {describe(node)} lacks its {missing}")


def _texts_of(model: ir.Model, graphs: list[ir.Graph]) -> Iterator[object]:
    yield from (model.producer_name, model.producer_version, model.domain, *model.opset_imports)
    nodes = [node for graph in graphs for node in graph]
    values = [it for graph in graphs for it in (*graph.inputs, *graph.initializers.values())]
    parts: list[ir.Model | ir.Graph | ir.Node | ir.Value] = [model, *graphs, *nodes, *values]
    for node in nodes:
        yield from (node.op_type, node.domain, *node.attributes)
        parts += node.outputs
    for part in parts:
        yield from (getattr(part, "name", None), part.doc_string)
        yield from (*part.metadata_props, *part.metadata_props.values())


def _missing_from(node: ir.Node, schema: defs.OpSchema) -> str | None:
    """The first input or output that the operator needs and the node does not have."""
    sides = ("input", node.inputs, schema.inputs), ("output", node.outputs, schema.outputs)
    for side, given, wanted in sides:
        for at, it in enumerate(wanted):
            is_needed = it.option != _OPTION.Optional and it.min_arity > 0
            if is_needed and (at >= len(given) or given[at] is None):
                return f"{side} {it.name}"
    return None
