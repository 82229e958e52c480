"""The `Work` that the backend returns for a call."""

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native.interrupt import interruptibly
from ._staging import Copies, write_back

# As for PyTorch's own backends, a timeout of zero leaves only the group's.
_NO_TIMEOUT = timedelta(0)
_POLL_SECONDS = 0.001


class Work(dist.Work):  # type: ignore[misc]
    """Is complete once all of `parts` are, and `copies` have gone back to the caller's tensors."""

    def __init__(
        self, outputs: list[Tensor], parts: Sequence[Any] = (), copies: Copies | None = None
    ) -> None:
        super().__init__()
        self._outputs, self._parts, self._copies = outputs, parts, copies

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        for part in self._parts:
            part.wait(timeout)
        if copies := self._copies:
            write_back(copies)
            self._copies = None
            if copies[0][1].is_cuda:
                # This stream need not be the one that made the copies, nor the next one to wait.
                stream = torch.cuda.current_stream(copies[0][1].device)
                self._parts = [OnStream(stream)]
                for _, copy in copies:
                    copy.record_stream(stream)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if self._copies and all(it.is_completed() for it in self._parts):
            self.wait()
        return not self._copies and all(it.is_completed() for it in self._parts)

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        """On a GPU, `wait` holds up only the stream. The future hands that on to other streams."""
        self.wait()
        gpus = {x.device for x in self._outputs if x.is_cuda}
        future: Any = torch.futures.Future(devices=[*gpus])
        future.set_result(self._outputs)
        return future

    def _source_rank(self) -> int:
        return int(self._parts[0]._source_rank())


class OnStream:
    """A part of a `Work`: all that a CUDA stream holds now. `check` raises if that has failed."""

    def __init__(self, stream: Any, check: Callable[[], None] = lambda: None) -> None:
        self._stream, self._event, self._check = stream, stream.record_event(), check

    def wait(self, timeout: timedelta) -> None:
        """As with NCCL, the current stream waits, and the thread does so only given a timeout."""
        gpu = self._stream.device_index
        # A stream need not wait for itself, and the public way to ask for the current one is slow.
        if torch._C._cuda_getCurrentRawStream(gpu) != self._stream.cuda_stream:
            self._event.wait(torch.cuda.current_stream(gpu))
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise _late(timeout)
                time.sleep(_POLL_SECONDS)

    def is_completed(self) -> bool:
        is_done: bool = self._event.query()
        self._check()
        return is_done


class OnThread(Work):
    """A call that another thread makes. `abort` ends it, if Ctrl-C comes during a wait."""

    def __init__(
        self, outputs: list[Tensor], call: "futures.Future[Any]", abort: Callable[[], None]
    ) -> None:
        super().__init__(outputs)
        self._call, self._abort = call, abort

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        seconds = timeout.total_seconds() or None
        if not self._call.done():
            interruptibly(lambda: futures.wait([self._call], seconds), self._abort)
        if not self._call.done():
            raise _late(timeout)
        self._call.result()
        return True

    def is_completed(self) -> bool:
        return self._call.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._call.exception() if self._call.done() else None

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        self._call.add_done_callback(lambda _: future.set_result(None))
        # An error that a callback raises fails the future for C++ too, unlike `set_exception`.
        return future.then(lambda _: self.wait() and self._outputs)


def _late(timeout: timedelta) -> Any:
    return dist.DistBackendError(f"the call has not ended within {timeout.total_seconds():g} s")
