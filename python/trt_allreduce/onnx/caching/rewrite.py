"""Gives a decoder the inputs and outputs that `tensorrt/_cache_inputs.py` describes.

The layers stay as they are. They get the past and the mask that Transformers would give them for a
batch that is padded on the left. So a sliding window or ALiBi sees the true distances.
"""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ...tensorrt._cache_inputs import NEW, PAST, PICKS, POSITIONS, SLOTS, TOKENS
from ..graph.inputs import declared, inputs_of
from ..graph.nodes import attribute, constant, is_op
from ..graph.plugins import is_ours
from .new_nodes import NewNodes
from .positions import after, take_positions

_MASK, _INT32 = "attention_mask", ir.TensorType(ir.DataType.INT32)


def rewrite_for_cache(model: ir.Model) -> ir.Model:
    """Changes the model in place. Raises ValueError if it is no decoder with a past."""
    graph, add, inputs = model.graph, NewNodes(model.graph), inputs_of(model.graph)
    appends = _appends_in(graph)
    pasts = [it.inputs[0] for it in appends if it.inputs[0]]
    outputs = [it for it in graph.outputs if it.producer() not in appends]
    _check_interface(inputs, pasts, outputs)

    batch = declared(inputs[TOKENS])[0] or "cache.batch"
    tokens, positions, slots, picks = (
        ir.Value(name=name, type=_INT32, shape=ir.Shape([batch, f"cache.{extent}"]))
        for name, extent in [
            (TOKENS, "new"),
            (POSITIONS, "new"),
            (SLOTS, "past"),
            (PICKS, "picked"),
        ]
    )
    outputs = [_picked(add, it, picks) for it in outputs]
    if POSITIONS not in inputs:
        take_positions(appends, pasts, positions, add)
    one, rows = add.constant(1), add("Max", slots, add.constant(0))
    mask = add("Min", add("Concat", rows, add("Max", tokens, one), axis=1), one)
    for name, value in (TOKENS, tokens), (POSITIONS, positions), (_MASK, mask):
        if old := inputs.get(name):
            old.replace_all_uses_with(add("Cast", value, to=old.dtype))

    # The past is gathered head by head, in the order in which attention takes it. That needs no
    # Transpose, with which an engine of TensorRT 8.6 got all but a batch's first sequence wrong.
    @functools.cache
    def indices(heads: int) -> ir.Value:
        spread = add("Reshape", rows, add.constant([0, 1, -1], np.int64))
        own = add.constant(np.arange(heads).reshape(1, -1, 1))
        return add("Add", add("Mul", spread, add.constant(heads)), own)

    new_inputs = [tokens, *[positions] * bool(positions.uses()), slots, picks]
    for index, (append, past) in enumerate(zip(appends, pasts, strict=True)):
        _, heads, _, size = declared(past)
        shape = ir.Shape(["cache.rows", heads, size])
        new_inputs.append(cache := ir.Value(name=f"{PAST}{index}", type=past.type, shape=shape))
        past.replace_all_uses_with(add("Gather", add("Flatten", cache, axis=2), indices(heads)))
        outputs.append(new := add("Transpose", append.inputs[1] or past, perm=[0, 2, 1, 3]))
        # Beside its layer, so that TensorRT can fuse it there.
        graph.insert_after(append, new.producer() or ())
        new.name, new.type = f"{NEW}{index}", past.type
        new.shape = ir.Shape([batch, "cache.new", heads, size])
    graph.inputs[:] = [*new_inputs, *(it for it in graph.inputs if it.is_initializer())]
    graph.outputs[:] = outputs
    # The exporter's shapes of inner tensors may be untrue now.
    for value in {it for node in graph for it in node.outputs} - {*outputs}:
        value.shape = None
    common.RemoveUnusedNodesPass()(model)
    graph.sort()
    return model


def _appends_in(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that join an input of the past and the new tokens' part into an output."""
    return [
        node
        for node in graph
        if is_op(node, "Concat")
        and len(node.inputs) == 2
        and (past := node.inputs[0]) is not None
        and past.is_graph_input()
        and len(declared(past)) == 4
        and attribute(node, "axis") in (2, -2)
        and node.outputs[0].is_graph_output()
    ]


def _check_interface(
    inputs: dict[str, ir.Value], pasts: list[ir.Value], outputs: list[ir.Value]
) -> None:
    def require(condition: object, cause: str) -> None:
        if not condition:
            raise ValueError(
                f"the model cannot use a cache, since {cause}. Export a decoder as Optimum does "
                "for the task text-generation-with-past"
            )

    require(pasts, "it has no input of a past to which a Concat appends the new tokens")
    for name in TOKENS, _MASK:
        require(name in inputs, f"it has no input {name}")
        shape = declared(inputs[name])
        require(len(shape) == 2 and isinstance(shape[1], str), f"its {name} has the shape {shape}")
    for name, value in inputs.items():
        is_known = name in (TOKENS, POSITIONS, _MASK) or value in pasts
        require(is_known, f"a cache cannot supply its input {name}")
    for value in pasts:
        is_fixed = [isinstance(it, int) for it in declared(value)[1:]]
        require(is_fixed == [1, 0, 1], f"its {value.name} has the shape {declared(value)}")
    require(outputs, "it has no output but its keys and values")
    for value in outputs:
        is_by_token = len(shape := declared(value)) == 3 and isinstance(shape[1], str)
        require(is_by_token, f"its output {value.name} does not have a row for each token")


def _picked(add: NewNodes, output: ir.Value, picks: ir.Value) -> ir.Value:
    """The output for just the picked tokens. They are picked ahead of the output head if there is
    one, since for a prompt that is the largest product, and its result the largest tensor."""

    def pick(value: ir.Value) -> ir.Value:
        return add("Gather", add("Flatten", value, axis=2), picks, axis=0)

    shape = ir.Shape([*declared(picks), declared(output)[2] or None])
    if (head := _head_before(output)) and head.inputs[0]:
        head.replace_input_with(0, pick(head.inputs[0]))
    else:
        output, whole = pick(output), output
        output.name, whole.name, output.type = whole.name, output.name, whole.type
    output.shape = shape
    return output


def _head_before(output: ir.Value) -> ir.Node | None:
    """The product from which the output follows token by token, and nothing else follows."""
    varying = after(inputs_of(output.graph).values()) if isinstance(output.graph, ir.Graph) else ()
    value = output
    while (node := value.producer()) and len(value.uses()) + value.is_graph_output() == 1:
        data, *rest = node.inputs or [None]
        if data is None or any(it in varying for it in rest):
            return None
        if is_op(node, "MatMul") or (is_ours(node) and node.op_type == "NormMatMul"):
            return node
        if not _keeps_tokens(node):
            return None
        value = data
    return None


def _keeps_tokens(node: ir.Node) -> bool:
    """For the nodes of a bias, a scale and a soft cap, and those that join the ranks' logits."""
    given: list[Any] = [None if it is None else it.numpy() for it in map(constant, node.inputs[1:])]
    if any(it is None for it in given):
        return False
    if is_op(node, "Cast", "Identity", "Tanh", "Add", "Mul", "Div"):
        return all(np.ndim(it) <= 1 for it in given)
    if is_op(node, "Slice"):
        return len(given) > 2 and np.ravel(given[2]).tolist() in ([-1], [2])
    if is_op(node, "Pad"):
        return len(given) == 1 and not np.reshape(given[0], (2, -1))[:, :-1].any()
    return is_ours(node) and node.op_type == "AllGather" and attribute(node, "axis") in (-1, 2)
