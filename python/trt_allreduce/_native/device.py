"""Where a communicator runs."""

import contextlib
import re

from .._errors import InvalidArgumentError
from . import driver
from .library import DEVICE_CURRENT, DEVICE_HOST, check, library

HOST = "host"


class Device:
    """Resolved on the caller's thread: a CUDA context is per thread, and waits run on a worker."""

    def __init__(self, given: object) -> None:
        self._context = 0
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
        check(library().trtar_context_synchronize(self._gpu_context()))

    def allocate_on_stream(self, nbytes: int, stream: int) -> tuple[int, object]:
        """An address, and an owner whose end frees it behind the work that the stream then holds.

        A graph that captures both steps has the memory for each of its replays.
        """
        return driver.owned(library().trtar_stream_allocate, self._gpu_context(), stream, nbytes)

    def _gpu_context(self) -> int:
        return self._context or driver.primary_context(self.code)
