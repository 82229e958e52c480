"""Models in other types, and faults in their ranks, for the tests of `verify`."""

import shutil
from collections import deque

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter

from trt_allreduce.onnx.graph.plugins import PLUGINS, communicates

T = ir.DataType
FLOATS = {"float32": T.FLOAT, "float16": T.FLOAT16, "bfloat16": T.BFLOAT16}
QUANTISED = {"fp8": (T.FLOAT8E4M3FN, 448), "int8": (T.INT8, 127)}
VARIANTS = [*FLOATS, *QUANTISED]
FAULTS = "no sum", "zeroed", "swapped", "another model's", "bias twice"


def converted(path, variant):
    """Rewrites the model in a type, or with Q/DQ on the activations and weights of its products."""
    proto = onnx.load(path)
    if variant == "fp8" and proto.opset_import[0].version < 19:
        proto = version_converter.convert_version(proto, 19)
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    model.ir_version = 10
    if variant in FLOATS:
        _retype(model, FLOATS[variant])
    else:
        _quantise(model.graph, *QUANTISED[variant])
    ir.save(model, path)
    return path


def _retype(model, dtype):
    """Only the model's own type changes, so the float32 norms of a 16-bit export stay that."""
    matrices = (it.const_value for it in model.graph.initializers.values())
    own = max(matrices, key=lambda it: it.size).dtype
    if own == dtype:
        return

    def narrowed(tensor):
        most = float(ml_dtypes.finfo(dtype.numpy()).max)
        array = np.clip(tensor.numpy().astype(np.float64), -most, most).astype(dtype.numpy())
        return ir.tensor(array, name=tensor.name)

    for graph in model.graphs():
        for node in list(graph):
            for name, given in list(node.attributes.items()):
                if name == "to" and given.value == own:
                    node.attributes[name] = ir.AttrInt64(name, int(dtype))
                elif given.type == ir.AttributeType.TENSOR and given.value.dtype == own:
                    node.attributes[name] = ir.AttrTensor(name, narrowed(given.value))
            if own in (it.dtype for it in node.outputs) and not _has_type(model, node, dtype):
                _keep_in_float32(node, own, dtype)
        made = (it for node in graph if not node.meta.get("wide") for it in node.outputs)
        for value in *graph.inputs, *graph.initializers.values(), *made:
            if value.const_value is not None and value.const_value.dtype == own:
                value.const_value = narrowed(value.const_value)
            if value.dtype == own:
                value.type = ir.TensorType(dtype)


def _has_type(model, node, dtype):
    schema = onnx.defs.get_schema(node.op_type, model.opset_imports[""])
    allowed = {it for rule in schema.type_constraints for it in rule.allowed_type_strs}
    is_moving = node.op_type in ("Constant", "ConstantOfShape", "If")
    is_typed = node.op_type != "Constant" or "value" in node.attributes
    return is_typed and (is_moving or f"tensor({dtype.name.lower()})" in allowed)


def _keep_in_float32(node, own, dtype):
    """As an exporter does for an operator that lacks the type."""
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in (own, dtype):
            wide = _insert(node, "Cast", [value], to=int(T.FLOAT))
            wide.producer().meta["wide"] = True
            node.replace_input_with(index, wide)
    result, node.meta["wide"] = node.outputs[0], True
    cast = ir.node("Cast", [None], {"to": int(dtype)}, outputs=[ir.val(result.name, dtype)])
    node.append(cast)
    result.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
    result.name, result.type = f"{result.name}/wide", ir.TensorType(T.FLOAT)
    cast.replace_input_with(0, result)


def _quantise(graph, dtype, most):
    def is_matrix(value):
        return value.is_initializer() and len(value.const_value.shape) == 2

    for node in [it for it in graph if it.op_type in ("MatMul", "Gemm")]:
        if not is_matrix(weight := node.inputs[1]):
            continue
        array = weight.const_value.numpy()
        for index, largest in enumerate([6, float(np.abs(array).max())]):
            parameters = np.array(largest / most, array.dtype), np.zeros((), dtype.numpy())
            given = [_stored(graph, it) for it in parameters]
            small = _insert(node, "QuantizeLinear", [node.inputs[index], *given])
            node.replace_input_with(index, _insert(node, "DequantizeLinear", [small, *given]))


