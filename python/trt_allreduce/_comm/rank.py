"""What all of a communicator's calls share: its handle, its waits, and its count of refusals."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from .._arrays.tracing import refuse_if_tracing
from .._errors import InvalidArgumentError
from .._native.arguments import parse_stream
from .._native.device import HOST, Device
from .._native.driver import PER_THREAD_STREAM
from .._native.handle import Handle, ProcessLocal
from .._native.interrupt import interruptibly
from .._native.library import check, library

T = TypeVar("T")
P = ParamSpec("P")
Self = TypeVar("Self", bound="Rank")


@dataclass(slots=True)
class Prepared:
    """A call that has passed its checks, and lacks only its addresses and its stream."""

    # Takes the communicator, the addresses and the stream, and gives a status.
    launch: Callable[[Handle, list[int], int], int]
    uses_nccl: bool = False
    # Of a product: the output's shape, and the size of the memory whose address follows that.
    shape: tuple[int, ...] = ()
    scratch_bytes: int = 0


# What the method returns, the call, its addresses, its stream, and what must live until it is made.
# An object of a class would take longer to make than the call's checks.
Call = tuple[T, Prepared, list[int], int, object]


class Rank(ProcessLocal):
    rank: int
    world_size: int
    device: str  # "host" or "cuda:N"

    def _adopt(self, handle: Handle, device: Device) -> None:
        self._owned: Handle | None = handle
        # A call on another thread keeps the handle alive past `close`, and `abort` must reach it.
        self._abortable = weakref.ref(handle)
        self._pid = os.getpid()
        self._device, self.device = device, device.name
        self._started_nccl = False
        self.rank = library().trtar_comm_rank(self._handle)
        self.world_size = library().trtar_comm_world_size(self._handle)

    @property
    def _handle(self) -> Handle:
        # This is on the path of every call, and `bool(handle)` would be a call of Python code.
        if (handle := self._owned) is None or not handle.pointer:
            raise InvalidArgumentError("the communicator is closed")
        return handle

    @property
    def _is_inherited(self) -> bool:
        """Whether this process is a forked child, in which the library refuses every call."""
        return os.getpid() != self._pid

    def refuse(self, why: str) -> None:
        """Counts a call that you leave out after a check of your own, as if it had been refused.

        Unless every rank has left it out, the next call then raises a `MismatchError` that quotes
        `why`, where it would have summed two different requests. The strategy `nccl`, and a group
        that NCCL serves, compare nothing.
        """
        library().trtar_comm_refuse(self._owned, str(why).encode(errors="replace"))

    def abort(self) -> None:
        """Fails the group on every rank, from any thread, and so ends its waits."""
        if not self._is_inherited and (handle := self._abortable()):
            check(library().trtar_comm_abort(handle))

    def _wait(self, wait: Callable[[Handle], int]) -> None:
        """Runs `wait`, which holds the handle and so keeps it valid through a concurrent `close`.

        `wait` returns a status and does not raise: a traceback through its frame would keep the
        handle alive after `close`.
        """
        interruptibly(lambda: check(wait(self._handle)), self.abort)

    def _parse_stream(self, stream: Any) -> int | None:
        if stream is None:
            return None
        handle = parse_stream(stream)
        if handle and self.device == HOST:
            raise InvalidArgumentError("the host device has no streams")
        return handle

    def _submit(self, call: Call[T]) -> T:
        result, prepared, addresses, stream, _ = call
        # The first call on NCCL starts it, which waits for the peers, so Ctrl-C must reach it.
        # A per-thread stream cannot go this way: the worker's is not the caller's.
        if self.device == HOST or (
            prepared.uses_nccl and not self._started_nccl and stream != PER_THREAD_STREAM
        ):
            self._wait(functools.partial(self._launch_on_worker, call))
            self._started_nccl = True
        elif status := prepared.launch(self._handle, addresses, stream):
            check(status)
        return result

    def _launch_on_worker(self, call: Call[Any], handle: Handle) -> int:
        """It holds all of `call`, as the caller may leave early on a second Ctrl-C."""
        if (status := call[1].launch(handle, *call[2:4])) or self.device != HOST:
            return status
        # NumPy has no streams: its arrays may be read or freed as soon as this returns.
        return int(library().trtar_comm_synchronize(handle, 0))


def submitted(
    describe: Callable[Concatenate[Self, P], Call[T]],
) -> Callable[Concatenate[Self, P], T]:
    """Turns a method that describes a call into one that makes it.

    Whatever keeps the call from the library counts as a refusal, even a misspelt keyword. The
    library counts its own.
    """

    def submit(self: Self, /, *given: P.args, **named: P.kwargs) -> T:
        # torch.compile has to break its graph here, and would go on to compile each function below.
        compiler: Any = sys.modules.get("torch.compiler")
        if hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling():
            return cast(T, compiler.disable(submit)(self, *given, **named))
        try:
            refuse_if_tracing()
            call = describe(self, *given, **named)
        except BaseException as refusal:
            self.refuse(str(refusal))
            raise
        return self._submit(call)

    return _standing_for(describe, submit)


def blocking(
    prepare: Callable[Concatenate[Self, P], Callable[[], T]],
) -> Callable[Concatenate[Self, P], T]:
    """As `submitted`, for a method that checks its arguments and gives a wait for the peers."""

    def run(self: Self, /, *given: P.args, **named: P.kwargs) -> T:
        try:
            wait = prepare(self, *given, **named)
        except BaseException as refusal:
            self.refuse(str(refusal))
            raise
        return wait()

    return _standing_for(prepare, run)


def _standing_for(method: Callable[..., Any], wrapper: Callable[P, T]) -> Callable[P, T]:
    """Gives `wrapper` the method's name, text and parameters for `help`, but not its result."""
    signature = inspect.signature(method).replace(return_annotation=inspect.Signature.empty)
    vars(wrapper)["__signature__"] = signature
    return functools.wraps(method)(wrapper)
