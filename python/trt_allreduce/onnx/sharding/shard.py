"""`shard`, from a model's file to a folder of ranks."""

import math
from os import PathLike
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from ..._folder.layout import Layout, Split
from ..._native.arguments import signed, strategy_named
from ..._native.library import limits
from ..files import weights
from ..fusion.fuse import fuse_all
from ..graph import passes, plugins
from ..graph.nodes import describe, label
from ..graph.randomness import draws
from ..graph.shapes import Shapes
from ..report import Report
from . import folder
from .blocks import Block, Finder
from .rank_model import RankModel
from .report import ShardReport, SplitBlock

# Slice takes its bounds as inputs from opset 10, and Pad from 11.
_LEAST_OPSET = 11


def shard(
    source: str | PathLike[str],
    target: str | PathLike[str],
    ranks: int,
    *,
    fuse: bool = True,
    fuse_products: bool = False,
    strategy: str = "auto",
    group: str = "tp",
    first_tag: int = 1,
) -> ShardReport:
    """Splits the model at `source` over `ranks` ranks, and writes their files into `target`.

    Raises ValueError for a bad model or argument, or if nothing can be split, and OSError if a
    file cannot be read or written. The folder then stays as it was.
    """
    source, target, ranks = Path(source), Path(target), signed(ranks, "ranks", 64)
    if not 2 <= ranks <= limits().world_size:
        raise ValueError(f"cannot split over {ranks} ranks: use 2 to {limits().world_size}")
    if fuse_products and not fuse:
        raise ValueError("the products cannot be fused while fusion is off: choose one of the two")
    fields = {"strategy": strategy_named(strategy), "group": plugins.checked_group(group)}
    first_tag = plugins.checked_tag(signed(first_tag, "first_tag", 64))
    model = passes.load(source)
    inputs = {source, *weights.data_files(model)}
    _flatten(model)
    shapes = Shapes(model)
    finder = Finder(model.graph, shapes)
    blocks, whole = finder.find(ranks)
    if not blocks:
        why = "its main graph has no MatMul or Gemm with a weight"
        why = next((f"for {it.node}, {it.reason}" for it in reversed(whole)), why)
        raise ValueError(f"nothing in {source} can be split over {ranks} ranks: {why}")

    splits = {
        str(value.name): Split(axis, [mask.nonzero()[0].tolist() for mask in masks])
        for block in blocks
        for value, (axis, masks) in block.split_tensors().items()
    }
    layout = Layout(ranks, dict(sorted(splits.items())))
    shares = [_share(finder, blocks, rank) for rank in range(ranks)]
    listed = [SplitBlock(label(it.last), it.kind, tag) for tag, it in enumerate(blocks, first_tag)]
    report = ShardReport(listed, whole, list(layout.splits), shares)
    with folder.replacing_ranks(target, layout, inputs) as (staged, split):
        for rank in range(ranks):
            own = RankModel(model, shapes, rank, fields | {"world_size": ranks, "split": split})
            own.split(blocks, first_tag)
            common.RemoveUnusedNodesPass()(own.model)
            report.weight_shares.append(_weight_bytes(own.model) / _weight_bytes(model))
            if fuse:
                fusion = report.fusion if rank == 0 else Report()
                fuse_all(own.model, Shapes(own.model), fusion, products=fuse_products)
            folder.write_rank(own.model, staged, rank, split)
    return report


def _flatten(model: ir.Model) -> None:
    """Leaves one sorted graph with unique names, whose constants are initializers.

    Refuses a model that no split could reproduce.
    """
    if (opset := model.opset_imports.get("", 1)) < _LEAST_OPSET:
        raise ValueError(f"the model's opset is {opset}: export it with {_LEAST_OPSET} or later")
    # Before IR version 4, every initializer had to be an input too.
    if model.ir_version < 4:
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    passes.inline(model, lambda _: True)
    for node in model.graph.all_nodes():
        # The report goes by these names, and the passes below would make up others.
        node.name = label(node)
        if plugins.communicates(node):
            raise ValueError("the model has collectives, so it is a rank of one split already")
    for node in (it for outer in model.graph for it in draws(outer, model)):
        remedy = "export it in eval mode" if "Dropout" in node.op_type else "make them an input"
        raise ValueError(f"each rank would draw other random numbers in {describe(node)}: {remedy}")
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    weights.map_tensors(model, weights.readable)


def _share(finder: Finder, blocks: list[Block], rank: int) -> float:
    """The fraction of the products' weights that a rank holds. Split output layers do not count."""
    reads = {node: it for block in blocks for node, it in block.parts[rank].reads.items()}
    output_layers = {block.last for block in blocks if block.is_output_layer}
    held, total = 0.0, 0
    for product in (it for it in finder.products if it not in output_layers):
        masks = reads[product][1].values() if product in reads else ()
        total += (size := math.prod(finder.extents(product)))
        held += size * math.prod(mask.mean() for mask in masks)
    return float(held / total) if total else 1.0


def _weight_bytes(model: ir.Model) -> int:
    stored = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in stored if tensor is not None)
