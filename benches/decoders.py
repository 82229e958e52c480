"""decoders.py NAME FOLDER [LAYERS]: writes FOLDER/model.onnx, a float16 Llama with random weights.

It has the inputs, the outputs and the operators of Optimum's export with a past, but needs no
exporter. NAME is `small`, with SmolLM2-135M's sizes, or `wide`, with four layers of Llama-3-8B.
"""

import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Sizes(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    key_value_heads: int
    vocabulary: int

    @property
    def head(self) -> int:
        return self.hidden // self.heads


DECODERS = {
    "small": Sizes(30, 576, 1536, 9, 3, 49152),
    "wide": Sizes(4, 4096, 14336, 32, 8, 4096),
}
HALF, FLOAT, LONG = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.INT64


class Graph:
    """Weights go into a data file, since the wide decoder's are near protobuf's limit."""

    def __init__(self, data: Any) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._data, self._random = data, np.random.default_rng(0)

    def __call__(self, op: str, *inputs: Any, out: str = "", **attributes: Any) -> str:
        """Adds a node, and gives its output. An input that is not a name becomes a constant."""
        names = [it if isinstance(it, str) else self._constant(it) for it in inputs]
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [out or name], name, **attributes))
        return out or name

    def _constant(self, value: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def weight(self, *shape: int, mean: float = 0.0, deviation: float = 0.1) -> str:
        # Drawing a billion numbers would take longer than all else, so a prime count is repeated.
        drawn = self._random.normal(mean, deviation, min(math.prod(shape), 1_000_003))
        values = np.resize(drawn.astype(np.float16), shape)
        tensor = TensorProto(name=f"weight_{len(self.tensors)}", data_type=HALF, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        where = dict(location="model.data", offset=self._data.tell(), length=values.nbytes)
        for key, value in where.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(values.data)
        self.tensors.append(tensor)
        return tensor.name

    def linear(self, x: str, depth: int, width: int, out: str = "") -> str:
        return self("MatMul", x, self.weight(depth, width, deviation=depth**-0.5), out=out)

    def extent(self, x: str, axis: int) -> str:
        return self("Gather", self("Shape", x), [axis], axis=0)

    def shape(self, *extents: Any) -> str:
        return self("Concat", *(it if isinstance(it, str) else [it] for it in extents), axis=0)

    def norm(self, x: str, hidden: int) -> str:
        wide = self("Cast", x, to=FLOAT)
        mean = self("ReduceMean", self("Pow", wide, np.float32(2)), axes=[-1])
        scale = self("Div", np.float32(1), self("Sqrt", self("Add", mean, np.float32(1e-5))))
        normed = self("Cast", self("Mul", wide, scale), to=HALF)
        return self("Mul", self.weight(hidden, mean=1), normed)


def causal_mask(g: Graph) -> str:
    past, total = (
        g("Squeeze", g.extent(*it), [0])
        for it in [("past_key_values.0.key", 2), ("attention_mask", 1)]
    )
    queries = g("Unsqueeze", g("Range", past, total, 1), [1])
    is_earlier = g("LessOrEqual", g("Range", 0, total, 1), queries)
    is_token = g("Unsqueeze", g("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
    return g("Where", g("And", is_earlier, is_token), np.float16(0), np.float16(-65504))


def rotary_tables(g: Graph, head: int) -> list[str]:
    frequencies = np.float32(1e4) ** -np.arange(0, 1, 2 / head, dtype=np.float32)
    positions = g("Cast", g("Unsqueeze", "position_ids", [1, 3]), to=FLOAT)
    angles = g("Mul", positions, np.tile(frequencies, 2))
    return [g("Cast", g(it, angles), to=HALF) for it in ("Cos", "Sin")]


def attention(g: Graph, sizes: Sizes, x: str, layer: int, mask: str, cos: str, sin: str) -> str:
    batch, new, head, groups = g.extent(x, 0), g.extent(x, 1), sizes.head, sizes.key_value_heads

    def heads(count: int) -> str:
        flat = g.linear(x, sizes.hidden, count * head)
        return g("Transpose", g("Reshape", flat, g.shape(batch, new, -1, head)), perm=[0, 2, 1, 3])

    def rotated(t: str) -> str:
        first, second = (g("Slice", t, [at], [at + head // 2], [3]) for at in (0, head // 2))
        turned = g("Concat", g("Neg", second), first, axis=-1)
        return g("Add", g("Mul", t, cos), g("Mul", turned, sin))

    def with_past(t: str, name: str) -> str:
        t = g("Concat", f"past_key_values.{name}", t, axis=-2, out=f"present.{name}")
        own, total, times = g.extent(t, 1), g.extent(t, 2), sizes.heads // groups
        t = g("Expand", g("Unsqueeze", t, [2]), g.shape(batch, own, times, total, head))
        return g("Reshape", t, g.shape(batch, g("Mul", own, [times]), total, head))

    queries = rotated(heads(sizes.heads))
    keys = with_past(rotated(heads(groups)), f"{layer}.key")
    values = with_past(heads(groups), f"{layer}.value")
    scores = g("MatMul", queries, g("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = g("Add", g("Mul", scores, np.float16(head**-0.5)), mask)
    mixed = g("Transpose", g("MatMul", g("Softmax", scores, axis=-1), values), perm=[0, 2, 1, 3])
    return g.linear(g("Reshape", mixed, g.shape(batch, new, -1)), sizes.hidden, sizes.hidden)


def mlp(g: Graph, sizes: Sizes, x: str) -> str:
    gate, up = (g.linear(x, sizes.hidden, sizes.inner) for _ in range(2))
    return g.linear(g("Mul", g("Mul", gate, g("Sigmoid", gate)), up), sizes.inner, sizes.hidden)


def write(sizes: Sizes, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "model.data", "wb") as data:
        g = Graph(data)
        x = g("Gather", g.weight(sizes.vocabulary, sizes.hidden, deviation=1), "input_ids")
        shared = causal_mask(g), *rotary_tables(g, sizes.head)
        for layer in range(sizes.layers):
            x = g("Add", x, attention(g, sizes, g.norm(x, sizes.hidden), layer, *shared))
            x = g("Add", x, mlp(g, sizes, g.norm(x, sizes.hidden)))
        g.linear(g.norm(x, sizes.hidden), sizes.hidden, sizes.vocabulary, out="logits")

    def cache(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape: list[str | int] = ["batch", sizes.key_value_heads, length, sizes.head]
        names = (f"{prefix}.{at}.{it}" for at in range(sizes.layers) for it in ("key", "value"))
        return [helper.make_tensor_value_info(it, HALF, shape) for it in names]

    lengths = dict(input_ids="new", attention_mask="total", position_ids="new")
    inputs = [helper.make_tensor_value_info(it, LONG, ["batch", lengths[it]]) for it in lengths]
    inputs += cache("past_key_values", "past")
    logits = helper.make_tensor_value_info("logits", HALF, ["batch", "new", sizes.vocabulary])
    graph = helper.make_graph(
        g.nodes, "decoder", inputs, [logits, *cache("present", "total")], g.tensors
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


if __name__ == "__main__":
    chosen = DECODERS[sys.argv[1]]
    layers = int(sys.argv[3]) if sys.argv[3:] else chosen.layers
    write(chosen._replace(layers=layers), Path(sys.argv[2]))
