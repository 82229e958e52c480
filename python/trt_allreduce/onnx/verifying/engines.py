"""Compares the ranks' engines, on their GPUs, with the whole model on the CPU.

An engine's outputs carry the rounding of every layer, which depends on the model and its inputs. So
the whole model runs twice: in float32, and rounded as an engine may round it. An engine's error
is held against the difference between the two.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..._errors import Error, InvalidArgumentError
from ..._folder.layout import Layout
from ..._native import driver
from ...tensorrt import Session
from ..graph.nodes import is_op
from .difference import TOLERANCE, root_mean_square
from .interpreter import Interpreter
from .quantising import is_q_or_dq
from .runtime import Array, widened
from .verdict import OutputError, Verdict, failure_of
from .whole import progress_bar, require_no_nan

# Two runs that round at other places have errors within a small factor of each other. Where
# activations are quantised, that is most of the error, and any run rounds those at the same places.
_MARGIN, _QUANTISED_MARGIN = 4, 2
# Unrelated outputs have an error of about 1, so a wider tolerance would pass them.
_WIDEST_TOLERANCE = 0.5
# The relative error of one rounding to float16 or to TF32, as a root mean square.
_ROUNDING = 2**-12
# A tensor core adds this many products before it rounds their sum.
_TENSOR_CORE_DEPTH = 16


def open_session(folder: Path, devices: Sequence[int | str] | str | None) -> Session:
    """By default the ranks take the GPUs in turn, so that one GPU can check any folder."""
    if not devices:
        ranks = Layout.load(folder, "plan").ranks
        if not (count := driver.gpu_count()):
            raise ValueError("there is no GPU to run the engines on")
        devices = [rank % count for rank in range(ranks)]
    return Session(folder, devices)


class Engines:
    def __init__(self, model: ir.Model, session: Session) -> None:
        self._exact, self._rounded = (Interpreter(model, rounds=it) for it in (False, True))
        self._session = session
        varying = (it for it in self._exact.nodes() if it not in self._exact.constants)
        self._margin = _QUANTISED_MARGIN if any(map(is_q_or_dq, varying)) else _MARGIN

    def compare(self, inputs: dict[str, Array], tolerance: float | None) -> Verdict:
        """Raises ValueError if the engines or the whole model do not take the inputs."""
        try:
            found = self._session.run(inputs)
        except InvalidArgumentError as error:
            raise ValueError(str(error)) from None
        except Error as error:
            return Verdict([], tolerance or 0, f"the ranks failed: {error}")
        problems: list[str] = []
        with progress_bar(self._exact, *[self._rounded] * (tolerance is None)) as bar:
            require_no_nan(expected := _outputs(self._exact, inputs, problems, bar.update))
            if tolerance is None:
                rounded = _outputs(self._rounded, inputs, problems, bar.update)
                limits = {
                    it: _tolerance(it, rounded[it], expected[it], self._margin) for it in rounded
                }
            else:
                limits = dict.fromkeys(expected, tolerance)
        errors = [
            OutputError(
                it, root_mean_square(found[it], expected[it]) if it in found else np.inf, at
            )
            for it, at in limits.items()
        ]
        wrong = next((it.output for it in errors if it.error > it.tolerance), None)
        fault = wrong and (
            f"the engines' {wrong} is further from the whole model's than its tolerance. If the "
            "ranks pass without --engines, the cause lies in the engines"
        )
        unchecked = [
            str(it.name) for it in self._exact.model.graph.outputs if it.name not in limits
        ]
        failure = failure_of([fault, *problems[:1]], unchecked)
        return Verdict(errors, max(limits.values(), default=0), failure, [], unchecked)


def _outputs(
    whole: Interpreter, inputs: dict[str, Array], problems: list[str], advance: Callable[[], object]
) -> dict[str, Array]:
    values, random = whole.given(inputs), np.random.default_rng(0)
    for node in whole.walk(values, problems):
        is_product = is_op(node, "MatMul", "Gemm", "Conv", "Einsum", "Attention")
        if whole.rounds and is_product and (result := node.outputs[0]) in values:
            depth = max(values[node.inputs[0]].shape[-1:], default=1)  # type: ignore[index]
            values[result] = _as_on_tensor_cores(values[result], depth, random)
        advance()
    return whole.outputs(values)


def _as_on_tensor_cores(product: Array, depth: int, random: np.random.Generator) -> Array:
    """Adds noise for the rounding that TensorRT may add to that of the model's types.

    It rounds the operands of a float32 product to TF32, and may keep a float16 product's running
    sum in float16.
    """
    roundings = {"float32": 2, "float16": depth / _TENSOR_CORE_DEPTH / 2}.get(product.dtype.name)
    if not roundings or not product.size or not product.ndim:
        return product
    size = np.abs(wide := widened(product))
    size = np.nan_to_num(np.hypot(size, np.median(size, -1, keepdims=True)), posinf=0)
    noise = random.standard_normal(size.shape, np.float32) * size * (_ROUNDING * roundings**0.5)
    with np.errstate(over="ignore"):
        return (wide + noise).astype(product.dtype)


def _tolerance(name: str, rounded: Array, exact: Array, margin: int) -> float:
    if (own := root_mean_square(rounded, exact)) > _WIDEST_TOLERANCE / 2:
        raise ValueError(
            f"in the whole model's own types, rounding or overflow changes {name} by {own:.2g} of "
            "its values, so an engine's fault could not be told from that"
        )
    return min(max(margin * own, TOLERANCE), _WIDEST_TOLERANCE)
