"""A rank's optimisation profile, from the shapes that the user gives for the whole model."""

import math
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from ..._folder.layout import Layout
from ...tensorrt._cache_inputs import NEW_TOKENS, PAST, longest, shapes_of
from ..caching.limits import Limits
from ..graph.inputs import by_input, declared, inputs_of
from ..graph.nodes import is_op

# The least, the optimum and the largest: an input's shapes, or a shape tensor's values.
Bounds = list[list[int]]
Given = Sequence[Mapping[str, Sequence[int]]]

# Slice clamps its bounds to the tensor, so a wide range costs no memory. TensorRT 8.6 computes
# shapes in int32, and adds the extent to a negative bound.
_FARTHEST = 2**30
# The engines for a cache are tuned for a step that makes 1024 tokens.
_USUAL_PAST = 1023


def profile_of(
    graph: ir.Graph, shape_tensors: Collection[str], given: Given, layout: Layout, rank: int
) -> dict[str, Bounds]:
    """For each input that is dynamic, or whose values TensorRT needs in order to know a shape."""
    inputs = inputs_of(graph)
    whole = {name: layout.whole_shape(name, declared(it)) for name, it in inputs.items()}
    ordinary = {name: it for name, it in whole.items() if name not in shape_tensors}
    shapes = [
        by_input({name: it for name, it in flag.items() if name not in shape_tensors}, ordinary)
        for flag in given
    ]
    profile = {}
    for name, shape in whole.items():
        if name in shape_tensors:
            profile[name] = _values(inputs[name], shape, given)
        elif not all(isinstance(extent, int) for extent in shape):
            if (bounds := _bounds(name, shapes)) is None:
                raise ValueError(
                    f"the input {name} has the dynamic shape {shape}: give its optimum or its "
                    "largest shape, or for a decoder the size of its cache, as in --cache 1x4096"
                )
            profile[name] = [layout.own_shape(name, bound, rank) for bound in bounds]
    return profile


def profiles_for_cache(graph: ir.Graph, batch: int, length: int) -> list[dict[str, Bounds]]:
    """For a rewritten decoder. The first takes any shape, and a second only steps of one token."""
    inputs = {name: declared(it) for name, it in inputs_of(graph).items()}
    (limits := Limits.of(graph)).check(batch, length)
    past = longest(length) - 1

    def profile(best_new: int, most_new: int) -> dict[str, Bounds]:
        bounds = [
            shapes_of(limits.batch or 1, 1, 1, 1),
            shapes_of(batch, min(best_new, past), min(_USUAL_PAST, past), 1),
            shapes_of(batch, min(most_new, past), past, min(most_new, past)),
        ]
        return {
            name: [it.get(name) or [*it[PAST], *map(int, shape[1:])] for it in bounds]
            for name, shape in inputs.items()
        }

    # With the tokens fixed at one, TensorRT 8.6 has built a Llama whose logits were wrong for every
    # sequence but the first. The same graph was right under the first profile.
    return [profile(*NEW_TOKENS[-2:]), *([profile(1, 1)] if batch == 1 else [])]


def _bounds(name: str, given: Given) -> Bounds | None:
    """As in trtexec, a bound that is not given is the optimum."""
    least, best, most = given
    if (optimum := best.get(name, most.get(name))) is None:
        return None
    bounds = [list(it) for it in (least.get(name, optimum), optimum, most.get(name, optimum))]
    if not all(a <= b <= c for a, b, c in zip(*bounds, strict=False)):
        raise ValueError(
            f"the least, optimum and largest shapes of {name} are not in order: {bounds}"
        )
    return bounds


def _values(value: ir.Value, shape: list[int | str], given: Given) -> Bounds:
    name = str(value.name)
    if not all(isinstance(extent, int) for extent in shape):
        raise ValueError(f"the input {name} decides a shape, so its own must not be {shape}")
    size = math.prod(map(int, shape))
    if wrong := {len(flag[name]) for flag in given if name in flag} - {size}:
        raise ValueError(
            f"the input {name} decides a shape, and has {size} values, not {wrong.pop()}: give "
            "its values as its shapes"
        )
    if bounds := _bounds(name, given):
        return bounds
    if not (roles := _roles_in_slices(value)):
        raise ValueError(
            f"the input {name} decides a shape: give its least and largest values as its shapes"
        )
    # The engine is tuned for a slice that takes all.
    optimum = _FARTHEST if roles == {"ends"} else 0
    return [[value] * size for value in (-_FARTHEST, optimum, _FARTHEST)]


def _roles_in_slices(value: ir.Value) -> set[str]:
    """Whether the input's values lead to the starts or to the ends of Slice nodes."""
    roles, waiting, seen = set(), [value], set()
    while waiting:
        for node, index in waiting.pop().uses():
            if is_op(node, "Slice") and index > 0:
                roles.add(index)
            elif node not in seen:
                seen.add(node)
                waiting += node.outputs
    return {role for index, role in [(1, "starts"), (2, "ends")] if index in roles}
