"""Compares the ranks' engines, on their GPUs, with the whole model on the CPU.

An engine's outputs carry the rounding of every layer, which depends on the model and its inputs. So
the whole model runs twice: in float32, and rounded as an engine may round it. An engine's error
is held against the difference between the two.
"""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx_ir as ir

from ..._errors import Error, InvalidArgumentError, MismatchError
from ..._folder.layout import Layout
from ..._native import driver
from ...tensorrt import Session
from ...tensorrt._session.cuda import FOR_A_SHARED_GPU
from ..graph.inputs import inputs_of
from ..graph.nodes import is_op, quantises, reads
from . import decoders
from .decoders import Arrays
from .difference import TOLERANCE, of_most_rows
from .interpreter import Interpreter
from .runtime import Array, widened
from .verdict import OutputError, Verdict, failure_of
from .whole import progress_bar, require_content

# Two runs that round at other places have errors within a small factor of each other. Where
# activations are quantised, that is most of the error, and any run rounds those at the same places.
_MARGIN, _QUANTISED_MARGIN = 4, 2
# Unrelated outputs have an error of about 1, so a wider tolerance would pass them.
_WIDEST_TOLERANCE = 0.5
# The error of a few elements may be small by chance, so the largest of several runs is taken.
_FEW_ELEMENTS, _DRAWS = 64, 5
# The relative error of one rounding to float16 or to TF32, as a root mean square.
_ROUNDING = 2**-12
# A tensor core adds this many products before it rounds their sum.
_TENSOR_CORE_DEPTH = 16


def open_session(folder: Path, devices: Sequence[int | str] | str | None) -> Session:
    """By default the ranks take the GPUs in turn, so that one GPU can check any folder."""
    if not devices:
        ranks = Layout.load(folder, "plan").ranks
        # Counting the GPUs starts CUDA, which reads what ranks on one GPU need only then.
        with patch.dict(os.environ, FOR_A_SHARED_GPU | dict(os.environ)):
            count = driver.gpu_count()
        if not count:
            raise ValueError("there is no GPU to run the engines on")
        devices = [rank % count for rank in range(ranks)]
    return Session(folder, devices)


