"""Stand-ins for TensorRT's engines and CuPy's arrays, on the driver of fake_driver.c.

The ranks' communicators are real, on the host device.
"""

import contextlib
import ctypes
import math
import weakref
from ctypes import CFUNCTYPE, c_long, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

import trt_allreduce as ta
from trt_allreduce._native import driver as contexts
from trt_allreduce.onnx.graph.inputs import declared, dtype_of
from trt_allreduce.onnx.verifying import evaluation

CUDA = ctypes.CDLL("libcuda.so.1")
CUDA.context_of.argtypes = CUDA.is_capturing.argtypes = [c_void_p]


class Counters:
    """The fake driver's variables, since this object was made."""

    def __init__(self):
        names = "allocations graphs instantiations captures launches copies peer_copies"
        vars(self)["_start"] = {it: c_long.in_dll(CUDA, it).value for it in names.split()}

    def __getattr__(self, name):
        return c_long.in_dll(CUDA, name).value - self._start.get(name, 0)

    def __setattr__(self, name, value):
        c_long.in_dll(CUDA, name).value = value


def array_at(address, shape, dtype=np.float32):
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(address))


class Context:
    """y is the sum of x over the two ranks."""

    active_optimization_profile = 0

    def __init__(self, engine, comm):
        self.engine, self.comm, self.addresses, self.shapes = engine, comm, {}, {}
        self.set_tensor_address = self.addresses.__setitem__

    @property
    def temporary_allocator(self):
        return self._allocator()

    @temporary_allocator.setter
    def temporary_allocator(self, allocator):
        """As in TensorRT's C++, the caller must keep it alive."""
        self._allocator = weakref.ref(allocator)

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return True

    def get_tensor_shape(self, name):
        return self.shapes["x"]

    def work(self):
        """What a run or a replay does, with the shapes and the addresses of now."""
        addresses, shape = [self.addresses[it] for it in "xy"], self.get_tensor_shape("y")
        self.engine.addresses_of_x.append(addresses[0])
        return lambda: self.comm.all_reduce(*(self.on_gpu(it, shape) for it in addresses))

    def on_gpu(self, address, shape, dtype=np.float32):
        array = array_at(address, shape, dtype)
        assert address % 256 == 0 and CUDA.context_of(address + max(array.nbytes - 1, 0))
        return array

    def execute_async_v3(self, stream):
        work = self.work()

        def run(_):
            # A kernel reports nothing but through the communicator.
            with contextlib.suppress(ta.Error):
                work()
                self.comm.synchronize()

        self.callback = CFUNCTYPE(None, c_void_p)(run)
        return not CUDA.cuLaunchHostFunc(c_void_p(stream), self.callback, None)


class Engine:
    """Its inputs are x and n, if it has them. Only x and y are on the GPU."""

    device_memory_size = 0

    def __init__(self, context=Context, names="xy", dtype="FLOAT", shape=(-1,)):
        self.context, self.num_io_tensors, self.addresses_of_x = context, len(names), []
        self.get_tensor_name = names.__getitem__
        self.get_tensor_dtype = lambda it: SimpleNamespace(name=dtype if it in "xy" else "INT32")
        self.get_tensor_shape = lambda it: shape if it in "xy" else (1,)
        self.get_tensor_mode = lambda it: "input" if it in "xn" else "output"
        self.get_tensor_location = lambda it: "device" if it in "xy" else "host"
        self.is_shape_inference_io = lambda it: it not in "xy"
        self.get_tensor_profile_shape = lambda *_: [(1,), (8,), (2**22,)]


class ModelContext(Context):
    def set_optimization_profile_async(self, profile, _):
        self.active_optimization_profile = profile
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self.engine.profiles[self.active_optimization_profile][name]
        self.shapes |= zip(declared(self.engine.values[name]), shape, strict=True)
        return all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True))

    def get_tensor_shape(self, name):
        return tuple(self.shapes.get(it, it) for it in declared(self.engine.values[name]))

    def work(self):
        engine = self.engine
        places = {
            name: (self.addresses[name], self.get_tensor_shape(name), dtype_of(it))
            for name, it in engine.values.items()
        }

        def work():
            engine.comm = self.comm
            inputs = {name: self.on_gpu(*places[name]) for name in engine.inputs}
            for name, it in evaluation.run(engine.evaluator, inputs).items():
                self.on_gpu(*places[name])[...] = it

        return work


class ModelEngine:
    """Evaluates a rank's model, within the profiles that `build` would give it."""

    device_memory_size, context = 0, ModelContext

    def __init__(self, model, profiles):
        self.values = values = {it.name: it for it in (*model.graph.inputs, *model.graph.outputs)}
        self.inputs, self.profiles = [it.name for it in model.graph.inputs], profiles
        self.evaluator = evaluation.evaluator(model, lambda: self.comm)
        self.num_io_tensors, self.num_optimization_profiles = len(values), len(profiles)
        self.get_tensor_name = list(values).__getitem__
        self.get_tensor_dtype = lambda it: values[it].dtype
        self.get_tensor_mode = lambda it: "input" if it in self.inputs else "output"
        self.get_tensor_location = lambda _: "device"
        self.is_shape_inference_io = lambda _: False
        self.get_tensor_profile_shape = lambda name, profile: profiles[profile][name]

    def get_tensor_shape(self, name):
        return [it if isinstance(it, int) else -1 for it in declared(self.values[name])]


class Gpu(contextlib.nullcontext):
    current = 0

    def __init__(self, number):
        self.id = number

    def __enter__(self):
        Gpu.current = self.id


class GpuArray:
    """As much of a `cupy.ndarray` as a session needs. Its memory is never freed."""

    def __init__(self, shape, dtype, gpu=None, offset=0):
        self.device, address = Gpu(Gpu.current if gpu is None else gpu), c_void_p()
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize + offset
        with contexts.entered(self.device.id + 1):
            CUDA.cuMemAllocFromPoolAsync(ctypes.byref(address), c_size_t(nbytes))
        self.data = SimpleNamespace(ptr=address.value + offset)
        self.values = array_at(self.data.ptr, shape, dtype)

    def __getattr__(self, name):
        return getattr(self.values, name)

    def astype(self, *_, **__):
        return self


CUPY = SimpleNamespace(
    ndarray=GpuArray,
    empty=GpuArray,
    asarray=lambda it: it,
    cuda=SimpleNamespace(get_current_stream=lambda *_: SimpleNamespace(ptr=0)),
    __name__="cupy",
)
