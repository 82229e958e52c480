"""Builds one rank's engine, and runs it a step at a time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorrt as trt
from cuda.bindings import runtime as cuda

import trt_allreduce as ta

LOGGER = trt.Logger(trt.Logger.ERROR)
# TensorRT 8.6 has no strongly typed networks.
STRONGLY_TYPED = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)


def build(model: onnx.ModelProto, context: int, level: int) -> bytes:
    builder = trt.Builder(LOGGER)
    ta.tensorrt.load_plugin()
    flag = (
        trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH
        if STRONGLY_TYPED is None
        else STRONGLY_TYPED
    )
    network = builder.create_network(1 << int(flag))
    parser = trt.OnnxParser(network, LOGGER)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "rank.onnx"), save_as_external_data=True)
        if not parser.parse_from_file(str(path)):
            raise RuntimeError(f"TensorRT cannot parse the model: {parser.get_error(0)}")

    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name in "tokens", "positions":
        profile.set_shape(name, [1], [1], [context])
    config.add_optimization_profile(profile)
    config.builder_optimization_level = level
    # Auxiliary streams could reorder the collectives, which all ranks must run in one order.
    config.max_aux_streams = 0
    config.set_tactic_sources(0)
    config.clear_flag(trt.BuilderFlag.TF32)
    if STRONGLY_TYPED is None and network.get_output(0).dtype == trt.float16:
        keep_types(model, network, config)
    if (serialized := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError("TensorRT cannot build the engine: its log says why")
    return bytes(serialized)


def keep_types(model: onnx.ModelProto, network: Any, config: Any) -> None:
    """Pins each layer's precision, which TensorRT 8.6 would otherwise choose by timing.

    Ranks could then choose different types for a collective, and a norm's squares would overflow
    in float16.
    """
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    widened: set[str] = set()
    for node in model.graph.node:
        is_cast = node.op_type == "Cast"
        if node.attribute[0].i == onnx.TensorProto.FLOAT if is_cast else node.input[0] in widened:
            widened.add(node.output[0])
    kinds = trt.LayerType
    kept = kinds.PLUGIN_V2, kinds.MATRIX_MULTIPLY, kinds.ELEMENTWISE, kinds.REDUCE, kinds.UNARY
    for layer in network:
        if layer.type in kept and layer.get_output(0).dtype in (trt.float16, trt.float32):
            # TensorRT may accumulate a float16 product in float16, which doubles the logits' error.
            is_wide = layer.name in widened or layer.type == kinds.MATRIX_MULTIPLY
            layer.precision = dtype = trt.float32 if is_wide else trt.float16
            for index in range(layer.num_outputs):
                layer.set_output_type(index, dtype)


def checked(result: tuple[Any, ...]) -> Any:
    """What a call of the CUDA runtime gave, if it succeeded."""
    if result[0] != cuda.cudaError_t.cudaSuccess:
        raise RuntimeError(f"CUDA failed: {result[0].name}")
    return result[-1]


class Decoder:
    def __init__(self, serialized_engine: bytes, comm: ta.Communicator) -> None:
        self.comm, self.runtime = comm, trt.Runtime(LOGGER)
        ta.tensorrt.load_plugin()
        self.engine = engine = self.runtime.deserialize_cuda_engine(serialized_engine)
        self.stream = int(checked(cuda.cudaStreamCreate()))
        # Peers can address registered memory. With the context's memory there, a large all-reduce
        # between two layers needs no staging copy.
        needed = getattr(engine, "device_memory_size_v2", None) or engine.device_memory_size
        self.memory = comm.allocate(needed)
        self.context = ta.tensorrt.create_context(engine, comm, memory=self.memory)

        self.dtype = np.dtype(
            "float16" if engine.get_tensor_dtype("cache") == trt.float16 else "float32"
        )
        self.capacity, *entry = engine.get_tensor_shape("cache")
        self.entry_bytes = int(np.prod(entry)) * self.dtype.itemsize
        self.logits = np.empty(engine.get_tensor_shape("logits")[-1], self.dtype)
        sizes = dict.fromkeys(["tokens", "positions"], 4 * self.capacity)
        sizes |= dict.fromkeys(["cache", "entries"], self.capacity * self.entry_bytes)
        sizes["logits"] = self.logits.nbytes
        self.tensors = {name: comm.allocate(size) for name, size in sizes.items()}
        for name, tensor in self.tensors.items():
            checked(cuda.cudaMemsetAsync(tensor.address, 0, tensor.nbytes, self.stream))
            self.context.set_tensor_address(name, tensor.address)
        self.graph: Any = None

    def step(self, tokens: Sequence[int], position: int) -> Any:
        """The logits that follow `tokens`, of which the first is at that position."""
        if not 0 < len(tokens) <= self.capacity - position:
            raise ValueError(
                f"{len(tokens)} tokens at {position} do not fit a context of {self.capacity}"
            )
        inputs = np.array([tokens, range(position, position + len(tokens))], np.int32)
        for name, values in zip(["tokens", "positions"], inputs, strict=True):
            self.copy(self.tensors[name].address, values.ctypes.data, values.nbytes)
        if len(tokens) == 1 and self.graph is not None:
            checked(cuda.cudaGraphLaunch(self.graph, self.stream))
        else:
            if self.graph is not None:
                checked(cuda.cudaGraphExecDestroy(self.graph))
            self.enqueue(len(tokens))
            self.graph = self.capture() if len(tokens) == 1 else None
        slot = self.tensors["cache"].address + position * self.entry_bytes
        self.copy(slot, self.tensors["entries"].address, len(tokens) * self.entry_bytes)
        self.copy(self.logits.ctypes.data, self.tensors["logits"].address, self.logits.nbytes)
        # A graph's replay runs no host code, so only this call can report a peer that has died.
        self.comm.synchronize(self.stream)
        return self.logits.copy()

    def enqueue(self, count: int) -> None:
        for name in "tokens", "positions":
            self.context.set_input_shape(name, [count])
        if not self.context.execute_async_v3(self.stream):
            self.comm.check()
            raise RuntimeError("TensorRT cannot run the engine: its log says why")

    def capture(self) -> Any:
        """TensorRT can be captured only after a run with the same shapes."""
        checked(
            cuda.cudaStreamBeginCapture(
                self.stream, cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
            )
        )
        self.enqueue(1)
        graph = checked(cuda.cudaStreamEndCapture(self.stream))
        runnable = checked(cuda.cudaGraphInstantiate(graph, 0))
        checked(cuda.cudaGraphDestroy(graph))
        return runnable

    def copy(self, to: int, source: int, size: int) -> None:
        checked(
            cuda.cudaMemcpyAsync(
                to, source, size, cuda.cudaMemcpyKind.cudaMemcpyDefault, self.stream
            )
        )
