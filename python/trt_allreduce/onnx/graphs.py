"""Walks over a model's nested graphs."""

from collections.abc import Iterator, Mapping

from google.protobuf.message import Message
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    # By name, since the order in which a file lists an If's branches means nothing.
    for attribute in sorted(node.attribute, key=lambda attribute: str(attribute.name)):
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nodes(body: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Each node, followed by those of its subgraphs."""
    for node in body.node:
        yield node
        for subgraph in subgraphs(node):
            yield from nodes(subgraph)


def input_types(graph: GraphProto, outer: Mapping[str, int]) -> Iterator[int]:
    """The declared element type of each node's first input, in the order of `nodes`."""
    values = (*graph.value_info, *graph.output, *graph.input)
    own = {value.name: value.type.tensor_type.elem_type for value in values}
    own |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    visible = {**outer, **{name: kind for name, kind in own.items() if kind}}
    for node in graph.node:
        yield visible.get(next(iter(node.input), ""), TensorProto.UNDEFINED)
        for subgraph in subgraphs(node):
            yield from input_types(subgraph, visible)


def tensors(message: Message) -> Iterator[TensorProto]:
    """Every tensor, wherever it lies: initializers, attributes, functions, sparse tensors."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from tensors(child)
