"""token_time_torch.py NAME CACHED SIZES...: token_time.py's row for PyTorch.

It times a step of the whole decoder, compiled and in a CUDA graph. The sizes are those of
decoders.py, which this Python need not be able to import.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

Layer = dict[str, Any]


def norm(x: Any, weight: Any) -> Any:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).half()


def attention(x: Any, layer: Layer, cos: Any, sin: Any, mask: Any) -> tuple[Any, Any, Any]:
    def rotated(t: Any) -> Any:
        first, second = t.chunk(2, -1)
        return t * cos + torch.cat([-second, first], -1) * sin

    q, k, v = (F.linear(x, layer[it]).view(1, -1, 1, cos.shape[-1]) for it in "qkv")
    keys, values = torch.cat([layer["keys"], rotated(k)], 2), torch.cat([layer["values"], v], 2)
    k, v = (it.repeat_interleave(q.shape[1] // k.shape[1], 1) for it in (keys, values))
    scores = rotated(q) @ k.transpose(2, 3) * q.shape[-1] ** -0.5 + mask
    mixed = F.softmax(scores, -1, dtype=torch.float32).half() @ v
    return F.linear(mixed.view(1, 1, -1), layer["o"]), keys, values


def step(ends: Layer, layers: list[Layer], token: Any, position: Any, is_token: Any) -> list[Any]:
    x, angles, present = ends["words"][token], position * ends["frequencies"], []
    shared = angles.cos().half(), angles.sin().half(), torch.where(is_token, 0, -65504).half()
    for layer in layers:
        mixed, *own = attention(norm(x, layer["first"]), layer, *shared)
        h = norm(x := x + mixed, layer["second"])
        x = x + F.linear(
            F.silu(F.linear(h, layer["gate"])) * F.linear(h, layer["up"]), layer["down"]
        )
        present += own
    return [F.linear(norm(x, ends["norm"]), ends["head"]), *present]


def compiled_step(
    cached: int, count: int, hidden: int, inner: int, heads: int, groups: int, vocabulary: int
) -> Callable[[], object]:
    def drawn(**shapes: tuple[int, ...]) -> Layer:
        return {name: (torch.randn(it) / it[-1] ** 0.5).half() for name, it in shapes.items()}

    size, square = hidden // heads, (hidden, hidden)
    narrow, tall, past = (groups * size, hidden), (inner, hidden), (1, groups, cached, size)
    layers = [
        drawn(q=square, k=narrow, v=narrow, o=square, gate=tall, up=tall, down=tall[::-1])
        | drawn(first=(hidden,), second=(hidden,), keys=past, values=past)
        for _ in range(count)
    ]
    ends = drawn(words=(vocabulary, hidden), head=(vocabulary, hidden), norm=(hidden,))
    ends["frequencies"] = torch.rand(size)
    inputs = torch.tensor([[7]]), torch.tensor([cached]), torch.ones(cached + 1, dtype=torch.bool)
    return partial(torch.compile(step, dynamic=False), ends, layers, *inputs)


def captured(call: Callable[[], object]) -> Any:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph


def milliseconds_a_replay(graph: Any) -> float:
    start, stop = torch.cuda.Event(True), torch.cuda.Event(True)
    graph.replay()
    start.record()
    for _ in range(100):
        graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 100


def main() -> None:
    name, cached, *sizes = sys.argv[1:]
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    call = compiled_step(int(cached), *map(int, sizes))
    alone = milliseconds_a_replay(captured(call))
    print(
        f"| {name}, whole, compiled by PyTorch {torch.__version__} | {cached} | | {alone:.3f} | |"
    )


if __name__ == "__main__":
    main()
