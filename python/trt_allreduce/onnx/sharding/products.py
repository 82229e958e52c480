"""The products of a graph, and how its other values relate to them.

A product is a MatMul or a Gemm with a weight. A weight is a constant matrix or a stack of them, or
what a router has gathered from such a stack.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.nodes import describe, is_op, nested, quantises, reads
from ..graph.shapes import Shapes

# These read how large a tensor is, and none of its elements.
_SIZES = "Shape", "Size"
_REARRANGING = "Cast", "Reshape", "Squeeze", "Transpose", "Unsqueeze"


@dataclass(frozen=True)
class Product:
    node: ir.Node
    # The index of the input that is the weight.
    weight: int
    # The weight's extent on the axis that the product sums over, and on the other.
    inner: int
    outer: int
    # The initializers that the weight is made of, such as its values and its scales.
    stored: tuple[ir.Value, ...]

    @property
    def is_wide(self) -> bool:
        return self.outer >= 2 * self.inner


def inner_axis(node: ir.Node, index: int, axes: int) -> int:
    """The axis that a MatMul or a Gemm sums over, in an input with that many axes."""
    is_swapped = bool(node.attributes.get_int("transB" if index else "transA"))
    return max(axes - 1 - (index ^ is_swapped), 0)


class Products(dict[ir.Node, Product]):
    """By node, in the order of the sorted graph."""

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self.shapes = shapes
        self.places = {node: place for place, node in enumerate(graph)}
        # The values that no input affects, and those that a router has gathered from a stack.
        self.constant = set(graph.initializers.values())
        self._gathered: set[ir.Value] = set()
        # The values that are a product's weight, or are on their way to being one.
        self.weights: set[ir.Value] = set()
        # The values whose elements depend on the result of a product.
        self.computed: set[ir.Value] = set()
        # The most products on a path from the inputs to the node, the node included. So a node
        # does not depend on a product that is deeper than it.
        self.depths: dict[ir.Node | None, int] = {}
        for node in graph:
            self._classify(node)
            earlier = (self.depths.get(value.producer(), 0) for value in reads(node))
            self.depths[node] = max(earlier, default=0) + (node in self)

    def _classify(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        has_subgraph = any(nested(node))
        if inputs and self.constant.issuperset(inputs) and not has_subgraph:
            self.constant.update(node.outputs)
            return
        if is_op(node, "Gather", "GatherND") and inputs[0] in self.constant:
            if len(self.shapes.of(inputs[0]) or ()) > 2:
                self._gathered.update(node.outputs)
        elif (is_op(node, *_REARRANGING) or quantises(node)) and inputs[0] in self._gathered:
            self._gathered.update(node.outputs)
        if is_op(node, "MatMul", "Gemm") and self._add(node):
            self.computed.update(node.outputs)
        elif has_subgraph or not (is_op(node, *_SIZES) or self.computed.isdisjoint(inputs)):
            self.computed.update(node.outputs)

    def _is_weight(self, value: ir.Value | None) -> bool:
        return value in self.constant or value in self._gathered

    def _add(self, node: ir.Node) -> bool:
        index = int(self._is_weight(node.inputs[1]))
        shape = self.shapes.of(weight := node.inputs[index]) or ()
        if not self._is_weight(weight) or len(shape) < 2:
            return False
        if not all(extent.is_Integer and extent > 0 for extent in shape[-2:]):
            return False
        inner = int(shape[inner_axis(node, index, len(shape))])
        # Rotary embeddings multiply their frequencies, as a column on the left, with the positions.
        if index == 0 and inner == 1:
            return False
        if other := self.shapes.of(node.inputs[1 - index]):
            if (own := other[inner_axis(node, 1 - index, len(other))]).is_Integer and own != inner:
                raise ValueError(f"{describe(node)} has inner extents of {own} and {inner}")
        sources = [weight]
        # The loop also visits the values that it appends.
        for value in sources:
            if value and (producer := value.producer()):
                sources += [
                    it for it in producer.inputs if self._is_weight(it) and it not in sources
                ]
        self.weights.update(filter(None, sources))
        stored = tuple(it for it in sources if it and it.is_initializer())
        self[node] = Product(node, index, inner, int(shape[-1] * shape[-2]) // inner, stored)
        return True

    def readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """The value's uses, without those that need only its shape or its type."""
        return [use for use in value.uses() if not self._needs_no_data(*use)]

    def _needs_no_data(self, node: ir.Node, index: int) -> bool:
        if node not in self.places:
            return False
        # TorchScript may transpose a tensor a second time, only to take its shape.
        if is_op(node, "Transpose"):
            return not node.outputs[0].is_graph_output() and not self.readers(node.outputs[0])
        return is_op(node, "Shape") or (is_op(node, "CastLike") and index == 1)

    def fed_by(self, product: Product) -> Iterator[Product]:
        """The products that its result reaches without passing another, in the graph's order."""
        waiting, seen = [(0, product.node)], set()
        while waiting:
            node = heapq.heappop(waiting)[1]
            if node in self and node is not product.node:
                yield self[node]
                continue
            for reader in (it for output in node.outputs for it in output.consumers()):
                if reader in self.places and reader not in seen and not is_op(reader, *_SIZES):
                    seen.add(reader)
                    heapq.heappush(waiting, (self.places[reader], reader))
