"""A rank's stream, and memory and graphs on it, through the CUDA driver."""

import contextlib
import weakref
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from .. import _driver
from .._driver import call
from .._errors import Error

_NON_BLOCKING, _CAPTURE_THREAD_LOCAL = 1, 1


class Stream:
    """It keeps its GPU's primary context alive, and what is made on it keeps the stream alive."""

    def __init__(self, gpu: int) -> None:
        self._context, self.handle, device = c_void_p(), c_void_p(), c_int()
        call("cuInit", 0)
        call("cuDeviceGet", byref(device), gpu)
        call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        with self.entered():
            call("cuStreamCreate", byref(self.handle), _NON_BLOCKING)
        _free_with(
            self,
            self._context,
            [("cuStreamDestroy_v2", self.handle), ("cuDevicePrimaryCtxRelease_v2", device)],
        )

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """The other methods need it, as TensorRT does."""
        return _driver.entered(self._context)

    def allocate(self, owner: object, nbytes: int) -> int:
        """Memory that is freed with its owner, in the stream's order, so that nothing waits."""
        address = c_uint64()
        # TensorRT takes no null address, even for an empty tensor.
        call("cuMemAllocAsync", byref(address), c_size_t(max(nbytes, 1)), self.handle)
        _free_with(owner, self._context, [("cuMemFreeAsync", address, self.handle)], self)
        return address.value

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """CUDA infers the direction from the addresses."""
        if nbytes:
            call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(nbytes), self.handle)

    def capture(self, owner: object, enqueue: Callable[[], None]) -> c_void_p:
        graph, runnable = c_void_p(), c_void_p()
        call("cuStreamBeginCapture_v2", self.handle, _CAPTURE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            call("cuStreamEndCapture", self.handle, byref(graph))
        try:
            call("cuGraphInstantiateWithFlags", byref(runnable), graph, c_uint64(0))
        finally:
            call("cuGraphDestroy", graph)
        _free_with(owner, self._context, [("cuGraphExecDestroy", runnable)], self)
        return runnable

    def launch(self, graph: c_void_p) -> None:
        call("cuGraphLaunch", graph, self.handle)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle)


def _free_with(
    owner: object, context: c_void_p, calls: list[tuple[object, ...]], *kept: object
) -> None:
    def free(*_: object) -> None:
        # After a fault of the GPU every call fails, and nothing is left to free.
        with contextlib.suppress(Error), _driver.entered(context):
            for function, *arguments in calls:
                call(str(function), *arguments)

    weakref.finalize(owner, free, *kept).atexit = False  # type: ignore[misc]
