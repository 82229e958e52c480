"""The ways to share an axis among the ranks, from the best to the worst.

Nothing in a graph says how long a head is, or how many heads share a key. So each divisor is a
candidate, and the rules refuse the wrong ones.
"""

from collections.abc import Iterator
from itertools import accumulate

from sympy import divisors

# Products are faster where their extents are multiples of a large power of two. That is worth this
# much imbalance.
_TOLERATED = 1.02


def partitions(extent: int, ranks: int) -> Iterator[tuple[int, ...]]:
    """Each is the offsets at which the ranks' ranges start, and then the extent."""
    candidates = [
        (unit, groups, [unit * count for count in counts])
        for unit in divisors(extent)
        for groups in divisors(extent // unit)
        if groups < ranks and 0 not in (counts := _counts(extent // unit, groups, ranks))
    ]
    least = _TOLERATED * -(-extent // ranks)
    candidates.sort(key=lambda it: (max(*it[2], least), it[1], -it[0]))
    yield from dict.fromkeys((0, *accumulate(sizes)) for _, _, sizes in candidates)


def _counts(units: int, groups: int, ranks: int) -> list[int]:
    """Each rank's units, if none may have units of two groups, or with one group any."""
    return [
        count for sharers in _evenly(ranks, groups) for count in _evenly(units // groups, sharers)
    ]


def _evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]
