"""The rule for the nodes that quantise or dequantise: a tensor is split together with its scales.

A stored weight and its scales are cut in the file. So no node comes between them, their
dequantisation and their product, which is the pattern that TensorRT fuses.
"""

import numpy as np

from ..graph.nodes import QUANTISERS, blocks_of
from ..graph.shapes import Shape
from .operation import Operation, rule
from .placements import Selection
from .stops import require_aligned

# TensorRT takes 4-bit integer weights in blocks of 128 or of 64. The blocks of its other types have
# a single size, which is smaller. So only a larger block may be cut into blocks of this size.
_SMALLER_BLOCK = 64


@rule(" ".join(QUANTISERS))
def _quantise(op: Operation) -> list[Selection]:
    """The further inputs are the scale and the zero point."""
    given = [*enumerate(op.node.inputs)][1:]
    return [op.want, *({} if value is None else scales(op, op.shape(at)) for at, value in given)]


def scales(op: Operation, shape: Shape) -> Selection:
    """The part of the scales, which have this shape, that goes with the wanted part."""
    size = blocks_of(op.node)[1]
    # A dynamic quantiser has blocks, but takes one scale for the whole tensor as its input.
    if shape in ((), (1,)) and not (size and len(shape) == len(op.result)):
        return {}
    if len(shape) == 1 and not size:
        # TensorRT's own operators have another default than ONNX's.
        axis = op.axis(0 if op.node.domain else 1, op.result)
        return {0: op.want[axis]} if axis in op.want else {}
    require_aligned(len(shape) == len(op.result), "its scales do not fit its blocks")
    masks = {
        axis: mask if shape[axis] == op.result[axis] else _kept_of_blocks(op, axis, shape) > 0
        for axis, mask in op.want.items()
        # Unless the node states its blocks, one scale for a whole axis serves any part of it.
        if shape[axis] != 1 or size
    }
    return {axis: mask for axis, mask in masks.items() if not mask.all()}


def attributes(op: Operation) -> dict[str, int]:
    if not (size := blocks_of(op.node)[1]) or len(op.node.outputs) > 1:
        return {}
    shape = op.shape(1)
    blocked = (it for it in op.want if len(shape) == len(op.result) and shape[it] != op.result[it])
    cut = any(not _are_whole(op.want[at], _kept_of_blocks(op, at, shape), size) for at in blocked)
    return {"block_size": _SMALLER_BLOCK} if cut else {}


def _kept_of_blocks(op: Operation, axis: int, scales: Shape) -> np.ndarray:
    """How many of the elements of each block are wanted.

    ModelOpt writes an INT4 weight with one block in each row, and names the rows as its axis. So
    the axis with the blocks is told by the shapes, and so is their size if the node states none.
    """
    stated, mask, count = blocks_of(op.node)[1], op.want[axis], scales[axis]
    is_fixed = op.result[axis].is_Integer and count.is_Integer and count > 0
    size = stated or (len(mask) // int(count) if is_fixed else 0)
    fits = is_fixed and size and count == -(-len(mask) // size)
    require_aligned(fits, "its scales do not fit its blocks")
    kept: np.ndarray = np.add.reduceat(mask, range(0, len(mask), size), dtype=int)
    # A node states one size for all axes, so a smaller one would not fit the blocks of another.
    is_only_axis = sum(own != extent for own, extent in zip(scales, op.result, strict=True)) < 2
    may_cut = stated > _SMALLER_BLOCK and is_only_axis and "Dequantize" in op.node.op_type
    is_cut_evenly = may_cut and set(kept) - {0} == {_SMALLER_BLOCK}
    require_aligned(_are_whole(mask, kept, size) or is_cut_evenly, "a block of scales would be cut")
    return kept


def _are_whole(mask: np.ndarray, kept: np.ndarray, size: int) -> bool:
    return np.array_equal(np.repeat(kept > 0, size)[: len(mask)], mask)
