"""The rules for ONNX's Attention and RotaryEmbedding, which can be split by heads only.

Their tensors have the axes batch, head, token and column, or else batch, token and column, where
the columns of all heads lie side by side and an attribute says how many heads there are.
"""

from typing import Any

import numpy as np

from ..graph.nodes import require
from ..graph.shapes import Shape
from .operation import Operation, rule
from .placements import Selection
from .stops import require_aligned

# The attributes that count heads, each with the input whose heads it counts.
_COUNTS = {"num_heads": 0, "q_num_heads": 0, "kv_num_heads": 1}


@rule("RotaryEmbedding")
def _rotary(op: Operation) -> list[Selection]:
    _wanted_heads(op, "num_heads")
    return [op.want]


@rule("Attention")
def _attention(op: Operation) -> list[Selection]:
    """Its inputs are query, key, value, mask, past key and past value."""
    queries, keys = _queries_and_keys(op)
    given = zip(op.node.inputs, [queries, keys, keys, None, keys, keys], strict=False)
    found = [
        {} if value is None or heads is None else _by_heads(op.shape(index), heads)
        for index, (value, heads) in enumerate(given)
    ]
    if any(op.node.inputs[3:4]) and len(mask := op.shape(3)) > 2 and mask[-3] != 1:
        require(mask[-3] == len(queries), "its mask may or may not be broadcast over the heads")
        found[3] = {len(mask) - 3: queries}
    return found


def outputs(op: Operation) -> list[Selection]:
    """Of Attention: its result, the present key and value, and the scores."""
    queries, keys = _queries_and_keys(op)
    return [op.want, *({} if it.all() else {1: it} for it in (keys, keys, queries))]


def attributes(op: Operation, reads: list[Selection]) -> dict[str, int]:
    return {
        name: round(count * mask.mean())
        for name, index in _COUNTS.items()
        if (count := op.node.attributes.get_int(name))
        for mask in reads[index].values()
    }


def _count(op: Operation, name: str) -> int:
    shape = op.shape(_COUNTS[name])
    count: Any = shape[1] if len(shape) == 4 else op.node.attributes.get_int(name)
    is_fixed = shape[1 if len(shape) == 4 else 2].is_Integer
    require(count and is_fixed, "its number of heads is not fixed")
    return int(count)


def _wanted_heads(op: Operation, name: str) -> Any:
    axis = 1 if len(op.result) == 4 else 2
    require_aligned(op.want.keys() == {axis}, "it would not be split by heads")
    columns = op.want[axis].reshape(_count(op, name), -1)
    require_aligned((columns == columns[:, :1]).all(), "a rank would get only a part of a head")
    return columns[:, 0]


def _queries_and_keys(op: Operation) -> tuple[Any, Any]:
    queries = _wanted_heads(op, "q_num_heads")
    groups = queries.reshape(_count(op, "kv_num_heads"), -1).sum(axis=1)
    are_equal = len(set(groups) - {0}) == 1
    require_aligned(are_equal, "a rank's key-value heads would have unequal groups")
    return queries, groups > 0


def _by_heads(shape: Shape, heads: Any) -> Selection:
    if heads.all():
        return {}
    if len(shape) == 4:
        return {1: heads}
    require(shape[2].is_Integer, "the width of its heads is not fixed")
    return {2: np.repeat(heads, int(shape[2]) // len(heads))}
