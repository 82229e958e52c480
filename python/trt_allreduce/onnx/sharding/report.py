"""What a split found. A node with no name goes by its output's."""

from dataclasses import dataclass, field

from ..report import Report


@dataclass(frozen=True)
class SplitBlock:
    """`node` is its last product, and `tag` that of the collective, which blocks may share.

    An "attention", an "MLP" or an "embedding" ends in an all-reduce. An "output head" or a
    "modulation" ends in an all-gather.
    """

    node: str
    kind: str
    tag: int


@dataclass(frozen=True)
class WholeProduct:
    node: str
    stopped_by: str
    reason: str


@dataclass(frozen=True)
class WholeWeights:
    """Initializers that stay whole for one cause. `reason` gives it for the first, the largest."""

    reason: str
    bytes: int
    tensors: list[str]


@dataclass(frozen=True)
class ShardReport:
    blocks: list[SplitBlock]
    left_whole: list[WholeProduct]
    # The inputs and outputs of which each rank has only a part.
    split_tensors: list[str]
    # By rank: its share of the matrices of all products but output heads, and of all weights.
    block_shares: list[float]
    weight_shares: list[float]
    fusion: Report
    # By rank: the bytes of its weights.
    weight_bytes: list[int]
    # The collectives in one run.
    all_reduces: int
    all_gathers: int
    # All that a rank holds whole, with the most bytes first.
    whole_weights: list[WholeWeights]
    warnings: list[str] = field(default_factory=list)
