"""Each operator's schema and outputs. It stands for the communicator's method of the same name."""

from typing import Any

import torch

from .._arrays.view import Form
from .._comm.fused import product_shape
from .._errors import InvalidArgumentError
from .._native.arguments import LAYER_NORM_EPS, RMS_NORM_EPS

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
    "matmul_all_reduce": (
        f"(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None, {_CALL}) -> Tensor"
    ),
    "norm_matmul": (
        "(Tensor x, Tensor norm_weight, Tensor weight, Tensor? gate=None, str? activation=None, "
        'Tensor? bias=None, Tensor? gate_bias=None, str norm="rms", Tensor? shift=None, '
        'float? eps=None, float weight_offset=0.0, str group="tp") -> Tensor'
    ),
}
# Each operator's arguments, with their defaults.
ARGUMENTS: dict[str, dict[str, Any]] = {
    name: {it.name: it.default_value for it in torch._C.parse_schema(name + schema).arguments}
    for name, schema in SCHEMAS.items()
}
# Each product's tensors, in the order of its plugin's inputs.
PRODUCTS = {
    "matmul_all_reduce": ("x", "weight", "bias", "residual"),
    "norm_matmul": ("x", "norm_weight", "weight", "shift", "bias", "gate", "gate_bias"),
}


def by_name(name: str, given: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher omits trailing defaults."""
    return ARGUMENTS[name] | dict(zip(ARGUMENTS[name], given, strict=False))


def outputs_of(name: str, named: dict[str, Any]) -> list[tuple[Any, torch.dtype]]:
    """The shape and the type of each."""
    x = named["x"]
    if name in PRODUCTS:
        forms = (Form((it.shape, it.dtype, None, True, True)) for it in (x, named["weight"]))
        return [(product_shape(*forms), x.dtype)]
    if "out_scale" in named:
        normed = x.dtype if named["out_scale"] is None else torch.float8_e4m3fn
        return [(x.shape, normed), (x.shape, x.dtype)]
    shape = list(x.shape)
    if "world_size" in named:
        axis, ranks = named["axis"], named["world_size"]
        if ranks < 1 or not -len(shape) <= axis < len(shape):
            raise InvalidArgumentError(
                f"{name} cannot take axis {axis} of {shape} on {ranks} ranks"
            )
        shape[axis] = shape[axis] * ranks if name == "all_gather" else shape[axis] // ranks
    return [(shape, x.dtype)]
