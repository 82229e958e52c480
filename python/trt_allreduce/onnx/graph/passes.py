"""The passes that the tools begin with: loading a sorted model, and inlining local functions."""

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common

from ..files import protos
from . import validity
from .nodes import is_op, label, reads

# PyTorch exports about 240 nodes a decoder layer, so this allows some 4,000 layers.
MAX_EXPANDED_NODES = 1_000_000
# Each level costs a stack frame, here and in ONNX's shape inference.
MAX_CALL_DEPTH = 100


class _Expansion(NamedTuple):
    """What a graph or function would be with all of its calls inlined."""

    nodes: int
    bytes: int
    depth: int
    has_wanted_node: bool


def load(source: Path) -> ir.Model:
    """Sorts the model, as ONNX requires. Polygraphy's sharder appends its nodes at the end."""
    model = protos.load(source)
    for value in *model.graph.outputs, *(it for node in model.graph for it in reads(node)):
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"{source} is malformed: nothing defines the tensor {value.name!r}")
    graphs = model.graph, *(function.graph for function in model.functions.values())
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    for node in (it for it in nodes if is_op(it, "Constant")):
        _encode_text(node)
    try:
        common.TopologicalSortPass()(model)
    except ValueError:
        # onnx-ir says that there is a cycle, but not where.
        sources = {node: map(ir.Value.producer, reads(node)) for node in nodes}
        _in_order(sources, lambda node: f"the node {label(node)} depends on its own output")
        raise
    validity.check(model, source)
    return model


def _encode_text(constant: ir.Node) -> None:
    """Stores a Constant's text as a tensor of UTF-8, since onnx-ir would encode it as ASCII."""
    for name in "value_string", "value_strings":
        if (given := constant.attributes.get(name)) is not None and not given.is_ref():
            is_list = given.type == ir.AttributeType.STRINGS
            texts = given.value if is_list else [given.value]
            encoded = [it.encode() if isinstance(it, str) else it for it in texts]
            tensor = ir.StringTensor(encoded, shape=ir.Shape([len(texts)] * is_list))
            del constant.attributes[name]
            constant.attributes.add(ir.AttrTensor("value", tensor))


def inline(model: ir.Model, wanted: Callable[[ir.Node], bool]) -> None:
    """Inlines the functions of a sorted model that hold a wanted node, or call one that does.

    Nested calls can double a model at each level, so the limits are checked before that. They
    count every function, because shape inference also visits a body once for each call.
    """
    known: dict[ir.OperatorIdentifier, _Expansion] = {}

    def expansion(body: ir.Graph | ir.Function) -> _Expansion:
        nodes = list(body.all_nodes())
        calls = [known[it.op_identifier()] for it in nodes if it.op_identifier() in known]
        return _Expansion(
            nodes=len(nodes) + sum(call.nodes for call in calls),
            bytes=protos.byte_size(body) + sum(call.bytes for call in calls),
            depth=max((call.depth + 1 for call in calls), default=0),
            has_wanted_node=any(map(wanted, nodes)) or any(it.has_wanted_node for it in calls),
        )

    if not model.functions:
        return
    callees = {
        key: {node.op_identifier() for node in function.all_nodes()} & model.functions.keys()
        for key, function in model.functions.items()
    }
    for key in _in_order(callees, lambda key: f"the local function {key[1]} calls itself"):
        known[key] = expansion(model.functions[key])
        if known[key].depth >= MAX_CALL_DEPTH:
            raise ValueError(f"the local functions nest deeper than the limit of {MAX_CALL_DEPTH}")
    whole, expand = expansion(model.graph), "the local functions expand to"
    if (nodes := whole.nodes) > MAX_EXPANDED_NODES:
        raise ValueError(f"{expand} {nodes:,} nodes, beyond the limit of {MAX_EXPANDED_NODES:,}")
    if whole.bytes > protos.MAX_MODEL_BYTES:
        raise ValueError(f"{expand} {whole.bytes:,} bytes, beyond the limit of 2 GiB")
    common.InlinePass(lambda function: known[function.identifier()].has_wanted_node)(model)


def _in_order(needs: dict[Any, Any], describe_cycle: Callable[[Any], str]) -> list[Any]:
    """Each key comes after those that it needs."""
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise ValueError(describe_cycle(error.args[1][0])) from None
