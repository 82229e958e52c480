"""`rewrite`, from one rank's file to another."""

from itertools import count
from os import PathLike, path
from pathlib import Path

import onnx_ir as ir

from ..._native.arguments import strategy_named
from ..files import saving
from ..fusion.fuse import fuse_all
from ..graph import passes, plugins
from ..graph.nodes import Unsupported, attribute, label
from ..graph.plugins import NAMESPACE, communicates, is_ours
from ..graph.shapes import Shapes
from ..report import LeftAlone, Report, Rewritten
from .dist_collective import replacement_for


def rewrite(
    source: str | PathLike[str],
    target: str | PathLike[str],
    *,
    strategy: str = "auto",
    group: str = "tp",
    first_tag: int = 1,
    fuse: bool = True,
    rank: int | None = None,
) -> Report:
    """Writes the model at `source` to `target`, with its collectives given to the plugins.

    Tags count up in the topological order of the nodes, past those that the plugins' nodes already
    have. They depend on no name or weight, so each rank's file of one model gets the same.

    `rank` is the rank whose weights the model holds. Its engine then fails on any other.

    Raises ValueError for a bad model or argument, and OSError if a file cannot be read or written.
    """
    strategy, report = strategy_named(strategy), Report()
    plugins.checked_group(group)
    plugins.checked_tag(first_tag)
    if rank is not None:
        plugins.checked_rank(rank)
    # `Path` drops the ending that makes this the name of a folder.
    if path.basename(target) in ("", ".", ".."):
        raise ValueError(f"{target} is a folder: name a file to write")
    model = passes.load(Path(source))
    # Each call of a function needs tags of its own, and may pass a tag to a plugin's node.
    passes.inline(model, communicates)
    plugins.check_fields(model)
    shapes = Shapes(model)
    _replace_collectives(model, shapes, strategy, group, first_tag, report)
    if not any(map(communicates, model.graph.all_nodes())):
        report.warnings.append(f"{source} has no collective: is it one rank of a sharded model?")
    if rank is not None and not _set_rank(model, group, rank):
        report.warnings.append(f"the rank was not set: no plugin node is of the group {group!r}")
    if fuse:
        fuse_all(model, shapes, report)
    saving.save(model, Path(source), Path(target))
    return report


def _replace_collectives(
    model: ir.Model, shapes: Shapes, strategy: str, group: str, first_tag: int, report: Report
) -> None:
    """Nodes are changed in place, so that their outputs stay the values that `shapes` knows."""
    taken = {attribute(node, "tag", 0) for node in model.graph.all_nodes() if is_ours(node)}
    free_tags = (plugins.checked_tag(tag) for tag in count(first_tag) if tag not in taken)
    for node in model.graph.all_nodes():
        # Tags follow this walk, and two ranks' files may list an If's branches either way round.
        if "then_branch" in node.attributes:
            node.attributes.add(node.attributes.pop("then_branch"))
        if node.op_type != "DistCollective":
            continue
        try:
            new = replacement_for(node, shapes.type_of(next(iter(node.inputs), None)))
        except Unsupported as reason:
            report.left_alone.append(LeftAlone(label(node), str(reason)))
            continue
        report.rewritten.append(Rewritten(label(node), tag := next(free_tags)))
        ours = node
        if new.local_reduction:
            ours = _exchange_before(node, tag, int(new.world_size or 0), shapes.opset)
            node.op_type, node.domain, node.name = new.local_reduction, "", ""
            node.attributes.clear()
        name = plugins.subgroup_name(group, new.members)
        plugins.become(ours, new.plugin, strategy, group=name, world_size=new.world_size, tag=tag)
        model.opset_imports.setdefault(NAMESPACE, 1)


def _exchange_before(node: ir.Node, tag: int, ranks: int, opset: int) -> ir.Node:
    """Makes the node's inputs every rank's copy of this rank's part of its one input.

    An all-to-all leaves those copies one after another on the first axis. Reducing them
    elementwise gives what a reduce-scatter gives.
    """
    # No other node has this tag, so no other tensor has these names.
    received = ir.val(f"{NAMESPACE}/tag{tag}")
    parts = [ir.val(f"{received.name}/from{rank}") for rank in range(ranks)]
    exchange = ir.node("AllToAll", node.inputs, outputs=[received], name=node.name)
    # Split takes the number of parts from its outputs until opset 18, and then from an attribute.
    counted = {"num_outputs": ranks} if opset >= 18 else {}
    node.prepend([exchange, ir.node("Split", [received], counted, outputs=parts, name="")])
    node.resize_inputs(ranks)
    for index, part in enumerate(parts):
        node.replace_input_with(index, part)
    return exchange


def _set_rank(model: ir.Model, group: str, rank: int) -> bool:
    """Returns whether a node is of the group. In any other group, a process has another rank."""
    was_set = False
    for node in filter(is_ours, model.graph.all_nodes()):
        name = plugins.group_of(node)
        stem, members = (name, []) if name == group else plugins.split_name(name)
        if stem != group:
            continue
        if members and rank not in members:
            raise ValueError(
                f"the node {label(node)} runs on the ranks {members}, and not on {rank}"
            )
        own = members.index(rank) if members else rank
        own = plugins.checked_rank(own, attribute(node, "world_size"))
        if (stated := attribute(node, "rank", own)) != own:
            raise ValueError(f"the node {label(node)} is already for rank {stated}, not {own}")
        node.attributes.add(ir.AttrInt64("rank", own))
        was_set = True
    return was_set
