"""The tensors of a decoder that has been rewritten for a cache, and the shapes that they take.

The cache of a key or a value is [rows, heads, size]. Token t of sequence s is in the row
1 + t * batch + s, so the rows in use come first. Row 0 is zero, and stands for padding.
"""

# [batch, new]: the new tokens, padded on the right, and their positions.
TOKENS, POSITIONS = "input_ids", "position_ids"
# [batch, past]: the rows of each sequence's earlier tokens. Padding is on the left, and below 1.
SLOTS = "cache.slots"
# [batch, picked]: the tokens whose outputs are wanted, as indices into all `batch * new`.
PICKS = "cache.picks"
# With a number behind them: the rows in use, and the new tokens' rows as [batch, new, heads, size].
PAST, NEW = "cache.past.", "cache.new."

# The values of `new`. A step has one of a few shapes, so that each can have a CUDA graph.
NEW_TOKENS = 1, 8, 64, 256


def shapes_of(batch: int, new: int, past: int, picked: int) -> dict[str, list[int]]:
    """For PAST, only the first extent."""
    return {
        TOKENS: [batch, new],
        POSITIONS: [batch, new],
        SLOTS: [batch, past],
        PICKS: [batch, picked],
        PAST: [rows_of(batch, past)],
    }


def rows_of(batch: int, tokens: int) -> int:
    return 1 + batch * tokens


def longest(length: int) -> int:
    """The most of `past + new`. Even an empty past has one column, so that no tensor is empty."""
    return max(length, 2)
