"""`shard`, from a model's file to a folder of ranks."""

from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from ..._folder.layout import Layout, Split
from ..._native.arguments import signed, strategy_named
from ..._native.library import limits
from ..files import weights
from ..fusion.fuse import fuse_all
from ..graph import passes, plugins
from ..graph.shapes import Shapes
from ..report import Report
from . import folder, progress, reporting
from .collectives import Collectives
from .editing import Editor
from .plan import Plan, plan_for
from .preparing import prepare
from .rank_model import RankPart
from .report import ShardReport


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
    prepare(model)
    plan = plan_for(model, ranks, first_tag)
    if not plan.blocks:
        why = reporting.main_obstacle(model, plan)
        raise ValueError(f"nothing in {source} can be split over {ranks} ranks: {why}")

    splits = {
        str(value.name): Split(axis, [mask.nonzero()[0].tolist() for mask in masks])
        for block in plan.blocks
        for value, (axis, masks) in block.split_tensors().items()
    }
    layout, fusion, held = Layout(ranks, dict(sorted(splits.items()))), Report(), []
    with folder.replacing_ranks(target, layout, inputs) as (staged, split):
        for rank in progress.bar(range(ranks), "splitting", unit="rank", delay=0):
            editor = _rank_of(model, plan, rank, fields | {"world_size": ranks, "split": split})
            held.append(Counter[str]())
            for value in weights.initializers(own := editor.model):
                held[-1][editor.origins.get(value, str(value.name))] += weights.bytes_of([value])
            if fuse:
                fuse_all(own, Shapes(own), Report() if rank else fusion, products=fuse_products)
            folder.write_rank(own, staged, rank, split)
    return reporting.report_on(model, plan, held, list(layout.splits), fusion)


def _rank_of(model: ir.Model, plan: Plan, rank: int, fields: dict[str, Any]) -> Editor:
    editor = Editor(model)
    for block in plan.blocks:
        RankPart(editor, plan.products.shapes, block, rank).cut()
    Collectives(editor, plan, rank, fields).insert()
    common.RemoveUnusedNodesPass()(editor.model)
    return editor
