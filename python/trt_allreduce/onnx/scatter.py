"""A reduce-scatter by max or min, which no plugin computes, as an all-to-all and ONNX operators.

Polygraphy's sharder splits a model's inputs between the ranks with such a node.
"""

from onnx import ModelProto, NodeProto, helper

from .graphs import ONNX_DOMAINS, attribute
from .plugin_node import NAMESPACE, tag_of


def reduce_after(exchange: NodeProto, op_type: str, model: ModelProto) -> list[NodeProto]:
    """The nodes that reduce what an `AllToAll` received. They take over its output.

    An all-to-all leaves a rank with every rank's copy of its part, one after another on the first
    axis. Reducing those copies elementwise gives the reduce-scatter's result.
    """
    ranks, result = attribute(exchange, "world_size", None), exchange.output[0]
    # No other node has this tag, so no other tensor has these names.
    received = exchange.output[0] = f"{NAMESPACE}/tag{tag_of(exchange)}"
    parts = [f"{received}/from{rank}" for rank in range(ranks)]
    # Split takes the number of parts from its outputs until opset 18, and then from an attribute.
    counted = any(it.domain in ONNX_DOMAINS and it.version >= 18 for it in model.opset_import)
    return [
        helper.make_node("Split", [received], parts, num_outputs=ranks if counted else None),
        helper.make_node(op_type, parts, [result]),
    ]
