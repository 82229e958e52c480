"""Compares the ranks' ONNX models with the whole model, on the CPU."""

import math
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

import numpy as np
import onnx_ir as ir

from ..._folder import identity
from ..._folder.layout import Layout, model_path, reading
from ..._native.library import limits
from ..files import weights
from ..graph import passes
from ..graph.nodes import attribute, constant, is_op, scalar
from ..graph.plugins import NAMESPACE
from . import checksums
from .blocks import Comparison
from .difference import TOLERANCE, largest
from .interpreter import Interpreter, is_plugin
from .runtime import Array
from .trace import RankTrace, Recorder
from .verdict import OutputError, Verdict, failure_of
from .whole import progress_bar, require_content

_EPSILONS = {ir.DataType.FLOAT16: 1e-3, ir.DataType.BFLOAT16: 8e-3}


class Ranks:
    def __init__(self, model: ir.Model, folder: Path) -> None:
        with reading(folder):
            self._layout = layout = Layout.load(folder, "onnx")
            if layout.ranks > (most := limits().node_ranks):
                raise ValueError(
                    f"{folder} has {layout.ranks} ranks, and at most {most} can be run"
                )
            models = [passes.load(model_path(folder, rank)) for rank in range(layout.ranks)]
        self._whole, *self._ranks = (Interpreter(it, rounds=False) for it in (model, *models))
        # `shard` keeps the names. In another export, the same name may stand for anything.
        is_shards = layout.id is not None and not identity.is_of_job(layout.id)
        self._named = model.graph if is_shards else None
        self._tolerance = _default_tolerance(model, models[0], is_shards)

    def compare(self, inputs: dict[str, Array], tolerance: float | None) -> Verdict:
        """Raises ValueError if the whole model does not take the inputs."""
        whole, limit = self._whole, self._tolerance if tolerance is None else tolerance
        misfits = [*self._uncovered(inputs), *self._other_types("input")]
        values, problems = whole.given(inputs), list[str]()
        with TemporaryFile() as file, progress_bar(whole, self._ranks[0]) as bar:
            traces, failure = [RankTrace()], misfits[0] if misfits else None
            if not failure:
                parts = [self._parts(inputs, rank) for rank in range(len(self._ranks))]
                traces, failure = Recorder(file, self._named, bar.update).run(self._ranks, parts)
            (comparison := Comparison(traces, limit)).run(whole, values, problems, bar.update)
            require_content(expected := whole.outputs(values))
            if failure := failure or next(self._misfits(expected), None):
                return Verdict([], limit, failure_of([failure, comparison.fault(False)], []))
            own = {
                name: self._error(name, array, traces)
                for name, array in expected.items()
                if all(name in it.outputs for it in traces)
            }
        errors = [OutputError(it, max(own[it], comparison.error_before(it)), limit) for it in own]
        wrong = next((name for name, error in own.items() if error > limit), None)
        fault = comparison.fault(wrong is not None)
        if wrong is not None and not fault:
            fault = f"the output {wrong} differs, though no block before it does"
        unchecked = [str(it.name) for it in whole.model.graph.outputs if it.name not in own]
        problems = problems[:1] or [it for trace in traces for it in trace.problems][:1]
        failure = failure_of([fault, self._wrong_weight(), *problems], unchecked)
        return Verdict(errors, limit, failure, comparison.block_errors(), unchecked)

    def _wrong_weight(self) -> str | None:
        if self._named is None:
            return None
        return next(
            checksums.differences(self._named, [it.model.graph for it in self._ranks]), None
        )

    def _parts(self, inputs: dict[str, Array], rank: int) -> dict[str, Array]:
        return {name: self._layout.part(name, it, rank) for name, it in inputs.items()}

    def _error(self, name: str, expected: Array, traces: list[RankTrace]) -> float:
        parts = (self._layout.part(name, expected, rank) for rank in range(len(traces)))
        return max(
            largest(it.outputs[name](), part) for it, part in zip(traces, parts, strict=True)
        )

    def _uncovered(self, arrays: dict[str, Array]) -> Iterator[str]:
        for name in arrays.keys() & self._layout.splits.keys():
            split, shape = self._layout.splits[name], arrays[name].shape
            held = np.unique(np.concatenate(split.indices))
            if split.axis >= len(shape) or not np.array_equal(held, range(shape[split.axis])):
                yield f"the ranks' parts of {name} do not make up the whole model's {shape}"

    def _misfits(self, outputs: dict[str, Array]) -> Iterator[str]:
        yield from self._uncovered(outputs)
        for rank, own in enumerate(self._ranks):
            names = {it.name for it in own.model.graph.outputs}
            for it in (it for it in self._whole.model.graph.outputs if it.name not in names):
                yield f"rank {rank} has no output {it.name}"
        yield from self._other_types("output")

    def _other_types(self, side: Literal["input", "output"]) -> Iterator[str]:
        """Both sides run in float32, so only the declarations show a tensor of another type."""
        wanted, *ranks = (
            {it.name: it.dtype for it in getattr(run.model.graph, f"{side}s") if it.dtype}
            for run in (self._whole, *self._ranks)
        )
        for rank, types in enumerate(ranks):
            for name, dtype in types.items():
                if wanted.get(name, dtype) != dtype:
                    yield f"rank {rank}'s {side} {name} is {dtype}, and not {wanted[name]}"


def _default_tolerance(whole: ir.Model, rank: ir.Model, is_shards: bool) -> float:
    """It is wider where a 16-bit model's constants may differ from the ranks' by a rounding."""
    epsilon = max((_EPSILONS.get(it.dtype, 0) for it in weights.tensors(whole)), default=0)
    if not is_shards:
        # An exporter folds constants, such as a norm's weight plus one. Another export may not.
        return max(8 * epsilon, TOLERANCE)
    return max(epsilon * any(map(_has_other_constants, rank.graph)), TOLERANCE)


def _has_other_constants(node: ir.Node) -> bool:
    if is_plugin(node):
        # An exporter rounds GELU's constants to the model's type. A fused product does not.
        return "gelu" in attribute(node, "activation", "")
    # `shard` rounds a factor that it adds, such as a Gemm's beta, to the tensor's type.
    added = (constant(it) for it in node.inputs if it and str(it.name).startswith(f"{NAMESPACE}/"))
    factors = (scalar(it) for it in added if it is not None and it.dtype in _EPSILONS)
    return is_op(node, "Mul") and any(it and math.frexp(it)[0] != 0.5 for it in factors)
