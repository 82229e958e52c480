"""The operators that run a collective. They take the arguments of the public ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._library.effects import EffectType

from .._comm.bound import bound_to
from .._errors import InvalidArgumentError
from ._eager import runner
from ._operators import SCHEMAS, by_name, outputs_of

DOMAIN = "trt_allreduce"
LIBRARY = torch.library.Library(DOMAIN, "FRAGMENT")
_AUTOGRAD_KEYS = {
    DispatchKey.CPU: DispatchKey.AutogradCPU,
    DispatchKey.CUDA: DispatchKey.AutogradCUDA,
}
# All that is left to dispatch to for ordinary tensors. Any mode, subclass, transform, layout or
# lazy negation that has yet to see the call adds a key of its own.
_PLAIN_KEYS = {
    keys.raw_repr()
    for device, autograd in _AUTOGRAD_KEYS.items()
    for keys in (DispatchKeySet(device), DispatchKeySet(device).add(autograd))
}


def directly_or(name: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that takes the dispatch keys, and makes the call at once if nothing else needs it.

    Each further pass through the dispatcher into Python takes about as long as a kernel's launch.
    """
    run, is_grad_enabled = runner(name), torch.is_grad_enabled

    def kernel(keys: DispatchKeySet, *given: Any) -> Any:
        if keys.raw_repr() in _PLAIN_KEYS:
            if not (is_grad_enabled() and torch._C._any_requires_grad(*given)):
                return run(*given)
        return otherwise(keys, *given)

    return kernel


def _fake(name: str, *given: Any) -> Any:
    """A call that is refused while it is being compiled never runs, so that refusal counts too."""
    try:
        described = outputs_of(name, named := by_name(name, given))
    except InvalidArgumentError as refusal:
        if comm := bound_to(named["group"]):
            comm.refuse(str(refusal))
        raise
    outputs = [given[0].new_empty(shape, dtype=dtype) for shape, dtype in described]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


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
    LIBRARY.impl(_operator, runner(_name), "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, partial(_fake, _name), lib=LIBRARY)
    torch.library.register_autograd(_operator, _no_gradient, lib=LIBRARY)
    torch.library._register_effectful_op(_operator, EffectType.ORDERED, lib=LIBRARY)
    # A compiled graph calls these operators, and not the public ones.
    for _key in _AUTOGRAD_KEYS.values():
        _autograd = torch.library.get_kernel(_operator, _key).call_boxed
        LIBRARY.impl(_operator, directly_or(_name, _autograd), _key.name, with_keyset=True)
