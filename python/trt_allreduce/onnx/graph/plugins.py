"""The plugins' nodes, as TensorRT's parser wants them."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..._comm.plan import Plan
from ..._errors import InvalidArgumentError
from ..._native.arguments import (
    parse_eps,
    parse_flag,
    parse_out_scale,
    parse_weight_offset,
    signed,
    strategy_named,
)
from ..._native.library import limits
from ..files import protos
from .nodes import attribute, describe

NAMESPACE = "trt_allreduce"
ELEMENT_TYPES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT
# TensorRT's ONNX parser narrows every integer to int32.
MAX_TAG = 2**31 - 1
_IDENTITY = {"plugin_namespace": NAMESPACE, "plugin_version": "1"}
_COMMON_FIELDS = "strategy", "group", "world_size", "tag", "plan", "rank", "split"
_CHOICES = {"norm": ("rms", "layer"), "activation": ("none", "silu", "gelu", "gelu_tanh")}


class Plugin(NamedTuple):
    """What a plugin accepts. `inputs` lists the allowed counts, and no `strategies` means all."""

    # The method of `Communicator` that does the same.
    method: str
    inputs: tuple[int, ...] = (1,)
    outputs: int = 1
    own_fields: tuple[str, ...] = ()
    strategies: tuple[str, ...] = ()
    resizes: bool = False
    sums: bool = True
    lacks: tuple[str, ...] = ()
    # A product's inputs, by the method's names for them. `_inputs_of` says which a node has.
    operands: tuple[str, ...] = ()

    @property
    def fields(self) -> tuple[str, ...]:
        return *(it for it in _COMMON_FIELDS if it not in self.lacks), *self.own_fields


_EXCHANGE = partial(Plugin, own_fields=("axis",), strategies=("auto", "oneshot", "nccl"))
_NORM = partial(Plugin, outputs=2, own_fields=("eps", "weight_offset", "out_scale"))
PLUGINS = {
    "AllReduce": Plugin("all_reduce"),
    "AllReduceRmsNorm": _NORM("all_reduce_rms_norm", inputs=(3, 4)),
    "AllReduceLayerNorm": _NORM("all_reduce_layer_norm", inputs=(4, 5)),
    "AllGather": _EXCHANGE("all_gather", resizes=True, sums=False),
    "ReduceScatter": _EXCHANGE("reduce_scatter", resizes=True),
    "AllToAll": _EXCHANGE("all_to_all", sums=False),
    "MatMulAllReduce": Plugin(
        "matmul_all_reduce",
        operands=("x", "weight", "bias", "residual"),
        own_fields=("has_bias", "has_residual"),
        strategies=("auto", "oneshot", "twoshot"),
        lacks=("plan",),
    ),
    "NormMatMul": Plugin(
        "norm_matmul",
        operands=("x", "norm_weight", "weight", "shift", "bias", "gate", "gate_bias"),
        own_fields=(*_CHOICES, "eps", "weight_offset", "has_bias", "has_gate", "has_gate_bias"),
        sums=False,
        lacks=("strategy", "tag", "plan"),
    ),
}


def make_node(
    plugin: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    name: str | None = None,
    *,
    strategy: str = "auto",
    group: str = "tp",
    world_size: int | None = None,
    tag: int = 0,
    axis: int | None = None,
    eps: float | None = None,
    plan: str | None = None,
    rank: int | None = None,
    weight_offset: float | None = None,
    out_scale: float | None = None,
    split: str | None = None,
    norm: str | None = None,
    activation: str | None = None,
    has_bias: bool | None = None,
    has_residual: bool | None = None,
    has_gate: bool | None = None,
    has_gate_bias: bool | None = None,
) -> protos.Node:
    """A node of one of the plugins. Its model must import `make_opsetid()`.

    `plan` is an execution plan's JSON, which only the builder or `Plan` checks.
    `rank` is the rank whose weights the model holds. The layer then fails on any other.
    `split` names the version of the weights. Ranks whose layers differ in it fail.
    `has_bias` and the like say which of its optional inputs a product has.

    Raises ValueError for what the plugin would refuse, as far as that shows without the tensors.
    """
    if (kind := PLUGINS.get(plugin)) is None:
        raise ValueError(f"unknown plugin {plugin!r}: use {', '.join(PLUGINS)}")
    if strategy_for(plugin, strategy := strategy_named(strategy)) != strategy:
        raise ValueError(f"{plugin} has no strategy {strategy}: use {', '.join(kind.strategies)}")
    if plan is not None and (strategy != "auto" or kind.outputs == 2):
        raise ValueError("a plan goes with no strategy, and with no norm")
    if world_size is None and plan is None and kind.resizes:
        raise ValueError(f"{plugin} needs a world_size, as its output's shape depends on it")
    if world_size is not None and world_size not in range(1, (most := limits().world_size) + 1):
        raise ValueError(f"the world_size {world_size} is out of range: use 1 to {most}")
    fields: dict[str, Any] = dict(
        strategy=strategy,
        group=checked_group(group),
        world_size=None if world_size is None else int(world_size),
        tag=checked_tag(signed(tag, "tag", 64)),
        axis=None if axis is None else signed(axis, "axis", 32),
        eps=None if eps is None else parse_eps(eps),
        weight_offset=None if weight_offset is None else parse_weight_offset(weight_offset),
        out_scale=None if out_scale is None else parse_out_scale(out_scale),
        plan=plan,
        rank=None if rank is None else checked_rank(rank, world_size),
        split=None if split is None else _checked_text(split, "a split's id"),
        norm=norm,
        activation=activation,
    )
    flags = {"bias": has_bias, "residual": has_residual, "gate": has_gate}
    for operand, flag in (flags | {"gate_bias": has_gate_bias}).items():
        if flag is not None:
            fields[f"has_{operand}"] = int(parse_flag(flag, f"has_{operand}"))
    for field in fields.keys() - kind.fields:
        if fields.pop(field) not in (None, {"strategy": "auto", "tag": 0}.get(field)):
            raise ValueError(f"{plugin} has no {field}")
    _check_node(plugin, fields, len(inputs), len(outputs))
    return protos.make_node(plugin, inputs, outputs, name, domain=NAMESPACE, **(_IDENTITY | fields))


def _check_node(plugin: str, fields: Mapping[str, Any], inputs: int, outputs: int) -> None:
    kind = PLUGINS[plugin]
    for field, choices in _CHOICES.items():
        if fields.get(field) not in (None, *choices):
            raise ValueError(f"unknown {field} {fields[field]!r}: use {', '.join(choices)}")
    if fields.get("has_gate_bias") and not fields.get("has_gate"):
        raise ValueError("has_gate_bias needs has_gate")
    names = _inputs_of(plugin, fields)
    counts, listed = ([len(names)], f" ({', '.join(names)})") if names else (kind.inputs, "")
    if inputs not in counts or outputs != kind.outputs:
        raise ValueError(
            f"{plugin} has {' or '.join(map(str, counts))} inputs{listed} and {kind.outputs} "
            f"outputs, not {inputs} and {outputs}"
        )


def _inputs_of(plugin: str, fields: Mapping[str, Any]) -> list[str]:
    """A product's inputs, in order. Its fields say which of the optional ones it has."""
    kind = PLUGINS[plugin]
    absent = [it[4:] for it in kind.own_fields if it.startswith("has_") and not fields.get(it)]
    absent += ["shift"] * (fields.get("norm") != "layer")
    return [it for it in kind.operands if it not in absent]


