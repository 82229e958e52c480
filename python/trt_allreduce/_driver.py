"""The few CUDA driver calls that the package makes itself, and not through the library."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

from ._errors import Error, UnavailableError

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as cause:
        raise UnavailableError(f"found no CUDA driver: {cause}") from None


def call(function: str, *arguments: Any) -> None:
    if result := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(result, byref(name))
        raise Error(f"{function} failed: {name.value.decode() if name.value else result}")


def current_context() -> tuple[c_void_p, int] | None:
    """This thread's context and its GPU, if it has one."""
    context, gpu = c_void_p(), c_int()
    try:
        call("cuCtxGetCurrent", byref(context))
        call("cuCtxGetDevice", byref(gpu))
    except Error:
        return None
    return context, gpu.value


def primary_context(gpu: int) -> c_void_p:
    """Released at once, so it is valid only while another owner, the communicator, retains it."""
    context, device = c_void_p(), c_int()
    call("cuDeviceGet", byref(device), gpu)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuDevicePrimaryCtxRelease_v2", device)
    return context


@contextlib.contextmanager
def entered(context: c_void_p) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


def synchronize(context: c_void_p) -> None:
    with entered(context):
        call("cuCtxSynchronize")


def gpu_names() -> list[str]:
    """Empty if there is no driver, or no GPU."""
    count, names = c_int(), []
    try:
        call("cuInit", 0)
    except Error:
        return []
    call("cuDeviceGetCount", byref(count))
    for gpu in range(count.value):
        call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), gpu)
        names.append(name.value.decode())
    return names


def gpu_of(address: int) -> int:
    gpu = c_int()
    call("cuPointerGetAttribute", byref(gpu), _POINTER_ATTRIBUTE_DEVICE_ORDINAL, c_uint64(address))
    return gpu.value
