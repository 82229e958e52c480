"""All the ranks of a group in one process, each with a thread of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from ._communicator import Communicator, unique_id
from ._errors import AbortedError, PeerFailedError
from ._interrupt import interruptibly

T = TypeVar("T")


class Group:
    def __init__(self, devices: Sequence[str | int], **settings: Any) -> None:
        """`settings` are those of `Communicator`."""
        self._threads = futures.ThreadPoolExecutor(len(devices), "trtar-rank")
        self.comms: list[Communicator] = []
        uid, ranks = unique_id(), range(len(devices))
        self.comms = self._each(
            lambda rank: Communicator(len(devices), uid, rank, devices[rank], **settings), ranks
        )

    def run(self, body: Callable[[Communicator], T]) -> list[T]:
        """Every rank's `body(comm)`. One that raises aborts the group, so that none waits."""

        def guarded(comm: Communicator) -> T:
            try:
                return body(comm)
            except BaseException:
                comm.abort()
                raise

        return self._each(guarded, self.comms)

    def _each(self, body: Callable[[Any], T], arguments: Sequence[Any]) -> list[T]:
        outcomes = [self._threads.submit(body, it) for it in arguments]
        interruptibly(lambda: futures.wait(outcomes), self.abort)
        errors = [error for it in outcomes if (error := it.exception())]
        if errors:
            # The other ranks' errors only say that this one has gone.
            raise min(errors, key=lambda it: isinstance(it, AbortedError | PeerFailedError))
        return [it.result() for it in outcomes]

    def abort(self) -> None:
        for comm in self.comms:
            comm.abort()

    def close(self) -> None:
        for comm in self.comms:
            comm.close()
        self._threads.shutdown()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()
