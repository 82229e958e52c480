"""What a rewrite or a fusion found. A node with no name goes by its output's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rewritten:
    node: str
    tag: int


@dataclass(frozen=True)
class LeftAlone:
    node: str
    reason: str


@dataclass(frozen=True)
class NotFused:
    node: str
    tag: int
    reason: str


@dataclass(frozen=True)
class FusedProduct:
    """A MatMul or Gemm, and the plugin that took it: "MatMulAllReduce" or "NormMatMul"."""

    node: str
    plugin: str


@dataclass(frozen=True)
class Report:
    """Each `DistCollective` node is in `rewritten` or in `left_alone`.

    Unless fusion is off, each all-reduce, whether new or already in the model, is in `not_fused`
    or has its tag in `fused`. `epilogues` says, by tag, what was fused with it.

    Where products are fused, each is in `products` or in `products_left`, and an all-reduce that
    goes into one is in no list of its own. `residuals_left` names the products behind which the
    addition of the residual stays.
    """

    rewritten: list[Rewritten] = field(default_factory=list)
    left_alone: list[LeftAlone] = field(default_factory=list)
    fused: list[int] = field(default_factory=list)
    not_fused: list[NotFused] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    epilogues: dict[int, str] = field(default_factory=dict)
    products: list[FusedProduct] = field(default_factory=list)
    products_left: list[LeftAlone] = field(default_factory=list)
    residuals_left: list[LeftAlone] = field(default_factory=list)
