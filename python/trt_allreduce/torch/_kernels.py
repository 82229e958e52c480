"""The operators that run a collective. They take the arguments of the public ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from .._comm.bound import bound_to
from .._comm.communicator import Communicator
from .._errors import InvalidArgumentError
from .._native.arguments import LAYER_NORM_EPS, RMS_NORM_EPS

DOMAIN = "trt_allreduce"
LIBRARY = torch.library.Library(DOMAIN, "FRAGMENT")
_CALL = 'str group="tp", int tag=0'
_FUSED = "Tensor x, Tensor residual, Tensor weight"
_NORM = f"float weight_offset=0.0, float? out_scale=None, {_CALL}) -> (Tensor, Tensor)"
SCHEMAS = {
    "all_reduce": f"(Tensor x, {_CALL}) -> Tensor",
    "all_gather": f"(Tensor x, int world_size, int axis=0, {_CALL}) -> Tensor",
    "reduce_scatter": f"(Tensor x, int world_size, int axis=0, {_CALL}) -> Tensor",
    "all_to_all": f"(Tensor x, int axis=0, {_CALL}) -> Tensor",
    "all_reduce_rms_norm": f"({_FUSED}, Tensor? bias=None, float eps={RMS_NORM_EPS}, {_NORM}",
    "all_reduce_layer_norm": (
        f"({_FUSED}, Tensor shift, Tensor? bias=None, float eps={LAYER_NORM_EPS}, {_NORM}"
    ),
}
_TENSORS = "x", "residual", "weight", "shift", "bias"
_PARSED = {name: torch._C.parse_schema(name + schema) for name, schema in SCHEMAS.items()}


def by_name(name: str, given: tuple[Any, ...]) -> tuple[list[Any], dict[str, Any]]:
    """An operator's tensors and its other arguments. The dispatcher omits trailing defaults."""
    named = {
        it.name: given[at] if at < len(given) else it.default_value
        for at, it in enumerate(_PARSED[name].arguments)
    }
    return [tensor for it in _TENSORS if (tensor := named.pop(it, None)) is not None], named


def outputs_of(name: str, x: Tensor, fields: dict[str, Any]) -> list[tuple[list[Any], torch.dtype]]:
    """The shape and the type of each."""
    shape = list(x.shape)
    if "eps" in fields:
        return [
            (shape, x.dtype if fields["out_scale"] is None else torch.float8_e4m3fn),
            (shape, x.dtype),
        ]
    if "world_size" in fields:
        axis, ranks = fields["axis"], fields["world_size"]
        if ranks < 1 or not -len(shape) <= axis < len(shape):
            raise InvalidArgumentError(
                f"{name} cannot take axis {axis} of {shape} on {ranks} ranks"
            )
        shape[axis] = shape[axis] * ranks if name == "all_gather" else shape[axis] // ranks
    return [(shape, x.dtype)]


def _new_outputs(name: str, x: Tensor, fields: dict[str, Any]) -> list[Tensor]:
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in outputs_of(name, x, fields)]


def _run(call: Callable[..., list[Tensor]], name: str, *given: Any) -> Any:
    outputs = call(name, *by_name(name, given))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _fake(name: str, tensors: list[Tensor], fields: dict[str, Any]) -> list[Tensor]:
    """A call that is refused while it is being compiled never runs, so that refusal counts too."""
    try:
        return _new_outputs(name, tensors[0], fields)
    except InvalidArgumentError as refusal:
        if comm := bound_to(fields["group"]):
            comm.refuse(str(refusal))
        raise


def _call(name: str, tensors: list[Tensor], fields: dict[str, Any]) -> list[Tensor]:
    comm: Communicator | None = bound_to(group := fields.pop("group"))
    if comm is None:
        raise InvalidArgumentError(f"no communicator for group {group!r}: call its `bind` first")
    try:
        outputs = _new_outputs(name, tensors[0], fields)
        if (ranks := fields.pop("world_size", comm.world_size)) != comm.world_size:
            raise InvalidArgumentError(
                f"`world_size` is {ranks}, but group {group!r} has {comm.world_size} ranks"
            )
        inputs = [it.contiguous() for it in tensors]
    except BaseException as refusal:
        comm.refuse(str(refusal))
        raise
    targets = dict(zip(["out", "residual_out"], outputs, strict=False))
    getattr(comm, name)(*inputs, **targets, **fields)
    return outputs


def define(name: str, schema: str) -> Any:
    """An operator that no tracer or compiler drops, merges, moves, or runs ahead of time.

    Ranks pair their calls by order, so a call matters to the peers even if its result is unused.
    """
    # TorchScript takes an operator with this analysis to have side effects. Tracers run an operator
    # whose inputs are constants, unless they take its result to be random.
    LIBRARY.define(name + schema, "CONSERVATIVE", tags=[torch.Tag.nondeterministic_seeded])
    packet = getattr(torch.ops.trt_allreduce, name)
    for target in packet, packet.default:
        torch.fx.node.has_side_effect(target)
    return packet.default


def _no_gradient(*_: Any) -> None:
    raise InvalidArgumentError("trt_allreduce's operators have no gradient: use `torch.no_grad()`")


KERNELS = {name: define(f"_{name}", schema) for name, schema in SCHEMAS.items()}
for _name, _operator in KERNELS.items():
    LIBRARY.impl(_operator, partial(_run, _call, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, partial(_run, _fake, _name), lib=LIBRARY)
    torch.library.register_autograd(_operator, _no_gradient, lib=LIBRARY)
    torch.library._register_effectful_op(_operator, EffectType.ORDERED, lib=LIBRARY)
