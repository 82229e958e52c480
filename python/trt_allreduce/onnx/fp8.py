"""Recognises the QuantizeLinear nodes that a fused norm's FP8 output can replace."""

import math

from onnx import NodeProto, TensorProto

from .dataflow import Dataflow, NoMatch, require
from .graphs import attribute, is_op


def match(flow: Dataflow, x: str) -> tuple[list[NodeProto], float | None]:
    """The tensor's readers and their scale, if all turn it into the same FP8 values.

    There may be several, since a quantiser gives each of the query, key and value products its own.
    """
    readers = flow.readers(x)
    try:
        scales = {_scale_of(flow, x, reader) for reader in readers}
    except NoMatch:
        return [], None
    if len(scales) == 1 and not flow.is_output(x):
        return readers, scales.pop()
    return [], None


def _scale_of(flow: Dataflow, x: str, node: NodeProto) -> float:
    require(is_op(node, "QuantizeLinear") and flow.operands(node)[0] == x, "not quantised")
    _, scale, zero, *_ = *node.input, "", ""
    element_type = (
        flow.type_of(flow.origin(zero)) if zero else attribute(node, "output_dtype", None)
    )
    require(element_type == TensorProto.FLOAT8E4M3FN, "not to E4M3")
    require(attribute(node, "saturate", 1) == 1, "not saturated")
    require(not zero or flow.scalar(zero, "the zero point") == 0, "not symmetric")
    require(0 < (value := flow.scalar(scale, "the scale")) < math.inf, "not by a positive scale")
    return value
