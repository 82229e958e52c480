"""The products on SmolLM2's own activations. docs/status.md says how to fill `TRTAR_EXPORTS`."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import trt_allreduce as ta

# The first writes a channel of over 20,000 into the residual, and the last takes it out again.
LAYERS = 11, 12, 28
NAMES = "up", "gate", "down"
EPS = 1e-5


@pytest.fixture(scope="module")
def mlps():
    """Each MLP's input, its norm's weight, and its three weights with a row for each output."""
    path = Path(os.environ.get("TRTAR_EXPORTS", ""), "smollm2.onnx")
    if not path.exists():
        pytest.skip("needs smollm2.onnx in TRTAR_EXPORTS")
    model = onnx.load(path)
    nodes = {it.name: it for it in model.graph.node}
    stored = {it.name: it for it in model.graph.initializer}
    residuals = [nodes[f"/model/layers.{it}/Add"].output[0] for it in LAYERS]
    model.graph.output.extend(onnx.ValueInfoProto(name=it) for it in residuals)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ids = np.arange(500, 520)[None]
    inputs = dict(input_ids=ids, attention_mask=ids * 0 + 1, position_ids=ids - 500)
    for it in session.get_inputs()[len(inputs) :]:
        dtype = np.float16 if "float16" in it.type else np.float32
        inputs[it.name] = np.zeros((1, it.shape[1], 0, it.shape[3]), dtype)

    def weights(layer):
        products = [nodes[f"/model/layers.{layer}/mlp/{it}_proj/MatMul"] for it in NAMES]
        names = [f"model.layers.{layer}.post_attention_layernorm.weight"]
        names += [it.input[1] for it in products]
        return [onnx.numpy_helper.to_array(stored[it]).T for it in names]

    found = session.run(residuals, inputs)
    assert max(abs(it).max() for it in found) > 20_000
    return [[x[0], *weights(layer)] for x, layer in zip(found, LAYERS, strict=True)]


def assert_within(found, wanted, error):
    assert (abs(found.astype(np.float64) - wanted) <= error + 1e-7).all()


@pytest.mark.checkpoint
@pytest.mark.parametrize("device", ["host", pytest.param(0, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_real_mlp_is_within_rounding_of_float64(mlps, dtype, device):
    torch = pytest.importorskip("torch") if device != "host" else None
    rounding = float(ml_dtypes.finfo(dtype).eps) / 2 + 1e-6

    def call(method, *arrays, **keywords):
        if device == "host":
            return method(*arrays, **keywords)

        def moved(it):
            if not isinstance(it, np.ndarray):
                return it
            return torch.from_numpy(it.view(np.int16)).view(getattr(torch, it.dtype.name)).cuda()

        found = method(*map(moved, arrays), **{name: moved(it) for name, it in keywords.items()})
        return found.view(torch.int16).cpu().numpy().view(dtype)

    with ta.Communicator(1, ta.unique_id(), 0, device) as comm:
        for tensors in mlps:
            x, scale, up, gate, down = given = [np.ascontiguousarray(it, dtype) for it in tensors]
            inner = call(comm.norm_matmul, x, scale, up, gate=gate, activation="silu", eps=EPS)
            output = call(comm.matmul_all_reduce, inner, down, residual=x)

            x, scale, up, gate, down = (it.astype(np.float64) for it in given)
            normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * scale
            own, other = normed @ up.T, normed @ gate.T
            factor = other / (1 + np.exp(-other))
            # The normed input is rounded, and then the result. SiLU is no steeper than 1.1.
            off = [rounding * abs(normed) @ abs(it.T) for it in (up, gate)]
            error = off[0] * abs(factor) + 1.1 * off[1] * (abs(own) + off[0])
            assert_within(inner, own * factor, error + rounding * abs(own * factor))

            term = inner.astype(np.float64) @ down.T
            summed = 1e-6 * abs(inner.astype(np.float64)) @ abs(down.T)
            assert_within(output, term + x, summed + 1.01 * rounding * (abs(term) + abs(term + x)))
