"""Where a communicator runs."""

import contextlib
import re
from ctypes import byref, c_size_t, c_void_p
from functools import partial

from .._errors import InvalidArgumentError
from . import driver
from .handle import finalizer
from .library import DEVICE_CURRENT, DEVICE_HOST

HOST = "host"


class Device:
    """Resolved on the caller's thread: a CUDA context is per thread, and waits run on a worker."""

    def __init__(self, given: object) -> None:
        self._context: c_void_p | None = None
        text = str(given)
        if text in (HOST, "cpu"):
            self.name, self.code = HOST, DEVICE_HOST
        elif text == "cuda" and (current := driver.current_context()):
            self._context, gpu = current
            self.name, self.code = f"cuda:{gpu}", DEVICE_CURRENT
        elif named := re.fullmatch(r"cuda|(?:cuda:)?(\d{1,4})", text):
            gpu = int(named[1] or 0)
            self.name, self.code = f"cuda:{gpu}", gpu
        else:
            raise InvalidArgumentError(f'unknown device {given!r}: use "cuda", "cuda:N" or "host"')

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Makes the caller's CUDA context current on this thread, if `code` refers to it."""
        return driver.entered(self._context) if self._context else contextlib.nullcontext()

    def synchronize_gpu(self) -> None:
        with driver.entered(self._gpu_context()):
            driver.call("cuCtxSynchronize")

    def allocate_on_stream(self, nbytes: int, stream: int) -> tuple[int, object]:
        """An address, and an owner whose end frees it behind the work that the stream then holds.

        A graph that captures both steps has the memory for each of its replays.
        """
        context, on, address = self._gpu_context(), c_void_p(stream), c_void_p()
        with driver.entered(context):
            driver.call("cuMemAllocAsync", byref(address), c_size_t(nbytes), on)
        owner = finalizer(
            partial(driver.library().cuCtxPushCurrent_v2, context),
            partial(driver.library().cuMemFreeAsync, address, on),
            partial(driver.library().cuCtxPopCurrent_v2, byref(c_void_p())),
        )
        return address.value or 0, owner

    def _gpu_context(self) -> c_void_p:
        return self._context or driver.primary_context(self.code)
