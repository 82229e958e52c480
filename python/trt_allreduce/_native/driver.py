"""GPUs and their contexts, as the library finds them through the CUDA driver."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import c_int, c_void_p
from pathlib import Path
from typing import Any

from .._errors import Error
from .handle import Handle
from .library import DEVICE_CURRENT, check, library

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
_PCI_DEVICES, _KERNEL_MODULE = Path("/sys/bus/pci/devices"), Path("/proc/driver/nvidia")
_PCI_NVIDIA, _PCI_DISPLAY_CLASS = "0x10de", "0x03"


def current_context() -> tuple[int, int] | None:
    """This thread's context and its GPU, if it has one."""
    check(library().trtar_context_get(DEVICE_CURRENT, context := c_void_p(), gpu := c_int()))
    return (context.value, gpu.value) if context.value else None


def primary_context(gpu: int) -> int:
    """It is valid only while another owner, such as a communicator, retains it."""
    check(library().trtar_context_get(gpu, context := c_void_p(), c_int()))
    return context.value or 0


@contextlib.contextmanager
def entered(context: int) -> Iterator[None]:
    # A Ctrl-C is raised as a function of C returns, or as one of Python starts. So the push is
    # within the `try`, and the pop goes through no function of Python.
    native, failure = library(), 0
    try:
        check(failure := native.trtar_context_push(context))
        yield
    finally:
        if not failure:
            native.trtar_context_pop()


def owned(make: Callable[..., int], *arguments: Any) -> tuple[int, Handle]:
    """The address or the graph that a function of the library makes, and its owner."""
    made, owner = c_void_p(), Handle(library().trtar_owner_destroy)
    check(make(*arguments, made, owner.pointer))
    return made.value or 0, owner


def gpu_count() -> int:
    """0 if there is no driver, or no GPU. A driver that is there and does not work raises."""
    check(library().trtar_gpu_count(count := c_int()))
    # The driver also finds no GPU if its kernel module is missing, as after an upgrade of Linux.
    if not count.value and not _KERNEL_MODULE.exists():
        if any(map(_is_gpu, _PCI_DEVICES.glob("*"))):
            raise Error("the machine has a GPU, but NVIDIA's kernel module is not loaded")
    return max(count.value, 0)


def _is_gpu(pci_device: Path) -> bool:
    vendor, kind = ((pci_device / name).read_text() for name in ("vendor", "class"))
    return vendor.startswith(_PCI_NVIDIA) and kind.startswith(_PCI_DISPLAY_CLASS)


def multiprocessors(gpu: int) -> int:
    check(library().trtar_gpu_multiprocessors(gpu, count := ctypes.c_int()))
    return count.value


def gpu_names() -> list[str]:
    """Empty if no GPU can be used, for whatever reason."""
    names = []
    with contextlib.suppress(Error):
        for gpu in range(gpu_count()):
            check(library().trtar_gpu_name(gpu, name := ctypes.create_string_buffer(256)))
            names.append(name.value.decode())
    return names


def gpu_of(address: int) -> int:
    check(library().trtar_gpu_of(address, gpu := c_int()))
    return gpu.value