def product_node(
    plugin: str, operands: Mapping[str, ir.Value | None], fields: Mapping[str, Any], name: str
) -> ir.Node:
    """A product's node. It takes those of `fields` that it has, and leaves out what is None."""
    kind = PLUGINS[plugin]
    given = {**fields, **{f"has_{role}": 1 for role, it in operands.items() if it is not None}}
    own = {field: given.get(field) for field in kind.fields}
    inputs = [operands[role] for role in _inputs_of(plugin, own)]
    return ir.node(plugin, inputs, _IDENTITY | own, domain=NAMESPACE, name=name)


def communicator_call(
    plugin: str, fields: Mapping[str, Any], inputs: Sequence[Any], world_size: int
) -> tuple[str, list[Any], dict[str, Any]]:
    """The `Communicator` method that does what a node does, its arguments and its keywords.

    `fields` are the node's attributes, and `inputs` are NumPy arrays. The method returns the node's
    output, or a tuple of them.
    """
    kind, x = PLUGINS[plugin], inputs[0]
    call: dict[str, Any] = {}
    if "tag" in kind.fields:
        # The host device has no NCCL.
        strategy = fields.get("strategy", "auto").replace("nccl", "auto")
        call = {"strategy": strategy, "tag": int(fields.get("tag", 0))}
    for field in fields.keys() & kind.own_fields & {"eps", "weight_offset", "out_scale"}:
        call[field] = float(fields[field])
    if kind.operands:
        _check_node(plugin, fields, len(inputs), 1)
        call |= zip(_inputs_of(plugin, fields), inputs, strict=True)
        call |= {it: fields[it] for it in _CHOICES if fields.get(it, "none") != "none"}
        return kind.method, [], call
    if kind.outputs == 2:
        # As the plugin does. The communicator would take any residual of the same size.
        if inputs[1].shape != x.shape:
            raise InvalidArgumentError(
                f"a fused norm cannot broadcast its sum, {x.shape}, with its residual, "
                f"{inputs[1].shape}: shard or rewrite the model with --no-fuse"
            )
        if "out_scale" in call:
            call["out"] = np.empty(x.shape, ir.DataType.FLOAT8E4M3FN.numpy())
        return kind.method, list(inputs), call
    shape, axis = list(x.shape), int(fields.get("axis", 0))
    if plugin == "AllGather":
        shape[axis] *= world_size
    elif plugin == "ReduceScatter":
        shape[axis] //= world_size
    out = np.empty(shape, x.dtype)
    if fields.get("plan"):
        return "run_plan", [Plan(fields["plan"]), x, out], {"tag": call["tag"]}
    return kind.method, [x, out], call | ({"axis": axis} if "axis" in kind.own_fields else {})


