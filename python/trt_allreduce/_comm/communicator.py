"""One rank of a group: how it joins, allocates, waits and leaves. Its bases have the calls."""

from __future__ import annotations

import atexit
import ctypes
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from ctypes import c_int, c_uint64, c_void_p
from typing import Any, NamedTuple, SupportsIndex

import numpy

from .._errors import InvalidArgumentError
from .._native.arguments import c_string, element_type, require_summable, signed, unsigned
from .._native.device import HOST, Device
from .._native.driver import PER_THREAD_STREAM
from .._native.handle import Handle
from .._native.interrupt import interruptibly
from .._native.library import NO_COLOR, UNIQUE_ID_BYTES, Options, check, library
from . import bound
from .collectives import Collectives
from .memory import Memory, array_over
from .norms import Norms
from .options import parse_options
from .products import Products
from .rank import blocking


def unique_id(address: str | None = None) -> bytes:
    """A secret that names a group: made once, in any process, and handed to every rank.

    A group that spans hosts needs `address`, the "host:port" at which rank 0 will listen.
    """
    made = ctypes.create_string_buffer(UNIQUE_ID_BYTES)
    if address is None:
        check(library().trtar_unique_id_create(made))
    else:
        check(library().trtar_unique_id_create_at(made, c_string(address, "address")))
    return made.raw


class CallCounts(NamedTuple):
    """How many calls have run, and how many of them directly on registered memory."""

    total: int
    direct: int


