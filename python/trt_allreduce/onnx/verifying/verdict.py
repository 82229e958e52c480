"""What a comparison found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class OutputError:
    """The worst rank's relative error in an output, or in a block before it."""

    output: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class BlockError:
    """The relative error at a collective."""

    block: str
    tag: int
    # None if the whole model has no such tensor. What follows it is then compared instead.
    error: float | None


@dataclass(frozen=True)
class Verdict:
    errors: list[OutputError]
    # With engines each output has its own, and this is the largest.
    tolerance: float
    # What went wrong first, and its likely cause.
    failure: str | None = None
    blocks: list[BlockError] = field(default_factory=list)
    # The outputs that depend on an operator which nothing can run.
    unchecked: list[str] = field(default_factory=list)
    # Of the inputs on which the comparison was made.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        is_near = all(it.error <= it.tolerance for it in self.errors)
        return is_near and self.failure is None and not self.unchecked


def failure_of(reasons: list[str | None], unchecked: list[str]) -> str | None:
    """One line for each reason, and for what was not checked."""
    lines = [*reasons, f"these outputs were not checked: {', '.join(unchecked)}" * bool(unchecked)]
    return "\n".join(dict.fromkeys(filter(None, lines))) or None
