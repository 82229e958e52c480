"""Lets Ctrl-C end a wait in the library."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

# The kernel may deliver a signal to any thread, which would not wake the main one. So that polls.
_POLL_SECONDS = 0.1


def interruptibly(wait: Callable[[], T], abort: Callable[[], None]) -> T:
    """Gives `wait()`. If a signal handler raises meanwhile, `abort()` ends the wait first.

    Python runs handlers only on the main thread, and not while that is in C. So the main thread
    leaves the wait to a worker thread.
    """
    main = threading.main_thread()
    # The main thread counts as ended once the interpreter exits, and no worker can start then.
    if threading.current_thread() is not main or not main.is_alive():
        return wait()
    with futures.ThreadPoolExecutor(1, "trtar-wait") as waiter:
        try:
            outcome = waiter.submit(wait)
            while not outcome.done():
                futures.wait([outcome], _POLL_SECONDS)
        except BaseException:
            abort()
            raise
    return outcome.result()
