"""The Llama example's model in ONNX's own evaluator, in place of a TensorRT engine."""

import numpy as np
from onnx import helper, numpy_helper
from onnx_ranks import evaluator
from support import terms

from checkpoint import Shard
from model import Llama


def cast_weights_once(model):
    """The evaluator would cast them at every step, which takes far longer than the products."""
    weights = {weight.name: weight for weight in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "Cast"]:
        if weight := weights.get(node.input[0]):
            dtype = helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))
            values = numpy_helper.to_array(weight).astype(dtype)
            weight.CopyFrom(numpy_helper.from_array(values, node.output[0]))
            model.graph.node.remove(node)
    return model


class HostDecoder:
    def __init__(self, folder, comm, dtype, context, fused):
        shard = Shard(folder, comm.rank, comm.world_size)
        model = Llama(shard, dtype, context, fused).to_onnx()
        self.model = evaluator(cast_weights_once(model), comm)
        # Not zeros, so that a slot which the mask should hide changes the result.
        self.cache = terms(0, (context, 2 * shard.layers, shard.kv_heads, shard.head_size), dtype)

    def step(self, tokens, position):
        positions = np.arange(position, position + len(tokens), dtype=np.int32)
        inputs = {"tokens": np.int32(tokens), "positions": positions, "cache": self.cache}
        logits, self.cache[positions] = self.model.run(None, inputs)
        return logits[0]
