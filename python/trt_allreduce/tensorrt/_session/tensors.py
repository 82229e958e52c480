"""What a session takes and gives, whichever library its caller uses."""

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from ..._errors import InvalidArgumentError
from ..._folder.layout import Split


class TensorSpec(NamedTuple):
    """The type has NumPy's name, and a dynamic extent is -1."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Resident:
    """An output that has stayed on the ranks' devices. It can be an input of any later call."""

    dtype: str
    shape: tuple[int, ...]
    split: Split | None
    parts: list[Any]
    # Only its own session knows the devices that the parts are on.
    owner: object


@functools.cache
def numpy_dtype(name: str) -> Any:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return numpy.dtype(getattr(ml_dtypes, name))
    return numpy.dtype(name)


def library_of(array: Any) -> Any:
    """The module torch, cupy or numpy. An array's library is already imported."""
    if type(array) is numpy.ndarray:
        return numpy
    for name, kind in ("torch", "Tensor"), ("cupy", "ndarray"):
        if (module := sys.modules.get(name)) and isinstance(array, getattr(module, kind)):
            return module
    return numpy


def is_on_gpu(array: Any) -> bool:
    library = library_of(array)
    return library is not numpy and bool(getattr(array, "is_cuda", True))


def converted(name: str, array: Any, dtype: str) -> Any:
    """Contiguous and of that type. TensorRT 8.6, for one, takes int32 where a model has int64."""
    if type(array) is numpy.ndarray:
        # The usual cases, in a tenth of the time that the checks below take.
        wanted = numpy_dtype(dtype)
        if array.dtype == wanted:
            return numpy.asarray(array, order="C")
        if array.dtype.kind == wanted.kind == "i":
            narrow = array.astype(wanted, order="C")
            if narrow.astype(array.dtype).tobytes() == array.tobytes():
                return narrow
    library = library_of(array)
    is_torch = library.__name__ == "torch"
    array = array.detach().resolve_neg() if is_torch else library.asarray(array)
    given = str(array.dtype).removeprefix("torch.")
    if not given.startswith(("bool", "int", "uint", "float", "bfloat")) or (
        "float" in given and "float" not in dtype
    ):
        raise InvalidArgumentError(f"the input {name} is {given}, but the model takes {dtype}")
    if given != dtype and "float" not in dtype and math.prod(array.shape):
        least, most = (
            (0, 1) if dtype == "bool" else (numpy.iinfo(dtype).min, numpy.iinfo(dtype).max)
        )
        for value in map(int, (array.min(), array.max())):
            if not least <= value <= most:
                raise InvalidArgumentError(
                    f"the input {name} has {value}, but the model takes {dtype}"
                )
    if is_torch:
        return array.to(getattr(library, dtype)).contiguous()
    return array.astype(numpy_dtype(dtype), order="C", copy=False)


def to_numpy(array: Any, dtype: str) -> Any:
    library = library_of(array)
    if library.__name__ != "torch":
        return array.get() if library.__name__ == "cupy" else array
    # By way of bytes, since PyTorch cannot give NumPy a bfloat16. The new axis has stride 1.
    raw = array.cpu().unsqueeze(-1).view(library.uint8).numpy()
    return raw.view(numpy_dtype(dtype)).reshape(array.shape)


def from_numpy(array: Any, like: Any) -> Any:
    """In the library of `like`, and on its device."""
    library = library_of(like)
    if library.__name__ == "cupy":
        with like.device:
            return library.asarray(array)
    if library.__name__ != "torch":
        return array
    tensor = empty(array.shape, array.dtype.name, like.new_empty(0, device="cpu"))
    to_numpy(tensor, array.dtype.name)[...] = array
    return tensor.to(like.device)


def empty(shape: tuple[int, ...], dtype: str, like: Any) -> Any:
    library = library_of(like)
    if library.__name__ == "torch":
        return like.new_empty(shape, dtype=getattr(library, dtype))
    if library.__name__ == "cupy":
        with like.device:
            return library.empty(shape, numpy_dtype(dtype))
    return numpy.empty(shape, numpy_dtype(dtype))