def make_opsetid() -> protos.OpsetId:
    """The entry of `opset_import` for the plugins' domain."""
    return protos.make_opsetid(NAMESPACE, 1)


def become(node: ir.Node, plugin: str, strategy: str, **fields: Any) -> None:
    """Turns a node into a plugin's, and keeps its name and tensors. A None field is left out."""
    node.op_type, node.domain = plugin, NAMESPACE
    node.attributes.clear()
    fields = {**_IDENTITY, "strategy": strategy_for(plugin, strategy), **fields}
    for field in ir.convenience.convert_attributes(fields):
        node.attributes.add(field)


def strategy_for(plugin: str, wanted: str) -> str:
    """The user names one strategy for all nodes, but some plugins have fewer than AllReduce."""
    return wanted if wanted in (PLUGINS[plugin].strategies or [wanted]) else "auto"


def checked_group(name: str) -> str:
    return _checked_text(name, "a group's name")


def _checked_text(text: str, subject: str) -> str:
    if not 0 < len(text.encode()) <= limits().field_bytes or "\0" in text:
        raise ValueError(f"{subject} has 1 to {limits().field_bytes} bytes, none of them zero")
    return text


def checked_tag(tag: int) -> int:
    if not 0 <= tag <= MAX_TAG:
        raise ValueError(f"the tag {tag} is out of range: use 0 to {MAX_TAG}")
    return tag


def checked_rank(rank: int, world_size: int | None = None) -> int:
    limit = int(world_size or limits().world_size)
    if not 0 <= signed(rank, "rank", 64) < limit:
        raise ValueError(f"the rank {rank} is out of range: use 0 to {limit - 1}")
    return int(rank)


def check_fields(model: ir.Model) -> None:
    """Refuses what TensorRT's parser would drop or change without a word."""
    for node in (it for it in model.graph.all_nodes() if is_ours(it) and it.op_type in PLUGINS):
        fields = PLUGINS[node.op_type].fields
        for name, given in node.attributes.items():
            if name not in (*fields, *_IDENTITY):
                raise ValueError(f"{describe(node)} has no field {name!r}: use {', '.join(fields)}")
            if isinstance(given.value, int) and not -(2**31) <= given.value < 2**31:
                raise ValueError(
                    f"the {name} of {describe(node)} is {given.value}, and TensorRT's parser keeps "
                    "only 32 bits"
                )
        if PLUGINS[node.op_type].operands:
            try:
                _check_node(node.op_type, fields_of(node), len(node.inputs), len(node.outputs))
            except ValueError as error:
                raise ValueError(f"{describe(node)} is malformed: {error}") from None


def fields_of(node: ir.Node) -> dict[str, Any]:
    return {name: given.value for name, given in node.attributes.items()}


def is_ours(node: ir.Node) -> bool:
    # TensorRT's parser finds a plugin by this attribute, and ignores the node's domain.
    return bool(attribute(node, "plugin_namespace") == NAMESPACE)


def communicates(node: ir.Node) -> bool:
    """Whether it is a collective: one of ours, or TensorRT's own."""
    return node.op_type == "DistCollective" or (is_ours(node) and node.op_type != "NormMatMul")


def resizes(node: ir.Node) -> bool:
    """Whether a collective's output differs from its input in the extent of one axis."""
    if is_ours(node):
        return node.op_type in PLUGINS and PLUGINS[node.op_type].resizes
    same_size = "all_reduce", "all_to_all", "broadcast", "reduce"
    return attribute(node, "collective_operation") not in same_size


def group_of(node: ir.Node) -> str:
    return str(attribute(node, "group", "tp"))


def subgroup_name(group: str, members: list[int]) -> str:
    """By such a name, a layer finds its part of a launcher's job."""
    return checked_group(f"{group}:ranks={','.join(map(str, members))}") if members else group


def split_name(name: str) -> tuple[str, list[int]]:
    """The inverse of `subgroup_name`."""
    found = re.fullmatch(r"(.*):ranks=( *\d+ *(?:, *\d+ *)*)", name)
    return (found[1], list(map(int, found[2].split(",")))) if found else (name, [])
