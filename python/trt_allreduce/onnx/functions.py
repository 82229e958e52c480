"""Inlines local functions: a node in one that is called twice would have one tag for two layers."""

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter

from onnx import ModelProto, NodeProto, checker, inliner

from .graphs import nodes

FunctionId = tuple[str, str]


def inline_holders(model: ModelProto, wanted: Callable[[NodeProto], bool]) -> ModelProto:
    """Inlines the functions that hold a wanted node, directly or through other functions."""
    heights = _heights_above(model, wanted)
    # Callers first: only in the main graph is it known which attributes a call leaves out.
    for height in sorted(set(heights.values()), reverse=True):
        level = [key for key in heights if heights[key] == height]
        _spell_out_defaults(model, level)
        try:
            model = inliner.inline_selected_functions(model, level)
        except (RuntimeError, checker.ValidationError) as error:
            names = ", ".join(name for _, name in level)
            raise ValueError(f"cannot inline the local functions {names}: {error}") from error
    return model


def _heights_above(model: ModelProto, wanted: Callable[[NodeProto], bool]) -> dict[FunctionId, int]:
    """For each function that leads to a wanted node, the longest chain of calls to one."""
    bodies: dict[FunctionId, list[NodeProto]] = {}
    for function in model.functions:
        bodies.setdefault((function.domain, function.name), []).extend(nodes(function))
    callees = {
        key: {(node.domain, node.op_type) for node in body} & bodies.keys()
        for key, body in bodies.items()
    }
    heights: dict[FunctionId, int] = {}
    try:
        for key in TopologicalSorter(callees).static_order():
            below = [heights[callee] for callee in callees[key] & heights.keys()]
            if below or any(map(wanted, bodies[key])):
                heights[key] = 1 + max(below, default=0)
    except CycleError as error:
        _, name = error.args[1][0]
        raise ValueError(f"the local function {name} calls itself") from None
    return heights


def _spell_out_defaults(model: ModelProto, chosen: list[FunctionId]) -> None:
    """ONNX's inliner drops an attribute that a call leaves to the function's default."""
    defaults = {
        (function.domain, function.name, function.overload): function.attribute_proto
        for function in model.functions
        if (function.domain, function.name) in chosen
    }
    for node in nodes(model.graph):
        given = {attribute.name for attribute in node.attribute}
        offered = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(default for default in offered if default.name not in given)
