"""Checks a request, shares it among the ranks, and replaces a group that has failed."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from .. import _driver
from .._device import HOST, Device
from .._errors import InvalidArgumentError
from .._folder import Layout
from .._group import Group
from .._handle import ProcessLocal
from . import tensors
from .gpu import GpuRunner
from .tensors import Resident, TensorSpec


class Runner(Protocol):
    """Runs every rank's model. Its specs are rank 0's."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]

    def check(self, inputs: dict[str, Any]) -> None:
        """Refuses rank 0's inputs if no run could take their shapes."""

    def run(self, group: Group, inputs: list[dict[str, Any]]) -> None: ...

    def read(self, rank: int, name: str, like: Any) -> Any:
        """An output of the last run, as an array of the same library and device as `like`."""

    def keep(self, rank: int, name: str) -> Any:
        """A copy of it that stays on the rank's device, and has a `shape`."""

    def detach(self) -> None:
        """Drops all that belongs to the group."""


class Session(ProcessLocal):
    """The ranks of a folder that `shard` and `build` have written, in this process.

    Calls from several threads run one at a time, and so in the same order on every rank.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        devices: Sequence[int | str] | str | None = None,
        *,
        group: str = "tp",
        **settings: Any,
    ) -> None:
        """`devices` has each rank's GPU, or is "host" to run the ranks' ONNX files on the CPU.

        By default rank r is on GPU r, or on the host device if there is no GPU. `group` is that of
        the layers, and `settings` are those of `Communicator`, such as `timeout`.
        """
        self._layout, self.devices = _place(Path(folder), devices)
        self._runner: Runner
        if self.devices[0] == HOST:
            # It needs the package onnx, which a server with GPUs does not.
            from .host import HostRunner

            self._runner = HostRunner(Path(folder), self._layout.ranks)
        else:
            self._runner = GpuRunner(Path(folder), self.devices, group)
        self.inputs, self.outputs = (
            {
                name: TensorSpec(it.dtype, tuple(self._layout.whole_shape(name, list(it.shape))))
                for name, it in specs.items()
            }
            for specs in (self._runner.inputs, self._runner.outputs)
        )
        self._settings = {"name": group} | settings
        self._lock, self._is_closed, self._is_aborted = threading.Lock(), False, False
        self._identity = object()
        self._group: Group | None = Group(self.devices, **self._settings)

    def run(
        self, inputs: Mapping[str, Any], *, keep: Iterable[str] | str | None = None
    ) -> dict[str, Any]:
        """The whole model's outputs, in the library and on the device of the first input array.

        The outputs that `keep` names, in which * stands for any text, stay on the ranks' devices.

        After an error of the ranks, the next call makes a new group.
        """
        kept, whole = self._outputs_named(keep), self._checked(inputs)
        like = next((it for it in whole.values() if not isinstance(it, Resident)), None)
        splits = self._layout.splits
        by_rank = [
            {
                name: it.parts[rank]
                if isinstance(it, Resident)
                else tensors.part_of(it, splits.get(name), rank)
                for name, it in whole.items()
            }
            for rank in range(self._layout.ranks)
        ]
        self._runner.check(by_rank[0])
        with self._lock:
            if self._is_closed:
                raise InvalidArgumentError("the session is closed")
            self._group = self._group or Group(self.devices, **self._settings)
            if self._is_aborted:
                self._group.abort()
            try:
                self._runner.run(self._group, by_rank)
                return {
                    name: self._resident(name) if name in kept else self._read(name, like)
                    for name in self.outputs
                }
            except BaseException:
                self._leave()
                raise

    def abort(self) -> None:
        """Fails the call that is running, or else the next one. Any thread may call it."""
        # After a failure there is no group, so the next one must be told.
        self._is_aborted = True
        if group := self._group:
            group.abort()

    def close(self) -> None:
        """Waits for the call that is running, and frees the group."""
        with self._lock:
            self._is_closed = True
            self._leave()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _leave(self) -> None:
        group, self._group, self._is_aborted = self._group, None, False
        if group:
            group.abort()
            self._runner.detach()
            group.close()

    def _outputs_named(self, patterns: Iterable[str] | str | None) -> set[str]:
        named = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
            found = {name for name in self.outputs if name == pattern or fnmatchcase(name, pattern)}
            if not found:
                raise InvalidArgumentError(
                    f"there is no output {pattern}: there are {', '.join(self.outputs)}"
                )
            named |= found
        return named

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            raise InvalidArgumentError(
                f"the inputs must be a dictionary of {', '.join(self.inputs)}"
            )
        if inputs.keys() != self.inputs.keys():
            raise InvalidArgumentError(
                f"the model takes {', '.join(self.inputs)}, but got {', '.join(map(str, inputs))}"
            )
        checked = {}
        for name, given in inputs.items():
            dtype, shape = self.inputs[name]
            if not isinstance(given, Resident):
                given = tensors.converted(name, given, dtype)
            elif (given.owner, given.dtype, given.split) != (
                self._identity,
                dtype,
                self._layout.splits.get(name),
            ):
                raise InvalidArgumentError(
                    f"the input {name} was kept by another session, or has another type or split"
                )
            if len(given.shape) != len(shape) or any(
                a not in (-1, b) for a, b in zip(shape, given.shape, strict=True)
            ):
                raise InvalidArgumentError(
                    f"the input {name} has the shape {tuple(given.shape)}, but the model takes "
                    f"{shape}"
                )
            checked[name] = given
        return checked

    def _read(self, name: str, like: Any) -> Any:
        if name not in self._layout.splits:
            return self._runner.read(0, name, like)
        parts = [self._runner.read(rank, name, None) for rank in range(self._layout.ranks)]
        return tensors.from_numpy(self._layout.joined(name, parts), like)

    def _resident(self, name: str) -> Resident:
        parts = [self._runner.keep(rank, name) for rank in range(self._layout.ranks)]
        shape = tuple(self._layout.whole_shape(name, list(parts[0].shape)))
        return Resident(
            self.outputs[name].dtype, shape, self._layout.splits.get(name), parts, self._identity
        )


def _place(folder: Path, devices: Sequence[int | str] | str | None) -> tuple[Layout, list[str]]:
    """The folder's layout, and the name of each rank's device."""
    if isinstance(devices, str | int):
        devices = str(devices).replace(",", " ").split() or None
    names = [Device(it).name for it in devices or ()]
    on_host = names[0] == HOST if names else not _driver.gpu_names()
    try:
        layout = Layout.load(folder, "onnx" if on_host else "plan")
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None
    if on_host and set(names) <= {HOST}:
        return layout, [HOST] * layout.ranks
    names = names or [f"cuda:{gpu}" for gpu in range(len(_driver.gpu_names()))][: layout.ranks]
    if len(names) != layout.ranks or HOST in names:
        raise InvalidArgumentError(
            f"{folder} has {layout.ranks} ranks, and the devices are {', '.join(names)}: list a "
            "GPU for each"
        )
    return layout, names
