"""What a call needs to know of an array, whichever library made it."""

import math
from collections.abc import Sequence
from typing import Any

from .._errors import InvalidArgumentError
from .._native.arguments import element_type
from .._native.device import HOST

# An array's shape, its type, its device, and whether it is contiguous and writable, each as the
# array's library gives it. That is quick to read and to hash, so a call's checks are cached by it.
Metadata = tuple[tuple[int, ...], Any, Any, bool, bool]
# The address, the metadata, and whatever keeps the address valid beside the array itself.
Reading = tuple[int, Metadata, object]


class Form:
    """All that is known of an array but its address, in the same terms for every library."""

    def __init__(self, metadata: Metadata | None) -> None:
        if metadata is None:
            raise not_an_array(type(None))
        shape, dtype, device, self.contiguous, self.writable = metadata
        self.shape, self.count, self.dtype = tuple(shape), math.prod(shape), element_type(dtype)
        # None for a bare address, whose device is unknown.
        self.device = None if device is None else HOST if str(device) == "cpu" else str(device)

    def __str__(self) -> str:
        shape = f" of shape {self.shape}" if len(self.shape) > 1 else ""
        return f"{self.count} {self.dtype.name}{shape}"

    def require(self, name: str, device: str, *, written: bool) -> None:
        if self.device != device and self.device is not None:
            raise InvalidArgumentError(
                f"`{name}` is on the wrong device: {self.device}, with a communicator on {device}"
            )
        if not self.contiguous:
            raise InvalidArgumentError(f"`{name}` is not contiguous in row-major order")
        if written and not self.writable:
            raise InvalidArgumentError(f"`{name}` is read-only: pass a writable array as `out`")


class View(Form):
    """`stream` is the current one of the array's library."""

    def __init__(self, reading: Reading, stream: int) -> None:
        self.address, metadata, self.owner = reading
        self.stream = stream
        super().__init__(metadata)


def not_an_array(kind: type) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"cannot reduce an object of type {kind.__name__}: pass an array with DLPack or the "
        "CUDA array interface. Only a call with `count` and `dtype` takes addresses"
    )


def is_row_major(shape: Sequence[int], strides: Sequence[int] | None, unit: int) -> bool:
    """`unit` is an element's stride: its size for strides in bytes, and else 1."""
    if strides is None or 0 in shape:
        return True
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and stride != unit:
            return False
        unit *= extent
    return True
