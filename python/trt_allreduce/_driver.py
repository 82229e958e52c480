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


def _call(function: str, *arguments: Any) -> None:
    if result := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(result, byref(name))
        raise Error(f"{function} failed: {name.value.decode() if name.value else result}")


def current_context() -> tuple[c_void_p, int] | None:
    """This thread's context and its GPU, if it has one."""
    context, gpu = c_void_p(), c_int()
    try:
        _call("cuCtxGetCurrent", byref(context))
        _call("cuCtxGetDevice", byref(gpu))
    except Error:
        return None
    return context, gpu.value


def primary_context(gpu: int) -> c_void_p:
    """Released at once, so it is valid only while another owner, the communicator, retains it."""
    context, device = c_void_p(), c_int()
    _call("cuDeviceGet", byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    _call("cuDevicePrimaryCtxRelease_v2", device)
    return context


@contextlib.contextmanager
def entered(context: c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def synchronize(context: c_void_p) -> None:
    with entered(context):
        _call("cuCtxSynchronize")


def gpu_of(address: int) -> int:
    gpu = c_int()
    _call("cuPointerGetAttribute", byref(gpu), _POINTER_ATTRIBUTE_DEVICE_ORDINAL, c_uint64(address))
    return gpu.value
