"""The ways to share an axis among the ranks, from the best to the worst.

Nothing in a graph says how wide an attention head is, or how many of them share a key-value head.
So every divisor of the extent is tried as that width, and the rules refuse a way that cuts a head.
"""

from collections.abc import Iterator
from functools import cache
from itertools import islice, product
from typing import Any

import numpy as np
from sympy import divisors

# Products are faster where their extents are multiples of a large power of two. So a way with wider
# units is preferred, as long as its largest range is at most this many times an even share.
_TOLERATED = 1.02
# The ways for an axis are all combinations of those for its segments, so both must be few.
_MOST_SEGMENTS = 3
_MOST_WAYS = 256


def partitions(segments: list[int], ranks: int) -> Iterator[list[Any]]:
    """Each way has a mask for each rank, which keeps one range of each of the axis's segments."""
    segments = segments if len(segments) <= _MOST_SEGMENTS else [sum(segments)]
    ranked = product(*(enumerate(_sizes(extent, ranks)) for extent in segments if extent))
    for way in islice(sorted(ranked, key=lambda it: sum(place for place, _ in it)), _MOST_WAYS):
        owners = np.concatenate([np.repeat(range(ranks), sizes) for _, sizes in way])
        yield [owners == rank for rank in range(ranks)]


@cache
def _sizes(extent: int, ranks: int) -> list[tuple[int, ...]]:
    """Each way has the length of each rank's range."""
    candidates = [
        (unit, groups, [unit * count for count in counts])
        for unit in divisors(extent)
        for groups in divisors(extent // unit)
        if groups < ranks and 0 not in (counts := _counts(extent // unit, groups, ranks))
    ]
    least = _TOLERATED * -(-extent // ranks)
    candidates.sort(key=lambda it: (max(*it[2], least), it[1], -it[0]))
    return list(dict.fromkeys(tuple(sizes) for _, _, sizes in candidates))


def _counts(units: int, groups: int, ranks: int) -> list[int]:
    """How many units each rank gets, if the units form equal groups and no rank spans two groups.

    A group is the query heads of one key-value head, so such a rank needs only one of those.
    """
    return [
        count for sharers in _evenly(ranks, groups) for count in _evenly(units // groups, sharers)
    ]


def _evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]
