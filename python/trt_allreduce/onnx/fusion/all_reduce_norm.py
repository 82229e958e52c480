"""Finds an all-reduce, an optional bias, the residual and a norm, and makes them one node."""

import math
from typing import Any

import onnx_ir as ir

from ..._native.library import limits
from ..graph.nodes import Unsupported, attribute, require, stored
from . import norms
from .dataflow import Dataflow


def fuse(flow: Dataflow, reduce: ir.Node, differing: dict[ir.Value, str]) -> str:
    """Matches the pattern, checks it, and replaces it. Returns the name of what was fused."""
    if len(reduce.inputs) != 1 or len(reduce.outputs) != 1 or (term := reduce.inputs[0]) is None:
        raise Unsupported("it has not one input and one output")
    require(not attribute(reduce, "plan"), "it has an execution plan")
    additions, residual, bias = _match_additions(flow, reduce.outputs[0])
    last, new_residual = additions[-1], additions[-1].outputs[0]
    norm = norms.match(flow, new_residual)
    parameters = [it for it in (norm.weight, norm.shift) if it is not None]
    quantisers, out_scale = norms.quantisers_of(flow, norm.result)

    require(0 <= norm.eps < math.inf, f"the norm's eps is {norm.eps}")
    require(math.isfinite(norm.weight_offset), f"the weight's offset is {norm.weight_offset}")
    hidden = _require_no_broadcast(flow, term, residual, [*parameters, *bias])
    _require_types(flow, [term, residual, new_residual, norm.result, *bias], parameters)
    # In a two-shot, each rank adds only its part of the residual, and gets the rest from its peers.
    if source := differing.get(residual):
        raise Unsupported(f"the residual may differ between ranks, as it depends on {source}")

    addends = []
    # The plugin does not broadcast, but a dynamic extent may be 1 in only one of the two.
    # Broadcasting the term gives the same as broadcasting its sum.
    for role, own, other in ("term", term, residual), ("residual", residual, term):
        if flow.shapes.may_stretch(own, other):
            shape = flow.add(new_residual, f"{role}/shape", "Shape", other)
            own = flow.add(new_residual, role, "Expand", own, shape)
        addends.append(own)
    if norm.is_layer_norm and norm.shift is None:
        parameters.append(norms.zero_shift(flow, norm, hidden))
    fields = {"eps": norm.eps, "weight_offset": norm.weight_offset or None, "out_scale": out_scale}
    fused = ir.node(
        "AllReduceLayerNorm" if norm.is_layer_norm else "AllReduceRmsNorm",
        [*addends, *parameters, *bias],
        {**reduce.attributes, **fields},
        domain=reduce.domain,
        num_outputs=2,
        name=reduce.name,
    )
    last.prepend(fused)
    normed, *copies = [it.outputs[0] for it in quantisers] or [norm.result]
    successors = dict(zip((normed, new_residual), fused.outputs, strict=True))
    successors |= {it: flow.add(it, "copy", "Identity", fused.outputs[0]) for it in copies}
    flow.replace([reduce, *additions, *norm.nodes, *quantisers], successors)
    return ("LayerNorm" if norm.is_layer_norm else "RMSNorm") + (", in FP8" if quantisers else "")


def _match_additions(flow: Dataflow, total: ir.Value) -> tuple[list[ir.Node], ir.Value, list[Any]]:
    """The Add nodes after a sum, the residual, and a list of the bias if there is one."""
    first, addend = flow.follow(total, "Add")
    if stored(addend) is None:
        return [first], addend, []
    second, residual = flow.follow(first.outputs[0], "Add")
    require(stored(residual) is None, f"the residual, {residual.name}, is a constant")
    return [first, second], residual, [addend]


def _require_no_broadcast(
    flow: Dataflow, term: ir.Value, residual: ir.Value, vectors: list[ir.Value]
) -> int:
    """The plugin takes a residual of the term's shape, and vectors as long as its last axis.

    Dynamic extents, which may or may not differ, pass this check. Returns the vectors' length.
    """
    hidden, most = (flow.shape_of(vectors[0]) or [0])[-1] or 0, limits().hidden
    for it in vectors:
        require(stored(it) is not None, f"the weight, {it.name}, is not a constant")
        require(flow.shape_of(it) == [hidden], f"{it.name} is not a vector of the hidden size")
    require(1 < hidden <= most, f"the weight's length is {hidden}, not 2 to {most}")
    shapes = [shape for it in (term, residual) if (shape := flow.shape_of(it)) is not None]
    fit = all(shape and shape[-1] in (None, hidden) for shape in shapes)
    alike = len({tuple(extent == 1 for extent in shape) for shape in shapes}) <= 1
    fit = fit and hidden in (flow.row_length(term), flow.row_length(residual))
    both = f"{term.name} and {residual.name}"
    require(fit and alike, f"{both} may be broadcast to each other or to the weight")
    return hidden


def _require_types(flow: Dataflow, tensors: list[ir.Value], parameters: list[ir.Value]) -> None:
    types = set(filter(None, map(flow.type_of, tensors)))
    require(len(types) <= 1, "the sum, the residual and the norm's output are not of one type")
    own = set(map(flow.type_of, parameters))
    fits = len(own) == 1 and (own <= types or own == {ir.DataType.FLOAT} or not types)
    require(fits, "the norm's weight and shift are not both of the sum's type, or both float32")
