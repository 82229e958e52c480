"""What a split found. A node with no name goes by its output's."""

from dataclasses import dataclass, field

from ..report import Report


@dataclass(frozen=True)
class SplitBlock:
    """`node` is its last product. `kind` is "attention", "MLP" or "output head"."""

    node: str
    kind: str
    tag: int


@dataclass(frozen=True)
class WholeProduct:
    node: str
    stopped_by: str
    reason: str


@dataclass(frozen=True)
class ShardReport:
    """A block has one collective: an all-gather for an output layer, and else an all-reduce."""

    blocks: list[SplitBlock]
    left_whole: list[WholeProduct]
    # The inputs and outputs of which each rank has only a part.
    split_tensors: list[str]
    # By rank: its share of the weights of all products but output layers, and of all weights.
    block_shares: list[float]
    weight_shares: list[float] = field(default_factory=list)
    fusion: Report = field(default_factory=Report)
