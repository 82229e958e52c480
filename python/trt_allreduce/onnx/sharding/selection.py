"""The part of a tensor that one rank has."""

from typing import Any

import numpy as np

# For each split axis, counted from the front, a mask of the indices that are kept. On a dynamic
# axis, such as batch times heads, the mask repeats. An empty selection is the whole tensor.
Selection = dict[int, Any]


class Stop(Exception):
    """A split cannot be followed through a node. The message says why, of "it", the node."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Stop(reason)


def hull(selections: list[Selection]) -> Selection:
    """The least selection that holds all of these."""
    joined = {}
    for axis in set.intersection(*map(set, selections)):
        masks = [selection[axis] for selection in selections]
        if len(set(map(len, masks))) == 1 and not (mask := np.any(masks, axis=0)).all():
            joined[axis] = mask
    return joined


def within(have: Selection, want: Selection) -> Selection:
    """What to keep of a tensor that holds the part `have`, so as to get the part `want`."""
    masks = {axis: mask[have[axis]] if axis in have else mask for axis, mask in want.items()}
    return {axis: mask for axis, mask in masks.items() if not mask.all()}


def fraction(selection: Selection) -> float:
    return float(np.prod([mask.mean() for mask in selection.values()]))
