"""Gives an input for its positions to a decoder that counts them from the length of its past.

Optimum exports Gemma so. With a cache, that length includes padding.
"""

from collections.abc import Callable, Iterable, Set

import numpy as np
import onnx_ir as ir

from ..graph.nodes import attribute, constant, is_op, reads
from .new_nodes import NewNodes

_PRODUCTS = "MatMul", "Einsum", "Attention"


def take_positions(
    appends: list[ir.Node], pasts: list[ir.Value], positions: ir.Value, add: NewNodes
) -> None:
    """Raises ValueError if the positions are counted in a way that it does not know."""
    if not (counted := _counted(appends, pasts)):
        return
    nodes = [it for it in appends[0].graph or () if counted.intersection(it.outputs)]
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
            # The positions have the first new axis, for the batch. An optimiser may merge in more.
            if (axes := _new_axes(node))[:1] == [0]:
                wide, more = add("Cast", positions, to=ir.DataType.INT64), axes[1:]
                wide = add("Unsqueeze", wide, add.constant(more, np.int64)) if more else wide
                copies[node.outputs[0]] = wide
        elif any(it in copies for it in node.inputs):
            inputs = [copies.get(it, it) for it in node.inputs]
            attributes, count = node.attributes.values(), len(node.outputs)
            copy = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=count)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                copies[old], new.name, new.type = new, f"cache/{old.name}", old.type
            copy.name = copy.outputs[0].name
            node.append(copy)
    if _counted(appends, pasts):
        raise ValueError(
            "the model cannot use a cache, since it takes its positions from the length of its "
            "past: export it with the input position_ids"
        )


def _new_axes(unsqueeze: ir.Node) -> list[int]:
    """Of an Unsqueeze of a vector, in order. It is empty if they are not constant."""
    given = constant(unsqueeze.inputs[-1])
    axes = attribute(unsqueeze, "axes", []) if given is None else given.numpy().ravel().tolist()
    return sorted(it % (len(axes) + 1) for it in axes)


def _counted(appends: list[ir.Node], pasts: list[ir.Value]) -> set[ir.Value]:
    """The values that carry positions from a past's length to a new key or value.

    Earlier tokens reach a later layer only through the attention's products. So whatever leads from
    a past to a new key or value by another path is taken for a position.
    """

    def readers(value: ir.Value) -> Iterable[ir.Value]:
        uses = (node for node, _ in value.uses() if not is_op(node, "Shape", *_PRODUCTS))
        return (it for node in uses for it in node.outputs)

    products = {
        node.outputs[0]
        for value in _closure(pasts, readers)
        for node, _ in value.uses()
        if is_op(node, *_PRODUCTS)
    }
    return _before((it.inputs[1] for it in appends), products) & after(pasts, products)


def after(values: Iterable[ir.Value], barred: Set[ir.Value] = frozenset()) -> set[ir.Value]:
    """The values, and all that are computed from them other than through the barred ones."""
    return _closure(
        values, lambda value: {it for node, _ in value.uses() for it in node.outputs} - barred
    )


def _before(
    values: Iterable[ir.Value | None], barred: Set[ir.Value] = frozenset()
) -> set[ir.Value]:
    """The values, and all that they are computed from other than through the barred ones."""
    given = (it for it in values if it is not None)
    return _closure(given, lambda it: {*reads(node)} - barred if (node := it.producer()) else ())


def _closure(
    start: Iterable[ir.Value], neighbours: Callable[[ir.Value], Iterable[ir.Value]]
) -> set[ir.Value]:
    found, waiting = set[ir.Value](), list(start)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += neighbours(value)
    return found
