"""Keeps a group's calls in the order of the program, since ranks pair their calls by order."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from .._arrays.tracing import running_tracer
from .._native.interrupt import interruptibly
from .._native.threads import on_new_thread
from ._work import OnThread, Work


class ThreadOrder:
    """A call on the CPU blocks until the peers come, so an asynchronous one goes to a thread."""

    _last: Future[Any] | None = None

    def run(
        self, call: Callable[[], Any], outputs: list[Any], is_async: bool, abort: Callable[[], None]
    ) -> Any:
        """`call` may return a `Work`, which the next call then waits for."""
        # A tracer's state is per thread, and a call must see it in order to refuse.
        if is_async and not running_tracer():
            mode = torch.inference_mode(torch.is_inference_mode_enabled())
            self._last = on_new_thread(mode(_complete), call, after=self._last)
            return OnThread(outputs, self._last, abort)
        self.finish(abort)
        return _complete(call) or Work(outputs)

    def finish(self, abort: Callable[[], None]) -> None:
        if self._last is not None and not self._last.done():
            interruptibly(self._last.exception, abort)


class StreamOrder:
    """A communicator runs one call at a time, though its caller may change streams."""

    def __init__(self) -> None:
        self.stream: Any = None
        self.gpu: int | None = None
        self.handle: int | None = None

    def follow(self, gpu: int) -> None:
        """Makes `stream` the current one, which first waits for that of the last call."""
        # `torch.cuda.current_stream` is slow, as it builds an object.
        if (handle := torch._C._cuda_getCurrentRawStream(gpu)) == self.handle:
            return
        last, self.stream = self.stream, torch.cuda.current_stream(gpu)
        self.gpu, self.handle = gpu, handle
        # CUDA allows no dependency between a capture and work outside it.
        if last is not None and _is_capturing(last) == _is_capturing(self.stream):
            self.stream.wait_stream(last)


def _complete(call: Callable[[], Any]) -> Any:
    if (work := call()) is not None:
        work.wait()
    return work


def _is_capturing(stream: Any) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())
