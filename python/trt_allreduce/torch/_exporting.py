"""The public operators, which run a kernel, or under an ONNX exporter become a plugin's node.

The exporter that is built on torch.export has no public registry of operators. So each of ours is
a composite, which that exporter decomposes into a symbolic node.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.onnx import symbolic_helper

from .._comm.bound import bound_to
from ._groups import SPLITS
from ._kernels import DOMAIN, KERNELS, LIBRARY, define, directly_or
from ._onnx_effects import check_torchscript_exports, tag_in_fx
from ._operators import ARGUMENTS, PRODUCTS, SCHEMAS, by_name, outputs_of

# The inputs that a plugin other than a product may have, in their order.
_INPUTS = "x", "residual", "weight", "shift", "bias"
# A product's node has a field that says whether it has each of these.
_FLAGGED = "bias", "residual", "gate", "gate_bias"


def register() -> None:
    for name, schema in SCHEMAS.items():
        kernel = directly_or(name, _composite(name))
        LIBRARY.impl(define(name, schema), kernel, "CompositeImplicitAutograd", with_keyset=True)
        torch.onnx.register_custom_op_symbolic(f"{DOMAIN}::{name}", _for_torchscript(name), 9)
    # An operator with no tag talks to no peer, so its node may be dropped or merged.
    paired = [name for name in SCHEMAS if "tag" in ARGUMENTS[name]]
    check_torchscript_exports({f"{DOMAIN}::{name}": _plugin_of(name) for name in paired})


def _plugin_of(name: str) -> str:
    return f"{DOMAIN}::{name.title().replace('_', '').replace('Matmul', 'MatMul')}"


def _inputs_and_fields(
    name: str, named: dict[str, Any], constant: Callable[[Any], Any] = lambda it: it
) -> tuple[list[Any], dict[str, Any]]:
    """With a communicator bound, the node says whose weights the model holds."""
    tensors = {it: named[it] for it in PRODUCTS.get(name, _INPUTS) if it in named}
    fields = {it: constant(value) for it, value in named.items() if it not in tensors}
    if name in PRODUCTS:
        fields |= {f"has_{it}": 1 for it in _FLAGGED if tensors.get(it) is not None}
    if (comm := bound_to(fields["group"])) is not None:
        fields = dict(world_size=comm.world_size, rank=comm.rank, split=SPLITS.get(comm)) | fields
    given = {field: value for field, value in fields.items() if value is not None}
    inputs = [it for it in tensors.values() if it is not None]
    return inputs, {"plugin_namespace": DOMAIN, "plugin_version": "1"} | given


def _composite(name: str) -> Callable[..., Any]:
    def run(_: object, *given: Any) -> Any:
        # The TorchScript exporter runs the model on real tensors, and translates its trace later.
        is_real = type(given[0]) in (torch.Tensor, torch.nn.Parameter)
        if is_real or not torch.onnx.is_in_onnx_export():
            return KERNELS[name](*given)
        inputs, fields = _inputs_and_fields(name, named := by_name(name, given))
        if "tag" in fields:
            fields["tag"] = tag_in_fx(_plugin_of(name), fields["group"], fields["tag"])
        shapes, dtypes = zip(*outputs_of(name, named), strict=True)
        outputs = torch.onnx.ops.symbolic_multi_out(
            _plugin_of(name), inputs, fields, dtypes=dtypes, shapes=shapes, version=1
        )
        # A symbolic node's outputs are on the CPU, where the next product's weight may not be.
        outputs = [it.to(inputs[0].device) for it in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return run


def _constant(value: Any) -> Any:
    """The exporter has turned numbers into tensors by now."""
    if value is None:
        return None
    node = value.node()
    held = getattr(node, node.kindOf("value"))("value")
    return held.item() if isinstance(held, torch.Tensor) else held


def _describe(name: str, outputs: Any, named: dict[str, Any], fields: dict[str, Any]) -> None:
    """Without their types, the exporter could not translate what follows."""
    like = named["x"].type()
    for output in outputs:
        output.setType(like)
    if "out_scale" in fields:
        outputs[0].setType(like.with_dtype(torch.float8_e4m3fn))
    if sizes := like.varyingSizes():
        if name in PRODUCTS:
            width = symbolic_helper._get_tensor_dim_size(named["weight"], 0)
            outputs[0].setType(like.with_sizes([*sizes[:-1], width]))
        elif "world_size" in named:
            sizes[fields["axis"]] = None
            outputs[0].setType(like.with_sizes(sizes))


def _for_torchscript(name: str) -> Callable[..., Any]:
    def symbolic(graph: Any, *given: Any) -> Any:
        named = by_name(name, tuple(None if symbolic_helper._is_none(it) else it for it in given))
        inputs, fields = _inputs_and_fields(name, named, _constant)
        suffixes = {str: "s", int: "i", float: "f"}
        attributes = {f"{field}_{suffixes[type(it)]}": it for field, it in fields.items()}
        count = 1 + ("out_scale" in named)
        outputs = graph.op(_plugin_of(name), *inputs, outputs=count, **attributes)
        _describe(name, outputs if count > 1 else [outputs], named, fields)
        return outputs

    return symbolic
