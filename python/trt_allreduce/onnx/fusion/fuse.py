"""Applies the fusions to a model, in the order of their gains, and reports on each."""

import onnx_ir as ir
from onnx_ir.passes import common

from ..graph.nodes import Unsupported, attribute, label, require
from ..graph.plugins import fields_of, group_of, is_ours
from ..graph.shapes import Shapes
from ..report import FusedProduct, LeftAlone, NotFused, Report
from . import all_reduce_norm, matmul_all_reduce, norm_matmul, norms
from .dataflow import Dataflow
from .products import is_product, product_of
from .replication import rank_dependent


def fuse_all(model: ir.Model, shapes: Shapes, report: Report, *, products: bool = False) -> None:
    """Fuses in the main graph of a sorted model, and reports on every all-reduce.

    With `products`, a norm goes into the products behind it, and a sum into the product before it.
    A norm that no product takes still goes into its sum, or it would be several more kernels.
    """
    flow, nodes = Dataflow(model.graph, shapes), list(model.graph)
    sums = [it for it in model.graph.all_nodes() if it.op_type == "AllReduce" and is_ours(it)]
    differing = {group: rank_dependent(model, flow, group) for group in set(map(group_of, sums))}
    reasons = _fuse_norms_with_products(flow, nodes, report) if products else {}
    for node in sums:
        tag, unlike = attribute(node, "tag", 0), differing[group_of(node)]
        product = matmul_all_reduce.product_before(flow, node) if products else None
        try:
            require(node.graph is model.graph, "it is in a subgraph")
            report.epilogues[tag] = all_reduce_norm.fuse(flow, node, unlike)
        except Unsupported as reason:
            if not (
                product and _fuse_sum_with_product(flow, product, node, unlike, report, reasons)
            ):
                report.not_fused.append(NotFused(label(node), tag, str(reason)))
        else:
            report.fused.append(tag)
            if product:
                reasons[product] = "its sum is fused with a norm that no later product takes"
    for node in (it for it in nodes if products and is_product(flow, it)):
        if not flow.is_replaced(node):
            report.products_left.append(LeftAlone(label(node), _why_left(flow, node, reasons)))
    flow.commit()
    if products:
        common.RemoveUnusedNodesPass()(model)


def _fuse_norms_with_products(
    flow: Dataflow, nodes: list[ir.Node], report: Report
) -> dict[ir.Node, str]:
    """Returns why each other product that reads a norm is left."""
    reasons: dict[ir.Node, str] = {}
    # A layer that talks to no peer still needs its group's communicator, and checks its rank.
    fields = next((fields_of(it) for it in nodes if is_ours(it)), {})
    for x, norm in norms.find_all(flow, nodes):
        try:
            fused = norm_matmul.fuse(flow, x, norm, fields)
        except Unsupported as reason:
            reasons |= dict.fromkeys(norm_matmul.readers_of(flow, norm), str(reason))
        else:
            report.products.extend(FusedProduct(label(it), "NormMatMul") for it in fused)
    return reasons


def _fuse_sum_with_product(
    flow: Dataflow,
    product: ir.Node,
    reduce: ir.Node,
    differing: dict[ir.Value, str],
    report: Report,
    reasons: dict[ir.Node, str],
) -> bool:
    try:
        residual_left = matmul_all_reduce.fuse(flow, product, reduce, differing)
    except Unsupported as reason:
        reasons[product] = str(reason)
        return False
    report.products.append(FusedProduct(label(product), "MatMulAllReduce"))
    if residual_left:
        report.residuals_left.append(LeftAlone(label(product), residual_left))
    return True


def _why_left(flow: Dataflow, node: ir.Node, reasons: dict[ir.Node, str]) -> str:
    """A fault of the product's own comes before one of the nodes around it."""
    try:
        product_of(flow, node)
    except Unsupported as reason:
        return str(reason)
    return reasons.get(node, "it has neither a norm right before it nor a sum right after it")
