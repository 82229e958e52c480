"""Which shapes have a CUDA graph."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

# A graph is valid only while its execution context keeps its shapes, so each has a context of its
# own. All share one block of memory, but each still takes some of the host's.
MAX_GRAPHS = 16
# The counts are halved after so many calls, which bounds their number and forgets old traffic.
HALF_LIFE = 1024

Graph = TypeVar("Graph")


class GraphCache(Generic[Graph]):
    """Keeps the most frequent shapes.

    A new graph costs as much as a hundred replays. Replacing the least recently used one would pay
    that at every step of a decoder, whose texts all pass through the same many lengths.
    """

    def __init__(self, most: int = MAX_GRAPHS) -> None:
        self._most = most
        self.graphs: dict[Hashable, Graph] = {}
        self._counts: Counter[Hashable] = Counter()
        self._calls = 0

    def look_up(self, shapes: Hashable) -> Graph | None:
        """Counts a call."""
        self._calls += 1
        if self._calls % HALF_LIFE == 0:
            self._counts = +Counter({key: count // 2 for key, count in self._counts.items()})
        self._counts[shapes] += 1
        return self.graphs.get(shapes)

    def admits(self, shapes: Hashable) -> bool:
        """The margin keeps shapes that are about as frequent from replacing each other."""
        if len(self.graphs) < self._most:
            return self._counts[shapes] > 1
        return self._counts[shapes] > 2 * self._counts[self._rarest()] + 4

    def add(self, shapes: Hashable, graph: Graph) -> Graph | None:
        """Returns the graph that gives way, if one must."""
        evicted = self.graphs.pop(self._rarest()) if len(self.graphs) == self._most else None
        self.graphs[shapes] = graph
        return evicted

    def _rarest(self) -> Hashable:
        return min(self.graphs, key=self._counts.__getitem__)
