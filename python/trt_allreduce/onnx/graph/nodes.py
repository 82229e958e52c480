"""Questions about single nodes and values that onnx-ir does not answer itself."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from ..files import weights

# ONNX's, and those that ModelOpt writes for TensorRT. The dynamic ones also give their scales.
QUANTISERS = """QuantizeLinear DequantizeLinear trt.DequantizeLinear
    trt.TRT_FP8QuantizeLinear trt.TRT_FP8DequantizeLinear trt.TRT_INT4QuantizeLinear
    trt.TRT_INT4DequantizeLinear trt.TRT_MXFP8QuantizeLinear trt.TRT_MXFP8DequantizeLinear
    trt.TRT_FP4DynamicQuantize trt.TRT_MXFP8DynamicQuantize""".split()
# The axis and the size of a dynamic quantiser's blocks, as TensorRT takes them if it states none.
_USUAL_BLOCKS = {"TRT_FP4DynamicQuantize": (1, 16), "TRT_MXFP8DynamicQuantize": (-1, 32)}


class Unsupported(Exception):
    """A pass must leave a node as it is. The message tells the user why, and calls it "it"."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether it is one of these ONNX operators. In another domain, a name may mean anything."""
    return node is not None and node.op_type in op_types and node.domain == ""


def operator_of(node: ir.Node) -> str:
    """Its type, behind its domain unless that is ONNX's own."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def quantises(node: ir.Node) -> bool:
    """Whether it quantises or dequantises its first input."""
    return operator_of(node) in QUANTISERS


def blocks_of(node: ir.Node) -> tuple[int, int]:
    """The axis and the size of a quantiser's blocks. The size is 0 if the node does not tell it."""
    axis, size = _USUAL_BLOCKS.get(node.op_type, (-1, 0))
    return attribute(node, "axis", axis), attribute(node, "block_size", size)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def label(node: ir.Node) -> str:
    """What to call a node in a message. Names are optional, so it falls back on the output's."""
    return node.name or next((it.name for it in node.outputs if it.name), node.op_type)


def describe(node: ir.Node) -> str:
    return f"the {node.op_type} {label(node)}"


def nested(node: ir.Node) -> Iterator[ir.Node]:
    """The nodes of its subgraphs, at any depth."""
    for given in node.attributes.values():
        if isinstance(given.value, ir.Graph):
            yield from given.value.all_nodes()


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    return [value for it in (node, *nested(node)) for value in it.inputs if value is not None]


def stored(value: ir.Value | None) -> weights.Tensor | None:
    """The tensor of an initializer or a Constant node."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else weights.readable(tensor)


def constant(value: ir.Value | None) -> weights.Tensor | None:
    """An initializer that is also an input is no constant, since a run may override it."""
    return None if value is None or value.is_graph_input() else stored(value)


def scalar(tensor: weights.Tensor | None) -> float | None:
    """The tensor's one number. None if it has more, or has axes that broadcasting would add."""
    if tensor is None or tensor.shape not in ([], [1]) or tensor.dtype == ir.DataType.STRING:
        return None
    return float(tensor.numpy().item())


def take_over(old: ir.Value, new: ir.Value) -> None:
    """The new value gets the old one's readers, name, metadata, and declared type and shape."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name
    new.type, new.shape, old.shape = old.type, old.shape, None
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
