"""A folder of ranks: its files' names, and which inputs and outputs stay split."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy

LAYOUT_FILE = "layout.json"
_FORMAT = 1


def model_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.onnx"


def engine_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.plan"


def stamp_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.stamp"


@dataclass(frozen=True)
class Split:
    axis: int
    # Each rank's indices on that axis. Ranks that share a key-value head both list it.
    indices: list[list[int]]

    @property
    def extent(self) -> int:
        return 1 + max(map(max, self.indices))


@dataclass(frozen=True)
class Layout:
    ranks: int
    splits: dict[str, Split] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path, suffix: str) -> Layout:
        """A folder with no layout holds as many ranks as files, and splits no input or output."""
        found = next(rank for rank in count() if not (folder / f"rank{rank}.{suffix}").exists())
        layout = cls._parse(folder / LAYOUT_FILE) if (folder / LAYOUT_FILE).exists() else cls(found)
        if found < max(layout.ranks, 1):
            raise ValueError(f"there is no {folder / f'rank{found}.{suffix}'}")
        return layout

    @classmethod
    def _parse(cls, path: Path) -> Layout:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] <= _FORMAT:
                splits = {name: Split(**split) for name, split in stored["splits"].items()}
                return cls(stored["ranks"], splits)._checked()
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"{path} is damaged: shard the model again") from None
        raise ValueError(f"{path} has a newer format than {_FORMAT}: upgrade trt-allreduce")

    def _checked(self) -> Layout:
        splits = self.splits.values()
        fit = all(len(it.indices) == self.ranks and it.extent > 0 and it.axis >= 0 for it in splits)
        if not (isinstance(self.ranks, int) and fit):
            raise ValueError("its splits do not fit its ranks")
        return self

    def save(self, folder: Path) -> None:
        (folder / LAYOUT_FILE).write_text(json.dumps({"format": _FORMAT, **asdict(self)}) + "\n")

    def whole_shape(self, name: str, own: list[Any]) -> list[Any]:
        split = self.splits.get(name)
        return [split.extent if split and axis == split.axis else it for axis, it in enumerate(own)]

    def own_shape(self, name: str, whole: list[Any], rank: int) -> list[Any]:
        split = self.splits.get(name)
        return [
            len(split.indices[rank]) if split and axis == split.axis else it
            for axis, it in enumerate(whole)
        ]

    def part(self, name: str, array: Any, rank: int) -> Any:
        """What a rank has of an input or an output, given as a NumPy array."""
        if (split := self.splits.get(name)) is None:
            return array
        return numpy.take(array, split.indices[rank], split.axis)

    def joined(self, name: str, parts: list[Any]) -> Any:
        """The inverse of `part`."""
        split = self.splits[name]
        _, firsts = numpy.unique(numpy.concatenate(split.indices), return_index=True)
        return numpy.take(numpy.concatenate(parts, split.axis), firsts, split.axis)
