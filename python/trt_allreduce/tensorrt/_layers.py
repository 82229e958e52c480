"""Creates the plugins, and adds their layers to a network."""

from types import ModuleType
from typing import Any

import numpy

from .._comm.plan import Plan, require_plan
from .._errors import Error, InvalidArgumentError, UnavailableError
from .._native.arguments import (
    LAYER_NORM_EPS,
    RMS_NORM_EPS,
    c_string,
    parse_activation,
    parse_eps,
    parse_norm,
    parse_out_scale,
    parse_strategy,
    parse_weight_offset,
    signed,
    unsigned,
)
from ._runtime import bindings, creator_of, has_v3, is_rtx

# A plugin's fields, each as the array that TensorRT will point at.
_Fields = dict[str, Any]


def load_plugin() -> Any:
    """Registers all plugins, and returns `AllReduce`'s creator. Call it before loading a model."""
    return creator_of("AllReduce")


def create_all_reduce(
    strategy: str = "auto",
    *,
    group: str = "tp",
    world_size: int | None = None,
    tag: int = 0,
    plan: Plan | None = None,
    rank: int | None = None,
) -> Any:
    """An `AllReduce` plugin with these fields."""
    return _create("AllReduce", _fields(strategy, group, world_size, rank, plan) | _tag(tag))


def add_all_reduce(
    network: Any,
    tensor: Any,
    strategy: str = "auto",
    *,
    group: str = "tp",
    world_size: int | None = None,
    tag: int | None = None,
    plan: Plan | None = None,
    rank: int | None = None,
) -> Any:
    """Adds a layer that sums `tensor` over the ranks, and returns it.

    The tag is by default the layer's index in the network, so that layers run out of order are an
    error. Ranks whose networks differ must give tags of their own.

    `rank` is the rank whose weights the network holds. The layer then fails on any other, where it
    would give a wrong sum.
    """
    fields = _fields(strategy, group, world_size, rank, plan)
    return _add(network, "AllReduce", [tensor], fields, tag)


def add_all_reduce_rms_norm(
    network: Any,
    tensor: Any,
    residual: Any,
    weight: Any,
    bias: Any = None,
    *,
    eps: float = RMS_NORM_EPS,
    weight_offset: float = 0.0,
    out_scale: float | None = None,
    strategy: str = "auto",
    group: str = "tp",
    world_size: int | None = None,
    tag: int | None = None,
    rank: int | None = None,
) -> Any:
    """Adds a layer that sums `tensor` over the ranks, adds `bias` and `residual`, and norms that.

    Its outputs are the normed tensor and the new residual. The norm is over the last axis. All
    inputs but `tensor` must be the same on every rank. `weight_offset` is added to the weight.
    With `out_scale`, the normed tensor is divided by it and is FP8.
    """
    inputs = [tensor, residual, weight] + ([] if bias is None else [bias])
    fields = _fields(strategy, group, world_size, rank) | _epilogue(eps, weight_offset, out_scale)
    return _add(network, "AllReduceRmsNorm", inputs, fields, tag)


def add_all_reduce_layer_norm(
    network: Any,
    tensor: Any,
    residual: Any,
    weight: Any,
    shift: Any,
    bias: Any = None,
    *,
    eps: float = LAYER_NORM_EPS,
    weight_offset: float = 0.0,
    out_scale: float | None = None,
    strategy: str = "auto",
    group: str = "tp",
    world_size: int | None = None,
    tag: int | None = None,
    rank: int | None = None,
) -> Any:
    """As `add_all_reduce_rms_norm`, with LayerNorm. `shift` is added after the weight."""
    inputs = [tensor, residual, weight, shift] + ([] if bias is None else [bias])
    fields = _fields(strategy, group, world_size, rank) | _epilogue(eps, weight_offset, out_scale)
    return _add(network, "AllReduceLayerNorm", inputs, fields, tag)


def add_all_gather(
    network: Any,
    tensor: Any,
    strategy: str = "auto",
    *,
    world_size: int,
    axis: int = 0,
    group: str = "tp",
    tag: int | None = None,
    plan: Plan | None = None,
    rank: int | None = None,
) -> Any:
    """Adds a layer that joins every rank's `tensor` along `axis`, in rank order."""
    fields = _fields(strategy, group, world_size, rank, plan) | _axis(axis)
    return _add(network, "AllGather", [tensor], fields, tag)


def add_reduce_scatter(
    network: Any,
    tensor: Any,
    strategy: str = "auto",
    *,
    world_size: int,
    axis: int = 0,
    group: str = "tp",
    tag: int | None = None,
    plan: Plan | None = None,
    rank: int | None = None,
) -> Any:
    """Adds a layer that sums `tensor` over the ranks, and keeps this rank's part along `axis`."""
    fields = _fields(strategy, group, world_size, rank, plan) | _axis(axis)
    return _add(network, "ReduceScatter", [tensor], fields, tag)


def add_all_to_all(
    network: Any,
    tensor: Any,
    strategy: str = "auto",
    *,
    world_size: int | None = None,
    axis: int = 0,
    group: str = "tp",
    tag: int | None = None,
    plan: Plan | None = None,
    rank: int | None = None,
) -> Any:
    """Adds a layer that splits `tensor` along `axis`, and swaps part `r` for one of rank `r`'s."""
    fields = _fields(strategy, group, world_size, rank, plan) | _axis(axis)
    return _add(network, "AllToAll", [tensor], fields, tag)