class Engines:
    def __init__(self, model: ir.Model, session: Session, is_made_up: bool) -> None:
        self._exact, self._rounded = (Interpreter(model, rounds=it) for it in (False, True))
        self._graph, self._session, self._is_made_up = model.graph, session, is_made_up
        varying = (it for it in self._exact.nodes() if it not in self._exact.constants)
        self._margin = _QUANTISED_MARGIN if any(map(quantises, varying)) else _MARGIN
        self._problems: list[str] = []

    def compare(self, inputs: Arrays, tolerance: float | None) -> Verdict:
        """Raises ValueError if the engines or the whole model do not take the inputs."""
        try:
            inputs, found, names = self._run_engines(inputs)
        except InvalidArgumentError as error:
            raise ValueError(str(error)) from None
        except Error as error:
            if not isinstance(error, MismatchError):
                # Inputs on which the whole model fails too show no fault of the ranks. This raises.
                self._run(self._exact, inputs)
            return Verdict([], tolerance or 0, f"the ranks failed: {error}")
        expected = {n: it for n, it in self._run(self._exact, inputs).items() if n in names}
        require_content(expected)
        limits = self._tolerances(inputs, expected) if tolerance is None else {}
        errors = []
        for name, array in expected.items():
            distance = of_most_rows(found[name], array) if name in found else np.inf
            errors.append(OutputError(name, distance, limits.get(name, tolerance or 0)))
        wrong = next((it.output for it in errors if it.error > it.tolerance), None)
        fault = wrong and (
            f"the engines' {wrong} is further from the whole model's than its tolerance. If the "
            "ranks pass without --engines, the cause lies in the engines"
        )
        unchecked = [it for it in names if it not in expected]
        failure = failure_of([fault, *self._problems[:1]], unchecked)
        return Verdict(
            errors, max((it.tolerance for it in errors), default=0), failure, [], unchecked
        )

    def _run_engines(self, inputs: Arrays) -> tuple[Arrays, Arrays, list[str]]:
        """The whole model's inputs for the same run, the outputs, and the names that are due."""
        graph, session = self._graph, self._session
        names, pasts = [str(it.name) for it in graph.outputs], decoders.pasts_of(graph)
        if pasts and decoders.TOKENS in session.inputs and pasts.keys().isdisjoint(session.inputs):
            # Engines that were built for a cache keep the keys and values to themselves.
            batch, length = (tokens := inputs[decoders.TOKENS]).shape
            cache, steps = session.cache(batch, length), np.split(tokens, [length - 1], 1)
            parts = [session.run({decoders.TOKENS: it}, cache=cache) for it in steps if it.size]
            found = {name: np.concatenate([it[name] for it in parts], 1) for name in parts[0]}
            inputs = decoders.prompt(graph, inputs, length) | {decoders.TOKENS: tokens}
            return inputs, found, [it for it in names if it not in pasts.values()]
        if session.inputs.keys() != inputs_of(graph).keys():
            raise MismatchError(f"they take {', '.join(session.inputs)}, so are of another model")
        # The engines refuse a shape at once, where the whole model would take long to.
        found = session.run(inputs)
        if pasts and self._is_made_up:
            inputs = decoders.with_own_past(graph, inputs, partial(self._run, self._exact))
            found = session.run(inputs)
        return inputs, found, names

    def _tolerances(self, inputs: Arrays, expected: Arrays) -> dict[str, float]:
        is_few = any(0 < it.size < _FEW_ELEMENTS for it in expected.values())
        runs = [self._run(self._rounded, inputs, it) for it in range(_DRAWS if is_few else 1)]
        limits = {}
        for name, array in expected.items():
            own = max((of_most_rows(it[name], array) for it in runs if name in it), default=0)
            if own > _WIDEST_TOLERANCE / 2:
                raise ValueError(
                    f"in the whole model's own types, rounding or overflow changes {name} by "
                    f"{own:.2g} of its values, so an engine's fault could not be told from that"
                )
            limits[name] = min(max(self._margin * own, TOLERANCE), _WIDEST_TOLERANCE)
        return limits

    def _run(self, whole: Interpreter, inputs: Arrays, seed: int = 0) -> Arrays:
        values, random = whole.given(inputs), np.random.default_rng(seed)
        with progress_bar(whole) as bar:
            for node in whole.walk(values, self._problems):
                is_product = is_op(node, "MatMul", "Gemm", "Conv", "Einsum", "Attention")
                if whole.rounds and is_product and (result := node.outputs[0]) in values:
                    depth = max(values[reads(node)[0]].shape[-1:], default=1)
                    values[result] = _as_on_tensor_cores(values[result], depth, random)
                bar.update()
        return whole.outputs(values)


def _as_on_tensor_cores(product: Array, depth: int, random: np.random.Generator) -> Array:
    """Adds noise for the rounding that TensorRT may add to that of the model's types.

    It rounds the operands of a float32 product to TF32, and may keep a float16 product's running
    sum in float16. It may also round a product before its bias is added, or not.
    """
    # In roundings to float16, whose errors add as squares. One to bfloat16 is eight times as large.
    by_type = {"float32": 2, "float16": 1 + depth / _TENSOR_CORE_DEPTH / 2, "bfloat16": 8**2}
    if not (roundings := by_type.get(product.dtype.name)) or not product.size or not product.ndim:
        return product
    size = np.abs(wide := widened(product))
    size = np.nan_to_num(np.hypot(size, np.median(size, -1, keepdims=True)), posinf=0)
    noise = random.standard_normal(size.shape, np.float32) * size * (_ROUNDING * roundings**0.5)
    with np.errstate(over="ignore"):
        return (wide + noise).astype(product.dtype)
