"""Makes the report on a split."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from ..files import weights
from ..graph.nodes import is_op, label
from ..report import Report
from . import causes
from .plan import Plan
from .report import ShardReport, SplitBlock, WholeProduct


def main_obstacle(model: ir.Model, plan: Plan) -> str:
    """Why nothing can be split."""
    found = causes.of_weights(plan, weights.initializers(model))
    blamed = (it for it in found if it.reason not in (causes.VECTORS, causes.EMBEDDINGS))
    reasons = (f"for {it.tensors[0]}, {it.reason}" for it in blamed)
    return next(reasons, "it has no MatMul or Gemm with a weight")


def report_on(
    model: ir.Model, plan: Plan, held: list[Counter[str]], split_tensors: list[str], fusion: Report
) -> ShardReport:
    """`held` has, for each rank, the bytes that it holds of each of the model's initializers."""
    blocks = list(_blocks(plan))
    sizes = {value: weights.bytes_of([value]) for value in weights.initializers(model)}
    heads = {block.node for block in blocks if block.kind == "output head"}
    matrices = {
        value
        for node, product in plan.products.items()
        for value in product.stored
        if label(node) not in heads and len(plan.products.shapes.of(value) or ()) > 1
    }
    of_blocks, of_all = weights.bytes_of(matrices), sum(sizes.values())
    shares = [own.total() / of_all for own in held]
    whole = [it for it, size in sizes.items() if any(0 < size <= own[str(it.name)] for own in held)]
    warnings = []
    # Even the best split leaves each of two ranks with half of the model.
    if max(shares) > max(0.5, 1.5 / len(held)):
        warnings.append(
            f"a rank keeps {max(shares):.0%} of the model's weights, where an even split would "
            f"leave it {1 / len(held):.0%}"
        )
    return ShardReport(
        blocks=blocks,
        left_whole=[
            WholeProduct(label(node), label(stop.node), str(stop))
            for node, stop in causes.of_products(plan).items()
        ],
        split_tensors=split_tensors,
        block_shares=[
            sum(own[str(it.name)] for it in matrices) / of_blocks if of_blocks else 1.0
            for own in held
        ],
        weight_shares=shares,
        fusion=fusion,
        weight_bytes=[own.total() for own in held],
        all_reduces=len(plan.tags) - len(plan.gathers),
        all_gathers=len(plan.gathers),
        whole_weights=causes.of_weights(plan, whole),
        warnings=warnings,
    )


def _blocks(plan: Plan) -> Iterator[SplitBlock]:
    gathered = {block.last: plan.tags[group[0].last] for group in plan.gathers for block in group}
    tags = {end: plan.tags[node] for end, node in plan.partials.summed.items()}
    for block in plan.blocks:
        if (last := block.last) in gathered:
            yield from (SplitBlock(label(end), "embedding", tags[end]) for end in block.ends)
            kind = "modulation" if any(plan.products.fed_by(plan.products[last])) else "output head"
            yield SplitBlock(label(last), kind, gathered[last])
        else:
            attends = any(is_op(node, "Softmax", "Attention") for node in block.reads)
            yield SplitBlock(label(last), "attention" if attends else "MLP", tags[last])
