"""Finds each rank's part of every tensor in a block, from the parts that its last product reads.

Those parts are followed backwards, by each operator's rule, to the columns of earlier weights. A
tensor on the way may have other readers. Its split is then followed forwards too, until it reaches
an output of the model, which stays split, or a node that sums over the split axis. Such a node is
an end of the block: its result on each rank is one term of a sum.
"""

import heapq
from collections import ChainMap
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.nodes import Unsupported, constant, is_op, require
from ..graph.plugins import ELEMENT_TYPES
from . import rules
from .placements import Selection, Shard, hull, only_axis, terms_of, within
from .products import Products, inner_axis
from .stops import IN_SUBGRAPH, NEEDS_ALL, Misaligned, Stopped, stopped_at

# Each end may cost an all-reduce. Attention over two streams, with an adapter on each output and a
# norm across the heads of each query and key, has this many.
_MOST_ENDS = 8


@dataclass
class Block:
    last: ir.Node
    # For each node of the block, what the ranks read of each input.
    reads: dict[ir.Node, list[Shard]] = field(default_factory=dict)
    # What the ranks have of each value that is split.
    holds: dict[ir.Value, Shard] = field(default_factory=dict)
    # The nodes whose results are partial sums.
    ends: list[ir.Node] = field(default_factory=list)
    # The RMSNormalization nodes that normalise across the ranks, and the part that each rank sums.
    norms: dict[ir.Node, Shard] = field(default_factory=dict)

    def split_tensors(self) -> dict[ir.Value, tuple[int, list[Any]]]:
        """The model's inputs and outputs that stay split, with the axis and each rank's mask."""
        return {
            value: (axis := min(shard[0]), [selection[axis] for selection in shard])
            for value, shard in self.holds.items()
            if value.is_graph_input() or value.is_graph_output()
        }


class _Grown(Exception):
    """The block has got more nodes, which may need more of those that have been visited."""


