"""The type of every value, and its shape in symbols.

ONNX's inference does most operators. It does not follow the arithmetic with which exporters compute
the targets of Reshape and Expand, and those are where a split axis moves.
"""

import functools
import math
import operator
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from ..files import protos, weights
from .arithmetic import Extent, Integers, Symbols, evaluate, integers, numbers
from .inputs import declared
from .nodes import attribute, blocks_of, constant, describe, is_op, nested, quantises, reads
from .plugins import communicates, resizes

Shape = tuple[Extent, ...]
_INTEGER_TYPES = ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL
_BROADCASTING = ("Add", "And", "Div", "Mul", "Or", "Sub", "Where")
_ONE = sympy.Integer(1)
_name_of = functools.lru_cache(maxsize=1024)(sympy.srepr)
# A tensor up to this size may be a shape or a list of axes, whose values inference needs.
_SMALL_ELEMENTS = 64


class Shapes:
    """Of a sorted model. Declared shapes count only for inputs, and where inference finds none."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.opset = model, model.opset_imports.get("", 1)
        self._symbols = Symbols()
        self._shapes: dict[ir.Value, Shape | None] = {}
        self._types: dict[ir.Value, ir.DataType | None] = {}
        self._integers: dict[ir.Value, Integers] = {}
        # The symbols that have turned out to be numbers.
        self._solved: dict[Extent, Extent] = {}
        # An extent that results from broadcasting several dynamic ones is mapped to those.
        self._operands: dict[Extent, frozenset[Extent]] = {}
        # The extent of table[:length], as in position embeddings, is mapped to that length.
        self._lengths: dict[Extent, Extent] = {}
        for graph in model.graphs():
            for value in (*graph.inputs, *graph.initializers.values()):
                self._declare(value)
        for node in model.graph:
            # A subgraph may never run, so nothing but its own types and shapes is taken from it.
            for inner in *nested(node), node:
                self._infer(inner)
            try:
                self._refine(node)
            except IndexError as error:
                raise ValueError(f"an axis or an index of {describe(node)} is too large") from error

    def of(self, value: ir.Value | None) -> Shape | None:
        shape = None if value is None else self._shapes.get(value)
        return shape and tuple(it if it.is_Integer else it.xreplace(self._solved) for it in shape)

    def type_of(self, value: ir.Value | None) -> ir.DataType | None:
        return None if value is None else self._types.get(value)

    def integers(self, value: ir.Value | None) -> Integers | None:
        return None if value is None else self._integers.get(value)

    def given(self, node: ir.Node, name: str, index: int, default: Any = None) -> Any:
        """A list of numbers that is an attribute in old opsets and an input in new ones.

        The default stands for one that is absent, and None for one that is not constant.
        """
        if name in node.attributes:
            return list(node.attributes[name].value)
        value = node.inputs[index] if index < len(node.inputs) else None
        return default if value is None else numbers(self.integers(value))

    def may_stretch(self, value: ir.Value, other: ir.Value) -> bool:
        """Whether broadcasting the value with the other might change its shape."""
        own, others = self.of(value), self.of(other)
        return own is None or others is None or self._broadcast_shapes(own, others) != own

    def _broadcast_shapes(self, first: Shape, second: Shape) -> Shape:
        pairs = zip_longest(reversed(first), reversed(second), fillvalue=_ONE)
        return tuple(self._broadcast(*pair) for pair in pairs)[::-1]

    def _declare(self, value: ir.Value) -> None:
        if (tensor := constant(value)) is None:
            self._set(value, value.dtype, None if value.shape is None else declared(value))
        else:
            self._set(value, tensor.dtype, tensor.shape.numpy())
            if self._may_follow(value):
                self._integers[value] = integers(tensor.numpy())

    def _set(self, value: ir.Value, element_type: ir.DataType | None, shape: Any) -> None:
        """An extent may also be a number, or a name. The empty name stands for an unknown one."""
        self._types[value] = element_type
        self._shapes[value] = None if shape is None else tuple(
            self._symbols.named(it or (value, axis)) if isinstance(it, str) else sympy.S(it)
            for axis, it in enumerate(shape)
        )  # fmt: skip

    def _may_follow(self, value: ir.Value) -> bool:
        """Whether it is a few integers, which may be the target of a Reshape, for example."""
        shape = self._shapes[value]
        if shape is None or len(shape) > 1 or self._types[value] not in _INTEGER_TYPES:
            return False
        return all(it.is_Integer and it <= _SMALL_ELEMENTS for it in shape)

    def _infer(self, node: ir.Node) -> None:
        if is_op(node, "Constant"):
            return self._declare(node.outputs[0])
        least = 0 if node.domain else protos.least_inputs(node.op_type, self.opset)
        if quantises(node):
            least = 1 if "Dynamic" in node.op_type else 2
        # Only these two have optional inputs before ones that are required.
        if not is_op(node, "Loop", "Scan") and None in (*node.inputs, None)[:least]:
            raise ValueError(f"the model is malformed: {describe(node)} lacks an input")
        found = self._of_collective(node) if communicates(node) else self._by_onnx(node)
        if not found and quantises(node):
            found = self._of_quantiser(node)
        for output in node.outputs:
            element_type, shape = found.get(output.name or "", (None, None))
            if shape is None and output.shape is not None:
                # Exporters give the same name to extents that differ, so only the numbers are kept.
                shape = [it if isinstance(it, int) else "" for it in declared(output)]
            self._set(output, element_type or output.dtype or self._evident_type(node), shape)

    def _evident_type(self, node: ir.Node) -> ir.DataType | None:
        """ONNX infers nothing from the output of a custom operator, but these nodes show a type."""
        if is_op(node, "Cast"):
            return ir.DataType(attribute(node, "to", 0))
        if is_op(node, "Identity", "Add", "Sub", "Mul", "Div"):
            return next(filter(None, map(self.type_of, node.inputs)), None)
        return None

    def _of_collective(self, node: ir.Node) -> dict[str, protos.TensorType]:
        """ONNX has no schema for a collective. Its outputs are like its first input."""
        source = next(iter(node.inputs), None)
        shape = self.of(source)
        if shape and node.op_type == "MatMulAllReduce":
            shape = *shape[:-1], (self.of(node.inputs[1]) or [""])[0]
        elif shape and resizes(node):
            axis = attribute(node, "axis", 0) % len(shape)
            shape = *shape[:axis], "", *shape[axis + 1 :]
        types = [self.type_of(source)] * len(node.outputs)
        if "out_scale" in node.attributes:
            types[0] = ir.DataType.FLOAT8E4M3FN
        return {str(it.name): (kind, shape) for it, kind in zip(node.outputs, types, strict=True)}

    def _of_quantiser(self, node: ir.Node) -> dict[str, protos.TensorType]:
        """ONNX has no schema for ModelOpt's, and refuses types that are newer than the opset."""
        shape: Any = self.of(node.inputs[0])
        kind = ir.DataType.FLOAT4E2M1 if "4" in node.op_type else ir.DataType.FLOAT8E4M3FN
        if "Dequantize" in node.op_type:
            kind = ir.DataType(attribute(node, "output_dtype") or self.type_of(node.inputs[1]) or 0)
        found = [(kind, shape)]
        axis, size = blocks_of(node)
        if shape and size:
            axis %= len(shape)
            blocks = -(-shape[axis] // size) if shape[axis].is_Integer else ""
            found.append((ir.DataType.FLOAT8E4M3FN, (*shape[:axis], blocks, *shape[axis + 1 :])))
        return {str(it.name): own for it, own in zip(node.outputs, found, strict=False)}

    def _by_onnx(self, node: ir.Node) -> dict[str, protos.TensorType]:
        types: dict[str, protos.TensorType] = {}
        arrays: dict[str, Any] = {}
        passed: dict[int | str, Extent] = {}
        for value in (it for it in reads(node) if it.graph is node.graph or it in node.inputs):
            shape, element_type, name = self.of(value), self.type_of(value), str(value.name)
            # ONNX knows a dynamic extent only by a name, which is alike for equal ones.
            extents: Any = shape and [int(it) if it.is_Integer else _name_of(it) for it in shape]
            types[name] = element_type, extents
            passed |= zip(extents or (), shape or (), strict=True)
            if element_type and (known := numbers(self.integers(value))) is not None:
                arrays[name] = np.array(known, element_type.numpy()).reshape(extents)
        return {
            name: (kind, own and [it if isinstance(it, int) else passed.get(it, "") for it in own])
            for name, (kind, own) in protos.infer(node, self._model, types, arrays).items()
        }

    def _refine(self, node: ir.Node) -> None:
        """Adds what ONNX's inference misses."""
        if not node.outputs or node.domain or not node.inputs:
            return
        if (shape := self._by_own_rule(node)) is not None:
            self._shapes[node.outputs[0]] = shape
        if node.op_type == "Split":
            self._split(node)
        self._solve(node)
        if self._may_follow(output := node.outputs[0]):
            self._integers[output] = self._follow(node, output)

    def _by_own_rule(self, node: ir.Node) -> Shape | None:
        source, target = self.of(node.inputs[0]), self.integers(node.inputs[-1])
        if node.op_type == "Slice" and source is not None:
            return self._sliced(node, source)
        if node.op_type == "Flatten" and source is not None:
            cut = node.attributes.get_int("axis", 1)
            return math.prod(source[:cut], start=_ONE), math.prod(source[cut:], start=_ONE)
        if node.op_type in _BROADCASTING:
            shapes = [it for it in map(self.of, node.inputs) if it is not None]
            is_known = len(shapes) == len(node.inputs)
            return functools.reduce(self._broadcast_shapes, shapes) if is_known else None
        if node.op_type == "Concat":
            return self._joined(node)
        if node.op_type == "Tile" and source and target is not None and target.size == len(source):
            is_known = all(it.is_nonnegative for it in target.flat)
            return tuple(map(operator.mul, source, target.flat)) if is_known else None
        if node.op_type == "Range":
            start, end, step = (self.integers(value) for value in node.inputs)
            if end is None or (numbers(start), numbers(step)) != ([0], [1]):
                return None
            return (end.item(),) if end.item().is_nonnegative else None
        if target is None or node.op_type not in ("Reshape", "Expand", "ConstantOfShape"):
            return None
        # An extent of unknown sign may turn out to be Reshape's -1.
        entries, unknown = list(target.flat), self._symbols.named
        extents = [it if it.is_nonnegative else unknown(node, at) for at, it in enumerate(entries)]
        if node.op_type == "ConstantOfShape":
            return tuple(extents)
        if source is None:
            copies = node.op_type == "Expand" or 0 in extents
            return None if copies else tuple(extents)
        if node.op_type == "Expand":
            return self._broadcast_shapes(source, tuple(extents))
        if not node.attributes.get_int("allowzero"):
            if 0 in extents[len(source) :]:
                raise ValueError(
                    f"a zero in the target of the Reshape to {node.outputs[0].name} copies an axis "
                    "that its input lacks"
                )
            extents = [source[axis] if it == 0 else it for axis, it in enumerate(extents)]
        if -1 in entries:
            axis = entries.index(-1)
            rest = math.prod(source, start=_ONE) / math.prod(extents[:axis] + extents[axis + 1 :])
            extents[axis] = rest if rest.is_integer else extents[axis]
        return tuple(extents)

    def _joined(self, node: ir.Node) -> Shape | None:
        result, shapes = self.of(node.outputs[0]), [self.of(it) or () for it in node.inputs]
        if not result or any(len(shape) != len(result) for shape in shapes):
            return None
        axis = (node.attributes.get_int("axis") or 0) % len(result)
        add = functools.partial(self._symbols.apply, "Add")
        total = functools.reduce(add, (shape[axis] for shape in shapes))
        return *result[:axis], total, *result[axis + 1 :]

    def _split(self, node: ir.Node) -> None:
        """Sizes that the graph computes, as where two streams part after their joint attention."""
        source, sizes = self.of(node.inputs[0]), self.integers((*node.inputs, None)[1])
        if source and sizes is not None and all(it.is_nonnegative for it in sizes.flat):
            axis = node.attributes.get_int("axis", 0) % len(source)
            for output, size in zip(node.outputs, sizes.flat, strict=False):
                self._shapes[output] = *source[:axis], size, *source[axis + 1 :]

    def _sliced(self, node: ir.Node, source: Shape) -> Shape | None:
        starts, ends = (self.given(node, *it) for it in [("starts", 1), ("ends", 2)])
        count = (self.of(node.inputs[1]) or [0])[0] if starts is None else len(starts)
        axes = self.given(node, "axes", 3, range(count) if sympy.S(count).is_Integer else None)
        if not axes:
            return None
        steps, extents = self.given(node, "steps", 4, [1] * len(axes)), list(source)
        is_prefix = (starts, ends, steps) == ([0], None, [1])
        for index, axis in enumerate(axes):
            if starts and ends and steps and source[axis].is_Integer:
                kept = range(source[axis])[starts[index] : ends[index] : steps[index]]
                extents[axis] = sympy.Integer(len(kept))
            else:
                extents[axis] = self._symbols.named(node, axis)
                bounds = self.integers(node.inputs[2]) if is_prefix else None
                if bounds is not None and source[axis].is_positive:
                    self._lengths[extents[axis]] = bounds.item()
        return tuple(extents)

    def _broadcast(self, first: Extent, second: Extent) -> Extent:
        for one, other in (first, second), (second, first):
            # table[:n] has at most n rows, so broadcasting it with an extent of n gives n.
            is_prefix = self._lengths.get(other) == one
            if is_prefix or other in (1, one) or (one.is_Integer and one != 1):
                return one
        operands = frozenset().union(*(self._operands.get(it, [it]) for it in (first, second)))
        result = self._symbols.named("broadcast", operands)
        self._operands[result] = operands
        return result

    def _solve(self, node: ir.Node) -> None:
        """A model that runs has equal extents where an operator needs them.

        That reveals the extent of a Reshape's -1, even if its other extents come from a tensor
        whose relation to its input is unknown.
        """
        shapes = [self.of(value) for value in node.inputs]
        pairs = []
        if node.op_type == "MatMul" and shapes[0] and shapes[1]:
            pairs = [(shapes[0][-1], shapes[1][-min(2, len(shapes[1]))])]
        elif node.op_type == "Concat" and (joined := self.of(node.outputs[0])):
            axis = (node.attributes.get_int("axis") or 0) % len(joined)
            for shape in filter(None, shapes):
                aligned = enumerate(zip(shape, joined, strict=False))
                pairs += [pair for at, pair in aligned if at != axis]
        self._solved |= {one: other for one, other in pairs if one.is_Symbol and other.is_Integer}

    def _follow(self, node: ir.Node, output: ir.Value) -> Integers:
        shape = [int(it) for it in self._shapes[output] or ()]
        inputs = [self.integers(value) for value in node.inputs if value is not None]
        found: Any = None
        if node.op_type == "Shape" and (source := self.of(node.inputs[0])) is not None:
            found = source[node.attributes.get_int("start") : node.attributes.get_int("end")]
        elif node.op_type == "ConstantOfShape":
            if (filler := attribute(node, "value")) is not None:
                found = integers(np.full(shape, weights.readable(filler).numpy().item()))
        elif None not in node.inputs and all(it is not None for it in inputs):
            found = evaluate(node, inputs, self._symbols)
        if found is None:
            found = [
                self._symbols.named(output, "value", at, may_be_negative=True)
                for at in range(math.prod(shape))
            ]
        return np.array(found, object).reshape(shape)