def _stored(graph, array):
    value = ir.val(f"added/{len(graph.initializers)}", const_value=ir.tensor(array))
    graph.register_initializer(value)
    return value


def _insert(before, op_type, inputs, **attributes):
    output = ir.val(f"{before.outputs[0].name}/{op_type}/{len(before.graph)}")
    before.prepend(ir.node(op_type, inputs, attributes, outputs=[output], name=output.name))
    return output


def damaged(folder, target, tag, fault):
    """Copies the ranks, with a fault in the block of that tag. False if it can have no such."""
    models = [ir.load(it) for it in sorted(folder.glob("rank?.onnx"))]
    nodes = [_collective(it, tag) for it in models]
    weights = [_last_weight(it) for it in nodes]
    arrays = [it.const_value.numpy().copy() for it in weights]
    if fault == "no sum":
        if not PLUGINS[nodes[0].op_type].sums:
            return False
        for rank, node in enumerate(nodes):
            _remove_sum(node, rank)
    elif fault == "bias twice":
        if not (biases := list(filter(None, map(_bias, nodes)))):
            return False
        for bias in biases:
            _replace(bias, 2 * bias.const_value.numpy().astype(np.float32))
    elif fault == "swapped":
        for weight, own, other in zip(weights[:2], arrays, arrays[1::-1], strict=False):
            _replace(weight, np.resize(other, own.shape))
    else:
        shuffled = np.random.default_rng(0).permutation(arrays[1].ravel()).reshape(arrays[1].shape)
        _replace(weights[1], np.zeros_like(shuffled) if fault == "zeroed" else shuffled)
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    shutil.copy(folder / "layout.json", target)
    for rank, model in enumerate(models):
        ir.save(ir.external_data.load_to_model(model), target / f"rank{rank}.onnx")
    return True


def nodes_before(folder, tag):
    """The names of rank 0's nodes that lead to that collective, and to no other on the way."""
    nodes = [_collective(ir.load(folder / "rank0.onnx"), tag)]
    for node in nodes:
        nodes += [it for it in node.predecessors() if it not in nodes and not communicates(it)]
    return [it.name for it in nodes]


def _collective(model, tag):
    return next(it for it in model.graph if communicates(it) and it.attributes["tag"].value == tag)


def _remove_sum(node, rank):
    if node.op_type == "AllReduce":
        node.op_type, node.domain = "Identity", ""
        node.attributes.clear()
    else:
        # A fused node does other work too, so it stays, in a group of its own.
        fields = {"group": f"tp:ranks={rank}", "world_size": 1, "rank": 0}
        node.attributes.update({it.name: it for it in ir.convenience.convert_attributes(fields)})


def _last_weight(collective):
    """A weight that two blocks share, as a tied head does, is copied for this one."""
    queue = deque((collective, it) for it in range(1 + (collective.op_type == "MatMulAllReduce")))
    while True:
        reader, index = queue.popleft()
        value = reader.inputs[index]
        # A narrower one is a router, or experts' biases that only rank 0 adds.
        if value.is_initializer() and min([0, 0, *value.const_value.shape][-2:]) > 4:
            if len(value.uses()) > 1:
                reader.replace_input_with(
                    index, _stored(reader.graph, value.const_value.numpy().copy())
                )
            return reader.inputs[index]
        if (node := value.producer()) and node.op_type != "Shape":
            inputs = node.inputs[:1] if node.op_type == "Expand" else node.inputs
            queue += ((node, at) for at, it in enumerate(inputs) if it is not None)


def _bias(collective):
    inputs = collective.inputs
    if collective.op_type == "MatMulAllReduce":
        return inputs[2] if collective.attributes.get_int("has_bias") else None
    if (kind := PLUGINS[collective.op_type]).outputs == 2:
        return inputs[-1] if len(inputs) == max(kind.inputs) else None
    for reader in (it for it in collective.outputs[0].consumers() if it.op_type == "Add"):
        for value in reader.inputs:
            if value.is_initializer() and value.const_value.size > 1:
                return value
    return None


def _replace(value, array):
    value.const_value = ir.tensor(array.astype(value.const_value.dtype.numpy()), name=value.name)
