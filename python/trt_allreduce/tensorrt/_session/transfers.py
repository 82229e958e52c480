"""The copies that take a request's inputs to the ranks' GPUs, and its outputs from them."""

import math
from collections.abc import Container, Hashable
from typing import Any, NamedTuple

import numpy

from ..._arrays.readers import view_of
from ..._native import driver
from ..._native.library import check, library
from . import cuda, tensors
from .cuda import ALIGNMENT, PINNED_BYTES, DeviceArray, Location, Streams, aligned
from .rank import Execution, Rank
from .request import Request, Step


class Inputs:
    """A request's inputs, by the way in which they reach the engines."""

    def __init__(self, request: Request, streams: Streams, ranks: list[Rank]) -> None:
        # Small ones on the host go through pinned memory, in one transfer for each rank.
        self.staged: dict[str, Any] = {}
        # The others, by rank.
        self.arrays = dict(request.parts)
        most = PINNED_BYTES // 2 // max(len(request.whole), 1) - ALIGNMENT
        for name, array in request.whole.items():
            if type(array) is not numpy.ndarray and not tensors.is_on_gpu(array):
                array = tensors.to_numpy(array, ranks[0].inputs[name].dtype)
            is_small = type(array) is numpy.ndarray and array.nbytes <= most
            if is_small and name not in ranks[0].shape_inputs:
                self.staged[name] = array
            else:
                whole = numpy.asarray(array, order="C") if type(array) is numpy.ndarray else array
                self.arrays[name] = [whole] * len(ranks)
        # What a graph depends on.
        self.key: Hashable = tuple([(name, it.shape) for name, it in self.staged.items()])
        # By rank: the values of shape tensors, and where the other arrays lie.
        self.on_host: list[dict[str, Any]] = []
        self.locations: list[dict[str, Location]] = []
        if self.arrays:
            self._locate(streams, ranks)

    def _locate(self, streams: Streams, ranks: list[Rank]) -> None:
        names, found = ranks[0].shape_inputs, dict[int, Location]()
        for number, rank in enumerate(ranks):
            own = {name: it[number] for name, it in self.arrays.items()}
            self.on_host.append({it: _on_host(streams, rank, it, own.pop(it)) for it in names})
            for it in own.values():
                if isinstance(it, DeviceArray):
                    found[id(it)] = Location(it.address, rank.stream.context)
                elif id(it) not in found:
                    found[id(it)] = _location_when_idle(it)
            self.locations.append({name: found[id(it)] for name, it in own.items()})
        shapes = tuple([(name, tuple(it[0].shape)) for name, it in self.arrays.items()])
        self.key = self.key, shapes, *(it.tobytes() for own in self.on_host for it in own.values())

    def in_place(self, ranks: list[Rank]) -> list[dict[str, int]]:
        """By rank, the addresses of the arrays that its engine can read where they lie."""
        return [
            {
                name: address
                for name, (address, context) in own.items()
                if context == rank.stream.context and not address % ALIGNMENT
            }
            for rank, own in zip(ranks, self.locations, strict=False)
        ]

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        """The staged ones come first, as they do in pinned memory."""
        own = self.staged | {name: it[rank] for name, it in self.arrays.items()}
        return {name: tuple(it.shape) for name, it in own.items()}


class _Downloads(NamedTuple):
    operations: bytes
    # Each part of each output, and whether it is still to be copied out of pinned memory.
    parts: dict[str, list[tuple[Any, bool]]]


