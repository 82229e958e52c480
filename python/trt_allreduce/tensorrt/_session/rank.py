"""One rank's engine, its execution contexts, and where their inputs and outputs lie."""

import math
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy

from ..._comm.communicator import Communicator
from ..._comm.memory import Memory
from ..._errors import Error, InvalidArgumentError
from .._cache_inputs import NEW
from .._runtime import bindings, logger
from . import allocators, tensors
from .cuda import DeviceArray, Stream, aligned
from .tensors import TensorSpec

_TYPES = dict(FLOAT="float32", HALF="float16", BF16="bfloat16", FP8="float8_e4m3fn")


class Execution:
    """An execution context, with the shapes and the addresses of all its tensors."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.addresses: dict[str, int] = {}
        # The memory of the tensors that have none of their own.
        self.block: DeviceArray | None = None
        # The outputs that have.
        self.arrays: dict[str, DeviceArray] = {}
        # TensorRT computes these tensors on the host, so a replay leaves their values as they are.
        self.on_host: dict[str, Any] = {}
        # The most bytes of each output whose shape only a run settles, such as that of NonZero.
        self.data_dependent: dict[str, int] = {}
        self.graph: tuple[int, object] | None = None


class Rank:
    def __init__(self, path: Path, stream: Stream) -> None:
        self.stream, trt = stream, bindings()
        with stream.entered():
            self._runtime = trt.Runtime(logger())
            self.engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if engine is None:
            raise Error(f"TensorRT cannot load {path}: its log says why")
        self.inputs: dict[str, TensorSpec] = {}
        outputs: dict[str, TensorSpec] = {}
        # The inputs whose values settle shapes, such as a bound of Slice. They stay on the host.
        self.shape_inputs: list[str] = []
        self._host_outputs: list[str] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = engine.get_tensor_dtype(name).name
            spec = TensorSpec(
                _TYPES.get(dtype, dtype.lower()), tuple(engine.get_tensor_shape(name))
            )
            is_on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self.inputs[name] = spec
                self.shape_inputs += [name] * (is_on_host or engine.is_shape_inference_io(name))
            else:
                outputs[name] = spec
                self._host_outputs += [name] * is_on_host
        self.types = {
            name: tensors.numpy_dtype(it.dtype) for name, it in (self.inputs | outputs).items()
        }
        # A cache's outputs by the bytes of a token. Those of one size lie one after another in the
        # block, so that one strided copy appends them all.
        self.appended: dict[int, list[str]] = {}
        for name in (it for it in outputs if it.startswith(NEW)):
            nbytes = math.prod(outputs[name].shape[2:]) * self.types[name].itemsize
            self.appended.setdefault(nbytes, []).append(name)
        self.outputs = {name: it for name, it in outputs.items() if not name.startswith(NEW)}
        self._all_outputs = self.outputs | {
            name: outputs[name] for names in self.appended.values() for name in names
        }
        self._block: DeviceArray | None = None
        self.memory: Memory | None = None
        self.allocator = allocators.for_temporaries(stream)

    def nbytes(self, name: str, execution: Execution) -> int:
        return math.prod(execution.shapes[name]) * int(self.types[name].itemsize)

    def take_profile(self, execution: Execution, profile: int) -> bool:
        if execution.context.active_optimization_profile == profile:
            return True
        return bool(execution.context.set_optimization_profile_async(profile, self.stream.handle))

    def bind(
        self,
        execution: Execution,
        shapes: dict[str, tuple[int, ...]],
        on_host: dict[str, Any],
        addresses: dict[str, int],
        separate: Container[str],
    ) -> None:
        """Gives the context its inputs' shapes, and every tensor an address.

        Inputs with no address yet lie at the start of the block, in the order of `shapes`. Outputs
        follow, but those in `separate` get arrays of their own.
        """
        context = execution.context
        execution.shapes.update(shapes)
        execution.on_host, execution.addresses = dict(on_host), dict(addresses)
        execution.arrays.clear()
        for name, shape in shapes.items():
            if shape != self.inputs[name].shape and not context.set_input_shape(name, shape):
                raise _refusal(shapes, on_host)
        for name, array in on_host.items():
            context.set_tensor_address(name, array.ctypes.data)
        for name, spec in self._all_outputs.items():
            if name in execution.data_dependent:
                continue
            extents = context.get_tensor_shape(name)
            # For inputs that do not fit together, the length is -1, on which `len` would raise.
            if extents.__len__() != len(spec.shape):
                raise _refusal(shapes, on_host)
            execution.shapes[name] = shape = tuple(extents)
            if min(shape, default=0) < 0:
                execution.data_dependent[name] = 0
                # The context keeps its allocator alive, so that must not hold the execution.
                state = execution.data_dependent, execution.arrays, execution.shapes
                context.set_output_allocator(name, allocators.for_outputs(self.stream, *state))
            elif name in self._host_outputs:
                execution.on_host[name] = numpy.empty(shape, self.types[name])
            elif name in separate:
                execution.arrays[name] = DeviceArray(
                    self.stream, shape, self.nbytes(name, execution)
                )
        execution.addresses |= {name: it.address for name, it in execution.arrays.items()}
        execution.addresses |= {name: it.ctypes.data for name, it in execution.on_host.items()}
        placed = execution.addresses.keys() | execution.data_dependent.keys()
        self._lay_out(execution, [it for it in (*shapes, *self._all_outputs) if it not in placed])
        for name, address in execution.addresses.items():
            context.set_tensor_address(name, address)

    def _lay_out(self, execution: Execution, names: list[str]) -> None:
        """Calls run one at a time, so all executions share a block. One that is too small is
        replaced, but lives on while a graph has its address. Doubling bounds their sum."""
        sizes = [aligned(max(self.nbytes(name, execution), 1)) for name in names]
        if (block := self._block) is None or block.nbytes < sum(sizes):
            nbytes = max(sum(sizes), 2 * block.nbytes if block else 0)
            block = self._block = DeviceArray(self.stream, (), nbytes)
        execution.block, address = block, block.address
        for name, size in zip(names, sizes, strict=True):
            execution.addresses[name], address = address, address + size

    def enqueue(self, execution: Execution, comm: Communicator) -> None:
        for name in execution.data_dependent:
            execution.shapes[name] = (-1,)
            execution.data_dependent[name] = execution.context.get_max_output_size(name)
        if not execution.context.execute_async_v3(self.stream.handle):
            comm.check()
            raise Error("TensorRT cannot run the engine: its log says why")
        for name in execution.data_dependent:
            if min(execution.shapes[name], default=0) < 0:
                raise Error(f"TensorRT did not report the shape of {name}")
            # TensorRT need not have asked for memory for an empty output.
            array = execution.arrays.get(name)
            execution.addresses[name] = array.address if array else 0


def _refusal(shapes: dict[str, tuple[int, ...]], on_host: dict[str, Any]) -> InvalidArgumentError:
    given = ", ".join(
        f"{name} = {on_host[name].tolist()}" if name in on_host else f"{name} {shape}"
        for name, shape in shapes.items()
    )
    return InvalidArgumentError(
        f"a rank's inputs do not fit one another or its engine's profile: {given}. TensorRT's "
        "log has the condition that failed"
    )
