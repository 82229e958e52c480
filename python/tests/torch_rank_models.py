"""The models of torch_rank.py's checks."""

import torch
from torch import nn
from torch.testing import assert_close
from torch_rank_support import drawn, ops


class Mlp(nn.Module):
    """An MLP, its residual and norm, and an output head: whole, or one rank's part of them."""

    def __init__(self, rank=None):
        super().__init__()
        self.is_whole = rank is None
        weights = [(drawn(1, 16, 32), 1), (drawn(2, 32, 16), 0), (drawn(3, 16, 10), 1)]
        self.up, self.down, self.head = (
            nn.Parameter(it if rank is None else it.chunk(2, axis)[rank].clone())
            for it, axis in weights
        )
        self.weight, self.shift = nn.Parameter(drawn(4, 16)), nn.Parameter(drawn(5, 16))

    def forward(self, x):
        term = torch.relu(x @ self.up) @ self.down
        if self.is_whole:
            total = term + x
            normed = nn.functional.layer_norm(total, [16], self.weight, self.shift)
            return (normed + total + term) @ self.head
        normed, total = ops.all_reduce_layer_norm(term, x, self.weight, self.shift, tag=1)
        return ops.all_gather(
            (normed + total + ops.all_reduce(term, tag=2)) @ self.head, 2, -1, tag=3
        )


class Layers(nn.Module):
    """Two MLPs in float16, with every input that a product has: whole, or one rank's part."""

    def __init__(self, rank=None):
        super().__init__()
        self.is_whole = rank is None
        shapes = dict(up=(32, 16), gate=(32, 16), up_bias=(32,), gate_bias=(32,), down=(16, 32))
        shapes |= dict(bias=(16,), weight=(16,), shift=(16,))
        for seed, (name, shape) in enumerate(shapes.items()):
            value = (drawn(seed, *shape) / 4).half()
            if rank is not None and 32 in shape:
                value = value.chunk(2, shape.index(32))[rank].contiguous()
            setattr(self, name, nn.Parameter(value))

    def forward(self, x):
        if self.is_whole:
            return self.unfused(x)
        gate = dict(gate=self.gate, gate_bias=self.gate_bias, activation="silu", weight_offset=1.0)
        inner = ops.norm_matmul(x, self.weight, self.up, bias=self.up_bias, **gate)
        x = ops.matmul_all_reduce(inner, self.down, residual=x, tag=1)
        inner = ops.norm_matmul(x, self.weight, self.up, norm="layer", shift=self.shift, eps=0.5)
        return ops.matmul_all_reduce(inner, self.down, self.bias, x, tag=1) * 2

    def unfused(self, x):
        linear = nn.functional.linear
        normed = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)
        gate = nn.functional.silu(linear(normed, self.gate, self.gate_bias))
        x = x + linear(gate * linear(normed, self.up, self.up_bias), self.down)
        normed = nn.functional.layer_norm(x, [16], self.weight, self.shift, 0.5)
        return (x + linear(linear(normed, self.up), self.down, self.bias)) * 2


def near_float64(found, x):
    assert found.dtype == torch.half
    assert_close(found.double(), Layers().double()(x.double()), rtol=0.004, atol=0.02)


def export(module, path, exporter, dtype=torch.float32):
    path.parent.mkdir(exist_ok=True)
    how = dict(input_names=["x"], output_names=["y"], verbose=False, dynamo=exporter == "dynamo")
    if exporter == "dynamo":
        how["dynamic_shapes"] = [{0: "tokens"}]
    else:
        how["dynamic_axes"] = {"x": {0: "tokens"}}
    torch.onnx.export(module.eval(), (drawn(0, 3, 16).to(dtype),), path, **how)
