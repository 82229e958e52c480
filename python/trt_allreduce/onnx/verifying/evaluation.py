"""Runs a model again and again: ONNX's nodes on ONNX Runtime, and ours on the host device."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import onnx_ir as ir

from ..._comm.communicator import Communicator
from ..._errors import InvalidArgumentError
from ..files import protos
from ..graph.inputs import inputs_of
from ..graph.nodes import reads
from ..graph.plugins import fields_of
from . import collectives
from .interpreter import Interpreter, Values, needs_interpreter
from .runtime import Array, Segment, Unrunnable, is_half, widened

Comm = Communicator | Callable[[], Communicator] | None


class Evaluator:
    """Holds the weights, and gives ONNX Runtime all the nodes between two collectives at once."""

    def __init__(self, model: ir.Model, comm: Comm) -> None:
        self._interpreter = interpreter = Interpreter(model, rounds=True)
        self._comm = comm
        self._outputs = {str(it.name): it for it in model.graph.outputs}
        self.input_names, self.output_names = list(inputs_of(model.graph)), list(self._outputs)
        nodes = [it for it in interpreter.nodes() if it not in interpreter.constants]
        self._steps: list[ir.Node | Segment] = []
        for is_own, consecutive in groupby(nodes, needs_interpreter):
            group = list(consecutive)
            if is_own:
                self._steps += group
            else:
                self._steps.append(Segment(group, model, rounds=True))

        folded = Values(self._run_plugin)
        for node in (it for it in interpreter.nodes() if it in interpreter.constants):
            interpreter.run(node, folded)
        read = {it for node in nodes for it in reads(node)} | set(self._outputs.values())
        known = (it for it in read if it in folded or it.is_initializer() or self._is_fixed(it))
        # A copy, since each mapping of a file would keep a descriptor open.
        self._constants = {it: _owned(folded[it]) for it in known}
        fed = {it for step in self._steps if isinstance(step, Segment) for it in step.inputs}
        halves = (it for it in fed if self._is_fixed(it) and is_half(self._constants[it]))
        self._wide = {it: widened(self._constants[it]) for it in halves}

    def run(self, output_names: Sequence[str] | None, inputs: Mapping[str, Array]) -> list[Array]:
        """The named outputs, or all. Raises ValueError for a node that fails or cannot be run."""
        values = self._interpreter.given(inputs, self._run_plugin)
        values.update(self._constants | values)
        for step in self._steps:
            self._run(step, values)
        return [values[self._outputs[it]] for it in output_names or self._outputs]

    def _run_plugin(self, node: ir.Node, inputs: list[Array]) -> Sequence[Array]:
        comm, fields = self._comm() if callable(self._comm) else self._comm, fields_of(node)
        if comm is None:
            raise InvalidArgumentError("the model has collectives, so it needs a communicator")
        return collectives.call(collectives.group_for(comm, fields), node.op_type, fields, inputs)

    def _is_fixed(self, value: ir.Value) -> bool:
        return value.graph is self._interpreter.model.graph and self._interpreter.is_constant(value)

    def _run(self, step: ir.Node | Segment, values: Values) -> None:
        if isinstance(step, ir.Node):
            return self._interpreter.run(step, values)
        try:
            results = step.run([values[it] for it in step.inputs], self._wide)
            values.update(zip(step.outputs, results, strict=True))
        except Unrunnable:
            # Halving isolates the nodes that ONNX Runtime lacks.
            for part in step.halves if len(step.nodes) > 1 else step.nodes:
                self._run(part, values)


def evaluator(model: protos.Model | ir.Model, comm: Comm = None) -> Evaluator:
    """Its `run(None, inputs)` gives the model's outputs. Every rank must make the same runs.

    `comm` is of the host device, or is a function that gives such a one for each call.
    """
    return Evaluator(model if isinstance(model, ir.Model) else ir.from_proto(model), comm)


def run(model: Evaluator, inputs: dict[str, Array]) -> dict[str, Array]:
    return dict(zip(model.output_names, model.run(None, inputs), strict=True))


def _owned(array: Array) -> Array:
    return array if isinstance(array, list) or array.flags.owndata else array.copy()
