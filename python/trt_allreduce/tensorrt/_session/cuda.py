"""The ranks' streams, their memory and graphs, and the library's threads that run them."""

import contextlib
import os
import struct
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p
from types import SimpleNamespace
from typing import NamedTuple

import numpy

from ..._comm.communicator import Communicator
from ..._errors import Error
from ..._native import driver
from ..._native.handle import Handle
from ..._native.library import Operation, check, library

# TensorRT needs it of every tensor's address.
ALIGNMENT = 256
# For small inputs and outputs, whose transfers then need no staging and no wait.
PINNED_BYTES = 8 << 20
# Ranks on one GPU wait for one another, so they need a hardware queue each, and a lazy load of a
# kernel would wait behind a peer's call.
FOR_A_SHARED_GPU = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "CUDA_MODULE_LOADING": "EAGER"}
OPERATION = numpy.dtype(Operation)
_pack = struct.Struct(f"{len(Operation._fields_)}Q").pack


class Location(NamedTuple):
    address: int
    # The primary context of its GPU, or 0 for host memory.
    context: int = 0


def max_blocks(gpus: list[int]) -> int | None:
    """The cap on a call's grid that ranks on one GPU need, if any.

    A product of TensorRT or cuBLASLt can need a cluster of up to 8 empty multiprocessors in one of
    the GPU's 8 GPCs, or a late rank would never reach its call. Wherever the early ranks' waiting
    blocks land, there is such a cluster if they leave half of the multiprocessors empty.
    """
    early = {gpu: gpus.count(gpu) - 1 for gpu in gpus}
    caps = [driver.multiprocessors(gpu) // 2 // count for gpu, count in early.items() if count]
    return max(min(caps), 2) if caps else None


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def copy(
    rank: int,
    to: int,
    source: int,
    nbytes: int,
    to_context: int = 0,
    source_context: int = 0,
    waits: bool = False,
) -> bytes:
    """An operation for `Streams.run`, as are the next two."""
    return _pack(rank, 0, waits, to, source, nbytes, to_context, source_context, 1, 0, 0, 1, 0, 0)


def strided_copy(rank: int, to: int, source: int, nbytes: int, *rows_and_planes: int) -> bytes:
    """The rows and the planes each have a count, the target's pitch and the source's."""
    return _pack(rank, 0, 0, to, source, nbytes, 0, 0, *rows_and_planes)


def launch(rank: int, graph: int) -> bytes:
    return _pack(rank, graph, *[0] * 12)


class Stream:
    """What is made on it may outlive it."""

    def __init__(self, runner: Handle, rank: int, gpu: int) -> None:
        self._runner, self.rank, self.context = runner, rank, driver.primary_context(gpu)
        check(library().trtar_runner_stream(runner, rank, handle := c_void_p()))
        self.handle = handle.value

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Makes the stream's context current, which TensorRT needs."""
        return driver.entered(self.context)

    def allocate(self, nbytes: int) -> tuple[int, object]:
        """An address, and the object with which it is freed, in the stream's order."""
        return driver.owned(library().trtar_runner_allocate, self._runner, self.rank, nbytes)

    def capture(self, enqueue: Callable[[], None]) -> tuple[int, object]:
        """A graph, and the object with which it is destroyed."""
        check(library().trtar_runner_begin_capture(self._runner, self.rank))
        try:
            enqueue()
        finally:
            graph = driver.owned(library().trtar_runner_end_capture, self._runner, self.rank)
        return graph


class DeviceArray:
    def __init__(self, stream: Stream, shape: tuple[int, ...], nbytes: int) -> None:
        self.shape, self.nbytes = shape, nbytes
        self.address, self._owner = stream.allocate(nbytes)


class Streams:
    def __init__(self, gpus: list[int]) -> None:
        native, pinned = library(), c_void_p()
        self._runner = runner = Handle(native.trtar_runner_destroy)
        wanted = FOR_A_SHARED_GPU if len(set(gpus)) < len(gpus) else {}
        # CUDA reads them when it starts, which may be here. Child processes must not inherit them.
        added = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(added)
        try:
            listed = (c_int * len(gpus))(*gpus)
            check(
                native.trtar_runner_create(runner.pointer, listed, len(gpus), PINNED_BYTES, pinned)
            )
        finally:
            for name in added:
                os.environ.pop(name, None)
        self.each = [Stream(runner, rank, gpu) for rank, gpu in enumerate(gpus)]
        self.pinned_address = pinned.value or 0
        interface = dict(
            version=3, shape=(PINNED_BYTES,), typestr="|u1", data=(pinned.value, False)
        )
        self.pinned = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=runner))
        self._run, self._has_ended = native.trtar_runner_run, c_int()
        self._in_use: object = None

    def attach(self, comms: Sequence[Communicator | None]) -> None:
        for rank, comm in enumerate(comms):
            check(library().trtar_runner_attach(self._runner, rank, comm and comm._handle))

    def run(self, operations: bytes, in_use: object) -> None:
        """Has every rank do its operations. If a signal handler raises, they go on until `detach`,
        so this keeps `in_use`, which owns the memory that they name."""
        self._in_use = in_use
        count = len(operations) // OPERATION.itemsize
        check(self._run(self._runner, operations, count, self._has_ended))
        self._wait()

    def synchronize(self) -> None:
        """Waits for every rank's stream, and raises if the group has failed."""
        self.run(b"", None)

    def detach(self) -> None:
        """The group has been aborted, so whatever is still running ends soon."""
        self._has_ended.value = 0
        with contextlib.suppress(Error):
            self._wait()
        with contextlib.suppress(Error):
            self.synchronize()
        self.attach([None] * len(self.each))

    def _wait(self) -> None:
        while not self._has_ended:
            check(library().trtar_runner_wait(self._runner, self._has_ended))
        self._in_use = None
