"""Finds the blocks that can be split, and each rank's part of every tensor in them.

A product is a MatMul or a Gemm with a weight. A block, such as an attention or an MLP, ends in a
product whose inner axis is divided among the ranks, so that each computes one term of a sum. The
part that a rank needs for its term is followed backwards, to the columns of earlier weights.
"""

import heapq
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.nodes import Unsupported, describe, is_op, label, nested, require
from ..graph.plugins import ELEMENT_TYPES
from ..graph.shapes import Shapes
from .partitions import partitions
from .report import WholeProduct
from .rules import inputs_for
from .selection import Selection, hull, within

# These read how large a tensor is, and none of its elements.
_SIZES = "Shape", "Size"


@dataclass
class Part:
    """One rank's part of a block."""

    # For each node of the block, the selection that it reads of each input.
    reads: dict[ir.Node, list[Selection]] = field(default_factory=dict)
    # What the rank has of each value that is not whole.
    holds: dict[ir.Value, Selection] = field(default_factory=dict)
    # The parts of the model's inputs and outputs that no rank reads, and that this one must hold.
    unread: dict[ir.Value, Selection] = field(default_factory=dict)


@dataclass
class Block:
    last: ir.Node
    parts: list[Part]
    # An output layer is split by columns and gathered. Any other block ends in a sum.
    is_output_layer: bool = False

    @property
    def kind(self) -> str:
        attends = any(is_op(node, "Softmax", "Attention") for node in self.parts[0].reads)
        return "output head" if self.is_output_layer else "attention" if attends else "MLP"

    def split_tensors(self) -> dict[ir.Value, tuple[int, list[Any]]]:
        """The model's inputs and outputs that stay split, with the axis and each rank's mask."""
        found = {}
        for value in dict.fromkeys(it for part in self.parts for it in part.holds):
            if value.is_graph_input() or value.is_graph_output():
                held = [part.holds.get(value, {}) for part in self.parts]
                (axis, mask), *others = ChainMap(*held).items()
                require(not others, f"the ranks would split {value.name} on two axes")
                found[value] = axis, [it.get(axis, np.ones_like(mask)) for it in held]
        return found


@dataclass
class Stopped(Unsupported):
    """A split failed at a node before the block's last, after `progress` nodes had been passed."""

    node: ir.Node
    reason: str
    progress: int = 0


