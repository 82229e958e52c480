"""Plain copies of tensors whose memory does not hold their values in row-major order.

Our kernels, NCCL and Gloo all read a tensor's memory as it lies. That is wrong for a strided view,
and for one that PyTorch negates or conjugates lazily, by a bit beside the memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from .._arrays.libraries import refuse_wrapper
from .._errors import InvalidArgumentError

# A caller's tensor, and the copy that a collective writes in its place.
Copies = list[tuple[Tensor, Tensor]]


def staged(given: Any, copies: Copies) -> Any:
    """An argument with plain tensors in place of its own. Adds those that it made to `copies`."""
    if isinstance(given, list):
        return [staged(it, copies) for it in given]
    if not isinstance(given, Tensor) or given.layout is not torch.strided:
        return given
    # PyTorch's own backends are behind the dispatcher, which does this for them.
    if isinstance(given, AsyncCollectiveTensor):
        given = given.wait()
    refuse_wrapper(type(given))
    if given.is_contiguous() and not given.is_neg() and not given.is_conj():
        # Gloo writes some outputs with operators that autograd would refuse on a parameter.
        return given.detach() if given.requires_grad else given
    copy = given.detach().clone(memory_format=torch.contiguous_format)
    copies.append((given, copy))
    return copy


def flat(given: Tensor | list[Tensor], ranks: int, copies: Copies) -> Tensor:
    """A plain tensor of one axis, in which the tensors of a list lie end to end."""
    if isinstance(given, Tensor):
        return staged(given, copies).view(-1)
    if len(given) != ranks:
        raise InvalidArgumentError(f"the list has {len(given)} tensors, for {ranks} ranks")
    joined: Tensor = staged(_flatten_dense_tensors(given), [])
    if joined.numel():
        copies.extend(zip(given, _unflatten_dense_tensors(joined, given), strict=True))
    return joined


def write_back(copies: Copies) -> None:
    # In this mode a write is allowed both to a parameter and to a tensor that was made in the mode.
    with torch.inference_mode():
        for given, copy in copies:
            given.copy_(copy)
