"""Checks a request, shares it among the ranks, and replaces a group that has failed."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from ..._comm.group import Group
from ..._errors import Error, InvalidArgumentError, UnavailableError
from ..._folder.layout import Layout, reading
from ..._native import driver
from ..._native.device import HOST, Device
from ..._native.handle import ProcessLocal
from . import tensors
from .cache import Cache
from .gpu import FailedCaptureError, GpuRunner
from .request import Request, Runner
from .tensors import Resident, TensorSpec

T = TypeVar("T")
# A cache's rows and a model's tokens are numbered in int32.
_INT32_END = 2**31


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
        try:
            with reading(Path(folder)):
                self._layout, self.devices = _place(Path(folder), devices)
                if self.devices[0] == HOST:
                    # It needs the package onnx, which a server with GPUs does not.
                    from .host import HostRunner

                    self._runner: Runner = HostRunner(Path(folder), self._layout)
                else:
                    self._runner = GpuRunner(Path(folder), self.devices, group, self._layout.splits)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        self.inputs = _whole_specs(self._layout, self._runner.inputs, f"{folder}: the input")
        self.outputs = _whole_specs(self._layout, self._runner.outputs, f"{folder}: the output")
        self._settings = {"name": group} | settings
        if settings.get("max_blocks") is None and not os.environ.get("TRTAR_MAX_BLOCKS"):
            self._settings["max_blocks"] = self._runner.max_blocks
        # A signal handler runs on a thread that may hold the lock, so that must be reentrant.
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._is_running = self._has_failed = self._is_closed = self._is_aborted = False
        self._identity = object()
        self._group: Group | None = Group(self.devices, **self._settings)

    def cache(self, batch: int = 1, length: int = 4096) -> Cache:
        """Room on the ranks' devices for a decoder's keys and values, of `batch` sequences of up
        to `length` tokens each."""
        for name, value in ("batch", batch), ("length", length):
            if not isinstance(value, Integral) or value < 1:
                raise InvalidArgumentError(f"`{name}` is {value!r}: use a positive integer")
        batch, length = int(batch), int(length)
        if batch * (length + 1) >= _INT32_END:
            raise InvalidArgumentError(f"a cache of {batch}x{length} has more than 2^31 tokens")
        store = self._exclusively(partial(self._runner.store, batch, length))
        width = self.outputs["logits"].shape[-1] if "logits" in store.outputs else -1
        cache = Cache(store, batch, length, width if width > 0 else _INT32_END, self._exclusively)
        if batch > 1 and self.devices[0] != HOST:
            self._exclusively(partial(cache._self_test, self._on_ranks))
        return cache

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        keep: Iterable[str] | str | None = None,
        cache: Cache | None = None,
        last: bool = False,
    ) -> dict[str, Any]:
        """The whole model's outputs, in the library and on the device of the first input array.

        The outputs that `keep` names, in which * stands for any text, stay on the ranks' devices.

        With a `cache`, the inputs are each sequence's new tokens, which the call appends to it.
        The outputs are then those of the new tokens, or with `last` of each sequence's last.

        After an error of the ranks, the next call makes a new group.
        """
        if not isinstance(inputs, dict | Mapping):
            raise InvalidArgumentError(
                f"the inputs must be a dictionary of {', '.join(self.inputs)}"
            )
        if cache is not None:
            if not isinstance(cache, Cache) or cache._exclusively != self._exclusively:
                raise InvalidArgumentError("`cache` is not from this session's method `cache`")
            if keep:
                raise InvalidArgumentError("a call with a cache cannot also keep its outputs")
            return self._exclusively(partial(cache._append, inputs, last, self._on_ranks))
        if last or self._runner.needs_cache:
            cause = "`last` is for a cache" if last else "the engines were built for a cache"
            raise InvalidArgumentError(f"{cause}: pass cache=session.cache(batch, length)")
        return self._exclusively(partial(self._on_ranks, self._request(inputs, keep)))

    def _exclusively(self, work: Callable[[], T]) -> T:
        if os.getpid() != self._pid:
            raise InvalidArgumentError(
                "this session was made before a fork, and its ranks are in the parent: make the "
                "session in the process that runs it"
            )
        with self._lock:
            if self._is_closed:
                raise InvalidArgumentError("the session is closed")
            if self._is_running:
                raise InvalidArgumentError(
                    "a signal handler cannot run the session during the call that it interrupted"
                )
            try:
                self._is_running = True
                return work()
            finally:
                self._is_running = False
                if self._is_closed:
                    self._leave()

    def _on_ranks(self, request: Request) -> dict[str, Any]:
        try:
            try:
                outputs = self._runner.run(self._usable_group(), request)
            except FailedCaptureError:
                self._has_failed = True
                outputs = self._runner.run(self._usable_group(), request)
        except BaseException:
            self._has_failed, self._is_aborted = True, False
            self._leave()
            raise
        return {name: self._joined(name, parts, request) for name, parts in outputs.items()}

    def abort(self) -> None:
        """Fails the call that is running, or else the next one. Any thread may call it."""
        # After a failure there is no group, so the next one must be told.
        self._is_aborted = True
        if group := self._group:
            group.abort()

    def close(self) -> None:
        """Waits for the call that is running, and frees the group.

        A signal handler cannot wait for the call that it has interrupted, which then frees it.
        """
        self._is_closed = True
        # A forked child has none of the ranks' threads, and may have inherited the lock locked.
        if os.getpid() == self._pid:
            with self._lock:
                if not self._is_running:
                    self._leave()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _usable_group(self) -> Group:
        if self._has_failed:
            self._leave()
        group = self._group = self._group or Group(self.devices, **self._settings)
        if self._is_aborted:
            group.abort()
        return group

    def _leave(self) -> None:
        """If a Ctrl-C ends it early, `_has_failed` stays set, and the next call does the rest."""
        if (group := self._group) and os.getpid() == self._pid:
            group.abort()
            group.close(self._runner.detach)
        self._group, self._has_failed = None, False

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

    def _request(self, inputs: Mapping[str, Any], keep: Iterable[str] | str | None) -> Request:
        kept, layout = self._outputs_named(keep), self._layout
        if inputs.keys() != self.inputs.keys():
            raise InvalidArgumentError(
                f"the model takes {', '.join(self.inputs)}, but got {', '.join(map(str, inputs))}"
            )
        whole, parts, shapes = {}, {}, {}
        for name, (dtype, shape) in self.inputs.items():
            given = inputs[name]
            if not isinstance(given, Resident):
                given = tensors.converted(name, given, dtype)
            elif (given.owner, given.dtype, given.split) != (
                self._identity,
                dtype,
                layout.splits.get(name),
            ):
                raise InvalidArgumentError(
                    f"the input {name} was kept by another session, or has another type or split"
                )
            if not _fit(shape, given.shape):
                raise InvalidArgumentError(
                    f"the input {name} has the shape {tuple(given.shape)}, but the model takes "
                    f"{shape}"
                )
            if isinstance(given, Resident):
                parts[name] = given.parts
            elif name in layout.splits:
                parts[name] = [layout.part(name, given, rank) for rank in range(layout.ranks)]
            else:
                whole[name] = given
            shapes[name] = tuple((parts[name][0] if name in parts else given).shape)
        self._runner.check(shapes)
        like = next((it for it in inputs.values() if not isinstance(it, Resident)), None)
        return Request(whole, parts, kept, like)

    def _joined(self, name: str, parts: list[Any], request: Request) -> Any:
        split = self._layout.splits.get(name)
        if name in request.kept:
            shape = tuple(self._layout.whole_shape(name, list(parts[0].shape)))
            return Resident(self.outputs[name].dtype, shape, split, parts, self._identity)
        if split is None:
            return parts[0]
        return tensors.from_numpy(self._layout.joined(name, parts), request.like)


def _whole_specs(
    layout: Layout, by_rank: list[dict[str, TensorSpec]], what: str
) -> dict[str, TensorSpec]:
    """The whole model's inputs or outputs, if every rank has its part of each, and no others."""
    whole = {
        name: TensorSpec(it.dtype, tuple(layout.whole_shape(name, list(it.shape))))
        for name, it in by_rank[0].items()
    }
    for rank, specs in enumerate(by_rank):
        for name in whole | specs:
            own, wanted = specs.get(name), whole.get(name)
            if wanted:
                shape = layout.own_shape(name, list(wanted.shape), rank)
                wanted = TensorSpec(wanted.dtype, tuple(shape))
            if not (own and wanted and own.dtype == wanted.dtype and _fit(own.shape, wanted.shape)):
                found, due = (f"{it.dtype} {it.shape}" if it else "absent" for it in (own, wanted))
                raise InvalidArgumentError(
                    f"{what} {name} of rank {rank} is {found}, but by rank 0 and the layout it is "
                    f"{due}. The files are of different models: shard and build the model again"
                )
    return whole


