"""Says why each product and each weight stays whole."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import onnx_ir as ir

from ..files import weights
from ..graph.nodes import is_op, operator_of
from .plan import Plan
from .report import WholeWeights
from .stops import IN_SUBGRAPH, NO_RULE, Stopped

# These causes are by design, and no node is to blame.
VECTORS = "vectors and scalars, such as the weights of norms, are too small to split"
EMBEDDINGS = "an embedding is split only with an output head that shares it"
_READ_WHOLE = "every rank needs all of its result, and gathering that would not pay"
_MULTIPLIES_TERM = "each rank multiplies its term of a sum by all of the weight"
# Before this many products, a result is a residual or the like, and not the inside of a block.
_MANY = 3


def of_products(plan: Plan) -> dict[ir.Node, Stopped]:
    """Each product has been tried as the last of a block, but only some are.

    A query's projection stays whole because its attention does, so it takes that one's cause.
    """
    causes = dict(plan.stops)
    # For each product inside a block that stays whole, the next one in that block.
    nexts: dict[ir.Node, ir.Node] = {}
    inside: set[ir.Node] = set()
    for node, stop in plan.stops.items():
        product = plan.products[node]
        fed = [it.node for it in islice(plan.products.fed_by(product), _MANY)]
        feeds_whole = bool(fed) and all(it in plan.stops for it in fed)
        # A wide product, as that from a latent to the keys, begins a block sooner than it ends one.
        may_begin = node not in inside or product.is_wide
        if node in plan.partials.nodes:
            causes[node] = Stopped(node, _MULTIPLIES_TERM)
        elif feeds_whole and len(fed) < _MANY and may_begin and node not in plan.not_gathered:
            nexts[node] = fed[0]
            inside.update(fed)
        elif node not in inside and node not in plan.not_gathered and stop.reason != NO_RULE:
            causes[node] = Stopped(node, _READ_WHOLE)
    for node in reversed(nexts):
        causes[node] = causes[nexts[node]]
    return causes


def of_weights(plan: Plan, whole: Iterable[ir.Value]) -> list[WholeWeights]:
    """Groups these initializers by the operator and the reason that keep them whole."""
    causes = {
        value: stop
        for node, stop in of_products(plan).items()
        for value in plan.products[node].stored
    }
    groups = defaultdict(list)
    for value in sorted(whole, key=lambda it: -weights.bytes_of([it])):
        is_matrix = value.const_value is not None and len(value.const_value.shape) > 1
        cause = (causes.get(value) or _by_reader(plan, value)) if is_matrix else VECTORS
        key = (operator_of(cause.node), cause.reason) if isinstance(cause, Stopped) else cause
        groups[key].append((value, cause))
    found = []
    for group in groups.values():
        values = [value for value, _ in group]
        names = [str(value.name) for value in values]
        found.append(WholeWeights(str(group[0][1]), weights.bytes_of(values), names))
    return sorted(found, key=lambda it: -it.bytes)


def _by_reader(plan: Plan, value: ir.Value) -> Stopped | str:
    """The cause for a matrix that is the weight of no whole product."""
    products, waiting = plan.products, [value]
    # The loop also visits the values that it appends.
    for source in waiting:
        for node in source.consumers():
            if node not in products.places:
                return Stopped(node, IN_SUBGRAPH)
            if node.domain and products.weights.isdisjoint(node.outputs):
                return Stopped(node, NO_RULE)
            if products.constant.issuperset(node.outputs):
                waiting += [it for it in node.outputs if it not in waiting]
            elif is_op(node, "Gather", "GatherND") and products.computed.isdisjoint(node.outputs):
                return EMBEDDINGS
            elif node not in products:
                return Stopped(node, "only the weights of MatMul and Gemm are split")
    return "every rank needs all of the weight, or the model gives it as an output"
