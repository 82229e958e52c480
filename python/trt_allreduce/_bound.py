"""Which communicator a group's name stands for in Python. The library does so for plugins."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any
from weakref import WeakValueDictionary

from ._errors import InvalidArgumentError

_BY_THREAD: defaultdict[str, WeakValueDictionary[threading.Thread, Any]] = defaultdict(
    WeakValueDictionary
)


def bind(group: str, comm: Any) -> None:
    _BY_THREAD[group][threading.current_thread()] = comm


def unbind(comm: Any) -> None:
    for bound in list(_BY_THREAD.values()):
        for thread in [thread for thread, it in bound.items() if it is comm]:
            bound.pop(thread, None)


def bound_to(group: str) -> Any:
    """This thread's, or else the only one. None if there is none."""
    if (own := _BY_THREAD[group].get(threading.current_thread())) is not None:
        return own
    if len(others := set(_BY_THREAD[group].values())) > 1:
        raise InvalidArgumentError(
            f"this process holds several ranks for group {group!r}, and none is bound on this "
            "thread"
        )
    return next(iter(others), None)
