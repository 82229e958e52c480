"""Runs a graph node by node, and holds a weight only while a node reads it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._errors import Error
from ..files import weights
from ..graph import passes
from ..graph.inputs import inputs_of
from ..graph.nodes import attribute, describe, is_op, nested, quantises, reads
from ..graph.plugins import NAMESPACE, PLUGINS, is_ours
from ..graph.randomness import draws
from . import control_flow, quantising
from .runtime import Array, NodeError, Segment, Unrunnable, is_half, widened

# Gives the outputs of a plugin's node for its inputs.
RunPlugin = Callable[[ir.Node, list[Array]], Sequence[Array]]


class Absent(Unrunnable):
    """The node that makes this input could not be run."""


class Values(dict[ir.Value, Array]):
    """The arrays of a run. A stored tensor is read anew each time that it is asked for."""

    def __init__(self, run_plugin: RunPlugin) -> None:
        self.run_plugin = run_plugin

    def __missing__(self, value: ir.Value) -> Array:
        if (tensor := _tensor_of(value)) is None:
            raise Absent(f"there is no {value.name}")
        array = np.asarray(tensor.numpy())
        return np.char.decode(array).astype(object) if array.dtype.kind == "S" else array


def is_plugin(node: ir.Node) -> bool:
    return node.op_type in PLUGINS and (node.domain == NAMESPACE or is_ours(node))


def needs_interpreter(node: ir.Node) -> bool:
    """Whether ONNX Runtime could not run it, or a node in it."""
    return is_plugin(node) or is_op(node, *control_flow.OPERATORS)


def _alone(node: ir.Node, inputs: list[Array]) -> Sequence[Array]:
    raise Unrunnable(f"nothing can run {describe(node)}: the whole model has no peers")


class Interpreter:
    def __init__(self, model: ir.Model, *, rounds: bool) -> None:
        """With `rounds`, each result has the model's type. Otherwise 16-bit types are computed in
        float32, and activations are quantised smoothly. It inlines the model's local functions."""
        passes.inline(model, lambda _: True)
        self.model, self.rounds = model, rounds
        # The nodes that give the same in every run, such as the Transpose of a weight.
        self.constants: set[ir.Node] = set()
        for node in model.graph.all_nodes():
            varies = needs_interpreter(node) or any(draws(node, model))
            if not varies and all(map(self.is_constant, filter(None, node.inputs))):
                self.constants.add(node)
        self._schedules = {graph: self._schedule(graph) for graph in model.graphs()}

    def is_constant(self, value: ir.Value) -> bool:
        is_weight = value.is_initializer() and not value.is_graph_input()
        return is_weight or value.producer() in self.constants

    def nodes(self) -> list[ir.Node]:
        return list(self._schedules[self.model.graph])

    def given(self, inputs: Mapping[str, Array], run_plugin: RunPlugin = _alone) -> Values:
        """The values that a run starts with."""
        if missing := inputs_of(self.model.graph).keys() - inputs.keys():
            raise ValueError(f"the inputs lack {', '.join(sorted(missing))}")
        values = Values(run_plugin)
        for value in (it for it in self.model.graph.inputs if it.name in inputs):
            convert: Any = list if isinstance(value.type, ir.SequenceType) else np.asarray
            values[value] = array = convert(inputs[str(value.name)])
            # A quantised cache is joined with values that smooth quantising leaves in float32.
            if not self.rounds and _is_quantised_cache(value):
                values[value] = array.astype(np.float32)
        return values

    def outputs(self, values: Values) -> dict[str, Array]:
        """Those that could be computed."""
        known = (
            it for it in self.model.graph.outputs if it in values or _tensor_of(it) is not None
        )
        return {str(it.name): values[it] if self.rounds else widened(values[it]) for it in known}

    def walk(self, values: Values, problems: list[str]) -> Iterator[ir.Node]:
        """Gives each node once `values` has its outputs, which the caller may then replace.

        It passes over a node that nothing can run, and all that depend on it. `problems` says why.
        """
        for node, spent in self._schedules[self.model.graph].items():
            try:
                self.run(node, values)
            except Absent:
                pass
            except Unrunnable as error:
                problems.append(str(error))
            yield node
            for value in spent:
                values.pop(value, None)

    def run(self, node: ir.Node, values: Values) -> None:
        inputs = [None if it is None else values[it] for it in node.inputs]
        try:
            # A mask may overflow to infinity on purpose.
            with np.errstate(all="ignore"):
                values.update(self._results(node, inputs, values))
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            if isinstance(error, Error | NodeError):
                raise
            raise NodeError(f"{describe(node)} fails: {error}") from error

    def _results(self, node: ir.Node, inputs: list[Array], values: Values) -> dict[ir.Value, Array]:
        outputs: Sequence[Array]
        if is_plugin(node):
            outputs = values.run_plugin(node, inputs)
        elif is_op(node, *control_flow.OPERATORS):
            outputs = control_flow.run(node, inputs, partial(self._run_subgraph, values))
        elif is_op(node, "Gather") and is_half(inputs[0]):
            # Widening a whole embedding for a few of its rows would take gigabytes.
            outputs = [np.asarray(inputs[0].take(inputs[1], node.attributes.get_int("axis", 0)))]
        elif quantises(node):
            is_smooth = not (self.rounds or self._must_round(node))
            outputs = quantising.run(node, inputs, is_smooth)
        else:
            segment = Segment([node], self.model, self.rounds)
            results = segment.run([inputs[node.inputs.index(it)] for it in segment.inputs])
            return dict(zip(segment.outputs, results, strict=True))
        return dict(zip(node.outputs, outputs, strict=True))

    def _must_round(self, node: ir.Node) -> bool:
        """A weight rounds alike in any run, and an operator on integers takes nothing else."""
        if "Dequantize" in node.op_type:
            return False
        readers = [it.op_type for it in node.outputs[0].consumers()]
        return node in self.constants or any("QLinear" in it or "Integer" in it for it in readers)

    def _run_subgraph(self, values: Values, graph: ir.Graph, inputs: list[Array]) -> list[Array]:
        values.update(zip(graph.inputs, inputs, strict=True))
        for node in self._schedules[graph]:
            self.run(node, values)
        outputs = [values[it] for it in graph.outputs]
        return outputs if self.rounds else list(map(widened, outputs))

    def _schedule(self, graph: ir.Graph) -> dict[ir.Node, list[ir.Value]]:
        """The nodes that a run needs, each with the values that no later one reads.

        A constant node comes just before its first reader. An exporter may put them all first, and
        every dequantised weight would then be in memory at once.
        """

        def sources(values: Sequence[ir.Value]) -> list[ir.Node]:
            nodes = (it.producer() for it in values if _tensor_of(it) is None)
            return [it for it in nodes if it and it.graph is graph]

        needed, needs = set(sources(graph.outputs)), {}
        for node in reversed(graph):
            if node in needed or any(map(is_plugin, (node, *nested(node)))):
                needs[node] = sources(reads(node))
                needed.update(needs[node])
        order: dict[ir.Node, list[ir.Value]] = {}
        last = sources(graph.outputs)
        for root in *(it for it in reversed(needs) if it not in self.constants), *last:
            stack = [root]
            while stack:
                if waiting := [it for it in needs[stack[-1]] if it not in order]:
                    stack += waiting
                else:
                    order.setdefault(stack.pop(), [])
        last_users = {it: node for node in order for it in (*node.outputs, *reads(node))}
        for value, node in last_users.items():
            if not value.is_graph_output():
                order[node].append(value)
        return order


def _is_quantised_cache(value: ir.Value) -> bool:
    is_narrow = value.dtype in (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
    return is_narrow and any(is_op(it, "Concat", "TensorScatter") for it in value.consumers())


def _tensor_of(value: ir.Value) -> weights.Tensor | None:
    """Of an initializer or a plain Constant. `stored` takes longer than most nodes take to run."""
    node = value.producer()
    tensor = attribute(node, "value") if node and is_op(node, "Constant") else value.const_value
    return None if tensor is None else weights.readable(tensor)
