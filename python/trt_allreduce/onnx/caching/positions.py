"""Gives an input for its positions to a decoder that counts them from the length of its past.

Optimum exports Gemma so. With a cache, that length includes padding.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from ..graph.nodes import is_op, reads


def take_positions(
    append: ir.Node, pasts: list[ir.Value], positions: Callable[[], ir.Value]
) -> None:
    """`append` is the first layer's. What that layer appends depends on no earlier token, so only
    by way of the positions can it depend on the past."""
    if not (counted := _before(append.inputs[1:]) & after(pasts)):
        return
    nodes = [it for it in append.graph or () if counted.intersection(it.outputs)]
    # Transformers makes `arange(past, past + new)[None]`, which its mask may share. So the nodes
    # from there to the rotary tables are copied, and the copies read the positions.
    tables = [it for it in nodes if is_op(it, "Cos", "Sin")]
    angles, copies = _before(it.inputs[0] for it in tables), dict[ir.Value | None, ir.Value]()
    for node in nodes:
        source = first.producer() if (first := node.inputs[0]) else None
        if node in tables and node.inputs[0] in copies:
            node.replace_input_with(0, copies[node.inputs[0]])
        elif node.outputs[0] not in angles:
            continue
        elif is_op(node, "Unsqueeze") and is_op(source, "Range"):
            copies[node.outputs[0]] = positions()
        elif any(it in copies for it in node.inputs):
            inputs = [copies.get(it, it) for it in node.inputs]
            attributes, count = node.attributes.values(), len(node.outputs)
            copy = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=count)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                copies[old], new.name, new.type = new, f"cache/{old.name}", old.type
            copy.name = copy.outputs[0].name
            node.append(copy)
    if _before(append.inputs[1:]) & after(pasts):
        raise ValueError(
            "the model cannot use a cache, since it takes its positions from the length of its "
            "past: export it with the input position_ids"
        )


def after(values: Iterable[ir.Value]) -> set[ir.Value]:
    """The values, and all that are computed from them."""
    return _closure(values, lambda value: (it for node, _ in value.uses() for it in node.outputs))


def _before(values: Iterable[ir.Value | None]) -> set[ir.Value]:
    """The values, and all that they are computed from."""
    given = (it for it in values if it is not None)
    return _closure(given, lambda value: reads(node) if (node := value.producer()) else ())


def _closure(
    start: Iterable[ir.Value], neighbours: Callable[[ir.Value], Iterable[ir.Value]]
) -> set[ir.Value]:
    found, waiting = set[ir.Value](), list(start)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += neighbours(value)
    return found
