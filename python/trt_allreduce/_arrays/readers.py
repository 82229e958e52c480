"""Reads the arrays of a call, each through its own library."""

from collections.abc import Sequence
from typing import Any

from .libraries import Library, library_for
from .view import Metadata, View


class _Libraries(dict[type, Library]):
    def __missing__(self, kind: type) -> Library:
        found = self[kind] = library_for(kind)
        return found


LIBRARIES = _Libraries()


def read_all(
    arrays: Sequence[Any], stream: int | None
) -> tuple[list[int], list[Metadata | None], int, list[object]]:
    """Their addresses, their metadata, the call's stream, and what to hold until it is made.

    The stream is by default that of the first array. None has the address 0 and no metadata.
    """
    if stream is None:
        stream = LIBRARIES[type(arrays[0])].stream_of(arrays[0])
    addresses: list[int] = []
    described: list[Metadata | None] = []
    owners: list[object] = [arrays]
    for array in arrays:
        if array is None:
            addresses.append(0)
            described.append(None)
        else:
            address, metadata, owner = LIBRARIES[type(array)].read(array, stream)
            addresses.append(address)
            described.append(metadata)
            owners.append(owner)
    return addresses, described, stream, owners


def view_of(array: Any, stream: int | None) -> View:
    library = LIBRARIES[type(array)]
    return View(library.read(array, stream or 0), library.stream_of(array))
