"""For the tests of a folder of ranks: tiny models, builders, and ways to do harm."""

import itertools
import os
import signal
import sys
import warnings
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from support import ROOT

from trt_allreduce.onnx.files import protos
from trt_allreduce.onnx.verifying import made_up
from trt_allreduce.tensorrt import _builder

X = np.arange(48, dtype=np.float32).reshape(3, 16) % 5 - 2
_MLP = """<ir_version: 9, opset_import: ["": 17]>
mlp (float[3, 16] x) => (float[3, 16] y {}) {{
    product = MatMul(x, up)
    hidden = Relu(product)
    y = MatMul(hidden, down)
}}"""


def weights_of(version):
    """Small integers, so that every sum is exact."""
    values = (np.arange(2048, dtype=np.float32) * version) % 7 - 3
    return values[:1024].reshape(16, 64), values[1024:].reshape(64, 16)


def save_mlp(path, version=1, with_hidden=True, **how):
    """Its output `hidden` stays split."""
    model = parser.parse_model(_MLP.format(", float[3, 64] hidden" * with_hidden))
    model.graph.initializer.extend(
        map(numpy_helper.from_array, weights_of(version), ["up", "down"])
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **how)
    return path


def outputs_of(version):
    up, down = weights_of(version)
    hidden = np.maximum(X @ up, 0)
    return {"y": hidden @ down, "hidden": hidden}


def mock_builder(monkeypatch):
    module = mock.MagicMock(__version__="10.16.1", IProgressMonitor=object)
    module.NetworkDefinitionCreationFlag.STRONGLY_TYPED = 1
    module.builder, module.config = module.Builder(), module.Builder().create_builder_config()
    module.builder.create_network().num_inputs = 0
    module.builder.build_serialized_network.return_value = b"engine"
    module.config.create_timing_cache.side_effect = lambda old: mock.Mock(
        serialize=lambda: old + b"+"
    )
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setattr(_builder, "creator_of", mock.Mock())
    monkeypatch.setattr(_builder, "logger", mock.Mock())
    return module


def tensorrt_rtx():
    """The folder that holds pip's TensorRT-RTX, for a program's `sys.path`."""
    if not (folder := ROOT / ".tools/tensorrt-rtx").exists():
        pytest.skip("needs TensorRT-RTX")
    return [str(folder)]


def change_in_place(path):
    """Changes a byte in the middle, and keeps the file's size and dates."""
    content, status = bytearray(path.read_bytes()), path.stat()
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def killed_at(step, work):
    """Runs `work` in a child that is killed before its rename number `step`, if it gets so far."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    steps = itertools.count()

    def hook(event, _):
        if event == "os.rename" and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(hook)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def save_sliced_mlp(path, bounds="zero, n"):
    """Its input `n` is a bound of a Slice of its rows."""
    model = onnx.load(save_mlp(path, with_hidden=False))
    head = parser.parse_graph(f"""head (float[rows, 16] all, int64[1] n) => (float[?, 16] y) {{
        zero = Constant<value = int64[1] {{0}}>()
        last = Constant<value = int64[1] {{1000}}>()
        x = Slice(all, {bounds}, zero)
    }}""")
    head.node.extend(model.graph.node)
    head.initializer.extend(model.graph.initializer)
    model.graph.CopyFrom(head)
    onnx.save(model, path)
    return path


def inputs_and_profile(model):
    """Inputs of a larger and a smaller shape, and the options of `build` that allow just those."""
    larger, *others = made_up.attempts(protos.load(model).graph, {})
    smaller = min(others, key=lambda inputs: sum(sum(it.shape) for it in inputs.values()))
    most, least = ({key: it.shape for key, it in inputs.items()} for inputs in (larger, smaller))
    return [larger, smaller], {"min_shapes": least, "max_shapes": most}
