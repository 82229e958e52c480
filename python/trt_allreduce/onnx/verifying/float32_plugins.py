"""The plugins' nodes in float32, whatever the model's type. Their sums are the real kernels'."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..._comm.communicator import Communicator
from ..._native.arguments import parse_norm
from ..graph.plugins import PLUGINS, communicator_call, fields_of
from . import collectives
from .quantising import quantised
from .runtime import Array, Segment, widened


class Result(NamedTuple):
    outputs: tuple[Array, ...]
    # What this rank has added to a sum, and that sum if it is no output.
    term: Array = None
    total: Array = None


def run(comm: Communicator, node: ir.Node, inputs: list[Array]) -> Result:
    plugin, fields = node.op_type, fields_of(node)
    comm = collectives.group_for(comm, fields)
    if PLUGINS[plugin].operands:
        return _product(comm, node, fields, inputs)
    scale, inputs = fields.pop("out_scale", None), list(map(widened, inputs))
    first, *others = collectives.call(comm, plugin, fields, inputs)
    if scale is not None:
        first = quantised(first / np.float32(scale), ir.DataType.FLOAT8E4M3FN, smooth=True)
    if not PLUGINS[plugin].sums:
        return Result((first,))
    # A residual may be far larger than the sum, and would then hide a fault in it.
    total = None if plugin == "AllReduce" else _sum(comm, fields, inputs[0])
    return Result((first, *others), inputs[0], total)


def _sum(comm: Communicator, fields: dict[str, Any], term: Array) -> Array:
    return collectives.call(comm, "AllReduce", {"tag": fields.get("tag", 0)}, [term])[0]


def _product(
    comm: Communicator, node: ir.Node, fields: dict[str, Any], inputs: list[Array]
) -> Result:
    """The products' kernels take only 16 bits, so NumPy multiplies."""
    method, _, call = communicator_call(node.op_type, fields, inputs, comm.world_size)
    x, dtype = widened(call["x"]), getattr(node.inputs[0], "dtype", None)

    def times(rows: Array, weight: str) -> Array:
        flat = rows.reshape(-1, rows.shape[-1]) @ widened(call[weight]).T
        return flat.reshape(*rows.shape[:-1], len(call[weight]))

    def plus(array: Array, addend: str) -> Array:
        return array + widened(call[addend]) if addend in call else array

    # A call with no tokens shows whether the kernel takes these operands, and the peers agree.
    getattr(comm, method)(**_without_tokens(call, dtype.numpy() if dtype else call["weight"].dtype))
    if node.op_type == "MatMulAllReduce":
        total = _sum(comm, fields, term := times(x, "weight"))
        if "residual" in call and call["residual"].shape != total.shape:
            raise ValueError(f"its residual is {call['residual'].shape}, and not {total.shape}")
        return Result((plus(plus(total, "bias"), "residual"),), term, total)
    norm = call.get("norm", "rms")
    x = x - x.mean(-1, keepdims=True) if norm == "layer" else x
    x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + call.get("eps", parse_norm(norm)[1]))
    x = plus(x * (widened(call["norm_weight"]) + call.get("weight_offset", 0)), "shift")
    y = plus(times(x, "weight"), "bias")
    if "gate" not in call:
        return Result((_activated(y, call.get("activation")),))
    return Result((_activated(plus(times(x, "gate"), "gate_bias"), call.get("activation")) * y,))


def _without_tokens(call: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """An operand that nodes have computed is in float32 by now, and gets its type back."""

    def narrowed(name: str, array: Array) -> Array:
        if name in ("x", "residual"):
            return np.empty((0, array.shape[-1]), dtype)
        is_wide = array.dtype == np.float32
        return np.zeros(array.shape, dtype if is_wide else array.dtype)

    return {name: narrowed(name, it) if hasattr(it, "shape") else it for name, it in call.items()}


def _activated(x: Array, activation: str | None) -> Array:
    if activation in (None, "silu"):
        return x / (1 + np.exp(-x)) if activation else x
    # NumPy has no erf.
    fields = {"approximate": "tanh" if activation == "gelu_tanh" else "none"}
    gelu = ir.node("Gelu", [source := ir.val("x")], fields, outputs=[ir.val("y")])
    graph = ir.Graph([source], gelu.outputs, nodes=[gelu], opset_imports={"": 20})
    return Segment([gelu], ir.Model(graph, ir_version=10), rounds=False).run([x])[0]
