"""The Llama example's model in ONNX's own evaluator, in place of a TensorRT engine."""

import numpy as np
from support import terms

from checkpoint import Shard
from model import Llama
from trt_allreduce.onnx import evaluator


class HostDecoder:
    def __init__(self, folder, comm, dtype, context, fused):
        shard = Shard(folder, comm.rank, comm.world_size)
        self.model = evaluator(Llama(shard, dtype, context, fused).to_onnx(), comm)
        # Random and not zero, so that the result changes if the mask fails to hide an unused slot.
        self.cache = terms(0, (context, 2 * shard.layers, shard.kv_heads, shard.head_size), dtype)

    def step(self, tokens, position):
        positions = np.arange(position, position + len(tokens), dtype=np.int32)
        inputs = {"tokens": np.int32(tokens), "positions": positions, "cache": self.cache}
        logits, self.cache[positions] = self.model.run(None, inputs)
        return logits[0]
