"""Takes copies out of a decoder's attention, since TensorRT 8.6 runs each as a kernel of its own.

Later versions fuse an attention into one kernel, and must get it as it was exported: TensorRT-RTX
1.7 does not fuse one whose heads are grouped as here.
"""

import numpy as np
import onnx_ir as ir

from ..graph.arithmetic import numbers
from ..graph.nodes import attribute, is_op, take_over
from ..graph.shapes import Shapes
from .new_nodes import NewNodes


def remove_copies(model: ir.Model) -> None:
    """Changes a sorted model in place, and leaves the replaced nodes in it unused.

    The new shapes have an extent of -1, so no tensor may be empty. With a cache, none is.
    """
    add, shapes = NewNodes(model.graph), Shapes(model)
    rules = {"MatMul": _product_by_groups, "Shape": _shape_by_groups, "Concat": _rotated_half}
    replacements = {
        node.outputs[0]: new
        for node in list(model.graph)
        if is_op(node, *rules) and (new := rules[node.op_type](node, add, shapes))
    }
    for old, new in replacements.items():
        take_over(old, new)
    model.graph.sort()


def _product_by_groups(node: ir.Node, add: NewNodes, shapes: Shapes) -> ir.Value | None:
    """In grouped-query attention, an export repeats the keys and the values for each query head.
    The same product results if a group's query heads are stacked as rows, over a single copy."""
    left, right = node.inputs
    if left is None or not (found := _before_repeat(right, add, shapes)):
        return None
    right, groups, heads = found
    if len(shape := shapes.of(left) or ()) != 4 or shape[1] != heads:
        return None
    product = add("MatMul", _reshaped(add, left, 0, groups, -1, 0), right)
    return _reshaped(add, product, 0, heads, -1, 0)


def _shape_by_groups(node: ir.Node, add: NewNodes, shapes: Shapes) -> ir.Value | None:
    """Transformers cuts the mask to the length of the repeated keys, which would keep those."""
    if node.attributes or not (found := _before_repeat(node.inputs[0], add, shapes)):
        return None
    single, groups, heads = found
    return add("Mul", add("Shape", single), add.constant([1, heads // groups, 1, 1], np.int64))


def _before_repeat(
    value: ir.Value | None, add: NewNodes, shapes: Shapes
) -> tuple[ir.Value, int, int] | None:
    """The value without Transformers' `repeat_kv`, and its head counts without and with that."""
    if value is None or (node := value.producer()) is None:
        return None
    if is_op(node, "Transpose") and list(attribute(node, "perm", ())) == [0, 1, 3, 2]:
        found = _before_repeat(node.inputs[0], add, shapes)
        return found and (add("Transpose", found[0], perm=[0, 1, 3, 2]), *found[1:])
    if is_op(node, "Mul") and (scale := node.inputs[1]) and shapes.of(scale) in [(), (1,)]:
        found = _before_repeat(node.inputs[0], add, shapes)
        return found and (add("Mul", found[0], scale), *found[1:])
    expanded = _input_of(value, "Reshape")
    unsqueezed = _input_of(expanded, "Expand")
    if not (single := _input_of(unsqueezed, "Unsqueeze")) or len(shapes.of(expanded) or ()) != 5:
        return None
    batch, groups, times, *rest = shapes.of(expanded) or ()
    # Shape inference gives the batch a new symbol after each plugin, so two batches cannot be
    # compared. But Expand can change a batch only if that is 1.
    if (shapes.of(single) or ())[:1] == (1,) != (batch,):
        return None
    for it, heads in (single, [groups]), (unsqueezed, [groups, 1]), (value, [groups * times]):
        if (shapes.of(it) or ())[1:] != (*heads, *rest) or not heads[0].is_Integer:
            return None
    return single, int(groups), int(groups * times)


def _rotated_half(node: ir.Node, add: NewNodes, shapes: Shapes) -> ir.Value | None:
    """A rotary embedding joins a head's negated second half and its first, in four kernels. One
    Slice can swap the halves, and TensorRT fuses the signs into the arithmetic that follows."""
    if len(node.inputs) != 2 or attribute(node, "axis") not in (3, -1):
        return None
    first, second = node.inputs[1], _input_of(node.inputs[0], "Neg")
    if not (whole := _input_of(first, "Slice")) or _input_of(second, "Slice") is not whole:
        return None
    shape, dtype = shapes.of(whole) or (), shapes.type_of(whole)
    if len(shape) != 4 or not shape[3].is_even or not shape[3].is_Integer or dtype is None:
        return None
    half = int(shape[3]) // 2
    if [_columns(it, 2 * half, shapes) for it in (first, second)] != [(0, half), (half, 2 * half)]:
        return None
    # From the second half back to before the first, along axis 3.
    bounds = (add.constant([it], np.int64) for it in (1, -3, 3, -1))
    swapped = add("Slice", _reshaped(add, whole, 0, 0, 0, 2, half), *bounds)
    signs = add.constant(np.repeat([-1, 1], half), dtype.numpy())
    return add("Mul", _reshaped(add, swapped, 0, 0, 0, 2 * half), signs)


def _columns(sliced: ir.Value | None, width: int, shapes: Shapes) -> tuple[int, int] | None:
    """The start and the end of a Slice that takes adjacent columns of the last of four axes."""
    node = sliced and sliced.producer()
    match [numbers(shapes.integers(it)) for it in node.inputs[1:]] if node else []:
        case [[start], [end], [3 | -1], *steps] if steps in ([], [[1]]):
            return slice(start, end).indices(width)[:2]
    return None


def _input_of(value: ir.Value | None, op_type: str) -> ir.Value | None:
    """The first input of the node that makes the value, if that node is of this type."""
    node = value and value.producer()
    return node.inputs[0] if node and is_op(node, op_type) else None


def _reshaped(add: NewNodes, value: ir.Value, *shape: int) -> ir.Value:
    return add("Reshape", value, add.constant(shape, np.int64))
