"""Cuts the blocks of a copy of the whole model down to one rank's parts.

Exporters compute shapes in the graph, with the whole model's numbers built in. That arithmetic is
left as it is. A Shape node that reads a split tensor is scaled up to give the whole extent, and the
target of a Reshape or an Expand that makes a split tensor is scaled down.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ..files import weights
from ..graph.nodes import attribute, constant, is_op, take_over
from ..graph.shapes import Shapes
from . import rules
from .editing import Editor
from .placements import Selection, within
from .tracing import Block


class RankPart:
    """One rank's part of a block."""

    def __init__(self, editor: Editor, shapes: Shapes, block: Block, rank: int) -> None:
        self._editor, self._shapes, self._ends = editor, shapes, block.ends
        self._holds = {value: shard[rank] for value, shard in block.holds.items()}
        self._reads = {node: [it[rank] for it in reads] for node, reads in block.reads.items()}

    def cut(self) -> None:
        for value, selection in self._holds.items():
            self._hold(value, selection)
        for node in self._reads:
            self._rewire(node)

    def _hold(self, value: ir.Value, selection: Selection) -> None:
        """Shrinks a value's declared shape, and keeps the Shape nodes that read it right."""
        editor, shape = self._editor, self._shapes.of(value) or ()
        own = editor.values[str(value.name)]
        if own.shape is not None:
            extents = list(own.shape)
            for axis, mask in selection.items():
                extents[axis] = int(mask.sum()) if shape[axis].is_Integer else ir.SymbolicDim(None)
            own.shape = ir.Shape(extents)
        if own.const_value is not None:
            # The only held values with a tensor are inputs, for which that is the default.
            own.const_value = weights.part(own.const_value, selection)
        for reader in value.consumers():
            if is_op(reader, "Transpose") and reader not in self._reads:
                # The block lacks this reader because only Shape nodes read its result.
                order = list(attribute(reader, "perm") or range(len(shape))[::-1])
                moved = {order.index(axis): mask for axis, mask in selection.items()}
                self._hold(reader.outputs[0], moved)
            elif is_op(reader, "Shape"):
                axes = range(len(shape))[attribute(reader, "start") : attribute(reader, "end")]
                if selection.keys() & set(axes):
                    masks = [selection.get(axis, np.ones(1, bool)) for axis in axes]
                    kept, whole = [it.sum() for it in masks], [len(it) for it in masks]
                    editor.append(editor.append(editor.nodes[reader], "Div", kept), "Mul", whole)

    def _rewire(self, node: ir.Node) -> None:
        """Cuts the node's inputs to what it reads, and mends what names a split extent."""
        own, reads = self._editor.nodes[node], self._reads[node]
        for index, (value, want) in enumerate(zip(node.inputs, reads, strict=True)):
            if value is not None:
                cut = within(self._holds.get(value, {}), want)
                own.replace_input_with(index, self._editor.cut(own.inputs[index], cut, own))
        for unread in (it for it in own.outputs if not it.uses() and not it.is_graph_output()):
            unread.shape = None
        for name, number in rules.attributes_for(node, reads, self._shapes).items():
            own.attributes[name] = ir.AttrInt64(name, number)
        if is_op(node, "Reshape", "Expand", "Tile"):
            self._retarget(node, self._holds.get(node.outputs[0], {}), reads[0])
        elif is_op(node, "Gather", "Slice", "Split") and self._cuts_split_axis(node, reads[0]):
            self._recut(node)

    def _cuts_split_axis(self, node: ir.Node, read: Selection) -> bool:
        before, after = (self._shapes.of(it) or () for it in (node.inputs[0], node.outputs[0]))
        if node.op_type == "Split":
            return bool(read) and node.attributes.get_int("axis", 0) % len(before) in read
        is_alike = len(before) == len(after) and node not in self._ends
        return is_alike and any(before[axis] != after[axis] for axis in read)

    def _recut(self, node: ir.Node) -> None:
        """Replaces a Slice, Gather or Split of a split axis, whose indices are the whole model's.

        The input has been cut to what the outputs need, so they are its consecutive ranges.
        """
        editor, own = self._editor, self._editor.nodes[node]
        if node.op_type != "Split":
            return take_over(own.outputs[0], editor.add(own, "Identity", own.inputs[0]))
        shapes = [self._shapes.of(output) or () for output in node.outputs]
        axis = node.attributes.get_int("axis", 0) % len(shapes[0])
        ends = np.cumsum([int(shape[axis]) for shape in shapes])
        sizes = [int(it.sum()) for it in np.split(self._reads[node][0][axis], ends[:-1])]
        for output, size, end in zip(own.outputs, sizes, np.cumsum(sizes), strict=True):
            take_over(output, editor.add(own, "Slice", own.inputs[0], [end - size], [end], [axis]))

    def _retarget(self, node: ir.Node, made: Selection, read: Selection) -> None:
        """Turns each entry of the node's target into entry // over * times + plus.

        That sets a static split extent to the rank's, and scales a dynamic one by the rank's share.
        """
        own, shape = self._editor.nodes[node], self._shapes.of(node.outputs[0]) or ()
        entries = self._shapes.integers(node.inputs[1])
        length = len(shape) if entries is None else entries.size
        over, times, plus = np.ones(length, int), np.ones(length, int), np.zeros(length, int)
        for axis, mask in made.items():
            # Expand's target may be shorter than its output.
            if (at := axis + length - len(shape)) < 0 or (node.op_type == "Tile" and axis in read):
                continue
            if shape[axis].is_Integer:
                times[at], plus[at] = 0, mask.sum()
            elif entries is not None and entries[at] not in (-1, 1):
                over[at], times[at] = len(mask), mask.sum()
        target: Any = own.inputs[1]
        if (stored := constant(target)) is not None:
            target = self._editor.constant(stored.numpy() // over * times + plus)
        else:
            for op_type, operand, neutral in ("Div", over, 1), ("Mul", times, 1), ("Add", plus, 0):
                if (operand != neutral).any():
                    target = self._editor.add(own, op_type, target, operand)
        own.replace_input_with(1, target)
