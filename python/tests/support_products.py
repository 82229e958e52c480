"""Models in 16 bits, for the tests of fused products."""

from collections import Counter

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from support_onnx import stock_export


def narrowed(model):
    """With float16 wherever it had float32, as a model that was exported after `half()`."""

    def narrow(tensor):
        if tensor.data_type == TensorProto.FLOAT:
            # A mask's least number must stay finite.
            array = numpy_helper.to_array(tensor).clip(-65504, 65504).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    # The loop also visits the subgraphs that it appends.
    for graph in (graphs := [model.graph]):
        for tensor in graph.initializer:
            narrow(tensor)
        for value in *graph.input, *graph.output, *graph.value_info:
            if value.type.tensor_type.elem_type == TensorProto.FLOAT:
                value.type.tensor_type.elem_type = TensorProto.FLOAT16
        for given in (it for node in graph.node for it in node.attribute):
            if given.HasField("t"):
                narrow(given.t)
            elif given.HasField("g"):
                graphs.append(given.g)
            elif (given.name, given.i) == ("to", TensorProto.FLOAT):
                given.i = TensorProto.FLOAT16
    return model


def operators_of(path):
    return Counter(it.op_type for it in onnx.load(path, load_external_data=False).graph.node)


def assert_near(found, wanted, steps=8):
    """Within so many steps of the type's rounding, at the size of the largest number."""
    for array, expected in zip(found, wanted, strict=True):
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        eps = float(ml_dtypes.finfo(expected.dtype).eps)
        array, expected = array.astype(float), expected.astype(float)
        np.testing.assert_allclose(array, expected, 0, steps * eps * abs(expected).max(initial=1))


def narrow_export(name, folder):
    """A stock export in 16 bits."""
    path = stock_export(name, folder)
    if not name.endswith("float16"):
        onnx.save(narrowed(onnx.load(path)), path)
    return path
