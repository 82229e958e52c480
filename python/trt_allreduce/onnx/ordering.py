"""Puts nodes in topological order, which ONNX requires and Polygraphy's sharder does not keep."""

import heapq
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from .graphs import label, reads, subgraphs


def sort_topologically(model: ModelProto) -> None:
    """Sorts every graph and function. One that is in order stays as it is."""
    _sort(model.graph)
    for function in model.functions:
        _sort(function)


def _sort(body: GraphProto | FunctionProto) -> None:
    given = list(body.node)
    for node in given:
        for subgraph in subgraphs(node):
            _sort(subgraph)
    places = {id(node): place for place, node in enumerate(_in_order(given))}
    body.node.sort(key=lambda node: places[id(node)])


def _in_order(given: list[NodeProto]) -> Iterator[NodeProto]:
    producers = {name: index for index, node in enumerate(given) for name in node.output}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for index, node in enumerate(given):
        sorter.add(index, *(producers[name] for name in reads(node) if name in producers))
    try:
        sorter.prepare()
    except CycleError as error:
        member = given[error.args[1][0]]
        raise ValueError(f"the node {label(member)} depends on its own output") from None
    # Tags follow this order and must agree between ranks, whose tensors' names may differ. So of
    # the nodes that are ready, the one that stood first in the file always goes first.
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        sorter.done(index)
        yield given[index]