class Finder:
    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self._graph, self._shapes = graph, shapes
        self._places = {node: place for place, node in enumerate(graph)}
        self._taken: set[ir.Node] = set()
        # Values that no input affects, and those that depend on the result of a product.
        self._constant = set(graph.initializers.values())
        self._computed: set[ir.Value] = set()
        self.products: list[ir.Node] = []
        for node in graph:
            self._classify(node)

    def _classify(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        has_subgraph = any(nested(node))
        if inputs and self._constant.issuperset(inputs) and not has_subgraph:
            self._constant.update(node.outputs)
            return
        weight = self._shapes.of(inputs[1]) if is_op(node, "MatMul", "Gemm") else None
        if weight and inputs[1] in self._constant and len(weight) == 2:
            if all(extent.is_Integer and extent > 0 for extent in weight):
                self.products.append(node)
            self._computed.update(node.outputs)
        elif has_subgraph or not (is_op(node, *_SIZES) or self._computed.isdisjoint(inputs)):
            self._computed.update(node.outputs)

    def find(self, ranks: int) -> tuple[list[Block], list[WholeProduct]]:
        """The blocks, and the products that stay whole, both in the graph's order."""
        blocks, whole, feeds_a_product = [], [], self._feeding_products()
        shared: dict[ir.Node, ir.Node] = {}
        for product in (it for it in reversed(self.products) if it not in self._taken):
            inner, outer = self.extents(product)
            # A gather costs a few microseconds, which only an output layer that is much wider than
            # its input repays.
            is_output_layer = outer >= 2 * inner and product.outputs[0] not in feeds_a_product
            try:
                if product in shared:
                    why = "every rank needs all of that product, as of a single key or value head"
                    raise Stopped(shared[product], why)
                kind = self._shapes.type_of(product.outputs[0])
                require(not kind or kind in ELEMENT_TYPES, f"it is of the type {kind}")
                block = (self._output_layer if is_output_layer else self._block)(product, ranks)
            except Unsupported as stop:
                at = stop if isinstance(stop, Stopped) else Stopped(product, str(stop))
                why = f"{describe(at.node)} stopped it: {at.reason}"
                whole.append(WholeProduct(label(product), label(at.node), why))
            else:
                blocks.append(block)
                self._taken.update(node for part in block.parts for node in part.reads)
                shared |= self._products_read_whole(block.parts[0])
        return blocks[::-1], whole[::-1]

    def extents(self, product: ir.Node) -> tuple[int, int]:
        """The weight's inner extent, and its number of columns."""
        rows, columns = map(int, self._shapes.of(product.inputs[1]) or ())
        return (columns, rows) if product.attributes.get_int("transB") else (rows, columns)

    def _feeding_products(self) -> set[ir.Value | None]:
        """The values from whose elements some product's input is computed."""
        feeding = {product.inputs[0] for product in self.products}
        for node in reversed(self._graph):
            if not feeding.isdisjoint(node.outputs) and not is_op(node, *_SIZES):
                feeding.update(node.inputs)
        return feeding

    def _products_read_whole(self, part: Part) -> dict[ir.Node, ir.Node]:
        """Maps each product whose whole result the block needs to the block's node that needs it.

        Such a product lies inside the block, so splitting it would put a second sum in there.
        """
        found, seen = {}, set()
        waiting = [
            (value, node)
            for node, reads in part.reads.items()
            for value, want in zip(node.inputs, reads, strict=False)
            if not want and not self._is_column_product(node, reads)
        ]
        while waiting:
            value, reader = waiting.pop()
            if value not in self._computed or (node := value.producer()) is None or node in seen:
                continue
            seen.add(node)
            if is_op(node, "MatMul", "Gemm"):
                found[node] = reader
            else:
                waiting += [(it, reader) for it in node.inputs]
        return found

    def _output_layer(self, product: ir.Node, ranks: int) -> Block:
        """An all-gather needs equal parts, so only the last rank's is short, and it is padded."""
        columns, result = self.extents(product)[1], self._shapes.of(product.outputs[0])
        owners = np.arange(columns) // -(-columns // ranks)
        require(result and owners[-1] == ranks - 1, "its columns do not go round the ranks")
        wants = [{len(result or ()) - 1: owners == rank} for rank in range(ranks)]
        reads = [inputs_for(product, [want], self._shapes) for want in wants]
        return self._covering(Block(product, [self._trace(product, it) for it in reads], True))

    def _block(self, product: ir.Node, ranks: int) -> Block:
        inner, shape = self.extents(product)[0], self._shapes.of(product.inputs[0]) or ()
        require(shape, "the shape of its input cannot be inferred")
        swapped = [product.attributes.get_int(name, 0) for name in ("transA", "transB")]
        axes, failures = (len(shape) - 1 - swapped[0], swapped[1]), []

        def part(start: int, end: int) -> Part:
            mask = np.zeros(inner, bool)
            mask[start:end] = True
            traced = self._trace(product, [{axis: mask} for axis in axes] + [{}])
            earlier = (it for it in traced.reads.items() if it[0] is not product)
            has_source = any(self._is_column_product(*it) for it in earlier)
            require(has_source, "no product before it can be split to match")
            return traced

        for offsets in partitions(inner, ranks):
            try:
                return self._covering(Block(product, list(map(part, offsets, offsets[1:]))))
            except Unsupported as stop:
                failures.append(stop)
        if ranks > 2:
            # This raises if two ranks fail too, and then gives a better reason than their number.
            self._block(product, 2)
        require(ranks == 2 and failures, f"its heads or columns do not go round {ranks} ranks")
        raise max(failures, key=lambda stop: stop.progress if isinstance(stop, Stopped) else 0)

    def _covering(self, block: Block) -> Block:
        """Gives the last rank the parts of the model's inputs and outputs that no rank has.

        The block may read only a slice of such a tensor, but the user gives or gets all of it.
        """
        while unread := {
            value: {axis: ~np.any(masks[:-1], axis=0)}
            for value, (axis, masks) in block.split_tensors().items()
            if not np.any(masks, axis=0).all()
        }:
            last = block.parts[-1]
            block.parts[-1] = self._trace(block.last, last.reads[block.last], last.unread | unread)
        return block

    def _is_column_product(self, node: ir.Node, reads: list[Selection]) -> bool:
        return is_op(node, "MatMul", "Gemm") and node.inputs[1] in self._constant and bool(reads[1])

    def _trace(
        self, last: ir.Node, reads: list[Selection], unread: dict[ir.Value, Selection] | None = None
    ) -> Part:
        """Follows what `last` reads back through the graph, and returns the rank's part.

        A node's part depends on what all its readers want, so later nodes are visited first.
        """
        part, waiting, queued = Part(unread=unread or {}), list[tuple[int, ir.Node]](), {last}
        sources: set[ir.Value] = set()

        def accept(node: ir.Node, reads: list[Selection]) -> None:
            part.reads[node] = reads
            for value in (it for it, want in zip(node.inputs, reads, strict=False) if it and want):
                if (producer := value.producer()) is None:
                    sources.add(value)
                elif producer not in queued:
                    queued.add(producer)
                    heapq.heappush(waiting, (-self._places[producer], producer))

        accept(last, reads)
        while waiting:
            node = heapq.heappop(waiting)[1]
            try:
                wants = [self._wanted(output, part) for output in node.outputs]
                require(any(wants), self._why_whole(node, part))
                require(node not in self._taken, "it is a part of another block")
                reads = inputs_for(node, wants, self._shapes)
            except Unsupported as stop:
                # What comes from no product or weight, such as a mask, is cheap. So it is no
                # obstacle: every rank computes all of it, and then cuts out its part.
                is_weight = any(wants) and not self._constant.isdisjoint(node.outputs)
                if is_weight or not self._computed.isdisjoint(node.outputs):
                    raise Stopped(node, str(stop), len(part.reads)) from None
            else:
                outputs = zip(node.outputs, wants, strict=True)
                part.holds |= {value: want for value, want in outputs if want}
                accept(node, reads)
        for value in sources:
            if value.is_graph_input() and (want := self._wanted(value, part)):
                part.holds[value] = want
        self._check_cuts(part)
        return part

    def _wanted(self, value: ir.Value, part: Part) -> Selection | None:
        """What the value's readers need of it, or None if nothing reads it.

        An output of the model, such as a cache, may stay split, so being one adds no need. A value
        that the block does not read is needed whole, even if only for its shape.
        """
        readers = self._readers(value)
        wants = [part.reads[node][index] for node, index in readers if node in part.reads]
        if not wants:
            return {} if value.uses() or value.is_graph_output() else None
        outside = [node for node, _ in readers if node not in part.reads]
        slices = {node: self._slice_of(node, hull(wants)) for node in outside}
        if not all(slices.values()):
            return {}
        wants += [reads[0] for reads in slices.values() if reads]
        want = hull([*wants, part.unread[value]] if value in part.unread else wants)
        if value.is_graph_input() or value.is_graph_output():
            shape = self._shapes.of(value) or ()
            if len(want) != 1 or not shape[min(want)].is_Integer:
                return {}
        if want:
            part.reads |= {node: reads for node, reads in slices.items() if reads}
        return want

    def _readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """The value's uses, without those that need only its shape or its type."""
        return [use for use in value.uses() if not self._needs_no_data(*use)]

    def _needs_no_data(self, node: ir.Node, index: int) -> bool:
        if node not in self._places:
            return False
        # TorchScript may transpose a tensor a second time, only to take its shape.
        if is_op(node, "Transpose"):
            return not node.outputs[0].is_graph_output() and not self._readers(node.outputs[0])
        return is_op(node, "Shape") or (is_op(node, "CastLike") and index == 1)

    def _slice_of(self, node: ir.Node, want: Selection) -> list[Selection] | None:
        """What a reader outside the block needs, if that is only a slice of the split axis.

        A fused QKV product with a single key-value head has such readers. Every rank needs that
        key and value whole, but the product can still be split by its queries.
        """
        is_free = node in self._places and node not in self._taken
        if not (is_free and is_op(node, "Slice", "Gather") and len(want) == 1):
            return None
        axis, shape = min(want), self._shapes.of(node.outputs[0])
        source = self._shapes.of(node.inputs[0])
        if not (shape and source and len(shape) == len(source) and shape[axis].is_Integer):
            return None
        try:
            reads = inputs_for(node, [{axis: np.ones(int(shape[axis]), bool)}], self._shapes)
        except Unsupported:
            return None
        return reads if axis in reads[0] and not reads[0][axis].all() else None

    def _why_whole(self, node: ir.Node, part: Part) -> str:
        readers = (it for output in node.outputs for it in self._readers(output))
        needing = (it for it, index in readers if it not in part.reads or not part.reads[it][index])
        if reader := next(needing, None):
            return f"{describe(reader)} needs all of its output"
        return "all of its output is needed"

    def _check_cuts(self, part: Part) -> None:
        """A node that needs less than the rank has gets its input cut, which may be impossible."""
        progress = len(part.reads)
        for node, reads in part.reads.items():
            for value, want in zip(node.inputs, reads, strict=False):
                if value is None or not (cut := within(part.holds.get(value, {}), want)):
                    continue
                name, shape, kind = value.name, self._shapes.of(value), self._shapes.type_of(value)
                if not shape or not all(shape[axis].is_Integer for axis in cut):
                    raise Stopped(node, f"it needs a part of a dynamic axis of {name}", progress)
                if kind and kind.bitwidth < 8:
                    raise Stopped(node, f"{name} has elements of less than a byte", progress)
