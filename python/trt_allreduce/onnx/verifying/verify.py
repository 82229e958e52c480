"""`verify`: runs a folder's ranks on the host device, beside the whole model."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._comm.group import Group
from ..._errors import Error
from ..._folder.layout import Layout, model_path
from ..files import weights
from ..graph import passes
from ..graph.inputs import InputShapes, by_input, declared, dtype_of, inputs_of
from . import made_up
from .evaluation import evaluator, run
from .verdict import OutputError, Verdict

# Splitting a product changes the order of its sum, and rounds each rank's term. The error that this
# leaves, relative to an output's largest value, is some tens of the type's unit.
TOLERANCES = {ir.DataType.BFLOAT16: 1e-1, ir.DataType.FLOAT16: 2e-2, ir.DataType.FLOAT: 1e-4}
# Ranks share the cores, so one may lag by as long as a whole run takes.
_TIMEOUT_SECONDS = 3600


def verify(
    model: str | PathLike[str],
    folder: str | PathLike[str],
    inputs: Mapping[str, Any] | None = None,
    *,
    shapes: InputShapes | None = None,
    tolerance: float | None = None,
) -> Verdict:
    """Compares each output of the ranks in `folder` with the whole model's.

    Without `inputs`, they are made up, in the `shapes` that are given.

    Raises ValueError or OSError if the comparison cannot be made. Ranks that fail are a verdict.
    """
    layout, whole = Layout.load(Path(folder), "onnx"), passes.load(Path(model))
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"the tolerance is {tolerance}: use a number that is not negative")
    limit = _tolerance_for(whole) if tolerance is None else tolerance
    given, expected = _run_whole(whole, inputs, shapes or {})
    del whole
    models = [passes.load(model_path(Path(folder), rank)) for rank in range(layout.ranks)]

    def run_rank(comm: Any) -> dict[str, Any]:
        own = {name: layout.part(name, array, comm.rank) for name, array in given.items()}
        outputs = run(evaluator(models[comm.rank], comm), own)
        # Otherwise a rank that lacks the last collective would leave its peers to their deadline.
        comm.all_reduce(np.zeros(0, np.float32), tag=2**32 - 1)
        return outputs

    try:
        with Group(["host"] * layout.ranks, timeout=_TIMEOUT_SECONDS) as group:
            by_rank = group.run(run_rank)
    except (Error, ValueError) as error:
        return Verdict([], limit, f"the ranks failed: {error}")
    errors = []
    for name, array in expected.items():
        parts = ((it.get(name), layout.part(name, array, rank)) for rank, it in enumerate(by_rank))
        errors.append(OutputError(name, max(_error(*pair, array) for pair in parts)))
    return Verdict(errors, limit)


def _tolerance_for(model: ir.Model) -> float:
    """That of the narrowest type among the weights, whatever the outputs are cast to."""
    types = {tensor.dtype for tensor in weights.tensors(model) if len(tensor.shape) > 1}
    types |= {value.dtype for value in model.graph.outputs if value.dtype}
    return max(TOLERANCES[it] for it in {ir.DataType.FLOAT} | (types & TOLERANCES.keys()))


def _run_whole(
    model: ir.Model, inputs: Mapping[str, Any] | None, shapes: InputShapes
) -> tuple[dict[str, Any], dict[str, Any]]:
    for value in model.graph.outputs:
        if isinstance(value.type, ir.SequenceType) or value.dtype == ir.DataType.STRING:
            raise ValueError(f"cannot compare the output {value.name}: it is no tensor of numbers")
    whole = evaluator(model)
    if inputs is not None:
        given = _as_declared(model, inputs)
        return given, _finite(run(whole, given))
    failures = []
    for given in made_up.attempts(model.graph, shapes):
        try:
            return given, _finite(run(whole, given))
        except ValueError as error:
            failures.append(error)
    raise ValueError(f"{failures[0]}. The inputs were made up: give their shapes or their values")


def _as_declared(model: ir.Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    values = inputs_of(model.graph)
    if not isinstance(inputs, Mapping):
        raise ValueError(f"the inputs must be a dictionary of {', '.join(values)}")
    if missing := values.keys() - inputs.keys():
        raise ValueError(f"the inputs lack {', '.join(sorted(missing))}")
    # One that has a default may be given too.
    values |= {str(value.name): value for value in model.graph.inputs if value.name in inputs}
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    by_input(shapes, {name: declared(value) for name, value in values.items()})
    return {name: np.asarray(inputs[name]).astype(dtype_of(it)) for name, it in values.items()}


def _finite(outputs: dict[str, Any]) -> dict[str, Any]:
    for name, array in outputs.items():
        if np.isnan(np.asarray(array, np.float64)).any():
            raise ValueError(f"the whole model's {name} has NaN, so there is nothing to compare")
    return outputs


def _error(found: Any, expected: Any, whole: Any) -> float:
    """The largest difference, over the largest finite value of the whole output."""
    if found is None or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return np.inf
    differs = found != expected
    if not differs.any():
        return 0.0
    if expected.dtype.kind in "biu":
        return np.inf
    difference = found[differs].astype(np.float64) - expected[differs].astype(np.float64)
    whole = whole.astype(np.float64)
    largest = np.abs(whole[np.isfinite(whole)]).max(initial=np.finfo(float).tiny)
    return float(np.nan_to_num(np.abs(difference).max() / largest, nan=np.inf, posinf=np.inf))
