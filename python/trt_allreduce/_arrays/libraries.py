"""How to read and to make each library's arrays. Asking a library is quicker than DLPack."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from .._errors import InvalidArgumentError
from .._native import driver
from .._native.device import HOST
from .dlpack import read_dlpack
from .tracing import untraceable
from .view import Reading, is_row_major, not_an_array


@dataclass(frozen=True, slots=True)
class Library:
    # Takes an array and the stream that will use it.
    read: Callable[[Any, int], Reading]
    # The stream on which the library now works on an array's device.
    stream_of: Callable[[Any], int] = lambda _: 0
    # Takes an array, a shape and a stream. Gives an array of that shape with the first one's type
    # and device, whose memory the library hands out again only behind that stream's work.
    empty: Callable[[Any, tuple[int, ...], int], Any] | None = None
    # Whether a graph that is being captured on a stream would go on using such memory after that.
    is_unsafe_in_graph: Callable[[int], bool] = lambda _: False


def library_for(kind: type) -> Library:
    # An array's library is already imported, so none needs importing here.
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        refuse_wrapper(kind)
        return _pytorch(torch)
    if (fx := sys.modules.get("torch.fx")) and issubclass(kind, fx.Proxy):
        raise untraceable("torch.fx.symbolic_trace")
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        return _cupy(cupy)
    if (masked := sys.modules.get("numpy.ma")) and issubclass(kind, masked.MaskedArray):
        raise InvalidArgumentError("cannot reduce a masked array")
    if issubclass(kind, numpy.ndarray):
        return Library(_read_numpy, empty=lambda like, shape, _: numpy.empty(shape, like.dtype))
    return Library(_read_by_protocol, _stream_by_protocol)


def refuse_wrapper(kind: type) -> None:
    """A subclass of PyTorch's tensor that holds other tensors has no memory at its own address."""
    if hasattr(kind, "__tensor_flatten__"):
        raise InvalidArgumentError(
            f"a tensor of type {kind.__name__} only wraps others: pass the one that holds its "
            "values, such as `x.to_local()` or `x.wait()`"
        )


def _pytorch(torch: Any) -> Library:
    strided = torch.strided

    def read(tensor: Any, _: int) -> Reading:
        if tensor.layout is not strided:
            raise InvalidArgumentError(f"a tensor of layout {tensor.layout} is not contiguous")
        if tensor.is_neg() or tensor.is_conj():
            raise InvalidArgumentError(
                "the tensor is a lazily negated or conjugated view, whose memory holds other "
                "values: pass `tensor.resolve_neg().resolve_conj()`"
            )
        metadata = tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous(), True
        return tensor.data_ptr(), metadata, None

    def stream_of(tensor: Any) -> Any:
        # `torch.cuda.current_stream` builds a Stream object on every call, which is slow.
        # PyTorch's own compiler uses this private function instead.
        return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0

    def empty(like: Any, shape: tuple[int, ...], stream: int) -> Any:
        if stream == stream_of(like):
            return like.new_empty(size=shape)
        # `ExternalStream` takes 0 for no handle, and would then make a stream of its own.
        cuda, gpu = torch.cuda, like.device
        with cuda.stream(cuda.ExternalStream(stream, gpu) if stream else cuda.default_stream(gpu)):
            return like.new_empty(size=shape)

    return Library(read, stream_of, empty)


def _cupy(cupy: Any) -> Library:
    def read(array: Any, _: int) -> Reading:
        device, contiguous = f"cuda:{array.device.id}", array.flags.c_contiguous
        return array.data.ptr, (array.shape, array.dtype, device, contiguous, True), None

    def stream_of(array: Any) -> Any:
        return cupy.cuda.get_current_stream(array.device.id).ptr

    def empty(like: Any, shape: tuple[int, ...], stream: int) -> Any:
        is_current = stream == stream_of(like)
        with like.device, contextlib.nullcontext() if is_current else external(stream):
            return cupy.empty(shape, like.dtype)

    def external(stream: int) -> Any:
        return cupy.cuda.ExternalStream(stream)

    # Unlike PyTorch, CuPy keeps no memory apart for a graph. Stream 0 cannot be captured.
    return Library(
        read, stream_of, empty, lambda it: bool(it and cupy.cuda.runtime.streamIsCapturing(it))
    )


def _read_numpy(array: Any, _: int) -> Reading:
    flags = array.flags
    metadata = array.shape, array.dtype, HOST, flags.c_contiguous, flags.writeable
    # `array.ctypes` imports a module, which fails in a `__del__` at interpreter exit.
    return array.__array_interface__["data"][0], metadata, None


def _cuda_interface_of(array: Any) -> dict[str, Any] | None:
    """None for an array that has to be read by DLPack."""
    interface: dict[str, Any] | None = getattr(array, "__cuda_array_interface__", None)
    # The CUDA array interface has no name for bfloat16 and shows it as raw bytes ("V2").
    if hasattr(array, "__dlpack__") and (interface is None or "V" in interface["typestr"]):
        return None
    if interface is None:
        raise not_an_array(type(array))
    return interface


def _stream_by_protocol(array: Any) -> int:
    return (_cuda_interface_of(array) or {}).get("stream") or 0


def _read_by_protocol(array: Any, stream: int) -> Reading:
    if (interface := _cuda_interface_of(array)) is None:
        return read_dlpack(array, stream)
    if interface.get("mask") is not None:
        raise InvalidArgumentError("cannot reduce a masked array")
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    dtype = numpy.dtype(interface["typestr"])
    device = f"cuda:{driver.gpu_of(address)}" if address else None
    contiguous = is_row_major(shape, interface.get("strides"), dtype.itemsize)
    return address, (shape, dtype, device, contiguous, not read_only), None
