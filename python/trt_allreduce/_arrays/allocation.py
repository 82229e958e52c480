"""New memory for a call: an output that the caller has not given, and scratch memory."""

from typing import Any

import numpy

from .._errors import InvalidArgumentError
from .._native.device import HOST, Device
from .._native.pip_cublas import load_pip_cublas
from .readers import LIBRARIES


def new_output(like: Any, shape: tuple[int, ...], stream: int) -> tuple[int, Any]:
    """The address of a new array of the library and the type of `like`, and that array."""
    library = LIBRARIES[type(like)]
    if library.empty is None:
        raise InvalidArgumentError(f"cannot make an array like a {type(like).__name__}: pass `out`")
    array = library.empty(like, shape, stream)
    return library.read(array, stream)[0], array


def new_scratch(like: Any, nbytes: int, device: Device, stream: int) -> tuple[int, object]:
    """Its address, and an owner that may be dropped once the call is enqueued on `stream`."""
    if device.name != HOST:
        load_pip_cublas()
    library = LIBRARIES[type(like)]
    if library.empty is not None and not library.is_unsafe_in_graph(stream):
        return new_output(like, (-(-nbytes // like.itemsize),), stream)
    if device.name == HOST:
        return new_output(numpy.empty(0, numpy.uint8), (nbytes,), stream)
    return device.allocate_on_stream(nbytes, stream)
