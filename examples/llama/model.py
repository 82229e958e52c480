"""One rank of a Llama as an ONNX model.

In: `tokens` and their `positions`, and the `cache` of the tokens before them, by position.
Out: the `logits` of the last token, and the new tokens' `entries` for the cache.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from checkpoint import Shard
from trt_allreduce.onnx import make_node, make_opsetid


class Llama:
    def __init__(self, shard: Shard, dtype: str, context: int, fused: bool) -> None:
        self.shard, self.dtype, self.context, self.fused = shard, np.dtype(dtype), context, fused
        self.type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.eps = shard.config["rms_norm_eps"]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.entries: list[str] = []
        self.collectives = 0

    def to_onnx(self) -> onnx.ModelProto:
        shard, op = self.shard, self.op
        self.prepare_attention()
        norms = [
            shard.whole(f"model.layers.{layer}.{place}_layernorm")
            for layer in range(shard.layers)
            for place in ("input", "post_attention")
        ] + [shard.whole("model.norm")]

        residual = op("Gather", self.real(shard.whole("model.embed_tokens")), "tokens")
        x = self.rms_norm(residual, norms[0])
        for layer in range(shard.layers):
            x, residual = self.sum_and_norm(
                self.attention(x, layer), residual, norms[2 * layer + 1]
            )
            x, residual = self.sum_and_norm(self.mlp(x, layer), residual, norms[2 * layer + 2])
        last = op("Slice", x, self.ints(-1), self.ints(2**31 - 1), self.ints(0))
        part = op("MatMul", last, self.real(shard.head()))
        self.collective("AllGather", [part], ["logits"], axis=-1)
        self.nodes.append(helper.make_node("Concat", self.entries, ["entries"], axis=1))

        value, entry = (
            helper.make_tensor_value_info,
            [2 * shard.layers, shard.kv_heads, shard.head_size],
        )
        inputs = [value(name, TensorProto.INT32, ["new"]) for name in ("tokens", "positions")]
        inputs.append(value("cache", self.type, [self.context, *entry]))
        outputs = [
            value("logits", self.type, [1, None]),
            value("entries", self.type, ["new", *entry]),
        ]
        graph = helper.make_graph(self.nodes, "llama", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 17), make_opsetid()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def sum_and_norm(self, term: str, residual: str, weight: Any) -> tuple[str, str]:
        """The all-reduce after attention or the MLP, with the residual add and the next norm."""
        normed, total = f"normed{self.collectives}", f"sum{self.collectives}"
        if self.fused:
            inputs = [term, residual, self.real(weight)]
            self.collective("AllReduceRmsNorm", inputs, [normed, total], eps=self.eps)
            return normed, total
        self.collective("AllReduce", [term], [total])
        residual = self.op("Add", total, residual)
        return self.rms_norm(residual, weight), residual

    def collective(self, plugin: str, inputs: list[str], outputs: list[str], **fields: Any) -> None:
        self.collectives += 1
        # The weights are one rank's. With `rank`, the engine fails on any other rank, where it
        # would give wrong logits.
        fields |= {"world_size": self.shard.ranks, "rank": self.shard.rank, "tag": self.collectives}
        self.nodes.append(make_node(plugin, inputs, outputs, **fields))

    def rms_norm(self, x: str, weight: Any) -> str:
        op = self.op
        x = op("Cast", x, to=TensorProto.FLOAT)
        mean = op("ReduceMean", op("Mul", x, x), axes=[-1])
        root = op("Sqrt", op("Add", mean, self.constant(np.float32(self.eps))))
        return op("Mul", op("Cast", op("Div", x, root), to=self.type), self.real(weight))

    def mlp(self, x: str, layer: int) -> str:
        gate, up = self.project(x, layer, "gate"), self.project(x, layer, "up")
        gate = self.op("Mul", gate, self.op("Sigmoid", gate))
        return self.project(self.op("Mul", gate, up), layer, "down")

    def prepare_attention(self) -> None:
        """A token sees the cache up to the first new position, and the new tokens up to itself."""
        op, angles = self.op, self.shard.rotary_angles(self.context)[:, None, None]
        signs = np.repeat([-1, 1], self.shard.head_size // 2)
        self.cos = op("Gather", self.real(np.cos(angles)), "positions")
        self.sin = op("Gather", self.real(np.sin(angles) * signs), "positions")
        slots = self.constant(np.arange(self.context, dtype=np.int32))
        filled = op("Less", slots, op("Gather", "positions", self.ints(0)))
        cached = op("Where", filled, slots, self.constant(np.int32(self.context)))
        keys = op("Concat", cached, "positions", axis=0)
        unseen = op("Greater", keys, op("Unsqueeze", "positions", self.ints(1)))
        self.mask = op("Where", unseen, self.real(-3e4), self.real(0))

    def attention(self, x: str, layer: int) -> str:
        op, heads, size = self.op, self.shard.kv_heads, self.shard.head_size
        group = self.shard.queries_per_head

        def split(name: str, *shape: int) -> str:
            return op("Reshape", self.project(x, layer, name), self.ints(-1, *shape, size))

        def rotate(x: str) -> str:
            swapped = op("Gather", x, self.ints(*np.roll(range(size), size // 2)), axis=3)
            return op("Add", op("Mul", x, self.cos), op("Mul", swapped, self.sin))

        def after_cache(new: str) -> str:
            past = op("Gather", "cache", self.ints(len(self.entries)), axis=1)
            self.entries.append(new)
            return op("Concat", past, new, axis=0)

        query = op("Mul", rotate(split("q", heads, group)), self.real(size**-0.5))
        keys, values = after_cache(rotate(split("k", 1, heads))), after_cache(split("v", 1, heads))
        scores = op(
            "MatMul",
            op("Transpose", query, perm=[1, 2, 0, 3]),
            op("Transpose", keys, perm=[2, 1, 3, 0]),
        )
        weights = op("Softmax", op("Add", scores, self.mask), axis=-1)
        mixed = op("MatMul", weights, op("Transpose", values, perm=[2, 1, 0, 3]))
        mixed = op(
            "Reshape",
            op("Transpose", mixed, perm=[2, 0, 1, 3]),
            self.ints(-1, heads * group * size),
        )
        return self.project(mixed, layer, "o")

    def project(self, x: str, layer: int, name: str) -> str:
        return self.op("MatMul", x, self.real(self.shard.projection(layer, name)))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def real(self, value: Any) -> str:
        return self.constant(np.asarray(value).astype(self.dtype))

    def ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))
