"""A cache's memory on the ranks' GPUs, and the copies that append to it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy

from ..._errors import InvalidArgumentError
from .._cache_inputs import NEW, PAST, SLOTS, TOKENS, longest, rows_of
from . import cuda
from .cuda import DeviceArray, aligned
from .rank import Execution, Rank
from .request import Step


class _Block(NamedTuple):
    """Those of a rank's tensors whose rows have one size, a pitch apart."""

    rank: int
    outputs: list[str]
    row_bytes: int
    pitch: int
    memory: DeviceArray


class GpuStore:
    def __init__(self, ranks: list[Rank], batch: int, length: int) -> None:
        _check_size(ranks[0], batch, length)
        self.inputs, self.outputs = ranks[0].inputs, ranks[0].outputs
        self._batch, self._blocks = batch, list[_Block]()
        # Of each rank's inputs for the past.
        self.addresses: list[dict[str, int]] = [{} for _ in ranks]
        # Padding reads row 0, and a mask would not hide a NaN there. So the first step clears it.
        self._zeros = zeros = numpy.zeros(max(max(it.appended) for it in ranks), numpy.uint8)
        self.clearing = b""
        for number, rank in enumerate(ranks):
            for row_bytes, names in rank.appended.items():
                pitch = aligned(rows_of(batch, longest(length)) * row_bytes)
                memory = DeviceArray(rank.stream, (), len(names) * pitch)
                self._blocks.append(_Block(number, names, row_bytes, pitch, memory))
                for index, name in enumerate(names):
                    address = memory.address + index * pitch
                    self.addresses[number][name.replace(NEW, PAST)] = address
                    self.clearing += cuda.copy(number, address, zeros.ctypes.data, row_bytes)

    def appends(self, executions: list[Execution]) -> Callable[[Step], bytes]:
        """Gives a step's copies of the new tokens' rows, from these executions' outputs."""
        copies, batch = bytearray(), self._batch
        for rank, outputs, row, pitch, memory in self._blocks:
            execution = executions[rank]
            first, own = execution.addresses[outputs[0]], execution.shapes[TOKENS][1] * row
            strides = 0, batch * row, row, len(outputs), pitch, aligned(batch * own)
            for s in range(batch):
                to = memory.address + (rows_of(batch, 0) + s) * row
                copies += cuda.strided_copy(rank, to, first + s * own, row, *strides)
        fields = numpy.frombuffer(copies, cuda.OPERATION).reshape(-1, batch)
        targets, counts, pitches = fields["to"], fields["rows"], fields["to_row_pitch"]
        starts = targets.copy()

        def for_step(step: Step) -> bytes:
            targets[...] = starts + pitches * numpy.array(step.lengths, numpy.uint64)
            counts[...] = step.counts
            return bytes(copies)

        return for_step


def _check_size(rank: Rank, batch: int, length: int) -> None:
    command = f"run `trt-allreduce-onnx build FOLDER --cache {batch}x{length}`"
    if SLOTS not in rank.inputs:
        raise InvalidArgumentError(f"the engines were not built for a cache: {command}")
    most = rank.inputs[SLOTS].shape
    if -1 in most:
        most = tuple(rank.engine.get_tensor_profile_shape(SLOTS, 0)[2])
    is_fixed = rank.inputs[SLOTS].shape[0] != -1
    if batch > most[0] or (is_fixed and batch != most[0]) or length > most[1] + 1:
        raise InvalidArgumentError(
            f"the engines were built for a cache of {most[0]}x{most[1] + 1}: {command}"
        )
