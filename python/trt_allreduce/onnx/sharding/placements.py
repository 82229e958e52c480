"""How a tensor lies on the ranks. The placements have the names that PyTorch's DTensor gives them.

- Replicate: every rank has the whole tensor. That is the placement of most tensors.
- Shard: each rank has some indices of some axes, which may be any. `tracing.py` finds these.
- Partial: each rank has one term of a sum, in the whole tensor's shape. `partials.py` finds these.

An all-gather turns a shard into a replica, and an all-reduce does that to a partial sum. A replica
becomes a shard with no collective, since each rank can cut out its own part.
"""

import math
from typing import Any

import numpy as np

from .stops import require_aligned

# One rank's part of a tensor. It maps each split axis, counted from the front, to a mask of the
# indices that the rank has. A dynamic axis, such as batch times heads, has no fixed length, so
# there the mask repeats. An empty selection splits no axis, and so is the whole tensor.
Selection = dict[int, Any]
# A selection for each rank. They may differ in size, and overlap at a shared key-value head.
Shard = list[Selection]


def same(first: Selection, second: Selection) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(mask, second[axis]) for axis, mask in first.items()
    )


def hull(selections: list[Selection]) -> Selection:
    """The smallest selection that covers each of these, as for a tensor with several readers."""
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


def only_axis(shard: Shard) -> int | None:
    """The axis that every rank splits, if no rank splits another."""
    axes = {tuple(selection) for selection in shard}
    return min(axes)[0] if len(axes) == 1 == len(min(axes)) else None


def common_share(shard: Shard) -> float:
    """The share of a tensor's elements that every rank has."""
    share = 1.0
    for axis in set().union(*shard):
        masks = [selection[axis] for selection in shard if axis in selection]
        length = math.lcm(*map(len, masks))
        share *= np.all([np.resize(mask, length) for mask in masks], axis=0).mean()
    return share


def terms_of(shard: Shard, axis: int) -> Shard:
    """A sum must count each index once, so ranks that hold the same indices divide them up."""
    held = np.array([selection[axis] for selection in shard])
    terms = np.zeros_like(held)
    holders, kinds = np.unique(held, axis=1, return_inverse=True)
    for kind, ranks in enumerate(map(np.flatnonzero, holders.T)):
        require_aligned(len(ranks), "it sums over indices that no rank would have")
        parts = np.array_split(np.flatnonzero(kinds == kind), len(ranks))
        for rank, indices in zip(ranks, parts, strict=True):
            terms[rank, indices] = True
    require_aligned(terms.any(axis=1).all(), "it sums over fewer indices than there are ranks")
    return [{axis: mask} for mask in terms]