class Tracer:
    def __init__(
        self, products: Products, taken: Container[ir.Node], last: ir.Node, reads: list[Shard]
    ) -> None:
        """`taken` has the nodes of other blocks. `reads` is what `last` reads of each input."""
        self._products, self._shapes, self._taken = products, products.shapes, taken
        self._block, self._whole = Block(last), list[Selection]([{}] * len(reads[0]))
        # A product with only some of its weight's columns gives a shard, and not a partial sum.
        self._is_gathered = not reads[1 - products[last].weight][0]
        self._ends = {last: reads}
        # What the ranks must hold of a value, even if no node of the block reads that.
        self._needs: dict[ir.Value, Shard] = {}
        self._followed: set[ir.Node] = set()

    def block(self) -> Block:
        """Raises Stopped if the split cannot be proved right."""
        while True:
            try:
                self._backwards()
                self._cover()
            except _Grown:
                continue
            except Stopped as stop:
                stop.progress = len(self._block.reads)
                stop.may_vary |= self._has_moved()
                raise
            self._block.ends = [*self._ends][self._is_gathered :]
            return self._block

    def _has_moved(self) -> bool:
        """Masks of one length have only been passed on, as any others would have been."""
        shards = (shard for reads in self._block.reads.values() for shard in reads)
        return len({len(mask) for shard in shards for mask in shard[0].values()}) > 1

    def _backwards(self) -> None:
        """A node's part depends on what all its readers want, so later nodes are visited first."""
        block = self._block = Block(self._block.last, dict(self._ends))
        waiting: list[tuple[int, ir.Node]] = []
        queued, sources = set(self._ends), dict[ir.Value, None]()

        def enqueue(value: ir.Value) -> None:
            if (producer := value.producer()) is None:
                sources[value] = None
            elif producer not in queued:
                queued.add(producer)
                heapq.heappush(waiting, (-self._products.places[producer], producer))

        def enqueue_inputs(node: ir.Node) -> None:
            for value, shard in zip(node.inputs, block.reads[node], strict=True):
                if value is not None and any(shard):
                    enqueue(value)

        for node in self._ends:
            enqueue_inputs(node)
        for value in self._needs:
            enqueue(value)
        while waiting:
            node = heapq.heappop(waiting)[1]
            try:
                self._visit(node)
            except Unsupported as error:
                # What comes from no product or weight, such as a mask, is cheap. So it is no
                # obstacle: every rank computes all of it, and then cuts out its part.
                if any(map(self._is_costly, node.outputs)):
                    raise stopped_at(node, error) from None
            else:
                enqueue_inputs(node)
        for value in sources:
            if value.is_graph_input() and any(want := self._wanted(value) or []):
                block.holds[value] = want
            elif self._is_gathered and (tensor := constant(value)) and len(tensor.shape) > 1:
                self._follow_tied(value)
        self._check_cuts()

    def _is_costly(self, value: ir.Value) -> bool:
        return value in self._products.computed or value in self._products.weights

    def _visit(self, node: ir.Node) -> None:
        require(node not in self._taken, "it is a part of another block")
        if len(node.outputs) > 1:
            self._need_further_outputs(node)
        wants = [self._wanted(output) for output in node.outputs]
        if not any(want and want[0] for want in wants):
            raise self._why_whole(node)
        by_rank = [[want and want[rank] for want in wants] for rank in range(len(self._whole))]
        reads = [rules.inputs_for(node, it, self._shapes) for it in by_rank]
        if is_op(node, "RMSNormalization") and (want := wants[0]):
            if (last := len(self._shapes.of(node.outputs[0]) or ()) - 1) in ChainMap(*want):
                require(only_axis(want) == last, "it would be split on two axes")
                self._block.norms[node] = terms_of(want, last)
        self._block.reads[node] = [list(shard) for shard in zip(*reads, strict=True)]
        outputs = zip(node.outputs, wants, strict=True)
        self._block.holds |= {value: want for value, want in outputs if want and want[0]}

    def _need_further_outputs(self, node: ir.Node) -> None:
        """Splitting one output may split the others too, as with an attention and its cache."""
        wants = [self._inside(output) for output in node.outputs]
        made = [
            rules.outputs_beside(node, [want and want[rank] for want in wants], self._shapes)
            for rank in range(len(self._whole))
        ]
        for output, want, *shard in zip(node.outputs, wants, *made, strict=False):
            if want is None and all(shard) and (output.uses() or output.is_graph_output()):
                self._needs[output] = shard

    def _inside(self, value: ir.Value) -> Shard | None:
        """What the block needs of the value. All ranks hold it whole if one of them does."""
        reads = self._block.reads
        wants = [
            reads[node][index] for node, index in self._products.readers(value) if node in reads
        ]
        wants += [self._needs[value]] if value in self._needs else []
        shard = [hull(list(selections)) for selections in zip(*wants, strict=True)]
        return (shard if all(shard) else self._whole) if wants else None

    def _outside(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        return [use for use in self._products.readers(value) if use[0] not in self._block.reads]

    def _wanted(self, value: ir.Value) -> Shard | None:
        """What the ranks must hold of the value, or None if nothing reads it.

        An output of the model, such as a cache, may stay split, so being one adds no need. A value
        that the block does not read is needed whole, even if only for its shape.
        """
        if (want := self._inside(value)) is None:
            return self._whole if value.uses() or value.is_graph_output() else None
        if not want[0]:
            return want
        outside = self._outside(value)
        slices = {node: it for node, _ in outside if (it := self._slice_of(node, only_axis(want)))}
        if others := [use for use in outside if use[0] not in slices]:
            if self._is_costly(value) and not value.is_graph_input():
                self._follow(want, others)
            return self._whole
        want = [hull([own, *(reads[0] for reads in slices.values())]) for own in want]
        if value.is_graph_input() or value.is_graph_output():
            axis, shape = only_axis(want), self._shapes.of(value) or ()
            if axis is None or not shape[axis].is_Integer:
                return self._whole
        if not all(want):
            return self._whole
        for node, reads in slices.items():
            self._block.reads[node] = [[it] * len(want) for it in reads]
        return want

    def _slice_of(self, node: ir.Node, axis: int | None) -> list[Selection] | None:
        """What a reader outside the block needs, if that is only a slice of the split axis.

        A fused QKV product with a single key-value head has such readers. Every rank needs that
        key and value whole, but the product can still be split by its queries.
        """
        is_free = node in self._products.places and node not in self._taken
        if axis is None or not (is_free and is_op(node, "Slice", "Gather")):
            return None
        shape, source = self._shapes.of(node.outputs[0]), self._shapes.of(node.inputs[0])
        if not (shape and source and len(shape) == len(source) and shape[axis].is_Integer):
            return None
        try:
            reads = rules.inputs_for(node, [{axis: np.ones(int(shape[axis]), bool)}], self._shapes)
        except Unsupported:
            return None
        return reads if axis in reads[0] and not reads[0][axis].all() else None

    def _follow(self, have: Shard, uses: list[tuple[ir.Node, int]]) -> None:
        """Takes these readers of a split value into the block, and theirs, as far as its ends.

        This only proposes their parts. The next pass backwards proves them.
        """
        waiting, seen, depths = [(have, *use) for use in uses], set(), self._products.depths
        while waiting:
            have, node, index = waiting.pop()
            if node in seen or node in self._block.reads:
                continue
            seen.add(node)
            try:
                require(node in self._products.places, IN_SUBGRAPH)
                require(node not in self._taken and node not in self._followed, NEEDS_ALL)
                self._followed.add(node)
                if reads := self._as_end(node, index, have):
                    require(len(self._ends) < _MOST_ENDS, NEEDS_ALL)
                    self._ends[node] = reads
                    continue
                # A node as deep as the last product may read its sum, as a residual's Add does.
                require(depths[node] < depths[self._block.last], NEEDS_ALL)
                made = [rules.output_for(node, index, it, self._shapes) for it in have]
            except Unsupported as error:
                raise stopped_at(node, error) from None
            self._needs[node.outputs[0]] = made
            waiting += [(made, *use) for use in self._products.readers(node.outputs[0])]
        raise _Grown

    def _as_end(self, node: ir.Node, index: int, have: Shard) -> list[Shard] | None:
        """What the node reads of each input, if it sums over the split axis of this one."""
        axis, shape = only_axis(have), self._shapes.of(node.inputs[index]) or ()
        if axis is None or not shape[axis].is_Integer:
            return None
        axes, depths = {index: axis}, self._products.depths
        if (product := self._products.get(node)) and index == 1 - product.weight:
            if axis != inner_axis(node, index, len(shape)):
                return None
            # The block must not read its own sums, and a product that is as deep cannot.
            require(depths[node] == depths[self._block.last] and not self._is_gathered, NEEDS_ALL)
            weight = self._shapes.of(node.inputs[product.weight]) or ()
            axes[product.weight] = inner_axis(node, product.weight, len(weight))
        elif is_op(node, "Gather") and self._is_gathered:
            # An embedding is a product with one-hot rows.
            if (index, axis, len(shape), node.attributes.get_int("axis", 0) % 2) != (0, 0, 2, 0):
                return None
        elif not is_op(node, "ReduceMean", "ReduceSum") or index:
            return None
        elif axis not in rules.reduced_axes(node, self._shapes):
            return None
        require_summable(node, self._products)
        terms = terms_of(have, axis)
        return [
            [{axes[at]: it[axis]} for it in terms] if at in axes else self._whole
            for at in range(len(node.inputs))
        ]

    def _follow_tied(self, weight: ir.Value) -> None:
        """If an embedding read the weight whole, a rank would hold more than the model has."""
        others = [
            (node, index)
            for node, index in self._outside(weight)
            if node not in self._products and self._products.weights.isdisjoint(node.outputs)
        ]
        if others and (have := self._inside(weight)) and have[0]:
            self._follow(have, others)

    def _why_whole(self, node: ir.Node) -> Stopped:
        reads = self._block.reads
        for reader, index in (
            it for output in node.outputs for it in self._products.readers(output)
        ):
            if reader not in reads or not all(reads[reader][index]):
                return Stopped(reader, NEEDS_ALL)
        return stopped_at(node, Misaligned("all of its output is needed"))

    def _check_cuts(self) -> None:
        """A node that needs less than the rank has gets its input cut, which may be impossible."""
        for node, reads in self._block.reads.items():
            for value, shard in zip(node.inputs, reads, strict=True):
                if value is None or not any(shard):
                    continue
                held = self._block.holds.get(value, self._whole)
                axes = {axis for cut in map(within, held, shard) for axis in cut}
                shape, kind = self._shapes.of(value), self._shapes.type_of(value)
                if axes and not (shape and all(shape[axis].is_Integer for axis in axes)):
                    raise Stopped(node, "it needs a part of a dynamic axis")
                if axes and kind and kind.bitwidth < 8 and constant(value) is None:
                    raise Stopped(node, "it needs a part of a computed tensor of 4-bit elements")

    def _cover(self) -> None:
        """Gives the last rank the parts of the model's inputs and outputs that no rank has.

        The block may read only a slice of such a tensor, but the user gives or gets all of it.
        """
        for value, (axis, masks) in self._block.split_tensors().items():
            if not np.any(masks, axis=0).all():
                masks[-1] = masks[-1] | ~np.any(masks, axis=0)
                self._needs[value] = [{axis: mask} for mask in masks]
                raise _Grown


def require_summable(node: ir.Node, products: Products) -> None:
    kind = products.shapes.type_of(node.outputs[0])
    require(not kind or kind in ELEMENT_TYPES, f"it is of the type {kind}")
