"""The only module that handles protobuf's messages. All others work on onnx-ir's graph."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import helper, shape_inference

from . import weights

# For the public functions that take or give a message.
Model = onnx.ModelProto
Node = onnx.NodeProto
OpsetId = onnx.OperatorSetIdProto
make_node, make_opsetid = helper.make_node, helper.make_opsetid
# An element type and a shape, each None if it is unknown. A dynamic extent is its name.
TensorType = tuple[ir.DataType | None, Sequence[int | str] | None]
# Protobuf cannot hold a larger message, which is why large models keep their weights outside.
MAX_MODEL_BYTES = 2**31 - 1
_INFERENCE_ERRORS = shape_inference.InferenceError, onnx.checker.ValidationError, ValueError


def load(source: Path) -> ir.Model:
    """A model whose external data has been checked, but not read."""
    try:
        proto = Model.FromString(_read_bytes(source))
        if not proto.HasField("graph") or not proto.opset_import:
            raise ValueError(f"{source} is not a whole ONNX model: it has no graph or no opset")
        if proto.graph.sparse_initializer:
            raise ValueError(f"{source} has sparse initializers: store them as dense ones")
        _use_empty_domain(proto)
        model = ir.serde.deserialize_model(proto)
    except DecodeError:
        raise ValueError(f"{source} is not a binary ONNX model, or is cut short") from None
    except ir.serde.SerdeError as error:
        # onnx-ir wraps the cause once for each enclosing message, and may itself fail in that.
        cause: BaseException = error
        while isinstance(cause, ir.serde.SerdeError | TypeError) and cause.__context__:
            cause = cause.__context__
        raise ValueError(f"{source} is malformed: {cause}") from None
    for tensor in weights.tensors(model):
        weights.attach(tensor, source.parent)
    return model


def _read_bytes(source: Path) -> bytes:
    content, size = io.BytesIO(), source.stat().st_size
    with source.open("rb") as file:
        # A pipe reports no size, so the bytes are also counted as they arrive.
        while max(size, content.tell()) <= MAX_MODEL_BYTES:
            if not content.write(file.read(2**20)):
                return content.getvalue()
    raise ValueError(
        f"{source} is too large: an ONNX model is smaller than 2 GiB. "
        "If this is a model's external data, give the .onnx file instead"
    )


def _use_empty_domain(model: Model) -> None:
    """ONNX's tools know "ai.onnx" only as "". onnx-ir renames it in nodes, but not in imports."""
    for imports in model.opset_import, *(it.opset_import for it in model.functions):
        own = [it for it in imports if it.domain in ("", "ai.onnx")]
        if len(versions := {it.version for it in own}) > 1:
            raise ValueError(
                f"the model imports ONNX's opsets {min(versions)} and {max(versions)} together"
            )
        for spelling in own:
            spelling.domain = ""


def save(model: ir.Model, path: Path) -> None:
    """Empties the model. Encoding takes two more copies of its weights, so the first is let go."""
    proto = ir.serde.serialize_model(model)
    weights.map_tensors(model, lambda _: ir.tensor(0))
    path.write_bytes(proto.SerializeToString())


def serialized(model: ir.Model) -> bytes:
    """Its external data stays in its files."""
    return ir.serde.serialize_model(model).SerializeToString()


def with_weights(model: ir.Model) -> Model:
    """A message that holds the external data too."""
    weights.map_tensors(model, weights.readable)
    return ir.serde.serialize_model(model)


def byte_size(body: ir.Graph | ir.Function) -> int:
    return int(ir.to_proto(body).ByteSize())


def infer(
    node: ir.Node, model: ir.Model, types: dict[str, TensorType], arrays: dict[str, Any]
) -> dict[str, TensorType]:
    """What ONNX infers of a node's outputs, from the types and the known values that it reads."""
    given = {name: helper.make_tensor_type_proto(it[0] or 0, it[1]) for name, it in types.items()}
    data = {name: onnx.numpy_helper.from_array(it, name) for name, it in arrays.items()}
    proto, version = ir.serde.serialize_node(node), model.opset_imports.get(node.domain, 1)
    opsets = [helper.make_opsetid(*it) for it in model.opset_imports.items()]
    try:
        if node.op_identifier() in model.functions or any(a.HasField("g") for a in proto.attribute):
            # A local function has no schema, and a subgraph needs a model around it.
            inputs = [helper.make_value_info(*it) for it in given.items()]
            graph = helper.make_graph([proto], "call", inputs, [], list(data.values()))
            functions = list(map(ir.serde.serialize_function, _callees(node, model)))
            call = helper.make_model(graph, opset_imports=opsets, functions=functions)
            found = {it.name: it.type for it in shape_inference.infer_shapes(call).graph.value_info}
        else:
            schema = onnx.defs.get_schema(node.op_type, version, node.domain)
            found = shape_inference.infer_node_outputs(schema, proto, given, data, None, opsets)
    except (onnx.defs.SchemaError, *_INFERENCE_ERRORS):
        # TensorRT accepts custom operators, and some nodes that ONNX rejects.
        return {}
    return {name: _tensor_type(it.tensor_type) for name, it in found.items()}


@functools.cache
def least_inputs(op_type: str, version: int) -> int:
    """How many inputs one of ONNX's operators must have."""
    if not onnx.defs.has(op_type, version):
        return 0
    return onnx.defs.get_schema(op_type, version).min_input


def _callees(node: ir.Node, model: ir.Model) -> set[ir.Function]:
    if (function := model.functions.get(node.op_identifier())) is None:
        return set()
    return {function}.union(*(_callees(inner, model) for inner in function.all_nodes()))


def _tensor_type(found: onnx.TypeProto.Tensor) -> TensorType:
    shape = [it.dim_value if it.HasField("dim_value") else it.dim_param for it in found.shape.dim]
    return ir.DataType(found.elem_type) or None, shape if found.HasField("shape") else None
