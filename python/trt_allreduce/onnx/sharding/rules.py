"""One rule for each kind of operator: which part of each input gives a part of its output.

A rule is right if the node, run on those parts, gives exactly that part. Where it cannot show that,
it raises `Unsupported`, and the block stays whole. So does one whose operator has no rule.
"""

from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.arithmetic import numbers
from ..graph.nodes import Unsupported, describe, is_op, operator_of, quantises, require
from ..graph.shapes import Shapes
from . import attention, quantisation, reshape
from .operation import RULES, Operation, known_shape, rule
from .placements import Selection, same
from .stops import NEEDS_ALL, NO_RULE, require_aligned


@rule("""Abs Cast CastLike Ceil Celu Clip Cos Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin
    Softplus Softsign Sqrt Swish Tanh""")  # fmt: skip
def _unary(op: Operation) -> list[Selection]:
    return [op.want]


@rule("""Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Or Pow PRelu Sub
    Sum Where Xor""")  # fmt: skip
def _elementwise(op: Operation) -> list[Selection]:
    return [op.broadcast(index) for index in range(len(op.node.inputs))]


@rule("Expand Tile")
def _expand(op: Operation) -> list[Selection]:
    """A rank needs only one copy of a key-value head, however many of its queries share it."""
    return [op.broadcast(0)]


@rule("MatMul")
def _matmul(op: Operation) -> list[Selection]:
    require(min(len(op.shape(0)), len(op.shape(1))) >= 2, "one of its inputs is a vector")
    rows, columns = len(op.result) - 2, len(op.result) - 1
    return [
        op.broadcast(index, {axis: mask for axis, mask in op.want.items() if axis != other})
        for index, other in enumerate([columns, rows])
    ]


@rule("Gemm")
def _gemm(op: Operation) -> list[Selection]:
    swapped = [bool(op.node.attributes.get_int(name)) for name in ("transA", "transB")]
    factors = [{axis ^ swapped[axis]: op.want[axis]} if axis in op.want else {} for axis in (0, 1)]
    return factors + [op.broadcast(2) for _ in op.node.inputs[2:]]


@rule("Transpose")
def _transpose(op: Operation) -> list[Selection]:
    order = op.node.attributes.get_ints("perm") or range(len(op.result))[::-1]
    return [{order[axis]: mask for axis, mask in op.want.items()}]


@rule("Reshape Flatten")
def _reshape(op: Operation) -> list[Selection]:
    selection = reshape.source_of(op.want, op.shape(0), op.result)
    if op.node.op_type == "Flatten":
        # Flatten's axis may equal the number of axes, which `op.axis` would wrap round to 0.
        cut = len(op.shape(0)[: op.node.attributes.get_int("axis", 1)])
        require({int(axis >= cut) for axis in selection} == op.want.keys(), "it moves the split")
        return [selection]
    target = op.shapes.integers(op.node.inputs[-1])
    require(target is not None, "its target cannot be inferred")
    for axis, entry in enumerate(() if target is None else target.flat):
        # A zero in the target copies the input's extent, which a split may have shrunk. That does
        # no harm on a static split axis, because `RankModel` writes a new number there.
        if axis in op.want:
            is_known = entry == -1 or (entry.is_nonnegative and entry != 0)
            require(op.result[axis].is_Integer or is_known, "its target cannot be inferred")
        elif axis in selection:
            is_not_zero = entry != 0 and entry.is_negative is not None
            require(is_not_zero, "its target may copy a split extent")
    return [selection]


@rule("Squeeze")
def _squeeze(op: Operation) -> list[Selection]:
    # With no axes it drops every extent of 1, and a rank's part of a split axis may be that short.
    dropped = op.axes(1, op.shape(0))
    require(dropped, "it has no axes")
    kept = [axis for axis in range(len(op.shape(0))) if axis not in dropped]
    return [{kept[axis]: mask for axis, mask in op.want.items()}]


@rule("Unsqueeze")
def _unsqueeze(op: Operation) -> list[Selection]:
    added = op.axes(1, op.result)
    return [{axis - sum(it < axis for it in added): mask for axis, mask in op.want.items()}]


@rule("Concat")
def _concat(op: Operation) -> list[Selection]:
    if (axis := op.axis(0, op.result)) not in op.want:
        return [op.want] * len(op.node.inputs)
    extents = [op.shape(index)[axis] for index in range(len(op.node.inputs))]
    require(all(it.is_Integer for it in extents), "it joins the axis that would be split")
    masks = np.split(op.want[axis], np.cumsum([int(it) for it in extents])[:-1])
    others = {at: mask for at, mask in op.want.items() if at != axis}
    return [others if mask.all() else others | {axis: mask} for mask in masks]


