"""A rank's stream, and memory and graphs on it, through the CUDA driver."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from .. import _driver
from .._driver import call
from .._errors import Error

_NON_BLOCKING, _CAPTURE_THREAD_LOCAL = 1, 1
# The name of a function of the driver, and its arguments.
Call = tuple[object, ...]


class Stream:
    """It keeps its GPU's primary context alive, and what is made on it keeps the stream alive."""

    def __init__(self, gpu: int) -> None:
        self._context, self.handle, device = c_void_p(), c_void_p(), c_int()
        call("cuInit", 0)
        call("cuDeviceGet", byref(device), gpu)
        call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        with self.entered():
            call("cuStreamCreate", byref(self.handle), _NON_BLOCKING)
        ends = ("cuStreamDestroy_v2", self.handle), ("cuDevicePrimaryCtxRelease_v2", device)
        _finalize(self, _free, self._context, *ends)
        self._lock = threading.RLock()
        self._after_capture: list[Call] | None = None

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """The other methods need it, as TensorRT does."""
        return _driver.entered(self._context)

    def allocate(self, owner: object, nbytes: int) -> int:
        """Memory that is freed with its owner, in the stream's order, so that nothing waits."""
        address = c_uint64()
        # TensorRT takes no null address, even for an empty tensor.
        call("cuMemAllocAsync", byref(address), c_size_t(max(nbytes, 1)), self.handle)
        _finalize(owner, self._release, ("cuMemFreeAsync", address, self.handle))
        return address.value

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """CUDA infers the direction from the addresses."""
        if nbytes:
            call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(nbytes), self.handle)

    def capture(self, enqueue: Callable[[], None]) -> c_void_p:
        """A graph, which is destroyed with the returned object."""
        graph, runnable = c_void_p(), c_void_p()
        with self._deferring_frees():
            call("cuStreamBeginCapture_v2", self.handle, _CAPTURE_THREAD_LOCAL)
            try:
                enqueue()
            finally:
                call("cuStreamEndCapture", self.handle, byref(graph))
        try:
            call("cuGraphInstantiateWithFlags", byref(runnable), graph, c_uint64(0))
        finally:
            call("cuGraphDestroy", graph)
        _finalize(runnable, self._release, ("cuGraphExecDestroy", c_void_p(runnable.value)))
        # Otherwise the first launch would upload it, while a peer's kernel already waits.
        call("cuGraphUpload", runnable, self.handle)
        self.synchronize()
        return runnable

    def launch(self, graph: c_void_p) -> None:
        call("cuGraphLaunch", graph, self.handle)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle)

    @contextlib.contextmanager
    def _deferring_frees(self) -> Iterator[None]:
        """A capture would record a free, and any thread or the garbage collector may start one."""
        with self._lock:
            self._after_capture = []
            try:
                yield
            finally:
                deferred, self._after_capture = self._after_capture, None
                _free(self._context, *deferred)

    def _release(self, free: Call) -> None:
        with self._lock:
            if self._after_capture is None:
                _free(self._context, free)
            else:
                self._after_capture.append(free)


def _finalize(owner: object, function: Callable[..., None], *arguments: object) -> None:
    weakref.finalize(owner, function, *arguments).atexit = False  # type: ignore[misc]


def _free(context: c_void_p, *calls: Call) -> None:
    # After a fault of the GPU every call fails, and nothing is left to free.
    with contextlib.suppress(Error), _driver.entered(context):
        for function, *arguments in calls:
            call(str(function), *arguments)
