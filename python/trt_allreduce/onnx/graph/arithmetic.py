"""Follows the integers that a graph computes from its tensors' shapes.

An extent is a number, or a number times symbols. Whatever is not such a product, such as a sum of
two dynamic extents, gets a symbol of its own. So extents count as equal only if they are the same.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

Extent = Any  # a SymPy expression
# A scalar or a vector of extents, as a NumPy array of objects.
Integers = Any


class Symbols:
    def __init__(self) -> None:
        self._known: dict[Hashable, Extent] = {}
        # What each symbol for a sum stands for, so that the order of its terms does not matter.
        self._sums: dict[Extent, Extent] = {}

    def named(self, *key: Hashable, may_be_negative: bool = False) -> Extent:
        """The same key always gives the same symbol."""
        if key not in self._known:
            sign = {} if may_be_negative else {"nonnegative": True}
            self._known[key] = sympy.Dummy(integer=True, **sign)
        return self._known[key]

    def apply(self, op_type: str, first: Extent, second: Extent) -> Extent:
        if op_type == "Mul":
            return first * second
        if first.is_Integer and second.is_Integer:
            return sympy.Integer(_ON_NUMBERS[op_type](int(first), int(second)))
        if op_type == "Add" and 0 in (first, second):
            return first + second
        if op_type == "Div" and (first / second).is_integer:
            return first / second
        if op_type == "Equal" and (first - second).is_zero is not None:
            return sympy.Integer(int((first - second).is_zero))
        is_natural = first.is_nonnegative and second.is_nonnegative and op_type != "Sub"
        if op_type == "Add" and is_natural:
            total = (first + second).xreplace(self._sums)
            self._sums[symbol := self.named(op_type, total)] = total
            return symbol
        return self.named(op_type, first, second, may_be_negative=not is_natural)


_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Div": lambda a, b: int(sympy.Rational(a, b)) if b else 0,
    "Mod": lambda a, b: a % b if b else 0,
    "Equal": lambda a, b: int(a == b),
}


def integers(values: Any) -> Integers:
    return np.vectorize(lambda it: sympy.Integer(int(it)), otypes=[object])(values)


def numbers(values: Integers | None) -> list[int] | None:
    """None unless every one is known."""
    if values is None or not all(it.is_Integer for it in values.flat):
        return None
    return [int(it) for it in values.flat]


def evaluate(node: ir.Node, inputs: list[Integers], symbols: Symbols) -> Any:
    """The node's first output, in any shape, or None if it is not followed."""
    op_type, first = node.op_type, inputs[0]
    if op_type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"):
        return first
    if op_type == "Cast":
        # Extents fit in 32 bits. A cast to bool is not followed, since it changes the values.
        keeps_values = node.attributes.get_int("to") in (ir.DataType.INT32, ir.DataType.INT64)
        return first if keeps_values else None
    if op_type == "Concat" and all(it.ndim == 1 for it in inputs):
        return np.concatenate(inputs)
    if op_type == "Mul" or (op_type in _ON_NUMBERS and not node.attributes.get_int("fmod")):
        return np.frompyfunc(lambda a, b: symbols.apply(op_type, a, b), 2, 1)(*inputs)
    if op_type == "Where":

        def choose(condition: Extent, a: Extent, b: Extent) -> Extent:
            if condition.is_Integer:
                return a if condition else b
            return symbols.named(op_type, condition, a, b, may_be_negative=True)

        return np.frompyfunc(choose, 3, 1)(*inputs)
    given = [numbers(it) for it in inputs[1:]]
    if first.ndim != 1 or not given or None in given:
        return None
    if op_type == "Gather":
        return first[given[0]]
    if op_type == "Slice":
        start, end, _, step, *_ = *(it[0] for it in given if it), *[0, 1][len(given) - 2 :]
        return first[start:end:step]
    return None
