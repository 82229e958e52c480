"""TensorRT's Python module, its registry and its execution contexts."""

import functools
import importlib
import sys
import weakref
from types import ModuleType
from typing import Any

from .._comm.communicator import Communicator
from .._comm.memory import Memory
from .._errors import Error, InvalidArgumentError, UnavailableError
from .._native.library import check, library
from .._native.library_alias import alias
from .._native.pip_cublas import load_pip_cublas

_RTX_BINDINGS = "tensorrt_rtx", "tensorrt_rtx_bindings"
_BINDINGS = (
    "tensorrt",
    "tensorrt_lean",
    "tensorrt_bindings",
    "tensorrt_lean_bindings",
    *_RTX_BINDINGS,
)

# An execution context stores only the address of its memory, so this keeps the memory alive.
_MEMORY_OF_CONTEXT: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()


def create_context(
    engine: Any, comm: Communicator, group: str = "tp", *, memory: Memory | None = None
) -> Any:
    """An execution context whose layers of `group` use `comm`.

    With `memory` from `comm.allocate`, the engine's inner tensors are registered, and their
    all-reduces need no staging copy. The context keeps that memory alive.
    """
    load_pip_cublas()
    comm.bind(group)
    if memory is None:
        return _created(engine.create_execution_context())
    trt = bindings()
    if memory.nbytes < (needed := context_bytes(engine)):
        raise InvalidArgumentError(f"the engine needs {needed} bytes, not {memory.nbytes}")
    if has_v3(trt):
        user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = _created(engine.create_execution_context(user_managed))
    else:
        context = _created(engine.create_execution_context_without_device_memory())
    context.device_memory = memory.address
    _MEMORY_OF_CONTEXT[context] = memory
    return context


def context_bytes(engine: Any) -> int:
    needed = getattr(engine, "device_memory_size_v2", None)
    return int(engine.device_memory_size if needed is None else needed)


@functools.cache
def logger() -> Any:
    """TensorRT keeps the first logger that it is given, so that must live for ever."""
    trt = bindings()
    return trt.Logger(trt.Logger.WARNING)


def creator_of(name: str) -> Any:
    trt = bindings()
    check(library().trtar_register_plugins())
    if is_rtx(trt):
        # At a plugin's node its parser opens this name, which pip's wheel lacks, and aborts.
        alias("libtensorrt_rtx.so", f"libtensorrt_rtx.so.{trt.__version__.partition('.')[0]}")
    registry = trt.get_plugin_registry()
    find = registry.get_creator if has_v3(trt) else registry.get_plugin_creator
    if (creator := find(name, "1", "trt_allreduce")) is None:
        raise UnavailableError(f"this build of the plugin is not for TensorRT {trt.__version__}")
    return creator


def bindings() -> ModuleType:
    """TensorRT's Python module: one that the program has imported, or else the first installed."""
    for name in sorted(_BINDINGS, key=lambda name: name not in sys.modules):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            continue
    raise UnavailableError(
        "found no TensorRT: install `tensorrt`, `tensorrt-lean` or `tensorrt-rtx`"
    )


def is_rtx(trt: ModuleType) -> bool:
    return trt in map(sys.modules.get, _RTX_BINDINGS)


def has_v3(trt: ModuleType) -> bool:
    return hasattr(trt, "IPluginV3")


def _created(context: Any) -> Any:
    if context is None:
        raise Error("TensorRT made no execution context: its log says why")
    return context