@rule("Slice")
def _slice(op: Operation) -> list[Selection]:
    source, given = op.shape(0), op.shapes.given
    starts, ends = given(op.node, "starts", 1), given(op.node, "ends", 2)
    axes = op.axes(3, source, starts and range(len(starts)))
    if not op.want.keys() & set(axes):
        return [op.want]
    axis, steps = axes[0], given(op.node, "steps", 4, [1])
    is_plain = len(axes) == 1 and starts and ends and steps and steps[0] > 0
    require(is_plain and source[axis].is_Integer, "it slices the split axis in a way that varies")
    mask = np.zeros(int(source[axis]), bool)
    mask[starts[0] : ends[0] : steps[0]] = op.want[axis]
    return [op.want | {axis: mask}]


@rule("Pad")
def _pad(op: Operation) -> list[Selection]:
    pads: Any = op.shapes.integers(op.node.inputs[1])
    axes = op.axes(3, op.result, range(len(op.result)))
    require(pads is not None and pads.size == 2 * len(axes), "its pads cannot be inferred")
    pairs = zip(axes, np.reshape(pads, (2, -1)).T, strict=True)
    op.keep_apart([axis for axis, pair in pairs if any(pair)], "pads")
    return [op.want]


@rule("Gather")
def _gather(op: Operation) -> list[Selection]:
    at, added = op.axis(0, op.shape(0)), len(op.shape(1))
    indices, extent = numbers(op.shapes.integers(op.node.inputs[1])), op.shape(0)[at]
    if at in op.want and added == 1 and indices and len(indices) == 1 and extent.is_Integer:
        return [op.want | {at: np.arange(int(extent)) == indices[0] % int(extent)}]
    op.keep_apart(range(at, at + added), "gathers along")
    return [{axis if axis < at else axis - added + 1: mask for axis, mask in op.want.items()}]


@rule("GatherND")
def _gather_nd(op: Operation) -> list[Selection]:
    """As for the experts that a router has chosen: each rank gathers its part of each."""
    require(not op.node.attributes.get_int("batch_dims"), "it gathers in batches")
    added = len(op.shape(1)) - 1
    op.keep_apart(range(added), "gathers along")
    shift = len(op.shape(0)) - len(op.result)
    return [{axis + shift: mask for axis, mask in op.want.items()}]


@rule("ScatterND")
def _scatter_nd(op: Operation) -> list[Selection]:
    """PyTorch writes an assignment to a slice so, with the sliced axis moved to the front."""
    indexed = op.shape(1)[-1]
    require(indexed.is_Integer, "the number of axes that it indexes is dynamic")
    op.keep_apart(range(indexed), "scatters along")
    shift = len(op.shape(2)) - len(op.result)
    return [op.want, {}, {axis + shift: mask for axis, mask in op.want.items()}]


@rule("TensorScatter")
def _tensor_scatter(op: Operation) -> list[Selection]:
    op.keep_apart([0, op.axis(-2, op.result)], "scatters along")
    return [op.want, op.want]


@rule("Softmax LogSoftmax")
def _softmax(op: Operation) -> list[Selection]:
    # Before opset 13 it normalised over its axis and all later ones together.
    is_old = op.shapes.opset < 13
    axis = op.axis(1 if is_old else -1, op.result)
    op.keep_apart(range(axis, len(op.result) if is_old else axis + 1), "normalises over")
    return [op.want]


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _norm(op: Operation) -> list[Selection]:
    axes = range(op.axis(-1, op.result), len(op.result))
    # The tracer gives an RMSNormalization of the last axis a sum of the ranks' mean squares.
    if op.node.op_type != "RMSNormalization" or len(axes) > 1 or not op.result[-1].is_Integer:
        op.keep_apart(axes, "normalises over")
    return _elementwise(op)


def reduced_axes(node: ir.Node, shapes: Shapes) -> list[int]:
    op = Operation(node, {}, shapes)
    axes = op.axes(1, op.shape(0), range(0))
    is_all = not axes and not node.attributes.get_int("noop_with_empty_axes")
    return [*range(len(op.shape(0)))] if is_all else axes


@rule("ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum")
def _reduce(op: Operation) -> list[Selection]:
    reduced, keeps = reduced_axes(op.node, op.shapes), op.node.attributes.get_int("keepdims", 1)
    kept = [axis for axis in range(len(op.shape(0))) if keeps or axis not in reduced]
    return [{kept[axis]: mask for axis, mask in op.want.items()}]


