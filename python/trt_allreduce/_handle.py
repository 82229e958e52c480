"""Ownership of the library's objects."""

from collections.abc import Callable
from ctypes import c_void_p
from typing import NoReturn, TypeVar

T = TypeVar("T")


class ProcessLocal:
    """Stands for one native object, whose address means nothing in another process.

    A second owner would free the object twice, so a copy is the original itself.
    """

    def __copy__(self: T) -> T:
        return self

    def __deepcopy__(self: T, memo: object) -> T:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle a {type(self).__name__}, which is valid only in the process that made "
            "it: each process must join a group, and allocate its memory, for itself"
        )


class Handle(ProcessLocal, c_void_p):
    """A pointer whose object is destroyed with its last reference.

    ctypes holds a reference to each argument of a running call, so no other thread can destroy the
    object during one. That takes no lock, which a forked child could inherit locked.
    """

    def __init__(self, destroy: Callable[["Handle"], object], address: int | None = None) -> None:
        super().__init__(address)
        # Kept here because the interpreter may clear a module's globals before it runs `__del__`.
        self._destroy = destroy

    def __del__(self) -> None:
        # The garbage collector finalises the objects of a cycle in any order, so another one's
        # `__del__` may still reach this handle, and must find it null. (`weakref.finalize` could
        # not mark it so, and also runs at exit while the handle is in use.)
        if self.value:
            self._destroy(self)
            self.value = None
