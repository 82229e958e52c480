"""Puts the collectives into one rank's model, whose blocks have been cut down to its parts.

All ranks get the same nodes around a collective, with other constants. So they fuse the same
patterns, and TensorRT has no cause to order their collectives differently.
"""

from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import plugins
from ..graph.nodes import attribute, is_op, take_over
from .editing import Editor
from .placements import Selection, within
from .plan import Plan
from .tracing import Block


class Collectives:
    def __init__(self, editor: Editor, plan: Plan, rank: int, fields: dict[str, Any]) -> None:
        """`fields` are those of every collective, but for the rank and the tag."""
        self._editor, self._plan, self._rank, self._fields = editor, plan, rank, fields
        self._shapes = plan.products.shapes

    def insert(self) -> None:
        editor, plan, partials = self._editor, self._plan, self._plan.partials
        editor.model.opset_imports[plugins.NAMESPACE] = 1
        sums = {
            node: self._become(editor.append(editor.nodes[node], "AllReduce"), plan.tags[node])
            for node in dict.fromkeys(partials.summed.values())
        }
        for node in (it for it in sums if is_op(it, "Gather")):
            # Messages name a sum by the product before it, and an embedding's has none.
            sums[node].name, editor.nodes[node].name = node.name, sums[node].name
        for node in partials.biased:
            self._move_bias(node, sums[partials.summed[node]])
        for node, index in partials.added_once:
            self._add_once(node, index)
        for node, index, total in partials.residuals:
            self._move_residual(node, index, sums[total])
        for block in plan.blocks:
            for end in block.ends:
                self._make_term(end, block.reads[end][0][self._rank])
            for norm, terms in block.norms.items():
                self._normalise(norm, block.reads[norm][0][self._rank], terms[self._rank])
        for group in plan.gathers:
            self._gather(group)
        # The readers of a group's first products now depend on its last.
        editor.model.graph.sort()

    def _become(self, node: Any, tag: int, **own: Any) -> Any:
        plugins.become(node, node.op_type, rank=self._rank, tag=tag, **self._fields, **own)
        return node

    def _like(self, node: ir.Node, number: Any) -> ir.Value:
        """A constant of the type of the node's result."""
        return self._editor.constant(number, self._shapes.type_of(node.outputs[0]))

    def _move_bias(self, gemm: ir.Node, total: ir.Node) -> None:
        own = self._editor.nodes[gemm]
        bias = own.inputs[2]
        own.resize_inputs(2)
        if (beta := attribute(own, "beta", 1.0)) != 1:
            bias = self._editor.add(own, "Mul", bias, self._like(gemm, beta))
        self._editor.append(total, "Add", bias)

    def _move_residual(self, add: ir.Node, index: int, total: ir.Node) -> None:
        own = self._editor.nodes[add]
        self._editor.append(total, "Add", own.inputs[index])
        own.replace_input_with(0, own.inputs[1 - index])
        own.resize_inputs(1)
        own.op_type = "Identity"

    def _add_once(self, node: ir.Node, index: int) -> None:
        """Every rank but the first gets zeros in place of this input."""
        editor, own = self._editor, self._editor.nodes[node]
        is_first = editor.constant(self._rank == 0, ir.DataType.BOOL)
        addend = editor.add(own, "Where", is_first, own.inputs[index], self._like(node, 0))
        own.replace_input_with(index, addend)

    def _make_term(self, end: ir.Node, read: Selection) -> None:
        """Mends the ends whose results on the ranks' parts would not add up to the whole's."""
        editor, own = self._editor, self._editor.nodes[end]
        if is_op(end, "ReduceMean"):
            # A share such as a third would be rounded in 16 bits, but its two integers are not.
            (mask,) = read.values()
            share = Fraction(int(mask.sum()), len(mask))
            part = editor.append(own, "Div", self._like(end, share.denominator))
            editor.append(part, "Mul", self._like(end, share.numerator))
        elif is_op(end, "Gather"):
            # Tables take the place of arithmetic on the ids, so that negative ids work as before.
            ids, has = own.inputs[1], read[0]
            rows = editor.constant((np.cumsum(has) - 1) * has, ir.DataType.INT32)
            own.replace_input_with(1, editor.add(own, "Gather", rows, ids))
            flags = editor.add(own, "Gather", self._like(end, has[:, None]), ids)
            mask = editor.append(own, "Where", own.outputs[0], self._like(end, 0))
            mask.replace_input_with(1, own.outputs[0])
            mask.replace_input_with(0, editor.add(own, "Cast", flags, to=ir.DataType.BOOL))

    def _normalise(self, norm: ir.Node, held: Selection, terms: Selection) -> None:
        """Replaces an RMSNormalization by its steps, with a sum of the ranks' mean squares."""
        editor, own, wide = self._editor, self._editor.nodes[norm], ir.DataType.FLOAT

        def add(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
            return editor.add(own, op_type, *inputs, **attributes)

        x = add("Cast", own.inputs[0], to=wide)
        part, share = editor.cut(x, within(held, terms), own), next(iter(terms.values())).mean()
        term = add(
            "Mul", add("ReduceMean", add("Mul", part, part), [-1]), editor.constant(share, wide)
        )
        self._become((mean := add("AllReduce", term)).producer(), self._plan.tags[norm])
        root = add("Sqrt", add("Add", mean, editor.constant(attribute(own, "epsilon", 1e-5), wide)))
        normed = add("CastLike", add("Div", x, root), own.inputs[1])
        take_over(own.outputs[0], add("Mul", normed, own.inputs[1]))

    def _gather(self, group: list[Block]) -> None:
        """Joins the products' columns, pads them to one width on all ranks, and gathers them."""
        editor, nodes = self._editor, [self._editor.nodes[block.last] for block in group]
        masks = [[it[max(it)] for it in block.reads[block.last][1]] for block in group]
        owners = np.concatenate(masks, axis=1).argmax(axis=0)
        widths = np.bincount(owners)
        # Where each column of each product lies in the gathered tensor.
        places = np.zeros(len(owners), int)
        for rank, width in enumerate(widths):
            places[owners == rank] = rank * widths.max() + np.arange(width)
        results = [editor.append(node, "Identity") for node in nodes]
        axes, last = len(self._shapes.of(group[0].last.outputs[0]) or ()), results[-1]
        joined, *others = (node.outputs[0] for node in nodes)
        if others:
            joined = editor.add(last, "Concat", joined, *others, axis=axes - 1)
        if missing := widths.max() - widths[self._rank]:
            joined = editor.add(last, "Pad", joined, [0] * (2 * axes - 1) + [missing])
        gathered = editor.add(last, "AllGather", joined)
        self._become(gathered.producer(), self._plan.tags[group[0].last], axis=-1)
        ends = np.cumsum([len(it[0]) for it in masks])
        for result, columns in zip(results, np.split(places, ends[:-1]), strict=True):
            is_all = len(columns) == len(widths) * widths.max()
            own = gathered if is_all else editor.take(gathered, columns, axes - 1, result)
            take_over(result.outputs[0], own)
