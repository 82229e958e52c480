"""Loads the cuBLASLt that pip installed, whose folder is not on the loader's search path."""

import contextlib
import ctypes
import functools
import importlib.util
from pathlib import Path


@functools.cache
def load_pip_cublas() -> None:
    """Call it before a product of many tokens, which takes the cuBLASLt that the process has."""
    spec = importlib.util.find_spec("nvidia")
    folders = map(Path, spec.submodule_search_locations or () if spec else ())
    # An older driver runs only the older one, and a newer driver both.
    found = [it for folder in folders for it in folder.glob("*/lib/libcublasLt.so.1[23]")]
    with contextlib.suppress(OSError, ValueError):
        ctypes.CDLL(str(min(found, key=lambda it: it.name)))
