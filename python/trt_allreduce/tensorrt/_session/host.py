"""Runs the ranks' ONNX models on the CPU, with their collectives on the host device."""

from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy
import onnx_ir as ir

from ..._comm.communicator import Communicator
from ..._comm.group import Group
from ..._errors import Error, InvalidArgumentError
from ..._folder.layout import Layout, model_path, reading
from ...onnx.caching.limits import Limits
from ...onnx.caching.rewrite import rewrite_for_cache
from ...onnx.graph import passes
from ...onnx.graph.inputs import declared, dtype_of, inputs_of
from ...onnx.verifying import evaluation
from .._cache_inputs import NEW, PAST, longest, rows_of
from . import tensors
from .request import Request, Step
from .tensors import TensorSpec

# What exporters write for a dynamic extent that has no name.
_UNNAMED = "", "?"


class _Models:
    def __init__(self, models: list[ir.Model], comms: list[Communicator]) -> None:
        """`comms` is filled before each run."""
        self.inputs = [_specs(inputs_of(it.graph).values()) for it in models]
        self.outputs = [_specs(it.graph.outputs) for it in models]
        self.declared = {name: declared(it) for name, it in inputs_of(models[0].graph).items()}
        self.evaluators = [
            evaluation.evaluator(model, partial(comms.__getitem__, rank))
            for rank, model in enumerate(models)
        ]


class HostStore:
    def __init__(self, models: _Models, batch: int, length: int) -> None:
        self.inputs, rows = models.inputs[0], rows_of(batch, longest(length))
        self.outputs = {n: it for n, it in models.outputs[0].items() if not n.startswith(NEW)}
        self.arrays = [
            {
                name: numpy.zeros((rows, *it.shape[1:]), tensors.numpy_dtype(it.dtype))
                for name, it in own.items()
                if name.startswith(PAST)
            }
            for own in models.inputs
        ]

    def append(self, step: Step, results: list[dict[str, Any]]) -> None:
        batch = len(step.lengths)
        for arrays, own in zip(self.arrays, results, strict=True):
            for name, array in arrays.items():
                new = own.pop(name.replace(PAST, NEW))
                for s, (had, count) in enumerate(zip(step.lengths, step.counts, strict=True)):
                    array[rows_of(batch, had) + s :: batch][:count] = new[s, :count]


class HostRunner:
    needs_cache = False
    max_blocks: int | None = None

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder, self._layout = folder.absolute(), layout
        self._comms: list[Communicator] = []
        self._plain = _Models(self._load(), self._comms)
        self.inputs, self.outputs = self._plain.inputs, self._plain.outputs

    def _load(self) -> list[ir.Model]:
        return [passes.load(model_path(self._folder, rank)) for rank in range(self._layout.ranks)]

    @cached_property
    def _for_cache(self) -> tuple[_Models, Limits]:
        with reading(self._folder):
            if Layout.load(self._folder, "onnx") != self._layout:
                raise ValueError(f"{self._folder} has been replaced: make a new session")
            models = list(map(rewrite_for_cache, self._load()))
            limits = Limits.of(models[0].graph)
            return _Models(models, self._comms), limits

    def store(self, batch: int, length: int) -> HostStore:
        try:
            models, limits = self._for_cache
            limits.check(batch, length)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        return HostStore(models, batch, length)

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """As in TensorRT, extents of one name must be equal. NumPy might broadcast one of 1."""
        first: dict[int | str, tuple[str, int]] = {}
        for name, labels in self._plain.declared.items():
            for label, extent in zip(labels, shapes[name], strict=True):
                other, wanted = first.setdefault(label, (name, extent))
                if extent != wanted and label not in _UNNAMED:
                    raise InvalidArgumentError(
                        f"the inputs disagree on {label}: it is {wanted} in {other}, and {extent} "
                        f"in {name}"
                    )

    def run(self, group: Group, request: Request) -> dict[str, list[Any]]:
        step, arrays = request.step, []
        models = self._for_cache[0] if step else self._plain
        for rank, specs in enumerate(models.inputs):
            own = request.whole | {name: it[rank] for name, it in request.parts.items()}
            if step:
                own = {name: numpy.ascontiguousarray(it) for name, it in own.items()}
                own |= {name: it[: step.rows] for name, it in step.store.arrays[rank].items()}
            # On the caller's thread, since a copy from a GPU follows that thread's current stream.
            arrays.append(
                {name: tensors.to_numpy(it, specs[name].dtype) for name, it in own.items()}
            )

        def run_rank(comm: Communicator) -> dict[str, Any]:
            try:
                return evaluation.run(models.evaluators[comm.rank], arrays[comm.rank])
            except Error:
                raise
            except ValueError as error:
                raise Error(str(error)) from error

        self._comms[:] = group.comms
        results = group.uninterrupted(partial(group.run, run_rank))
        if step:
            step.store.append(step, results)
        # The evaluator may give a view of an input or of a weight.
        return {
            name: [it[name].copy() for it in results]
            if name in request.kept or name in self._layout.splits
            else [tensors.from_numpy(array.copy(), request.like)]
            for name, array in results[0].items()
        }

    def detach(self) -> None:
        self._comms.clear()


def _specs(values: Iterable[ir.Value]) -> dict[str, TensorSpec]:
    shapes = {it: [n if isinstance(n, int) else -1 for n in declared(it)] for it in values}
    return {str(it.name): TensorSpec(dtype_of(it).name, tuple(shapes[it])) for it in shapes}
