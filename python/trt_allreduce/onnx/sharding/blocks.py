"""Chooses the blocks to split.

A block, such as an attention or an MLP, ends in a product whose inner axis is divided among the
ranks, so that each computes one term of a sum. Every product is tried as such an end. A wide one
that is left over may instead be split by its columns, which are then gathered.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from ..files import weights
from ..graph.nodes import Unsupported, is_op, quantises, require
from . import progress, rules
from .operation import known_shape
from .partitions import partitions
from .placements import common_share
from .products import Product, Products, inner_axis
from .stops import Stopped, stopped_at
from .tracing import Block, Tracer, require_summable

# An all-gather takes about 5 us, in which a GPU reads this many bytes of weights. One that spares a
# rank fewer costs time, and is worth that only if it frees this share of the model's memory.
_PAYING_BYTES = 16 << 20
_PAYING_SHARE = 0.01
_TOO_SMALL = "its weight is too small to repay an all-gather"


class Finder:
    def __init__(self, products: Products, ranks: int) -> None:
        self._products, self._shapes, self._ranks = products, products.shapes, ranks
        # The nodes of the chosen blocks, and why each other product is not the last of one.
        self.taken: set[ir.Node] = set()
        self.stops: dict[ir.Node, Stopped] = {}
        self.not_gathered: dict[ir.Node, Stopped] = {}

    def blocks(self) -> list[Block]:
        """Blocks may overlap, as an MLP's does with that of its low-rank adapter alone.

        Those that split the most weights for each sum go first, and among equals the later ones.
        """
        nodes = progress.bar([*reversed(self._products)], "finding blocks", unit="product")
        candidates, chosen = [*filter(None, map(self._attempt, nodes))], []
        candidates.sort(key=lambda it: -sum(self._sizes(it)) / sum(map(self._is_product, it.ends)))
        for candidate in candidates:
            is_free = self.taken.isdisjoint(candidate.reads)
            if block := candidate if is_free else self._attempt(candidate.last):
                chosen.append(block)
                self.taken.update(block.reads)
        return chosen

    def _is_product(self, node: ir.Node) -> bool:
        return node in self._products

    def _attempt(self, node: ir.Node) -> Block | None:
        try:
            require(node not in self.taken, "it is a part of another block")
            require_summable(node, self._products)
            block = self._block(product := self._products[node], self._ranks)
            sources, ends = self._sizes(block)
            require(sources, "no product before it can be split to match")
            # Summing a wide result moves more bytes than gathering it, and gathering splits the
            # same weight. So the sum must split as much again.
            require(sources >= ends or not product.is_wide, "summing its wide result would not pay")
        except Unsupported as error:
            self.stops[node] = stopped_at(node, error)
            return None
        return block

    def _sizes(self, block: Block) -> tuple[int, int]:
        """The elements of the matrices that the block splits: before its ends, and in them.

        Those that all ranks keep do not count. A block may read only two of a modulation's six
        parts, and would otherwise take a fused QKV product away from its attention.
        """
        sizes = [0, 0]
        for node, reads in block.reads.items():
            if product := self._products.get(node):
                share = 1 - common_share(reads[product.weight])
                sizes[node in block.ends] += round(share * product.inner * product.outer)
        return sizes[0], sizes[1]

    def _block(self, product: Product, ranks: int) -> Block:
        node, failures = product.node, []
        axes = [
            inner_axis(node, index, len(known_shape(node.inputs[index], self._shapes)))
            for index in (0, 1)
        ]
        for masks in partitions(self._segments(product, axes[1 - product.weight]), ranks):
            reads = [[{axis: mask} for mask in masks] for axis in axes]
            reads += [[{}] * ranks for _ in node.inputs[2:]]
            try:
                return Tracer(self._products, self.taken, node, reads).block()
            except Stopped as stop:
                if not stop.may_vary:
                    raise
                failures.append(stop)
        if ranks > 2:
            # This raises if two ranks fail too, and then gives a better reason than their number.
            self._block(product, 2)
        uneven = f"its heads, columns or blocks of scales do not go round {ranks} ranks"
        require(ranks == 2 and failures, uneven)
        raise max(failures, key=lambda stop: stop.progress)

    def _segments(self, product: Product, axis: int) -> list[int]:
        """The extents of the tensors that a Concat joins into the product's input, if one does.

        FLUX projects an attention and an MLP at once, and each rank needs a part of both.
        """
        value, computed = product.node.inputs[1 - product.weight], self._products.computed
        # Counted from the end, the axis stays the same where a Reshape merges batch and tokens.
        axis -= len(self._shapes.of(value) or ())
        while value in computed and (node := value.producer()):
            if is_op(node, "Concat"):
                shapes = [self._shapes.of(it) or () for it in node.inputs]
                extents = [shape[axis] for shape in shapes if len(shape) >= -axis]
                if sum(extents) == product.inner:
                    return list(map(int, extents))
            if not (is_op(node, "Cast", "Flatten", "Mul", "Reshape") or quantises(node)):
                break
            value = next(it for it in node.inputs if it in computed)
        return [product.inner]

    def gathers(self, excluded: set[ir.Node], model_bytes: int) -> list[list[Block]]:
        """The products to split by columns, in groups that share one all-gather.

        Products of one depth do not depend on one another, so their results can be joined.
        """
        groups: dict[Any, list[Block]] = defaultdict(list)
        for node, product in self._products.items():
            if node not in self.taken and node not in excluded and self._may_gather(product):
                try:
                    block = self._by_columns(product)
                except Unsupported as error:
                    self.not_gathered[node] = stopped_at(node, error)
                else:
                    self.taken.update(block.reads)
                    result = node.outputs[0]
                    kind, shape = self._shapes.type_of(result), self._shapes.of(result) or ()
                    groups[self._products.depths[node], kind, shape[:-1]].append(block)
        paying = []
        for group in groups.values():
            stored = {value for block in group for value in self._products[block.last].stored}
            spared = weights.bytes_of(stored) * (1 - 1 / self._ranks)
            if spared >= min(_PAYING_BYTES, _PAYING_SHARE * model_bytes):
                paying.append(group)
                continue
            for block in group:
                self.taken.difference_update(block.reads)
                self.not_gathered[block.last] = Stopped(block.last, _TOO_SMALL)
        return paying

    def _may_gather(self, product: Product) -> bool:
        """Whether it is an output head, which feeds no product, or modulates the tokens.

        A modulation has one row for all the tokens of a sample, so there is little to gather. Any
        other product lies inside a block, where a gather would move more than the block's sum.
        """
        if not product.is_wide or product.weight == 0:
            return False
        if (fed := next(self._products.fed_by(product), None)) is None:
            return True
        own, tokens = (
            [extent for extent in (self._shapes.of(it.node.outputs[0]) or ())[:-1] if extent != 1]
            for it in (product, fed)
        )
        # The tokens may have an axis of their own, or share one with the batch.
        per_row = sympy.prod(tokens, sympy.S.One) / sympy.prod(own)
        return bool(per_row != 1 and (per_row.is_integer or len(own) < len(tokens)))

    def _by_columns(self, product: Product) -> Block:
        """An all-gather needs equal parts, so only the last rank's is short, and it is padded."""
        node, ranks = product.node, self._ranks
        require_summable(node, self._products)
        axis = len(known_shape(node.outputs[0], self._shapes)) - 1
        owners = np.arange(product.outer) // -(-product.outer // ranks)
        require(owners[-1] == ranks - 1, f"its columns do not go round {ranks} ranks")
        wants = [{axis: owners == rank} for rank in range(ranks)]
        reads = zip(*(rules.inputs_for(node, [it], self._shapes) for it in wants), strict=True)
        return Tracer(self._products, self.taken, node, list(map(list, reads))).block()
