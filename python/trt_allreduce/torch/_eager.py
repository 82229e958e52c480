"""Runs an operator on real tensors.

The first call with some shapes, types and settings goes through the communicator's method, which
checks and prepares it. A later one needs only its addresses: the dispatcher has already seen to it
that its tensors are strided and hold the values that they show, and its settings are plain values.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._comm.bound import bound_to
from .._comm.communicator import Communicator
from .._comm.rank import Call, Prepared
from .._errors import InvalidArgumentError
from ._operators import ARGUMENTS, PRODUCTS, by_name, outputs_of

# The inputs that a call may have, in the order of its addresses. Those of its outputs follow.
_NORM_INPUTS = "x", "residual", "bias", "weight", "shift"
_INPUTS = {
    "all_reduce_rms_norm": _NORM_INPUTS,
    "all_reduce_layer_norm": _NORM_INPUTS,
    "matmul_all_reduce": PRODUCTS["matmul_all_reduce"],
    "norm_matmul": ("x", "norm_weight", "shift", "weight", "bias", "gate", "gate_bias"),
}
_MOST_KNOWN = 1024


def runner(name: str) -> Callable[..., Any]:
    """The function that takes the operator's arguments from the dispatcher."""
    names, is_product = list(ARGUMENTS[name]), name in PRODUCTS
    group_at, default_group = names.index("group"), ARGUMENTS[name]["group"]
    # An input that this operator lacks is placed past the last argument, like one left out.
    places = [names.index(it) if it in names else len(names) for it in _INPUTS.get(name, ["x"])]
    known: dict[tuple[Any, ...], tuple[Prepared, list[tuple[Any, torch.dtype]]]] = {}

    def describe(comm: Communicator, given: tuple[Any, ...]) -> Call[Any]:
        count, key = len(given), [*given, comm.device, comm.world_size]
        at, inputs = [], []
        for place in places:
            if place < count and (tensor := given[place]) is not None:
                inputs.append(tensor := tensor.contiguous())
                at.append(tensor.data_ptr())
                key[place] = tensor.shape, tensor.dtype, tensor.device
            else:
                at.append(0)
        if (found := known.get(signature := tuple(key))) is None:
            call, forms = _first_call(comm, name, given)
            if len(known) >= _MOST_KNOWN:
                known.clear()
            known[signature] = call[1], forms
            return call
        (prepared, forms), x, outputs = found, inputs[0], []
        for shape, dtype in forms:
            outputs.append(output := x.new_empty(size=shape, dtype=dtype))
            at.append(output.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else 0
        if is_product:
            return comm._with_memory(x, output, prepared, at, stream, inputs)
        return output if len(outputs) == 1 else tuple(outputs), prepared, at, stream, inputs

    def run(*given: Any) -> Any:
        group = given[group_at] if group_at < len(given) else default_group
        if (comm := bound_to(group)) is None:
            raise InvalidArgumentError(
                f"no communicator for group {group!r}: call its `bind` first"
            )
        try:
            call = describe(comm, given)
        except BaseException as refusal:
            comm.refuse(str(refusal))
            raise
        return comm._submit(call)

    return run


def _first_call(
    comm: Communicator, name: str, given: tuple[Any, ...]
) -> tuple[Call[Any], list[tuple[Any, torch.dtype]]]:
    """The call, and the shape and the type of each of its outputs."""
    forms = outputs_of(name, named := by_name(name, given))
    group = named.pop("group")
    if (ranks := named.pop("world_size", comm.world_size)) != comm.world_size:
        raise InvalidArgumentError(
            f"`world_size` is {ranks}, but group {group!r} has {comm.world_size} ranks"
        )
    named |= {key: it.contiguous() for key, it in named.items() if isinstance(it, torch.Tensor)}
    for output, (shape, dtype) in zip(["out", "residual_out"], forms, strict=False):
        named[output] = named["x"].new_empty(shape, dtype=dtype)
    return inspect.unwrap(getattr(Communicator, name))(comm, **named), forms
