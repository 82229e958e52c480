"""Runs the plugins' nodes on a communicator of the host device."""

import zlib
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..._comm.communicator import Communicator
from ..._errors import MismatchError
from ..graph.plugins import PLUGINS, communicator_call, split_name
from .runtime import Array

_PARTS: WeakKeyDictionary[Communicator, dict[str, Communicator]] = WeakKeyDictionary()
_AGREED_SPLITS: WeakKeyDictionary[Communicator, set[str]] = WeakKeyDictionary()


def group_for(comm: Communicator, fields: Mapping[str, Any]) -> Communicator:
    """The communicator of a node's group, once the node has proved to be this rank's."""
    own = _part_of(comm, fields.get("group", ""))
    _agree_on_split(own, fields.get("split"))
    for name, wanted in ("world_size", own.world_size), ("rank", own.rank):
        if fields.get(name, wanted) != wanted:
            raise MismatchError(
                f"a node of rank {own.rank} of {own.world_size} has {name}={fields[name]}: give "
                "each rank its own model"
            )
    return own


def call(
    comm: Communicator, plugin: str, fields: Mapping[str, Any], inputs: list[Array]
) -> tuple[Array, ...]:
    """A node's outputs, from the real kernels."""
    # A fused norm works in place, and other nodes may read its inputs too. A product does not.
    convert = np.asarray if PLUGINS[plugin].operands else np.array
    arrays = [convert(it, order="C") for it in inputs]
    method, arguments, keywords = communicator_call(plugin, fields, arrays, comm.world_size)
    result = getattr(comm, method)(*arguments, **keywords)
    return tuple(result) if isinstance(result, tuple) else (result,)


def _part_of(comm: Communicator, group: str) -> Communicator:
    """The ranks' models have the same nodes, so all reach their first of a sub-group together."""
    if not (members := split_name(group)[1]):
        return comm
    parts = _PARTS.setdefault(comm, {})
    if group not in parts:
        if comm.rank not in members:
            raise MismatchError(f"rank {comm.rank} is not in the group {group}")
        parts[group] = comm.split(min(members), members.index(comm.rank)) or comm
    return parts[group]


def _agree_on_split(comm: Communicator, split: str | None) -> None:
    """A communicator's calls have no such field, so an empty sum compares it as its tag."""
    if split is None or split in _AGREED_SPLITS.setdefault(comm, set()):
        return
    try:
        comm.all_reduce(np.zeros(0, np.float32), tag=zlib.crc32(split.encode()))
    except MismatchError as error:
        raise MismatchError(
            f"the ranks disagree on their split, and rank {comm.rank}'s is {split}: give them the "
            "models of one folder"
        ) from error
    _AGREED_SPLITS[comm].add(split)
