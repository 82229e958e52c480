"""`verify`: finds inputs that the model takes, and compares a folder's ranks with it on those."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import passes
from ..graph.inputs import InputShapes, by_input, declared, dtype_of, inputs_of
from . import made_up
from .engines import Engines, open_session
from .interpreter import is_plugin
from .ranks import Ranks
from .verdict import Verdict


def verify(
    model: str | PathLike[str],
    folder: str | PathLike[str],
    inputs: Mapping[str, Any] | None = None,
    *,
    shapes: InputShapes | None = None,
    tolerance: float | None = None,
    engines: bool = False,
    devices: Sequence[int | str] | str | None = None,
) -> Verdict:
    """Compares the ranks in `folder` with the whole model, block by block and in float32.

    Without `inputs`, they are made up, in the `shapes` that are given. With `engines`, it compares
    the outputs of the built engines instead, which run on `devices` as in a `Session`.

    Raises ValueError or OSError if the comparison cannot be made. Ranks that fail are a verdict.
    """
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise ValueError(f"the tolerance is {tolerance}: use a finite number that is not negative")
    if devices is not None and not engines:
        raise ValueError("only engines run on devices: add --engines")
    if inputs is not None and shapes:
        raise ValueError("the shapes are for made-up inputs: give either them or the inputs")
    whole = passes.load(Path(model))
    _require_comparable(whole, model)
    given = None if inputs is None else _as_declared(whole, inputs)

    def compared(compare: Callable[..., Verdict], fixed: Mapping[str, Sequence[int]]) -> Verdict:
        def on(arrays: dict[str, Any]) -> Verdict:
            used = {name: it.shape for name, it in arrays.items()}
            return replace(compare(arrays, tolerance), shapes=used)

        if given is not None:
            return on(given)
        return _first_taken(on, made_up.attempts(whole.graph, shapes or {}, fixed))

    if not engines:
        return compared(Ranks(whole, Path(folder)).compare, {})
    with open_session(Path(folder), devices) as session:
        fixed = {name: it.shape for name, it in session.inputs.items()}
        return compared(Engines(whole, session, given is None).compare, fixed)


def _first_taken(compare: Callable[..., Verdict], attempts: Iterable[dict[str, Any]]) -> Verdict:
    reasons = []
    for inputs in attempts:
        try:
            return compare(inputs)
        except ValueError as error:
            reasons.append(str(error).rstrip("."))
    raise ValueError(f"{reasons[0]}. The inputs were made up: give their shapes or their values")


def _require_comparable(model: ir.Model, path: str | PathLike[str]) -> None:
    for value in model.graph.outputs:
        if isinstance(value.type, ir.SequenceType) or value.dtype == ir.DataType.STRING:
            raise ValueError(f"cannot compare the output {value.name}: it is no tensor of numbers")
    if any(map(is_plugin, model.graph.all_nodes())):
        raise ValueError(f"{path} has the plugins' nodes, so it is a rank: give the whole model")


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
    return {name: _as_type(name, np.asarray(inputs[name]), it) for name, it in values.items()}


def _as_type(name: str, array: Any, value: ir.Value) -> Any:
    dtype = dtype_of(value)
    # numpy.savez stores bfloat16 and FP8 as bytes with no type.
    if array.dtype == f"V{dtype.itemsize}" and dtype.kind == "V":
        return array.view(dtype)
    if np.can_cast(array.dtype, np.float64) or dtype.kind == "O":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    raise ValueError(f"the input {name} has values of {array.dtype} that are no {dtype}")