def inputs_for(node: ir.Node, wants: list[Any], shapes: Shapes) -> list[Selection]:
    """The part of each input that gives these parts of the outputs. None is an unread output."""
    if is_op(node, "Split"):
        found = [_split(node, wants, shapes)]
    else:
        require(operator_of(node) in RULES, NO_RULE)
        require(wants[0], "it has several outputs")
        try:
            found = RULES[operator_of(node)](Operation(node, wants[0], shapes))
        except (IndexError, ValueError) as error:
            # The rules rely on what ONNX demands of each operator's shapes and attributes.
            raise ValueError(f"the shapes and attributes of {describe(node)} do not fit") from error
        further = zip(wants[1:], outputs_beside(node, wants, shapes)[1:], strict=False)
        fit = all(want is None or (it is not None and same(it, want)) for want, it in further)
        require_aligned(fit, "its outputs would be split differently")
    for value, want in ((value, it) for value, it in zip(node.inputs, found, strict=False) if it):
        shape = known_shape(value, shapes)
        fits = max(want) < len(shape) and all(
            not shape[at].is_Integer or shape[at] == len(it) for at, it in want.items()
        )
        require(fits, "the shapes of its inputs and its result do not fit")
        require_aligned(
            all(it.any() for it in want.values()), "a rank would read nothing of an input"
        )
    return (found + [{}] * len(node.inputs))[: len(node.inputs)]


def outputs_beside(node: ir.Node, wants: list[Any], shapes: Shapes) -> list[Selection | None]:
    """The part of each output that comes with the wanted parts of some. None if no rule says."""
    found: list[Selection | None] = []
    op = Operation(node, next(filter(None, wants), {}), shapes)
    if is_op(node, "Split") and op.want and op.axis(0, op.shape(0)) not in op.want:
        found += [op.want] * len(node.outputs)
    elif is_op(node, "Attention") and wants[0]:
        found += attention.outputs(op)
    elif quantises(node) and wants[0] and len(node.outputs) == 2:
        found += [op.want, quantisation.scales(op, known_shape(node.outputs[1], shapes))]
    return found + [None] * (len(node.outputs) - len(found))


def output_for(node: ir.Node, index: int, have: Selection, shapes: Shapes) -> Selection:
    """The part of the first output that this part of an input gives.

    The rules only go backwards, so this guesses where the split axis goes and checks that by them.
    """
    require(operator_of(node) in RULES or is_op(node, "Split"), NO_RULE)
    source, result = (known_shape(it, shapes) for it in (node.inputs[index], node.outputs[0]))
    if is_op(node, "Reshape", "Flatten"):
        guesses = [reshape.source_of(have, result, source)]
    else:
        axis, mask = min(have.items())
        guesses = [{at: mask} for at, extent in enumerate(result) if extent == source[axis]]
    for guess in filter(None, guesses):
        with suppress(Unsupported):
            if same(inputs_for(node, [guess], shapes)[index], have):
                return guess
    raise Unsupported(NEEDS_ALL)


def attributes_for(node: ir.Node, reads: list[Selection], shapes: Shapes) -> dict[str, int]:
    """The attributes that count something on a split axis, for a rank that reads these parts."""
    op = Operation(node, reads[0], shapes)
    if quantises(node):
        return quantisation.attributes(op)
    return attention.attributes(op, reads) if is_op(node, "Attention", "RotaryEmbedding") else {}


def _split(node: ir.Node, wants: list[Selection | None], shapes: Shapes) -> Selection:
    """The rule for Split, as behind a fused QKV product. Each output has its own selection."""
    op = Operation(node, {}, shapes)
    axis, read = op.axis(0, op.shape(0)), [it for it in wants if it is not None]
    others = [{at: mask.tobytes() for at, mask in it.items() if at != axis} for it in read]
    require(all(it == others[0] for it in others), "its outputs would be split differently")
    if not any(axis in it for it in read):
        return read[0]
    extents = [(shapes.of(output) or op.shape(0))[axis] for output in node.outputs]
    are_fixed = all(it.is_Integer for it in extents)
    require(are_fixed and sum(extents) == op.shape(0)[axis], "its sizes vary")
    masks = [
        np.zeros(int(extent), bool) if want is None else want.get(axis, np.ones(int(extent), bool))
        for want, extent in zip_longest(wants, extents)
    ]
    return read[0] | {axis: np.concatenate(masks)}