class Transfers:
    """For the ranks' executions, once they are bound. It serves any inputs with the same key."""

    def __init__(
        self,
        streams: Streams,
        ranks: list[Rank],
        executions: list[Execution],
        inputs: Inputs,
        step: Step | None,
    ) -> None:
        self._streams, self._ranks, self.executions = streams, ranks, executions
        self._views, self._staged_bytes, self._staging = {}, 0, b""
        for name, it in inputs.staged.items():
            self._views[name] = numpy.ndarray(
                it.shape, it.dtype, streams.pinned, self._staged_bytes
            )
            self._staged_bytes += aligned(max(it.nbytes, 1))
        for rank, execution in enumerate(executions if inputs.staged else ()):
            to = execution.addresses[next(iter(inputs.staged))]
            self._staging += cuda.copy(rank, to, streams.pinned_address, self._staged_bytes)
        self._appends = step.store.appends(executions) if step else None
        # Kept if all the outputs go through pinned memory.
        self._to_host: _Downloads | None = None
        # Empty until the executions have been captured.
        self.launches = b""

    def uploads(self, inputs: Inputs) -> bytes:
        for name, view in self._views.items():
            view[...] = inputs.staged[name]
        copies = self._staging
        for number, locations in enumerate(inputs.locations):
            rank, execution = self._ranks[number], self.executions[number]
            for name, (source, context) in locations.items():
                if (to := execution.addresses[name]) != source:
                    copies += cuda.copy(
                        number, to, source, rank.nbytes(name, execution), 0, context
                    )
        return copies

    def finish(
        self, operations: bytes, request: Request, split: Container[str], in_use: object
    ) -> dict[str, list[Any]]:
        """Runs the operations, and behind them the copies of the outputs."""
        if self._appends and request.step:
            operations += self._appends(request.step)
        is_for_host = not request.kept and not tensors.is_on_gpu(request.like)
        if not (downloads := self._to_host if is_for_host else None):
            downloads = self._downloads(request, split)
            if is_for_host and all(it for own in downloads.parts.values() for _, it in own):
                self._to_host = downloads
        self._streams.run(operations + downloads.operations, (in_use, request, downloads))
        outputs = {}
        for name, own in downloads.parts.items():
            like = None if name in split else request.like
            outputs[name] = [
                tensors.from_numpy(it.copy(), like) if is_staged else it for it, is_staged in own
            ]
        return outputs

    def _downloads(self, request: Request, split: Container[str]) -> _Downloads:
        parts, offset = dict[str, list[tuple[Any, bool]]](), self._staged_bytes
        is_for_gpu, operations, late = tensors.is_on_gpu(request.like), b"", b""
        for name, spec in self._ranks[0].outputs.items():
            parts[name] = []
            is_kept, is_whole = name in request.kept, name not in split
            for number in range(1 if is_whole and not is_kept else len(self._ranks)):
                rank, execution = self._ranks[number], self.executions[number]
                shape, source = execution.shapes[name], execution.addresses[name]
                nbytes = math.prod(shape) * rank.types[name].itemsize
                is_staged = False
                if is_kept and name in execution.arrays and name not in execution.data_dependent:
                    part: Any = execution.arrays.pop(name)
                elif is_kept:
                    part = DeviceArray(rank.stream, shape, nbytes)
                    operations += cuda.copy(number, part.address, source, nbytes)
                elif offset + nbytes <= PINNED_BYTES and not (is_for_gpu and is_whole):
                    part = numpy.ndarray(shape, rank.types[name], self._streams.pinned, offset)
                    is_staged = True
                    to, offset = self._streams.pinned_address + offset, offset + aligned(nbytes)
                    operations += cuda.copy(number, to, source, nbytes)
                else:
                    part = tensors.empty(shape, spec.dtype, request.like if is_whole else None)
                    to, context = _location_when_idle(part)
                    # The driver may block within a copy to pageable memory or to another GPU, and
                    # hold up a peer's launch. So such a copy waits for the engine first.
                    waits = context != rank.stream.context
                    # Host memory can go to any GPU without a peer copy.
                    context *= name not in execution.on_host
                    late += cuda.copy(number, to, source, nbytes, context, waits=waits)
                parts[name].append((part, is_staged))
        return _Downloads(operations + late, parts)


def _on_host(streams: Streams, rank: Rank, name: str, array: Any) -> Any:
    """A copy of an input as a NumPy array."""
    if not isinstance(array, DeviceArray):
        return numpy.array(tensors.to_numpy(array, rank.inputs[name].dtype))
    copy = numpy.empty(array.shape, rank.types[name])
    operation = cuda.copy(rank.stream.rank, copy.ctypes.data, array.address, array.nbytes)
    streams.run(operation, (copy, array))
    return copy


def _location_when_idle(array: Any) -> Location:
    """Our streams do not follow the caller's, whose work may use even a new array's memory."""
    view, context = view_of(array, None), 0
    if view.address and tensors.is_on_gpu(array):
        context = driver.primary_context(driver.gpu_of(view.address))
        check(library().trtar_stream_synchronize(context, view.stream))
    return Location(view.address, context)
