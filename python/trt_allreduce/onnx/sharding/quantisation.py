"""The rule for the nodes that quantise or dequantise: a tensor is split together with its scales.

A stored weight and its scales are cut in the file. So no node comes between them, their
dequantisation and their product, which is the pattern that TensorRT fuses.
"""

import numpy as np

from ..graph.nodes import QUANTISERS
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
    if not op.node.attributes.get_int("block_size"):
        # TensorRT's own operators have another default than ONNX's.
        axis = op.axis(0 if op.node.domain else 1, op.result)
        return {0: op.want[axis]} if shape not in ((), (1,)) and axis in op.want else {}
    if len(shape) != len(op.result):
        # A dynamic quantiser takes one scale for the whole tensor, by which it scales its scales.
        require_aligned(shape in ((), (1,)), "its scales do not fit its blocks")
        return {}
    masks = {
        axis: mask if shape[axis] == op.result[axis] else _kept_of_blocks(op, axis, shape) > 0
        for axis, mask in op.want.items()
    }
    return {axis: mask for axis, mask in masks.items() if not mask.all()}


def attributes(op: Operation) -> dict[str, int]:
    if not op.node.attributes.get_int("block_size") or len(op.node.outputs) > 1:
        return {}
    shape = op.shape(1)
    blocked = (it for it in op.want if len(shape) == len(op.result) and shape[it] != op.result[it])
    cut = any(not _are_whole(op, axis, _kept_of_blocks(op, axis, shape)) for axis in blocked)
    return {"block_size": _SMALLER_BLOCK} if cut else {}


def _kept_of_blocks(op: Operation, axis: int, scales: Shape) -> np.ndarray:
    """How many of the elements of each block are wanted.

    ModelOpt writes an INT4 weight with one block in each row, and names the rows as its axis. So
    the axis with the blocks is told by the shapes, and not by that attribute.
    """
    size, mask = op.node.attributes.get_int("block_size", 1), op.want[axis]
    fits = op.result[axis].is_Integer and scales[axis] == -(-len(mask) // size)
    require_aligned(fits, "its scales do not fit its blocks")
    kept: np.ndarray = np.add.reduceat(mask, range(0, len(mask), size), dtype=int)
    may_cut = size > _SMALLER_BLOCK and "Dequantize" in op.node.op_type
    is_cut_evenly = may_cut and set(kept) - {0} == {_SMALLER_BLOCK}
    require_aligned(_are_whole(op, axis, kept) or is_cut_evenly, "a block of scales would be cut")
    return kept


def _are_whole(op: Operation, axis: int, kept: np.ndarray) -> bool:
    size, mask = op.node.attributes.get_int("block_size", 1), op.want[axis]
    return np.array_equal(np.repeat(kept > 0, size)[: len(mask)], mask)