class Communicator(Collectives, Norms, Products):
    """One rank of a group. Making it waits until all ranks have joined.

    Every rank must make the same calls in the same order, or the group fails for good. A copy of
    a communicator is the communicator itself, and it cannot be pickled.
    """

    def __init__(
        self,
        world_size: int,
        uid: bytes,
        rank: int,
        device: str | int = "cuda",
        timeout: float | None = None,
        *,
        name: str = "tp",
        workspace_bytes: int | None = None,
        allow_inexact: bool | None = None,
        tuning_table: str | os.PathLike[str] | None = None,
        max_blocks: int | None = None,
        transport: str | None = None,
        compression: str | None = None,
    ) -> None:
        """A setting that is None comes from its `TRTAR_` variable, or else is the default."""
        if not isinstance(uid, bytes) or len(uid) != UNIQUE_ID_BYTES:
            raise InvalidArgumentError(f"the id must be the {UNIQUE_ID_BYTES} bytes of unique_id()")
        member = unsigned(world_size, "world_size", 31), uid, unsigned(rank, "rank", 31)
        options = parse_options(
            timeout,
            name,
            workspace_bytes,
            allow_inexact,
            tuning_table,
            max_blocks,
            transport,
            compression,
        )
        self._join(library().trtar_comm_create, Device(device), member, options)

    @classmethod
    def from_env(
        cls,
        device: str | int = "cuda",
        timeout: float | None = None,
        *,
        name: str = "tp",
        workspace_bytes: int | None = None,
        allow_inexact: bool | None = None,
        tuning_table: str | os.PathLike[str] | None = None,
        max_blocks: int | None = None,
        transport: str | None = None,
        compression: str | None = None,
    ) -> Communicator:
        """Joins the ranks that mpirun, srun or torchrun started."""
        options = parse_options(
            timeout,
            name,
            workspace_bytes,
            allow_inexact,
            tuning_table,
            max_blocks,
            transport,
            compression,
        )
        self = cls.__new__(cls)
        self._join(library().trtar_comm_create_from_env, Device(device), (), options)
        return self

    def _join(
        self, create: Callable[..., int], device: Device, member: Iterable[Any], options: Options
    ) -> None:
        aborted = c_int()
        options.abort_setup = ctypes.pointer(aborted)

        def join() -> Handle:
            handle = Handle(library().trtar_comm_destroy)
            with device.entered():
                check(create(handle.pointer, device.code, *member, options))
            return handle

        def abort() -> None:
            aborted.value = 1

        self._adopt(interruptibly(join, abort), device)

    @blocking
    def split(self, color: int | None, key: int | None = None) -> Callable[[], Communicator | None]:
        """A new group of the ranks that pass the same `color`, or None for a rank that passes None.

        Every rank must call this. The new ranks are in the order of `key`, and then of `rank`.
        """
        code = NO_COLOR if color is None else unsigned(color, "color", 31)
        order = self.rank if key is None else signed(key, "key", 32)
        return lambda: self._split(code, order)

    def _split(self, color: int, key: int) -> Communicator | None:
        made = Handle(library().trtar_comm_destroy)
        self._wait(lambda handle: library().trtar_comm_split(handle, color, key, made.pointer))
        if not made:
            return None
        part = Communicator.__new__(Communicator)
        part._adopt(made, self._device)
        return part

    def _adopt(self, handle: Handle, device: Device) -> None:
        super()._adopt(handle, device)
        _COMMUNICATORS.add(weakref.ref(self, _COMMUNICATORS.discard))

    @property
    def transport(self) -> str:
        """How the group's data moves: "p2p", "shm" or "nccl"."""
        code = library().trtar_comm_transport(self._handle)
        return str(library().trtar_transport_name(code).decode())

    @property
    def uses_nccl(self) -> bool:
        """Whether the group hands every call to NCCL."""
        return bool(library().trtar_comm_uses_nccl(self._handle) == 1)

    @blocking
    def allocate(self, nbytes: int) -> Callable[[], Memory]:
        """Registered memory. Every rank must call this, each with a size of its own.

        Under any transport but p2p it is plain device memory.
        """
        nbytes = unsigned(nbytes, "nbytes", 63)

        def allocate() -> Memory:
            address = c_void_p()
            check(library().trtar_comm_alloc(self._handle, nbytes, address))
            return Memory(address.value or 0, nbytes, self.device)

        return lambda: interruptibly(allocate, self.abort)

    @blocking
    def empty(
        self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any
    ) -> Callable[[], Any]:
        """An uninitialised array in registered memory. Every rank must call this.

        A `torch.dtype` gives a tensor. Any other gives a CuPy array, or a NumPy array on the host.
        """
        given = shape if isinstance(shape, Iterable) else [shape]
        extents = tuple(unsigned(extent, "shape", 63) for extent in given)
        element = require_summable(element_type(dtype))
        if isinstance(dtype, str):
            dtype = _numpy_dtype(element.name)
        nbytes = max(math.prod(extents), 1) * element.size
        return lambda: array_over(self.allocate(nbytes), extents, dtype)

    def call_counts(self) -> CallCounts:
        """Counts the calls that have completed, replays of a CUDA graph included."""
        total, direct = c_uint64(), c_uint64()
        check(library().trtar_comm_call_counts(self._handle, total, direct))
        return CallCounts(total.value, direct.value)

    def bind(self, group: str = "tp") -> None:
        """Has layers of `group` use this rank, in the execution contexts this thread then makes.

        So do PyTorch's operators of that group.
        """
        bound.bind(self, self._handle, group)

    def synchronize(self, stream: Any = None) -> None:
        """Waits for `stream`, or else for the whole device, and raises if the group has failed."""
        awaited = self._parse_stream(stream)
        # The wait may run on another thread, whose per-thread stream is not the caller's.
        if awaited in (None, PER_THREAD_STREAM) and self._has_gpu_to_wait_for:
            self._wait(self._synchronize_gpu)
        else:
            self._wait(lambda handle: library().trtar_comm_synchronize(handle, awaited))

    @property
    def _has_gpu_to_wait_for(self) -> bool:
        # CUDA does not work in a forked child.
        return self.device != HOST and not self._is_inherited

    def _synchronize_gpu(self, handle: Handle) -> int:
        self._device.synchronize_gpu()
        return int(library().trtar_comm_status(handle))

    def check(self) -> None:
        """Raises if the group has failed. It does not wait, so it sees only completed calls."""
        check(library().trtar_comm_status(self._handle))

    def close(self) -> None:
        """Waits for the device and leaves the group. Arrays and execution contexts stay valid.

        A call that another thread has begun runs to its end first.
        """
        handle, self._owned = self._owned, None
        try:
            # An execution context or a graph may keep it alive, and so bound.
            library().trtar_comm_unbind(handle)
            # Destroying the handle waits for the GPU too, but Ctrl-C could not end that wait.
            if handle and self._has_gpu_to_wait_for:
                interruptibly(self._device.synchronize_gpu, self.abort)
        finally:
            del handle

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        # Without the abort, the peers would wait for this rank until their deadline.
        if _is_failure(raised):
            self.abort()
        self.close()

    def __repr__(self) -> str:
        state = "" if self._owned else ", closed"
        return f"<Communicator: rank {self.rank} of {self.world_size} on {self.device}{state}>"


# A `WeakSet` removes an entry in Python code, which would lose a Ctrl-C: see `finalizer`.
_COMMUNICATORS: set[weakref.ref[Communicator]] = set()


@atexit.register
def _abort_after_uncaught_exception() -> None:
    """Does what `__exit__` does, for communicators outside a `with` block."""
    # The interpreter sets `last_value` when it prints an uncaught exception. At an interactive
    # prompt, which `ps1` marks, such an exception did not end the program.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        for reference in list(_COMMUNICATORS):
            if comm := reference():
                comm.abort()


def _is_failure(raised: BaseException | None) -> bool:
    """A rank that ends in good order must not abort, as a peer may still be in its last call."""
    if isinstance(raised, SystemExit):
        return raised.code not in (None, 0)
    return raised is not None and not isinstance(raised, GeneratorExit)


def _numpy_dtype(name: str) -> Any:
    try:
        return numpy.dtype(name)
    except TypeError:
        raise InvalidArgumentError(
            "NumPy has no bfloat16: pass torch.bfloat16 or ml_dtypes.bfloat16"
        ) from None
