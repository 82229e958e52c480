"""Finds the `Communicator` that the library has bound to a group's name."""

import threading
import weakref
from ctypes import c_uint64
from typing import Any

from .._native.arguments import c_string
from .._native.library import check, library

# By the library's id. That is reused once its communicator has gone, which bounds the entries.
_BOUND: dict[int, weakref.ref[Any]] = {}
# By group, what this thread has bound. The library prefers that too, and asking it is slower.
_OWN = threading.local()


def bind(comm: Any, handle: object, group: str) -> None:
    _BOUND[library().trtar_comm_id(handle)] = weakref.ref(comm)
    check(library().trtar_comm_bind(handle, c_string(group, "group")))
    _OWN.__dict__[group] = weakref.ref(comm)


def bound_to(group: str) -> Any:
    """The one that a plugin's layer would take on this thread, or None."""
    if (own := _OWN.__dict__.get(group)) and (comm := own()) and comm._owned is not None:
        return comm
    found = c_uint64()
    check(library().trtar_bound_comm_id(c_string(group, "group"), found))
    reference = _BOUND.get(found.value)
    return reference and reference()
