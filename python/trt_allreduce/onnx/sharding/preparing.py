"""Brings a model into the form that the search for blocks assumes."""

import onnx_ir as ir
from onnx_ir.passes import common

from ..files import weights
from ..graph import passes, plugins
from ..graph.nodes import describe, is_op, label, quantises
from ..graph.randomness import draws

# Slice takes its bounds as inputs from opset 10, and Pad from 11.
_LEAST_OPSET = 11


def prepare(model: ir.Model) -> None:
    """Leaves one sorted graph with unique names, whose constants are initializers.

    Refuses a model that no split could reproduce.
    """
    if (opset := model.opset_imports.get("", 1)) < _LEAST_OPSET:
        raise ValueError(f"the model's opset is {opset}: export it with {_LEAST_OPSET} or later")
    # Before IR version 4, every initializer had to be an input too.
    if model.ir_version < 4:
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    passes.inline(model, lambda _: True)
    for node in model.graph.all_nodes():
        # The report goes by these names, and the passes below would make up others.
        node.name = label(node)
        if plugins.communicates(node):
            raise ValueError("the model has collectives, so it is a rank of one split already")
    for name in ir.convenience.create_value_mapping(model.graph):
        if name.startswith(prefix := f"{plugins.NAMESPACE}/"):
            raise ValueError(f"rename the tensor {name}: `shard` needs the prefix {prefix} itself")
    for node in (it for outer in model.graph for it in draws(outer, model)):
        remedy = "export it in eval mode" if "Dropout" in node.op_type else "make them an input"
        raise ValueError(f"each rank would draw other random numbers in {describe(node)}: {remedy}")
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    _unshare_weights(model.graph)
    common.NameFixPass()(model)
    weights.map_tensors(model, weights.readable)


def _unshare_weights(graph: ir.Graph) -> None:
    """Gives each product its own copies of the nodes that transpose, cast or quantise its weight.

    Exporters merge those where layers share a weight, but a node can be a part of only one block.
    """
    derived, preparing = set(graph.initializers.values()), []
    for node in graph:
        if is_op(node, "Cast", "Reshape", "Transpose") or quantises(node):
            if len(node.outputs) == 1 and derived.issuperset(filter(None, node.inputs)):
                derived.update(node.outputs)
                preparing.append(node)
    needing = {node for node in graph if is_op(node, "MatMul", "Gemm")}
    for node in reversed(preparing):
        result = node.outputs[0]
        for reader, index in (use for use in result.uses() if use.node in needing):
            if len(result.uses()) == 1:
                needing.add(node)
                continue
            own = ir.val(result.name, type=result.type, shape=result.shape and result.shape.copy())
            fields = node.domain, node.op_type, node.inputs, node.attributes.values()
            node.append(copy := ir.Node(*fields, outputs=[own], name=node.name))
            reader.replace_input_with(index, own)
            needing.add(copy)
