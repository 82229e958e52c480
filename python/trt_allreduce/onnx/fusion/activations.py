"""Recognises SiLU and GELU, gated or not.

Exporters spell them in many orders and groupings. So the elementwise nodes behind a product are
multiplied out into a formula, which is then compared with each activation's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir
import sympy

from ..graph.nodes import attribute, constant, is_op, scalar
from .dataflow import Dataflow

Formula = Any  # a SymPy expression
_SIGMOID = sympy.Function("sigmoid")
_X, _CALL = sympy.symbols("x call")
_CUBIC = math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)
# By the function that an activation calls: its name, the argument, and what it makes of the call.
_FORMS = {
    _SIGMOID: ("silu", _X, _X * _CALL),
    sympy.erf: ("gelu", _X / math.sqrt(2), _X * (1 + _CALL) / 2),
    sympy.tanh: ("gelu_tanh", _CUBIC, _X * (1 + _CALL) / 2),
}
_OPERATORS: dict[str, Callable[..., Formula]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b if b.is_nonzero else None,
    "Pow": lambda a, b: a**b if b in (2, 3) else None,
    "Sigmoid": _SIGMOID,
    "Erf": sympy.erf,
    "Tanh": sympy.tanh,
}
# A model's constants are rounded to its type, and a coefficient may be a product of two of them.
_TOLERANCES = {ir.DataType.FLOAT16: 2**-10, ir.DataType.BFLOAT16: 2**-7}
# No activation's formula has more operations. Multiplying out a long chain would take for ever.
_MOST_OPERATIONS = 30


class Activation(NamedTuple):
    """`result` is the activation of `gate`, times `up` if there is one."""

    name: str
    gate: ir.Value
    up: ir.Value | None
    result: ir.Value
    # The inputs and the steps on the way. Besides those steps, only Shape nodes read them.
    inner: list[ir.Value]


def find(flow: Dataflow, inputs: list[ir.Value], kind: ir.DataType) -> list[Activation]:
    """The activations of these tensors, of which each is in at most one."""
    symbols = {sympy.Symbol(f"input{at}"): it for at, it in enumerate(inputs)}
    formulas: dict[ir.Value, Formula] = {it: symbol for symbol, it in symbols.items()}
    steps: dict[ir.Value, list[ir.Value]] = {it: [] for it in inputs}
    # The loop also visits the values that it appends.
    for value in (reached := list(inputs)):
        for node in flow.readers(value):
            if (formula := _formula_of(flow, node, formulas, kind)) is not None:
                reached.append(result := node.outputs[0])
                formulas[result] = formula
                known = [it for it in flow.operands(node) if it in steps]
                steps[result] = list(dict.fromkeys(at for it in known for at in (*steps[it], it)))
    found: list[Activation] = []
    # Backwards, since a gated activation contains a plain one.
    for result in reversed(reached):
        inner, form = steps[result], _form_of(formulas[result], _TOLERANCES[kind])
        if form is None or flow.type_of(result) != kind or any(result in it.inner for it in found):
            continue
        name, gate, up = form[0], symbols[form[1]], symbols.get(form[2])
        own = {it.producer() for it in (*inner, result)}
        is_private = all(own.issuperset(flow.data_readers(it)) for it in inner)
        fits = {gate, up or gate} == {*inner} & {*inputs}
        fits = fits and flow.row_length(gate) == flow.row_length(up or gate)
        if fits and is_private and not any(map(flow.is_output, inner)):
            found.append(Activation(name, gate, up, result, inner))
    return found


def _formula_of(
    flow: Dataflow, node: ir.Node, formulas: dict[ir.Value, Formula], kind: ir.DataType
) -> Formula | None:
    """None unless the node is elementwise and new, and reads only known formulas and numbers."""
    if node.domain or len(node.outputs) != 1 or node.outputs[0] in formulas:
        return None
    operands = [formulas[it] if it in formulas else _number(flow, it) for it in flow.operands(node)]
    if not operands or None in operands:
        return None
    formula = None
    if is_op(node, "Cast") and attribute(node, "to") in (kind, ir.DataType.FLOAT):
        formula = operands[0]
    elif is_op(node, "Gelu"):
        is_tanh = attribute(node, "approximate") == "tanh"
        formula = _applied(sympy.tanh if is_tanh else sympy.erf, operands[0])
    elif is_op(node, "Swish") and attribute(node, "alpha", 1) == 1:
        formula = _applied(_SIGMOID, operands[0])
    elif node.op_type in _OPERATORS:
        formula = _OPERATORS[node.op_type](*operands)
    return None if formula is None else _multiplied_out(formula)


def _number(flow: Dataflow, value: ir.Value) -> Formula | None:
    """An exporter that does not fold constants casts each to the type of the tensor beside it."""
    if (cast := value.producer()) and is_op(cast, "Cast", "CastLike"):
        if (kind := flow.type_of(value)) and kind.is_floating_point() and kind.bitwidth >= 16:
            value = flow.operands(cast)[0]
    number = scalar(constant(value))
    return sympy.Rational(number) if number is not None and math.isfinite(number) else None


def _applied(function: Any, x: Formula) -> Formula:
    _, argument, outer = _FORMS[function]
    return outer.xreplace({_X: x, _CALL: function(argument.xreplace({_X: x}))})


# Every layer of a model has the same formulas.
@functools.lru_cache(maxsize=256)
def _multiplied_out(formula: Formula) -> Formula | None:
    expanded = sympy.expand(formula)
    return expanded if sympy.count_ops(expanded) <= _MOST_OPERATIONS else None


@functools.lru_cache(maxsize=256)
def _form_of(formula: Formula, tolerance: float) -> tuple[str, Formula, Formula] | None:
    """The activation's name, the symbol that it is applied to, and the one that it gates or 1."""
    calls = formula.atoms(sympy.Function)
    if len(calls) != 1 or len((call := calls.pop()).free_symbols) != 1:
        return None
    (gate,), (name, argument, outer) = call.free_symbols, _FORMS[call.func]
    up = min(formula.free_symbols - {gate}, key=str, default=1)
    if formula != sympy.expand(up * outer.xreplace({_X: gate, _CALL: call})):
        return None
    found, wanted = call.args[0].xreplace({gate: _X}), sympy.expand(argument)
    found, wanted = found.as_coefficients_dict(), wanted.as_coefficients_dict()
    powers = [*found, *wanted]
    is_near = all(math.isclose(found[it], wanted[it], rel_tol=tolerance) for it in powers)
    return (name, gate, up) if is_near else None
