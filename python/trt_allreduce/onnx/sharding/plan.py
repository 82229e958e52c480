"""Everything that `shard` decides about a model, for all ranks at once."""

from dataclasses import dataclass

import onnx_ir as ir

from ..files import weights
from ..graph.plugins import checked_tag
from ..graph.shapes import Shapes
from .blocks import Finder
from .partials import Partials, carry
from .products import Products
from .stops import Stopped
from .tracing import Block


@dataclass(frozen=True)
class Plan:
    products: Products
    # All blocks in the graph's order, and those that are gathered, in groups with one all-gather.
    blocks: list[Block]
    gathers: list[list[Block]]
    partials: Partials
    # Why each product that stays whole could not be the last of a block.
    stops: dict[ir.Node, Stopped]
    # Those of them that could not be gathered either, for which that is the reason instead.
    not_gathered: set[ir.Node]
    # Each collective's tag, by the node that it follows or lies in. For a group, that is its first.
    tags: dict[ir.Node, int]


def plan_for(model: ir.Model, ranks: int, first_tag: int) -> Plan:
    products = Products(model.graph, Shapes(model))
    finder = Finder(products, ranks)
    blocks = finder.blocks()

    def carried() -> Partials:
        return carry(products, [end for block in blocks for end in block.ends], finder.taken)

    # Gathering a product that carries a partial sum, as an adapter's does, would cost a sum too.
    gathers = finder.gathers(carried().nodes, weights.bytes_of(weights.initializers(model)))
    blocks += [block for group in gathers for block in group]
    blocks.sort(key=lambda block: products.places[block.last])
    partials = carried()
    collectives = {*partials.summed.values(), *(group[0].last for group in gathers)}
    collectives.update(norm for block in blocks for norm in block.norms)
    in_order = sorted(collectives, key=products.places.__getitem__)
    tags = {node: checked_tag(tag) for tag, node in enumerate(in_order, first_tag)}
    stops = finder.stops | finder.not_gathered
    stops = {node: stops[node] for node in products if node not in finder.taken}
    return Plan(products, blocks, gathers, partials, stops, set(finder.not_gathered), tags)
