"""Inputs for a decoder whose past is its own.

Attention on random keys and values is ill-conditioned. With those, float16 changes SmolLM2's logits
by 9%, and with its own by 0.2%. Only the latter leaves a tolerance that can show an engine's fault.
"""

import re
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..graph.inputs import declared, inputs_of
from . import made_up
from .runtime import Array

Arrays = dict[str, Array]
TOKENS = "input_ids"


def pasts_of(graph: ir.Graph) -> dict[str, str]:
    """The inputs of the keys and values that grow, each with the output that goes on from it."""
    outputs, found = {it.name for it in graph.outputs}, {}
    for name, value in inputs_of(graph).items():
        present, shape = re.sub("^past(_key_values)?", "present", name), declared(value)
        if present != name and present in outputs and len(shape) == 4 and isinstance(shape[2], str):
            found[name] = present
    return found


def prompt(graph: ir.Graph, inputs: Arrays, length: int) -> Arrays:
    """Made-up inputs for the same batch, with that many tokens, no padding and an empty past."""
    pasts = pasts_of(graph)
    shapes = {name: [*inputs[name].shape[:2], 0, inputs[name].shape[3]] for name in pasts}
    for name, array in inputs.items():
        if name not in pasts and array.ndim > 1:
            shapes[name] = [len(array), length, *array.shape[2:]]
    made = next(made_up.attempts(graph, shapes))
    return {name: np.ones_like(it) if made_up.is_mask(name) else it for name, it in made.items()}


def with_own_past(graph: ir.Graph, inputs: Arrays, run: Callable[[Arrays], Arrays]) -> Arrays:
    """Replaces the past by what the model makes of a prompt, if it takes one."""
    pasts = pasts_of(graph)
    if not (length := min((inputs[it].shape[2] for it in pasts), default=0)):
        return inputs
    try:
        outputs = run(prompt(graph, inputs, length))
    except ValueError:
        return inputs
    made = {name: outputs[it] for name, it in pasts.items() if it in outputs}
    fitting = (name for name, it in made.items() if it.shape == inputs[name].shape)
    return inputs | {name: made[name].astype(inputs[name].dtype) for name in fitting}
