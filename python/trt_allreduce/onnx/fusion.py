"""Finds an all-reduce, an optional bias, the residual and RMSNorm, and makes them one node."""

import math
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto, helper

from . import rms_norm
from .dataflow import Dataflow, NoMatch, require
from .graphs import attribute, label, nodes
from .plugin_node import MAX_HIDDEN, is_ours, tag_of
from .replication import rank_dependent
from .report import NotFused, Report


def fuse(model: ModelProto, folder: Path, report: Report) -> None:
    """Fuses in the main graph of a sorted model, and reports on every all-reduce."""
    flow = Dataflow(model, folder)
    differing = rank_dependent(model.graph, flow)
    in_main_graph = {id(node): node for node in model.graph.node}
    for node in nodes(model.graph):
        if node.op_type != "AllReduce" or not is_ours(node):
            continue
        try:
            require(id(node) in in_main_graph, "it is in a subgraph")
            _fuse_one(flow, node, differing)
        except NoMatch as reason:
            report.not_fused.append(NotFused(label(node), tag_of(node), str(reason)))
        else:
            report.fused.append(tag_of(node))
    flow.commit()


def _fuse_one(flow: Dataflow, reduce: NodeProto, differing: dict[str, str]) -> None:
    require(len(reduce.input) == len(reduce.output) == 1, "it has not one input and one output")
    require(not attribute(reduce, "plan", ""), "it has an execution plan")
    additions, residual, bias = _match_additions(flow, reduce.output[0])
    term, new_residual = reduce.input[0], additions[-1].output[0]
    norm = rms_norm.match(flow, new_residual)
    normed, vectors = norm.nodes[-1].output[0], [norm.weight, *bias]

    require(0 <= norm.eps < math.inf, f"the norm's eps is {norm.eps}")
    _require_no_broadcast(flow, term, residual, vectors)
    _require_one_type(flow, [term, residual, normed, *vectors])
    # In a two-shot, each rank adds only its part of the residual, and gets the rest from its peers.
    if source := differing.get(residual):
        raise NoMatch(f"the residual may differ between ranks, as it depends on {source}")

    inputs, outputs = [term, residual, *vectors], [normed, new_residual]
    fused = helper.make_node("AllReduceRmsNorm", inputs, outputs, reduce.name, domain=reduce.domain)
    fused.attribute.extend([*reduce.attribute, helper.make_attribute("eps", norm.eps)])
    flow.replace([reduce, *additions, *norm.nodes], fused, at=additions[-1])


def _match_additions(flow: Dataflow, total: str) -> tuple[list[NodeProto], str, list[str]]:
    """The Add nodes after a sum, the residual, and a list of the bias if there is one."""
    first, addend = flow.follow(total, "Add")
    if not flow.is_stored(addend):
        return [first], addend, []
    second, residual = flow.follow(first.output[0], "Add")
    require(not flow.is_stored(residual), f"the residual, {residual}, is a constant")
    return [first, second], residual, [addend]


def _require_no_broadcast(flow: Dataflow, term: str, residual: str, vectors: list[str]) -> None:
    """The plugin takes a residual of the term's shape, and vectors as long as its last axis.

    Exported graphs seldom prove two dynamic extents equal. Those are left to the plugin, which
    refuses a call in which they differ.
    """
    hidden = (flow.shape_of(vectors[0]) or [0])[-1] or 0
    for name in vectors:
        require(flow.is_stored(name), f"the weight, {name}, is not a constant")
        require(flow.shape_of(name) == [hidden], f"{name} is not a vector of the hidden size")
    require(1 < hidden <= MAX_HIDDEN, f"the weight's length is {hidden}, not 2 to {MAX_HIDDEN}")
    shapes = [shape for name in (term, residual) if (shape := flow.shape_of(name)) is not None]
    fit = all(shape and shape[-1] in (None, hidden) for shape in shapes)
    alike = len({tuple(extent == 1 for extent in shape) for shape in shapes}) <= 1
    require(fit and alike, f"{term} and {residual} may be broadcast to each other or to the weight")


def _require_one_type(flow: Dataflow, names: list[str]) -> None:
    types = set(map(flow.type_of, names)) - {TensorProto.UNDEFINED}
    require(len(types) == 1, "the sum, the weight and the norm's output are not of one type")
