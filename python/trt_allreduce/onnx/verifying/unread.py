"""Checksums of the weights that a run reads only in part: embeddings, and experts with no token.

A rank's checksum of each slice along the split axis must be one of the whole weight's.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.nodes import is_op
from ..graph.plugins import NAMESPACE
from .runtime import Array


class Checksums(NamedTuple):
    axis: int
    sums: Array


def weights_of(node: ir.Node) -> Iterator[ir.Value]:
    """Those of several axes."""
    for it in node.inputs:
        if it and it.is_initializer() and (tensor := it.const_value) is not None:
            if len(tensor.shape) > 1 and tensor.dtype != ir.DataType.STRING:
                yield it


def of_rank(
    node: ir.Node, values: Mapping[ir.Value, Array], whole: ir.Graph
) -> Iterator[tuple[str, Checksums]]:
    """For a node that has just run, by the name of the whole model's weight."""
    # A plugin's node may have its weight transposed.
    is_idle = not node.domain and any(it in values and _is_empty(values[it]) for it in node.outputs)
    for weight in weights_of(node):
        # `shard` puts a number before the name of a weight that it has cut.
        name = re.sub(rf"^{NAMESPACE}/\d+/", "", str(weight.name))
        source = whole.initializers[name].const_value if name in whole.initializers else None
        if source is not None and (is_idle or is_op(node, "Gather")):
            array, shape = values[weight], source.shape.numpy()
            if (array.ndim, array.dtype) == (len(shape), source.dtype.numpy()):
                if len(split := np.flatnonzero(np.not_equal(array.shape, shape))) < 2:
                    yield name, checksums(array, int(split.sum()))


def _is_empty(array: Array) -> bool:
    return isinstance(array, np.ndarray) and not array.size


def checksums(weight: Array, axis: int) -> Checksums:
    others = tuple(it for it in range(weight.ndim) if it != axis)
    return Checksums(axis, weight.view(f"u{min(weight.itemsize, 8)}").sum(others, np.uint64))


def is_part_of(found: Checksums, weight: Array) -> bool:
    own = checksums(weight, found.axis).sums
    if own.shape == found.sums.shape:
        return np.array_equal(found.sums, own)
    return bool(np.isin(found.sums, own).all())
