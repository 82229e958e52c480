"""Refuses a model that onnx-ir loads, but that the passes could not read or write back."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx import defs

from .nodes import describe, quantises

_OPTION = defs.OpSchema.FormalParameterOption
# ModelOpt's operators have no schema.
_OF_QUANTISERS = dict.fromkeys(("axis", "block_size", "output_dtype"), ir.AttributeType.INT)


def check(model: ir.Model, source: Path) -> None:
    """It is less strict than ONNX's checker, which refuses some models that TensorRT takes."""
    graphs = [*model.graphs()]
    graphs += (it for own in model.functions.values() for it in (own.graph, *own.subgraphs()))
    # Protobuf gives bytes for a string that is not UTF-8, and then refuses to write them.
    for text in (it for it in _texts_of(model, graphs) if isinstance(it, bytes)):
        raise ValueError(f"{source} is malformed: the text {text[:80]!r} is not UTF-8")
    for node in (it for graph in graphs for it in graph):
        for fault in _faults_of(node, model.opset_imports.get("", 1)):
            raise ValueError(f"{source} is malformed: {describe(node)} {fault}")


def _faults_of(node: ir.Node, opset: int) -> Iterator[str]:
    types = _OF_QUANTISERS if quantises(node) else {}
    if not node.domain:
        with suppress(defs.SchemaError):
            schema = defs.get_schema(node.op_type, opset)
            if missing := _missing_from(node, schema):
                yield f"lacks its {missing}"
            own: dict[str, Any] = schema.attributes
            types = {name: ir.AttributeType(int(it.type)) for name, it in own.items()}
    for name, given in node.attributes.items():
        if not given.is_ref() and types.get(name, given.type) != given.type:
            yield f"has its {name} as {given.type.name}, and not as {types[name].name}"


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
