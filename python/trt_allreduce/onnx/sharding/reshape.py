"""Where a split goes in a Reshape.

A Reshape keeps the order of the elements, so a selection of its output is a pattern that repeats
along that order. The same pattern is a selection of the input, if one mask an axis can express it.
"""

import functools
import math

import numpy as np
import sympy

from ..graph.arithmetic import Extent
from ..graph.nodes import require
from ..graph.shapes import Shape
from .placements import Selection
from .stops import require_aligned

_UNPROVEN = "the shapes around it are dynamic in a way that hides where the split axis goes"


def source_of(want: Selection, source: Shape, result: Shape) -> Selection:
    first, last = min(want), max(want)
    source_end, result_end = _common_end(source, result, last + 1)
    require(all(it.is_Integer for it in result[first + 1 : result_end]), _UNPROVEN)
    masks = [
        want[axis] if axis in want else np.ones(int(result[axis]), bool)
        for axis in range(first, result_end)
    ]
    pattern = _product(masks).ravel()

    extents = _covering(source[:source_end], len(pattern))
    pattern = np.resize(pattern, extents)
    axes = range(len(extents))
    masks = [pattern.any(axis=tuple(other for other in axes if other != axis)) for axis in axes]
    require_aligned(
        np.array_equal(_product(masks), pattern), "a rank would get only a part of a head"
    )
    start = source_end - len(extents)
    return {start + axis: mask for axis, mask in enumerate(masks) if not mask.all()}


def _common_end(source: Shape, result: Shape, least: int) -> tuple[int, int]:
    """An axis of each shape, from which on both hold the same number of elements.

    The result's is at or after `least`, so the axes from there on are whole and can be ignored.
    Both shapes have the same size, so it is also enough that the axes before hold the same number.
    """
    cuts = [(at, _size(source[:at]), _size(source[at:])) for at in range(len(source) + 1)]
    return next(
        (at, other)
        for other in range(least, len(result) + 1)
        for at, before, after in cuts
        if before == _size(result[:other]) or after == _size(result[other:])
    )


def _size(shape: Shape) -> Extent:
    return math.prod(shape, start=sympy.S.One)


def _covering(source: Shape, period: int) -> list[int]:
    """The last extents of the shape whose product is a multiple of the pattern's length.

    A mask repeats along a dynamic axis, so such an axis gives only the factor that is missing.
    """
    extents: list[int] = []
    for axis in reversed(range(len(source))):
        missing = period // math.gcd(period, math.prod(extents))
        if missing == 1:
            return extents
        if source[axis].is_Integer:
            extents.insert(0, int(source[axis]))
            continue
        # The whole tensor is a multiple of the pattern, so its first axis has the missing factor.
        require(axis == 0 or (source[axis] / missing).is_integer, _UNPROVEN)
        return [missing, *extents]
    require(math.prod(extents) % period == 0, _UNPROVEN)
    return extents


def _product(masks: list[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.logical_and.outer, masks, np.ones((), bool))
