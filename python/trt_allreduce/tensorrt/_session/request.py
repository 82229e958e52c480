"""What a session asks of the runner of its ranks' models."""

from collections.abc import Container
from typing import Any, NamedTuple, Protocol

from ..._comm.group import Group
from .tensors import TensorSpec


class Store(Protocol):
    """The memory of a cache, on each rank's device."""

    # Those of rank 0's model for the cache, without the keys and values.
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


class Step(NamedTuple):
    """Reads a store's first rows, and appends each sequence's count of tokens at its length."""

    store: Any
    rows: int
    lengths: list[int]
    counts: list[int]


class Request(NamedTuple):
    # The inputs that all ranks take alike, and the others by rank.
    whole: dict[str, Any]
    parts: dict[str, list[Any]]
    # The outputs that stay on the ranks' devices.
    kept: Container[str]
    # An array of the library and the device that the outputs are to have.
    like: Any
    step: Step | None = None


class Runner(Protocol):
    # By rank.
    inputs: list[dict[str, TensorSpec]]
    outputs: list[dict[str, TensorSpec]]
    # Whether the models run only with a cache.
    needs_cache: bool
    # The default of the group's setting.
    max_blocks: int | None

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Refuses the shapes of rank 0's inputs if no run could take them."""

    def store(self, batch: int, length: int) -> Store: ...

    def run(self, group: Group, request: Request) -> dict[str, list[Any]]:
        """The parts of each output.

        A kept output has one on each rank's device, and a split one a NumPy array for each rank.
        Any other has just one, which is whole, and is like the request's array.
        """

    def detach(self) -> None:
        """Drops all that belongs to the group."""
