"""Where the partial sums are summed.

A node that is linear in a partial sum gives another one. So a sum can be put off until something
needs it whole, and partial sums that meet on the way share one all-reduce. It is put off only as
far as that gains: a product with its all-reduce right behind it is what the fusions look for.
"""

from collections.abc import Container
from dataclasses import dataclass, field

import onnx_ir as ir

from ..graph.nodes import is_op
from ..graph.plugins import ELEMENT_TYPES
from .products import Products


def _inputs(op_types: str, *indices: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(op_types.split(), indices)


_REARRANGING = "Expand Flatten Gather GatherElements GatherND Reshape Slice Squeeze Tile Transpose"
# The operators that are linear in any one of these inputs, if all the others are replicated.
_FACTORS = _inputs(f"{_REARRANGING} Unsqueeze Cast Div Neg ReduceMean ReduceSum", 0)
_FACTORS |= _inputs("Gemm MatMul Mul", 0, 1)
# The operators that are linear in these inputs together. No indices stand for all.
_ADDENDS = _inputs("Add Concat Sub Sum") | _inputs("Where", 1, 2)
_ADDENDS |= _inputs("ScatterElements ScatterND", 0, 2)


@dataclass
class Partials:
    # For each end of a block, the node whose result is summed: the end itself, or a later one.
    summed: dict[ir.Node, ir.Node] = field(default_factory=dict)
    # The nodes whose results are partial sums.
    nodes: set[ir.Node] = field(default_factory=set)
    # The replicated inputs that are added to a partial sum, which only one rank may do.
    added_once: list[tuple[ir.Node, int]] = field(default_factory=list)
    # The Gemm nodes whose bias is instead added behind the sum, where a fusion can take it in.
    biased: list[ir.Node] = field(default_factory=list)
    # The inputs of Add nodes that are instead added behind a sum, each with the summed node.
    # In a term, a residual's largest channels would set the scales of the compression int8.
    residuals: list[tuple[ir.Node, int, ir.Node]] = field(default_factory=list)


def carry(products: Products, ends: list[ir.Node], taken: Container[ir.Node]) -> Partials:
    """`taken` has the nodes of the blocks, whose inputs are already spoken for."""
    # The nodes that could give a partial sum, each with the inputs that would then be partial.
    partial: dict[ir.Node | None, list[int]] = {end: [] for end in ends}
    for node in (it for it in products.places if it not in taken):
        indices = [
            index
            for index, value in enumerate(node.inputs)
            if value and value.producer() in partial and _only_use(products, value) == (node, index)
        ]
        if indices := _linear_in(products, node, indices):
            partial[node] = indices
    # Going backwards, a node carries its partial sums if it gains by that, or if its reader does.
    found, sums = Partials(), dict[ir.Node | None, ir.Node]()
    for node in (it for it in reversed(products.places) if it in partial):
        gains = len(partial[node]) > 1 or is_op(node, "ReduceMean", "ReduceSum")
        if node in sums or gains or not partial[node]:
            total = sums.setdefault(node, node)
            found.nodes.add(node)
            sums |= {it.producer(): total for at in partial[node] if (it := node.inputs[at])}
            others = [at for at in _addends(node) if at not in partial[node] and node.inputs[at]]
            if total is node and not partial[node]:
                found.biased += [node] * len(others)
            else:
                found.added_once += [(node, index) for index in others]
    for end in ends:
        found.summed[end] = _past_reshape(products, sums[end], partial, found.biased)
    for node, index in list(found.added_once):
        if sums[node] in found.summed.values() and _is_residual(products, node, index, sums[node]):
            found.added_once.remove((node, index))
            found.residuals.append((node, index, sums[node]))
    return found


def _is_residual(products: Products, node: ir.Node, index: int, total: ir.Node) -> bool:
    """Whether that input is an activation that only Add nodes of one shape take to the sum."""
    shapes = {products.shapes.of(it) for it in (*node.inputs, total.outputs[0]) if it}
    if node.inputs[index] in products.constant or None in shapes or len(shapes) > 1:
        return False
    while (
        node is not total and is_op(node, "Add") and (use := _only_use(products, node.outputs[0]))
    ):
        node = use[0]
    return node is total and is_op(node, "Add")


def _only_use(products: Products, value: ir.Value) -> tuple[ir.Node, int] | None:
    """A partial sum has the whole tensor's shape, so nodes that need only that do not count."""
    uses = [use for use in products.readers(value) if not _is_only_measured(products, *use)]
    return uses[0] if len(uses) == 1 and not value.is_graph_output() else None


def _is_only_measured(products: Products, node: ir.Node, index: int) -> bool:
    if index or node not in products.places or not is_op(node, *_REARRANGING.split()):
        return False
    return not node.outputs[0].is_graph_output() and not products.readers(node.outputs[0])


def _addends(node: ir.Node) -> list[int]:
    if node.op_type == "Gemm":
        return [*range(2, len(node.inputs))]
    return (
        [*(_ADDENDS[node.op_type] or range(len(node.inputs)))] if node.op_type in _ADDENDS else []
    )


def _linear_in(products: Products, node: ir.Node, indices: list[int]) -> list[int]:
    """Those of these inputs that may be partial sums, if the node's result is to be one."""
    if not indices or node.domain or products.shapes.type_of(node.outputs[0]) not in ELEMENT_TYPES:
        return []
    if node.op_type in _FACTORS:
        return [index for index in indices if index in _FACTORS[node.op_type]][:1]
    if node.attributes.get_string("reduction", "none") not in ("none", "add"):
        return []
    return [index for index in indices if index in _addends(node)]


def _past_reshape(
    products: Products,
    node: ir.Node,
    partial: dict[ir.Node | None, list[int]],
    biased: list[ir.Node],
) -> ir.Node:
    """A sum can be fused with a norm only if no Reshape stands between them.

    One that keeps the last axis changes neither the sum nor the addition of a vector.
    """
    shapes, use = products.shapes, _only_use(products, node.outputs[0])
    if not use or not is_op(use[0], "Reshape") or use[0] not in partial:
        return node
    before, after = shapes.of(node.outputs[0]), shapes.of(use[0].outputs[0])
    is_vector = node not in biased or len(shapes.of(node.inputs[2]) or ()) == 1
    return use[0] if before and after and before[-1] == after[-1] and is_vector else node
