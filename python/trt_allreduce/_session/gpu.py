"""Runs the ranks' engines, and replays a CUDA graph for shapes that have come before."""

import math
from ctypes import c_void_p
from functools import partial
from pathlib import Path
from typing import Any

from .. import _driver
from .._arrays import view_of
from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError
from .._folder import engine_path
from .._group import Group
from .._memory import Memory
from .._trt_runtime import bindings, context_bytes, create_context, creator_of, logger
from . import tensors
from .cuda import Stream
from .graph_cache import GraphCache
from .tensors import TensorSpec

_TYPES = dict(FLOAT="float32", HALF="float16", BF16="bfloat16", FP8="float8_e4m3fn")


class DeviceArray:
    def __init__(self, stream: Stream, shape: tuple[int, ...], nbytes: int) -> None:
        self.shape, self.nbytes, self.address = shape, nbytes, stream.allocate(self, nbytes)


class _Execution:
    """An execution context, with the shapes of all its tensors."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.graph: c_void_p | None = None


class _Rank:
    def __init__(self, path: Path, stream: Stream) -> None:
        self.stream, trt = stream, bindings()
        with stream.entered():
            self._runtime = trt.Runtime(logger())
            self.engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if engine is None:
            raise Error(f"TensorRT cannot load {path}: its log says why")
        self.specs: dict[str, TensorSpec] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = engine.get_tensor_dtype(name).name
            self.specs[name] = TensorSpec(
                _TYPES.get(dtype, dtype.lower()), tuple(engine.get_tensor_shape(name))
            )
        self.inputs = [
            it for it in self.specs if engine.get_tensor_mode(it) == trt.TensorIOMode.INPUT
        ]
        self._sizes: dict[str, int] = {
            name: tensors.numpy_dtype(it.dtype).itemsize for name, it in self.specs.items()
        }
        self.buffers: dict[str, DeviceArray] = {}
        self.memory: Memory | None = None

    def nbytes(self, name: str, execution: _Execution) -> int:
        return math.prod(execution.shapes[name]) * self._sizes[name]

    def take_profile(self, execution: _Execution) -> bool:
        if execution.context.active_optimization_profile >= 0:
            return True
        with self.stream.entered():
            return bool(
                execution.context.set_optimization_profile_async(0, self.stream.handle.value)
            )

    def reshape(self, execution: _Execution, inputs: dict[str, Any]) -> bool:
        """Returns whether a tensor had to move, which leaves the graphs with its old address."""
        context, has_moved = execution.context, False
        for name in self.inputs:
            if not context.set_input_shape(name, tuple(inputs[name].shape)):
                raise Error(f"TensorRT refuses the shape of {name}: its log says why")
        for name in self.specs:
            execution.shapes[name] = shape = tuple(context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise Error(f"the inputs' shapes do not settle that of {name}, which is {shape}")
            old, needed = self.buffers.get(name), self.nbytes(name, execution)
            if old is None or old.nbytes < needed:
                # Doubling keeps a growing cache from moving at every step.
                self.buffers[name] = DeviceArray(
                    self.stream, (), max(needed, 2 * old.nbytes if old else 0)
                )
                has_moved = True
            context.set_tensor_address(name, self.buffers[name].address)
        return has_moved

    def upload(self, execution: _Execution, addresses: dict[str, int]) -> None:
        for name, address in addresses.items():
            self.stream.copy(self.buffers[name].address, address, self.nbytes(name, execution))

    def enqueue(self, execution: _Execution, comm: Communicator) -> None:
        if not execution.context.execute_async_v3(self.stream.handle.value):
            comm.check()
            raise Error("TensorRT cannot run the engine: its log says why")


class GpuRunner:
    def __init__(self, folder: Path, devices: list[str], group: str) -> None:
        creator_of("AllReduce")
        # Streams that are made together get hardware queues of their own, should ranks share a GPU.
        streams = [Stream(int(name.removeprefix("cuda:"))) for name in devices]
        self._ranks = [_Rank(engine_path(folder, rank), it) for rank, it in enumerate(streams)]
        first, self._group = self._ranks[0], group
        self.inputs = {name: first.specs[name] for name in first.inputs}
        self.outputs = {name: it for name, it in first.specs.items() if name not in self.inputs}
        self._bounds = {
            name: [tuple(it) for it in first.engine.get_tensor_profile_shape(name, 0)]
            for name, spec in self.inputs.items()
            if -1 in spec.shape
        }
        self._eager: list[_Execution] = []
        self._last: list[_Execution] = []
        self._cache: GraphCache[list[_Execution]] = GraphCache()
        self._can_capture = True

    def check(self, inputs: dict[str, Any]) -> None:
        for name, (least, _, most) in self._bounds.items():
            if not all(
                a <= b <= c for a, b, c in zip(least, inputs[name].shape, most, strict=True)
            ):
                raise InvalidArgumentError(
                    f"rank 0's {name} has the shape {tuple(inputs[name].shape)}, but its engine "
                    f"was built for {least} to {most}"
                )

    def run(self, group: Group, inputs: list[dict[str, Any]]) -> None:
        key = tuple(tuple(inputs[0][name].shape) for name in self.inputs)
        addresses = _addresses(inputs)
        if captured := self._cache.look_up(key):
            self._last = captured
            self._replay(group, addresses)
            return
        if not self._eager:
            self._attach(group)
        for_graph = self._executions_for_graph(group) if self._cache.admits(key) else []
        self._last = for_graph or self._eager
        self._run_eagerly(group, inputs, addresses)
        if for_graph:
            self._capture(group)
            self._drop(self._cache.add(key, for_graph) or [])

    def _replay(self, group: Group, addresses: list[dict[str, int]]) -> None:
        """A graph's launch never waits, so this thread starts every rank, and no other is woken."""
        for rank, execution, own in zip(self._ranks, self._last, addresses, strict=True):
            with rank.stream.entered():
                rank.upload(execution, own)
        for rank, execution in zip(self._ranks, self._last, strict=True):
            with rank.stream.entered():
                rank.stream.launch(execution.graph or c_void_p())
        for rank in self._ranks:
            with rank.stream.entered():
                rank.stream.synchronize()
        # A replay runs no host code, so only the communicator can report a failure.
        for comm in group.comms:
            comm.check()

    def _run_eagerly(
        self, group: Group, inputs: list[dict[str, Any]], addresses: list[dict[str, int]]
    ) -> None:
        """TensorRT may wait for its stream after a change of shape, so each rank needs a thread."""
        for rank, execution, own, sources in zip(
            self._ranks, self._last, inputs, addresses, strict=True
        ):
            with rank.stream.entered():
                if rank.reshape(execution, own):
                    self._drop_graphs()
                rank.upload(execution, sources)
                rank.stream.synchronize()

        def run_rank(comm: Communicator) -> None:
            rank = self._ranks[comm.rank]
            with rank.stream.entered():
                rank.enqueue(self._last[comm.rank], comm)
                comm.synchronize(rank.stream.handle.value)

        group.run(run_rank)

    def _capture(self, group: Group) -> None:
        """TensorRT can be captured only after a run with the same shapes."""
        for rank, execution, comm in zip(self._ranks, self._last, group.comms, strict=True):
            with rank.stream.entered():
                execution.graph = rank.stream.capture(partial(rank.enqueue, execution, comm))

    def _attach(self, group: Group) -> None:
        """Peers can address this memory, so a large sum between layers needs no staging copy."""
        blocks = group.run(
            lambda comm: comm.allocate(max(context_bytes(self._ranks[comm.rank].engine), 1))
        )
        for rank, memory in zip(self._ranks, blocks, strict=True):
            rank.memory = memory
        self._eager = self._new_executions(group)

    def _new_executions(self, group: Group) -> list[_Execution]:
        made = []
        for rank, comm in zip(self._ranks, group.comms, strict=True):
            with rank.stream.entered():
                made.append(
                    _Execution(create_context(rank.engine, comm, self._group, memory=rank.memory))
                )
        return made

    def _executions_for_graph(self, group: Group) -> list[_Execution]:
        """Empty for an engine of TensorRT 8.6 whose contexts cannot share its profile."""
        made = self._new_executions(group) if self._can_capture else []
        if self._bounds and not all(map(_Rank.take_profile, self._ranks, made)):
            self._can_capture = False
            self._drop(made)
        return made

    def read(self, rank: int, name: str, like: Any) -> Any:
        array = tensors.empty(self._last[rank].shapes[name], self.outputs[name].dtype, like)
        own, address = self._ranks[rank], _address_when_idle(array)
        with own.stream.entered():
            own.stream.copy(
                address,
                own.buffers[name].address,
                own.nbytes(name, self._last[rank]),
            )
            own.stream.synchronize()
        return array

    def keep(self, rank: int, name: str) -> DeviceArray:
        own, execution = self._ranks[rank], self._last[rank]
        with own.stream.entered():
            kept = DeviceArray(own.stream, execution.shapes[name], own.nbytes(name, execution))
            own.stream.copy(kept.address, own.buffers[name].address, kept.nbytes)
        return kept

    def detach(self) -> None:
        self._drop_graphs()
        for executions in self._eager, self._last:
            self._drop(executions)
        for rank in self._ranks:
            rank.memory = None

    def _drop_graphs(self) -> None:
        while self._cache.graphs:
            self._drop(self._cache.graphs.popitem()[1])

    def _drop(self, executions: list[_Execution]) -> None:
        """TensorRT frees a context's resources on the GPU that is current."""
        while executions:
            with self._ranks[len(executions) - 1].stream.entered():
                # A traceback may keep the execution until a collection, which could then destroy
                # these on a rank's thread, and wait there for the whole GPU.
                dropped = executions.pop()
                dropped.graph = dropped.context = None


def _addresses(inputs: list[dict[str, Any]]) -> list[dict[str, int]]:
    arrays = {id(it): it for own in inputs for it in own.values()}
    found = {key: _address_when_idle(it) for key, it in arrays.items()}
    return [{name: found[id(it)] for name, it in own.items()} for own in inputs]


def _address_when_idle(array: Any) -> int:
    """Our streams do not follow the caller's, whose work may use even a new array's memory."""
    if isinstance(array, DeviceArray):
        return array.address
    view = view_of(array, None)
    if view.address and tensors.is_on_gpu(array):
        with _driver.entered(_driver.primary_context(_driver.gpu_of(view.address))):
            _driver.call("cuStreamSynchronize", c_void_p(view.stream))
    return view.address
