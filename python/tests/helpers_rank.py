"""One rank of test_tensorrt_engine.py: every plugin in one engine, added through the helpers."""

import numpy as np
import tensorrt as trt
from cuda.bindings import runtime as cuda

import trt_allreduce as ta

HIDDEN = 24
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)


def build(add_layers, **inputs):
    network = builder.create_network(0 if hasattr(trt, "IPluginV3") else 1)
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    tensors = {name: network.add_input(name, *kind) for name, kind in inputs.items()}
    for name, (_, shape) in inputs.items():
        profile.set_shape(
            name, *([tokens if n < 0 else n for n in shape] for tokens in (1, 6, 600))
        )
    for name, tensor in add_layers(network, **tensors).items():
        tensor.name = name
        network.mark_output(tensor)
    config.add_optimization_profile(profile)
    config.max_aux_streams = 0
    config.set_tactic_sources(0)
    return builder.build_serialized_network(network, config)


def every_plugin(network, x, residual, weight, bias, ids):
    add, size = ta.tensorrt, {"world_size": ranks, "rank": rank}
    biased = add.add_all_reduce_rms_norm(network, x, residual, weight, bias, eps=0.5)
    plain = add.add_all_reduce_rms_norm(network, x, residual, weight, strategy="twoshot")
    return {
        "sum": add.add_all_reduce(network, x).get_output(0),
        "normed": biased.get_output(0),
        "biased": biased.get_output(1),
        "plain": plain.get_output(1),
        "gathered": add.add_all_gather(network, ids, axis=-1, **size).get_output(0),
        "scattered": add.add_reduce_scatter(network, x, **size).get_output(0),
        "swapped": add.add_all_to_all(network, ids, axis=1).get_output(0),
    }


def copy(to, source, nbytes):
    """CUDA infers the direction from the two addresses."""
    (status,) = cuda.cudaMemcpy(to, source, nbytes, cuda.cudaMemcpyKind.cudaMemcpyDefault)
    assert status == cuda.cudaError_t.cudaSuccess


def run(context, inputs, wanted):
    for name, array in (inputs | wanted).items():
        context.set_tensor_address(name, memory[name].address)
        if name in inputs:
            context.set_input_shape(name, array.shape)
            copy(memory[name].address, array.ctypes.data, array.nbytes)
    assert context.execute_async_v3(0)
    comm.synchronize()
    for name, array in wanted.items():
        got = np.empty(context.get_tensor_shape(name), array.dtype)
        copy(got.ctypes.data, memory[name].address, got.nbytes)
        np.testing.assert_allclose(got, array, rtol=1e-6 * (name == "normed"), err_msg=name)


def case(tokens):
    random = np.random.default_rng(tokens)
    x = random.integers(-9, 9, (ranks + 3, tokens, HIDDEN)).astype(np.float32)
    ids = random.integers(-3, 3, (ranks, tokens, HIDDEN), np.int32)
    total, residual, weight, bias = x[:ranks].sum(0), x[-1], x[-2, 0], x[-3, 0]
    biased = total + bias + residual
    inputs = {"x": x[rank], "residual": residual, "weight": weight, "bias": bias, "ids": ids[rank]}
    return inputs, {
        "sum": total,
        "normed": biased / np.sqrt(np.mean(biased**2, -1, keepdims=True) + 0.5) * weight,
        "biased": biased,
        "plain": total + residual,
        "gathered": np.concatenate(ids, -1),
        "scattered": np.split(total, ranks)[rank],
        "swapped": np.concatenate(np.split(ids, ranks, 2)[rank], 1),
    }


def norm_alone(network, **inputs):
    return {"y": ta.tensorrt.add_all_reduce_rms_norm(network, *inputs.values()).get_output(0)}


def scatter_alone(network, x):
    return {"y": ta.tensorrt.add_reduce_scatter(network, x, world_size=5, axis=1).get_output(0)}


rows, row = (trt.float32, (-1, HIDDEN)), (trt.float32, (HIDDEN,))
with ta.Communicator.from_env(0, timeout=60) as comm:
    rank, ranks = comm.rank, comm.world_size
    serialized = build(
        every_plugin, x=rows, residual=rows, weight=row, bias=row, ids=(trt.int32, rows[1])
    )
    engine = trt.Runtime(logger).deserialize_cuda_engine(serialized)
    context = ta.tensorrt.create_context(engine, comm)
    memory = {name: comm.allocate(1 << 20) for names in case(6) for name in names}
    for tokens in 6, 600, 12:
        run(context, *case(tokens))
    print(f"rank {rank} is right")

if rank == 0:
    assert build(norm_alone, x=rows, residual=rows, weight=(trt.float32, (7,))) is None
    assert build(norm_alone, x=rows, residual=rows, weight=(trt.float16, (HIDDEN,))) is None
    assert build(scatter_alone, x=rows) is None
