"""Inputs for a model whose user has given none. They are ones that it could get in use."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.inputs import InputShapes, by_input, declared, dtype_of, inputs_of
from ..graph.nodes import attribute, is_op, stored

# A dynamic extent on the first axis, on the second, and on any later one. At first they differ, so
# that axes which a split has mixed up do not fit by chance. But an engine may take a batch of one,
# extents of different names may have to be equal, a mask's length may not say that it includes the
# cache, and an export with a cache may take only one token.
_EXTENTS = (2, 7, 3), (1, 7, 3), (3, 3, 3), (1, 7, 0), (2, 1, 3), (1, 1, 3), (1, 1, 1)
# The operators that pass their first input's values on.
_MOVING = "Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"


def attempts(
    graph: ir.Graph, shapes: InputShapes, fixed: Mapping[str, Sequence[int]] = {}
) -> Iterator[dict[str, Any]]:
    """Sets of inputs, of which the first that the model takes should be used.

    `fixed` has the shapes that an engine was built for, with -1 for an extent that may vary.
    """
    inputs, tried = inputs_of(graph), []
    given = by_input(shapes, {name: declared(value) for name, value in inputs.items()})
    for extents in _EXTENTS:
        named: dict[int | str, int] = {}
        for name, known in *fixed.items(), *given.items():
            pairs = zip(declared(inputs[name]) if name in inputs else (), known, strict=False)
            named |= {label: extent for label, extent in pairs if extent >= 0}
        for value in inputs.values():
            for axis, label in enumerate(declared(value)):
                named.setdefault(label, extents[min(axis, 2)])
        own = {name: given.get(name) or _shape(it, named, extents) for name, it in inputs.items()}
        for name in fixed.keys() & own.keys() - given.keys():
            own[name] = [a if a >= 0 else b for a, b in zip(fixed[name], own[name], strict=False)]
        if own not in tried:
            tried.append(own)
            masks = [it[-1] for name, it in own.items() if is_mask(name) and len(it) == 2]
            random, length = np.random.default_rng(0), next(iter(masks), 0)
            yield {name: _values(it, own[name], length, random) for name, it in inputs.items()}


def _shape(value: ir.Value, named: dict[int | str, int], extents: tuple[int, ...]) -> list[int]:
    def extent(axis: int, name: int | str) -> int:
        # Optimum names a mask's length "past_sequence_length + sequence_length".
        terms = re.split(r"\s*\+\s*", str(name))
        if name == "" or not all(it.isdecimal() or it in named for it in terms):
            return extents[min(axis, 2)]
        return sum(int(it) if it.isdecimal() else named[it] for it in terms)

    return [extent(*it) for it in enumerate(declared(value))]


def _values(value: ir.Value, shape: list[int], length: int, random: np.random.Generator) -> Any:
    """`length` is that of the attention mask, which counts the cached tokens too."""
    dtype, name, size = dtype_of(value), str(value.name).lower(), int(np.prod(shape))
    values: Any
    if dtype.kind == "b" or is_mask(name):
        values = np.ones(shape)
        # The last sequence is padded. Hiding more could hide a whole row, whose softmax is NaN.
        if is_mask(name) and len(shape) == 2 and min(shape) > 1:
            values[-1, -1] = 0
    elif dtype.kind in "iu" and "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]) + max(length - shape[-1], 0), shape)
    elif dtype.kind in "iu":
        # Spread over the whole table, so that each rank's part of a split one is read.
        last = min(_table_rows(value), default=2) - 1
        values = random.permutation(np.linspace(last, 0, size).round()).reshape(shape)
    elif re.search("time|sigma|guidance", name) and len(shape) < 2:
        values = random.uniform(0.1, 1, shape)
    else:
        values = random.standard_normal(shape)
    return np.array(values, order="C").astype(dtype)


def is_mask(name: str) -> bool:
    return re.search("mask(?!ed)", name.lower()) is not None


def _table_rows(value: ir.Value) -> Iterator[int]:
    """Of each table in which the value is looked up."""
    for node, index in value.uses():
        if is_op(node, *_MOVING) and index == 0:
            yield from _table_rows(node.outputs[0])
        elif is_op(node, "Gather") and index == 1:
            table = node.inputs[0]
            while table and (it := table.producer()) and re.search("Cast|uantize", it.op_type):
                table = it.inputs[0]
            if (tensor := stored(table)) is not None:
                yield tensor.shape.numpy()[attribute(node, "axis", 0)]