def add_matmul_all_reduce(
    network: Any,
    tensor: Any,
    weight: Any,
    *,
    bias: Any = None,
    residual: Any = None,
    strategy: str = "auto",
    group: str = "tp",
    world_size: int | None = None,
    tag: int | None = None,
    rank: int | None = None,
) -> Any:
    """Adds a layer that does what `Communicator.matmul_all_reduce` does.

    `tensor` is [..., depth] and `weight` [width, depth]. `residual` has exactly the output's shape.
    It and `bias` must be the same on every rank.
    """
    optional, flags = _optional(bias=bias, residual=residual)
    fields = _fields(strategy, group, world_size, rank) | flags
    return _add(network, "MatMulAllReduce", [tensor, weight, *optional], fields, tag)


def add_norm_matmul(
    network: Any,
    tensor: Any,
    norm_weight: Any,
    weight: Any,
    *,
    gate: Any = None,
    activation: str | None = None,
    bias: Any = None,
    gate_bias: Any = None,
    norm: str = "rms",
    shift: Any = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    group: str = "tp",
    world_size: int | None = None,
    rank: int | None = None,
) -> Any:
    """Adds a layer that does what `Communicator.norm_matmul` does.

    It talks to no peer, and so has no tag, but it runs on its group's communicator.
    """
    _, default_eps = parse_norm(norm)
    parse_activation(activation)
    if (shift is None) == (norm == "layer"):
        raise InvalidArgumentError('give `shift` if `norm` is "layer", and only then')
    if gate is None and gate_bias is not None:
        raise InvalidArgumentError("`gate_bias` needs `gate`")
    optional, fields = _optional(bias=bias, gate=gate, gate_bias=gate_bias)
    fields |= {"norm": _text(norm, "norm"), "activation": _text(activation or "none", "activation")}
    fields |= _epilogue(default_eps if eps is None else eps, weight_offset, None)
    inputs = [tensor, norm_weight, weight, *([] if shift is None else [shift]), *optional]
    return _add_layer(network, "NormMatMul", inputs, fields | _place(group, world_size, rank))


def _create(name: str, values: _Fields) -> Any:
    trt, creator = bindings(), creator_of(name)
    fields = [trt.PluginField(field, value, _kind(trt, value)) for field, value in values.items()]
    phase = [trt.TensorRTPhase.BUILD] if has_v3(trt) else []
    plugin = creator.create_plugin(name, trt.PluginFieldCollection(fields), *phase)
    if plugin is None:
        raise InvalidArgumentError("the plugin refused its fields: TensorRT's log says why")
    return plugin


def _add(network: Any, name: str, inputs: list[Any], fields: _Fields, tag: int | None) -> Any:
    fields = fields | _tag(network.num_layers if tag is None else tag)
    return _add_layer(network, name, inputs, fields)


def _add_layer(network: Any, name: str, inputs: list[Any], fields: _Fields) -> Any:
    if is_rtx(bindings()) and not hasattr(network, "add_plugin_v3"):
        raise UnavailableError(
            "the Python API of TensorRT-RTX cannot add a plugin's layer: parse an ONNX model with "
            "nodes from `trt_allreduce.onnx.make_node`"
        )
    plugin = _create(name, fields)
    if has_v3(bindings()):
        layer = network.add_plugin_v3(inputs, [], plugin)
    else:
        layer = network.add_plugin_v2(inputs, plugin)
    if layer is None:
        raise Error(f"TensorRT refused the {name} layer: its log says why")
    return layer


def _fields(
    strategy: str, group: str, world_size: int | None, rank: int | None, plan: Plan | None = None
) -> _Fields:
    parse_strategy(strategy)
    fields = {"strategy": _text(strategy, "strategy")} | _place(group, world_size, rank)
    if plan is not None:
        fields["plan"] = _text(require_plan(plan).json, "plan")
    return fields


def _place(group: str, world_size: int | None, rank: int | None) -> _Fields:
    fields = {"group": _text(group, "group")}
    if world_size is not None:
        fields["world_size"] = _integer(unsigned(world_size, "world_size", 31))
    if rank is not None:
        fields["rank"] = _integer(unsigned(rank, "rank", 31))
        if world_size is not None and rank >= world_size:
            raise InvalidArgumentError(f"`rank` is {rank}, but `world_size` is {world_size}")
    return fields


def _optional(**tensors: Any) -> tuple[list[Any], _Fields]:
    """The tensors that are given, and the fields that tell a product which those are."""
    given = {name: it for name, it in tensors.items() if it is not None}
    return list(given.values()), {f"has_{name}": _integer(1) for name in given}


def _epilogue(eps: float, weight_offset: float, out_scale: float | None) -> _Fields:
    values = {
        "eps": parse_eps(eps),
        "weight_offset": parse_weight_offset(weight_offset) or None,
        "out_scale": None if out_scale is None else parse_out_scale(out_scale),
    }
    return {name: numpy.array([it], numpy.float32) for name, it in values.items() if it is not None}


def _tag(tag: int) -> _Fields:
    return {"tag": _integer(unsigned(tag, "tag", 32))}


def _axis(axis: int) -> _Fields:
    return {"axis": _integer(signed(axis, "axis", 32))}


def _text(value: str, name: str) -> Any:
    return numpy.frombuffer(c_string(value, name) + b"\0", numpy.int8)


def _integer(value: int) -> Any:
    # TensorRT 8.6 has no 64-bit fields, so one is used only where the value needs it.
    return numpy.array([value], numpy.int32 if value < 2**31 else numpy.int64)


def _kind(trt: ModuleType, value: Any) -> Any:
    name = "CHAR" if value.dtype == numpy.int8 else value.dtype.name.upper()
    return getattr(trt.PluginFieldType, name)