def _fit(first: Sequence[int], second: Sequence[int]) -> bool:
    for a, b in zip(first, second, strict=False):
        if a != b and a != -1 and b != -1:
            return False
    return len(first) == len(second)


def _gpu_count() -> int:
    try:
        return driver.gpu_count()
    except Error as error:
        raise UnavailableError(
            f'the CUDA driver does not work ({error}): to run on the CPU, pass devices="host"'
        ) from None


def _place(folder: Path, devices: Sequence[int | str] | str | None) -> tuple[Layout, list[str]]:
    """The folder's layout, and the name of each rank's device."""
    if isinstance(devices, str | int):
        devices = str(devices).replace(",", " ").split() or None
    names = [Device(it).name for it in devices or ()]
    on_host = names[0] == HOST if names else not _gpu_count()
    layout = Layout.load(folder, "onnx" if on_host else "plan")
    if on_host and set(names) <= {HOST}:
        return layout, [HOST] * layout.ranks
    names = names or [f"cuda:{gpu}" for gpu in range(_gpu_count())][: layout.ranks]
    if len(names) != layout.ranks or HOST in names:
        raise InvalidArgumentError(
            f"{folder} has {layout.ranks} ranks, and the devices are {', '.join(names)}: list a "
            "GPU for each"
        )
    return layout, names
