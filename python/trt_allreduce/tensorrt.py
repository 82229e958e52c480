"""The plugin in TensorRT's Python API: load it, add its layers, and give them a communicator."""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy

from ._arguments import c_string, parse_strategy, unsigned
from ._communicator import Communicator
from ._errors import Error, InvalidArgumentError, UnavailableError
from ._library import check, library
from ._memory import Memory

__all__ = ["add_all_reduce", "create_all_reduce", "create_context", "load_plugin"]

_BINDINGS = ("tensorrt", "tensorrt_lean", "tensorrt_bindings", "tensorrt_lean_bindings")
_ALL_REDUCE = ("AllReduce", "1", "trt_allreduce")


def load_plugin() -> Any:
    """Registers the plugin, and returns its creator. Call it before parsing or loading a model."""
    trt = _bindings()
    check(library().trtar_register_plugins())
    registry = trt.get_plugin_registry()
    find = registry.get_creator if _has_v3(trt) else registry.get_plugin_creator
    if (creator := find(*_ALL_REDUCE)) is None:
        raise UnavailableError(f"this build of the plugin is not for TensorRT {trt.__version__}")
    return creator


def create_all_reduce(
    strategy: str = "auto", *, group: str = "tp", world_size: int | None = None, tag: int = 0
) -> Any:
    """An `AllReduce` plugin with these fields."""
    trt, creator = _bindings(), load_plugin()
    parse_strategy(strategy)
    values = {
        "strategy": numpy.frombuffer(strategy.encode() + b"\0", numpy.int8),
        "group": numpy.frombuffer(c_string(group, "group") + b"\0", numpy.int8),
        "tag": _integer(unsigned(tag, "tag", 32)),
    }
    if world_size is not None:
        values["world_size"] = _integer(unsigned(world_size, "world_size", 31))
    # The fields only point at the values.
    fields = [trt.PluginField(name, value, _kind(trt, value)) for name, value in values.items()]
    phase = [trt.TensorRTPhase.BUILD] if _has_v3(trt) else []
    plugin = creator.create_plugin("AllReduce", trt.PluginFieldCollection(fields), *phase)
    if plugin is None:
        raise InvalidArgumentError("the plugin refused its fields: TensorRT's log says why")
    return plugin


def add_all_reduce(
    network: Any,
    tensor: Any,
    strategy: str = "auto",
    *,
    group: str = "tp",
    world_size: int | None = None,
    tag: int | None = None,
) -> Any:
    """Adds a layer that sums `tensor` over the ranks, and returns it.

    The tag is by default the layer's index in the network, so that layers run out of order are an
    error. Ranks whose networks differ must give tags of their own.
    """
    tag = network.num_layers if tag is None else tag
    plugin = create_all_reduce(strategy, group=group, world_size=world_size, tag=tag)
    if _has_v3(_bindings()):
        layer = network.add_plugin_v3([tensor], [], plugin)
    else:
        layer = network.add_plugin_v2([tensor], plugin)
    if layer is None:
        raise Error("TensorRT refused the AllReduce layer: its log says why")
    return layer


def create_context(
    engine: Any, comm: Communicator, group: str = "tp", *, memory: Memory | None = None
) -> Any:
    """An execution context whose layers of `group` use `comm`.

    With `memory` from `comm.allocate`, which the caller keeps alive, the engine's inner tensors are
    registered, and their all-reduces need no staging.
    """
    comm.bind(group)
    if memory is None:
        return _created(engine.create_execution_context())
    trt = _bindings()
    needed = getattr(engine, "device_memory_size_v2", None)
    needed = engine.device_memory_size if needed is None else needed
    if memory.nbytes < needed:
        raise InvalidArgumentError(f"the engine needs {needed} bytes, not {memory.nbytes}")
    if _has_v3(trt):
        user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = _created(engine.create_execution_context(user_managed))
    else:
        context = _created(engine.create_execution_context_without_device_memory())
    context.device_memory = memory.address
    return context


def _bindings() -> ModuleType:
    """Those that the program has imported, or else the first that are installed."""
    for name in sorted(_BINDINGS, key=lambda name: name not in sys.modules):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            continue
    raise UnavailableError("found no TensorRT: install `tensorrt` or `tensorrt-lean`")


def _has_v3(trt: ModuleType) -> bool:
    return hasattr(trt, "IPluginV3")


def _integer(value: int) -> Any:
    # TensorRT 8.6 has no 64-bit fields.
    return numpy.array([value], numpy.int32 if value < 2**31 else numpy.int64)


def _kind(trt: ModuleType, value: Any) -> Any:
    name = "CHAR" if value.dtype == numpy.int8 else value.dtype.name.upper()
    return getattr(trt.PluginFieldType, name)


def _created(context: Any) -> Any:
    if context is None:
        raise Error("TensorRT made no execution context: its log says why")
    return context
