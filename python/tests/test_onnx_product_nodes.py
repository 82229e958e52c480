"""The nodes of the two products: how they are written, checked and turned into calls."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from trt_allreduce.onnx import make_node
from trt_allreduce.onnx.graph import plugins
from trt_allreduce.onnx.graph.shapes import Shapes


def fields_of(node):
    return plugins.fields_of(ir.serde.deserialize_node(node))


def test_a_norm_matmul_has_no_tag_and_no_strategy():
    node = make_node("NormMatMul", "xnwg", "y", has_gate=True, activation="silu", rank=1)
    assert fields_of(node) == {
        "plugin_namespace": "trt_allreduce",
        "plugin_version": "1",
        "group": "tp",
        "rank": 1,
        "has_gate": 1,
        "activation": "silu",
    }
    assert not plugins.communicates(ir.serde.deserialize_node(node))


@pytest.mark.parametrize(
    ("plugin", "inputs", "fields", "message"),
    [
        ("MatMulAllReduce", "xwb", {}, r"2 inputs \(x, weight\) and 1 outputs, not 3 and 1"),
        ("MatMulAllReduce", "xw", {"has_residual": True}, r"3 inputs \(x, weight, residual\)"),
        ("MatMulAllReduce", "xw", {"strategy": "ring"}, "no strategy ring"),
        ("MatMulAllReduce", "xw", {"plan": "{}"}, "has no plan"),
        ("MatMulAllReduce", "xw", {"has_gate": False}, "has no has_gate"),
        ("NormMatMul", "xnw", {"norm": "layer"}, r"\(x, norm_weight, weight, shift\)"),
        ("NormMatMul", "xnw", {"norm": "batch"}, "unknown norm 'batch'"),
        ("NormMatMul", "xnw", {"activation": "relu"}, "unknown activation 'relu'"),
        ("NormMatMul", "xnwb", {"has_gate_bias": True}, "has_gate_bias needs has_gate"),
        ("NormMatMul", "xnw", {"tag": 3}, "has no tag"),
        ("NormMatMul", "xnw", {"strategy": "oneshot"}, "has no strategy"),
    ],
)
def test_make_node_refuses(plugin, inputs, fields, message):
    with pytest.raises(ValueError, match=message):
        make_node(plugin, inputs, "y", **fields)


def test_a_node_written_by_hand_must_announce_its_inputs():
    node = make_node("MatMulAllReduce", "xw", "y", "down")
    node.input.append("residual")
    model = ir.from_proto(onnx.helper.make_model(onnx.helper.make_graph([node], "", [], [])))
    with pytest.raises(ValueError, match="the MatMulAllReduce down is malformed: .* not 3 and 1"):
        plugins.check_fields(model)


def test_inputs_become_the_keywords_that_the_fields_name():
    given = {"norm": "layer", "has_gate": True, "activation": "none", "eps": 0.5}
    fields = fields_of(make_node("NormMatMul", "xnwsg", "y", **given))
    names = "x", "norm_weight", "weight", "shift", "gate"
    keywords = {it: it for it in names} | {"norm": "layer", "eps": 0.5}
    assert plugins.communicator_call("NormMatMul", fields, names, 2) == (
        "norm_matmul",
        [],
        keywords,
    )


def test_a_gather_is_given_room_for_every_rank():
    fields = fields_of(make_node("AllGather", "x", "y", world_size=3, axis=-1, tag=7))
    method, (_, out), keywords = plugins.communicator_call(
        "AllGather", fields, [np.ones((2, 5))], 3
    )
    assert (method, out.shape) == ("all_gather", (2, 15))
    assert keywords == {"strategy": "auto", "tag": 7, "axis": -1}


def test_a_summed_product_is_as_wide_as_its_weight_has_rows():
    x, weight = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, shape)
        for name, shape in [("x", [3, 8]), ("weight", [5, 8])]
    )
    node = make_node("MatMulAllReduce", ["x", "weight"], ["y"], tag=1)
    graph = onnx.helper.make_graph([node], "sum", [x, weight], [onnx.ValueInfoProto(name="y")])
    model = ir.from_proto(onnx.helper.make_model(graph))
    assert Shapes(model).of(model.graph.outputs[0]) == (3, 5)
