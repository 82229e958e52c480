"""Inputs for a model whose user has given none."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from .graphs import is_op
from .input_shapes import InputShapes, by_input, declared, inputs_of

# A dynamic extent on the first axis, on the second, and on any later one. They differ, so that axes
# which a split has mixed up do not fit by chance. Some exports with a cache take only one token.
_EXTENTS = (2, 7, 3), (2, 1, 3), (1, 1, 1)


def attempts(graph: GraphProto, shapes: InputShapes) -> Iterator[dict[str, Any]]:
    """Sets of inputs, of which the first that the model takes should be used."""
    inputs = inputs_of(graph)
    given = by_input(shapes, {value.name: declared(value) for value in inputs})
    for extents in _EXTENTS:
        named: dict[int | str, int] = {}
        for value in inputs:
            named |= zip(declared(value), given.get(value.name, ()), strict=False)
        for value in inputs:
            for axis, name in enumerate(declared(value)):
                named.setdefault(name, extents[min(axis, 2)])
        random = np.random.default_rng(0)
        yield {
            value.name: _values(
                graph, value, given.get(value.name) or _shape(value, named, extents), random
            )
            for value in inputs
        }


def _shape(
    value: ValueInfoProto, named: dict[int | str, int], extents: tuple[int, ...]
) -> list[int]:
    def extent(axis: int, name: int | str) -> int:
        # Optimum names a mask's length "past_sequence_length + sequence_length".
        terms = re.split(r"\s*\+\s*", str(name))
        if name == "" or not all(it.isdecimal() or it in named for it in terms):
            return extents[min(axis, 2)]
        return sum(int(it) if it.isdecimal() else named[it] for it in terms)

    return [extent(*it) for it in enumerate(declared(value))]


def _values(
    graph: GraphProto, value: ValueInfoProto, shape: list[int], random: np.random.Generator
) -> Any:
    dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    # A mask with zeros could hide a whole row, whose softmax is then NaN.
    if dtype.kind == "b" or (dtype.kind in "iu" and "mask" in value.name.lower()):
        return np.ones(shape, dtype)
    if dtype.kind not in "iu":
        return random.standard_normal(shape).astype(dtype)
    tables = {
        node.input[0]
        for node in graph.node
        if is_op(node, "Gather") and node.input[1] == value.name
    }
    rows = [tensor.dims[0] for tensor in graph.initializer if tensor.name in tables and tensor.dims]
    return random.integers(min(rows, default=2), size=shape).astype(dtype)
