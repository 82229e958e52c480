"""The sizes of a cache that a rewritten decoder can take."""

import math
from typing import NamedTuple

import onnx_ir as ir

from ...tensorrt._cache_inputs import POSITIONS, TOKENS
from ..graph.inputs import declared, inputs_of
from ..graph.nodes import constant, is_op, scalar


class Limits(NamedTuple):
    # The only batch, if the export has a fixed one.
    batch: int | None
    length: float

    @classmethod
    def of(cls, graph: ir.Graph) -> "Limits":
        inputs = inputs_of(graph)
        batch = declared(inputs[TOKENS])[0]
        length = _rows_for(inputs[POSITIONS]) if POSITIONS in inputs else math.inf
        return cls(batch if isinstance(batch, int) else None, length)

    def check(self, batch: int, length: int) -> None:
        if self.batch not in (None, batch):
            raise ValueError(f"the model was exported for a batch of {self.batch}, not {batch}")
        if length > self.length:
            raise ValueError(
                f"the model has {self.length:.0f} positions, too few for a length of {length}"
            )


def _rows_for(positions: ir.Value) -> float:
    """Of the shortest table in which they are looked up. Beyond its end, a GPU would read zeros."""
    rows = [math.inf]
    for node, index in positions.uses():
        other = constant(node.inputs[0 if index else -1])
        if is_op(node, "Gather") and index == 1 and other is not None:
            rows.append(other.shape.numpy()[node.attributes.get_int("axis", 0)])
        elif is_op(node, "Add") and (offset := scalar(other)) is not None:
            rows.append(_rows_for(node.outputs[0]) - offset)
        elif is_op(node, "Cast", "Identity", "Reshape", "Unsqueeze") and index == 0:
            rows.append(_rows_for(node.outputs[0]))
    return min(rows)
