"""What a comparison found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OutputError:
    """The worst rank's largest difference, over the output's largest value."""

    output: str
    error: float


@dataclass(frozen=True)
class Verdict:
    errors: list[OutputError]
    tolerance: float
    # Why the ranks gave no outputs, if so.
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None and all(it.error <= self.tolerance for it in self.errors)
