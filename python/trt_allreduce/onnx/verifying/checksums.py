"""Compares the weights that `shard` has stored with the whole model's.

A run cannot show them all. It reads few rows of an embedding and few experts, one token makes no
use of its query, and an output such as a class hides most of what came before it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from ..files import weights
from ..graph.nodes import is_op, stored
from ..graph.plugins import NAMESPACE

# `shard` puts a number before the name of a weight that it has cut, and of a constant that it adds.
_PREFIX = re.compile(rf"^{NAMESPACE}/\d+/(?!constant$)")


def differences(whole: ir.Graph, ranks: list[ir.Graph]) -> Iterator[str]:
    """Names each weight of a rank that is not some of the whole weight's slices, in their order."""
    parts = defaultdict(list)
    for rank, graph in enumerate(ranks):
        for name, value in graph.initializers.items():
            parts[_PREFIX.sub("", name)].append((rank, stored(value)))
    constants = (node.outputs[0] for node in whole if is_op(node, "Constant"))
    sources = [it for it in (*whole.initializers.values(), *constants) if it.name in parts]
    for value in tqdm(sources, "comparing weights", leave=False, delay=1, disable=None):
        if (source := stored(value)) is None:
            continue
        of_source = cache(partial(_checksums, source))
        for rank, part in parts[str(value.name)]:
            if part is not None and (axis := _cut_axis(part, source)) is not None:
                # Each `in` goes on from where the one before it stopped.
                slices = iter(of_source(axis))
                if not all(it in slices for it in _checksums(part, axis)):
                    yield (
                        f"rank {rank}'s weight is not the whole model's {value.name}, so it is "
                        "damaged or of another model"
                    )


def _cut_axis(part: weights.Tensor, source: weights.Tensor) -> int | None:
    """None if the two cannot be compared slice by slice.

    If no axis is cut it is the longest, since a checksum needs 8 bytes for each place in a slice.
    """
    is_alike = (part.dtype, len(part.shape)) == (source.dtype, len(source.shape))
    if not is_alike or part.dtype in (ir.DataType.STRING, ir.DataType.COMPLEX128):
        return None
    shape = source.shape.numpy()
    axes = np.flatnonzero(np.not_equal(part.shape.numpy(), shape))
    return None if len(axes) > 1 else int(axes[0] if len(axes) else np.argmax(shape or [1]))


def _checksums(tensor: weights.Tensor, axis: int) -> list[int]:
    """Of each slice. Each place in it has its own factor, so the order of the elements counts."""
    array = np.atleast_1d(tensor.numpy())
    before, after = math.prod(array.shape[:axis]), math.prod(array.shape[axis + 1 :])
    bits = array.view(f"u{array.itemsize}").reshape(before, array.shape[axis], after)
    factors = np.random.default_rng(0).integers(2**64, size=(before, after), dtype=np.uint64)
    # An odd factor loses no bit of its element.
    factors |= np.uint64(1)
    sums: list[int] = np.einsum("ijk,ik->j", bits, factors, dtype=np.uint64).tolist()
    return sums
