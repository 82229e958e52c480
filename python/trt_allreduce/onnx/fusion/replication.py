"""Finds the tensors that differ between the ranks of a group, as far as one rank's graph shows."""

import onnx_ir as ir

from ..graph.nodes import describe, is_op, nested, reads
from ..graph.plugins import communicates, group_of, is_ours
from ..graph.randomness import draws
from .dataflow import Dataflow

_SUMS = ("AllReduce", "AllReduceRmsNorm", "AllReduceLayerNorm", "MatMulAllReduce")


def rank_dependent(model: ir.Model, flow: Dataflow, group: str) -> dict[ir.Value, str]:
    """Maps each such tensor of a sorted model to the source of the difference, in words.

    The sources are a sum's input, random numbers, and a collective that scatters, has a root or
    runs on another group. What is computed from them differs too, until a collective gives all
    ranks of the group the same result.
    """

    def replicates(node: ir.Node) -> bool:
        return node.op_type in (*_SUMS, "AllGather") and is_ours(node) and group_of(node) == group

    sums = (node for node in model.graph if node.op_type in _SUMS and is_ours(node))
    sources = {it: f"the partial sum {it.name}" for node in sums for it in flow.operands(node)[:1]}
    drawn: set[ir.Value] = set()
    for node in (it for it in model.graph if not replicates(it)):
        read, random = reads(node), list(draws(node, model))
        if random or not drawn.isdisjoint(read):
            drawn.update(node.outputs)
        # A collective needs equal shapes, but a random number may decide one, as in NonZero.
        elif is_op(node, "Shape", "Size"):
            continue
        diverging = [it for it in (node, *nested(node)) if communicates(it) and not replicates(it)]
        found = [sources[it] for it in read if it in sources] + [*map(describe, diverging)]
        if found or random:
            sources |= dict.fromkeys(node.outputs, min(found or map(describe, random)))
    return sources
