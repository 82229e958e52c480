"""The stock exports that the tests of `shard` use."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

EXPORTS = Path(__file__).with_name("exports")
FAMILIES = sorted(path.stem for path in EXPORTS.glob("families/*.onnx"))


def stock_export(name, folder, **save):
    """Writes one of exports/ into the folder, with random weights, and returns its path."""
    model, random = onnx.load(next(EXPORTS.rglob(f"{name}.onnx"))), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if not tensor.HasField("raw_data") and math.prod(tensor.dims):
            values = random.standard_normal(tensor.dims)
            values = (
                0.5 + values / 2 if len(tensor.dims) == 1 else values / math.sqrt(max(tensor.dims))
            )
            tensor.raw_data = values.astype(
                helper.tensor_dtype_to_np_dtype(tensor.data_type)
            ).tobytes()
    onnx.save(model, folder / "model.onnx", **save)
    return folder / "model.onnx"
