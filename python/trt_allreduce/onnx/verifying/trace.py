"""Runs the ranks in float32, and records what the whole model is then compared with."""

import math
import threading
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import numpy as np
import onnx_ir as ir

from ..._comm.communicator import Communicator
from ..._comm.group import Group
from ..._errors import Error
from ..graph.nodes import attribute, is_op, label, reads, stored
from ..graph.plugins import NAMESPACE, PLUGINS
from . import float32_plugins
from .difference import sample
from .interpreter import Interpreter, is_plugin
from .runtime import Array, widened

# Ranks share the cores, so one may lag by as long as a whole run takes.
_TIMEOUT_SECONDS = 3600
# A collective's result may be in no tensor of the whole model until a bias or a residual is added
# or one product's columns are cut out. So it is followed through a few such nodes.
_FOLLOWED = "Add", "Cast", "Div", "Gather", "Identity", "Mul", "Reshape", "Slice"
_MOST_FOLLOWED = 3


@dataclass(eq=False)
class Checkpoint:
    """A tensor that every rank has whole after a collective."""

    name: str | None
    shape: tuple[int, ...]
    sample: Array
    load: Callable[[], Array]


@dataclass(eq=False)
class Block:
    """What leads up to one collective."""

    name: str
    tag: int
    checkpoints: list[Checkpoint] = field(default_factory=list)


@dataclass
class RankTrace:
    outputs: dict[str, Callable[[], Array]] = field(default_factory=dict)
    # Only rank 0 has checkpoints. What another makes of a sum shows in the next sum or an output.
    blocks: list[Block] = field(default_factory=list)
    # By block, a checksum of the term that this rank added, which is 0 for zeros.
    terms: list[int | None] = field(default_factory=list)
    # The shapes and samples of the tensors that the whole model has too.
    samples: dict[str, tuple[tuple[int, ...], Array]] = field(default_factory=dict)
    # The tensors whose values reach an output other than as the term of a sum.
    unsummed: set[str | None] = field(default_factory=set)
    # Why nothing could run some of its nodes.
    problems: list[str] = field(default_factory=list)


class Recorder:
    """Tensors go into `file`, since those of all blocks may not fit in memory.

    `whole` is the whole model's graph, if a rank's tensor or node is known to stand for the one of
    the same name there.
    """

    def __init__(
        self, file: IO[bytes], whole: ir.Graph | None, advance: Callable[[], object]
    ) -> None:
        self._file, self._advance = file, advance
        self._names = {it.name: node for node in whole or () for it in node.outputs}
        self._lock = threading.Lock()

    def run(
        self, ranks: list[Interpreter], inputs: list[dict[str, Array]]
    ) -> tuple[list[RankTrace], str | None]:
        """The traces, as far as the ranks got, and why they failed if they did."""
        traces = [RankTrace() for _ in ranks]

        def run_rank(comm: Communicator) -> None:
            self._run_rank(comm, ranks[comm.rank], inputs[comm.rank], traces[comm.rank])
            # Otherwise a rank that lacks the last collective would leave its peers to wait.
            comm.all_reduce(np.zeros(0, np.float32), tag=2**32 - 1)

        try:
            with Group(["host"] * len(ranks), timeout=_TIMEOUT_SECONDS) as group:
                group.run(run_rank)
        except (Error, ValueError) as error:
            return traces, f"the ranks failed: {error}"
        return traces, None

    def _run_rank(
        self, comm: Communicator, rank: Interpreter, inputs: dict[str, Array], trace: RankTrace
    ) -> None:
        graph, followed = rank.model.graph, dict[ir.Value, tuple[Block, int]]()

        def keep(block: Block, value: ir.Value | None, array: Array, steps: int) -> None:
            name = value.name if value and value.name in self._names else None
            if is_number(array := widened(array)):
                saved = self._saved(array)
                block.checkpoints.append(Checkpoint(name, array.shape, sample(array), saved))
            if value and not name and steps < _MOST_FOLLOWED:
                followed[value] = block, steps + 1

        def run_plugin(node: ir.Node, arrays: list[Array]) -> tuple[Array, ...]:
            outputs, term, total = float32_plugins.run(comm, node, arrays)
            if node.graph is graph and "tag" in PLUGINS[node.op_type].fields:
                trace.terms.append(None if term is None else _checksum(term))
                trace.blocks.append(block := Block(self._name_of(node), attribute(node, "tag", 0)))
                is_whole = node.op_type not in ("ReduceScatter", "AllToAll")
                made = zip(node.outputs, outputs, strict=True) if is_whole else ()
                for value, array in ((None, total), *made) if comm.rank == 0 else ():
                    keep(block, value, array, 0)
            return outputs

        values, trace.unsummed = rank.given(inputs, run_plugin), _unsummed(graph)
        for node in rank.walk(values, trace.problems):
            for value in (it for it in node.outputs if it in values):
                if value.name in self._names and is_number(values[value]):
                    trace.samples[str(value.name)] = values[value].shape, sample(values[value])
                earlier = [followed[it] for it in node.inputs if it in followed]
                if earlier and is_op(node, *_FOLLOWED):
                    block, steps = min(earlier, key=lambda it: it[1])
                    keep(block, value, values[value], steps)
            if comm.rank == 0:
                self._advance()
        trace.outputs = {name: self._saved(it) for name, it in rank.outputs(values).items()}

    def _name_of(self, collective: ir.Node) -> str:
        """A name that `shard` has made up would mean nothing to the user."""
        name, own = block_name(collective), self._names.get(collective.outputs[-1].name)
        return block_name(own) if own and name.startswith(f"{NAMESPACE}/") else name

    def _saved(self, array: Array) -> Callable[[], Array]:
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.write(_bytes(array))
        return partial(self._load, start, array.shape, array.dtype)

    def _load(self, start: int, shape: tuple[int, ...], dtype: Any) -> Array:
        self._file.seek(start)
        data = self._file.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)


def is_number(array: Array) -> bool:
    """Whether it is a tensor of floating-point numbers."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "fV"


def block_name(last: ir.Node) -> str:
    """That of the nearest product or embedding before a node."""
    queue, seen = deque([last]), {last}
    while queue:
        node = queue.popleft()
        table = stored(node.inputs[0]) if is_op(node, "Gather") else None
        is_lookup = table is not None and len(table.shape) > 1
        if is_lookup or "MatMul" in node.op_type or is_op(node, "Gemm", "Conv", "Einsum"):
            return label(node)
        if node is last or not is_plugin(node):
            inputs = node.inputs[:1] if is_plugin(node) else node.inputs
            sources = [it.producer() for it in inputs if it]
            queue += [it for it in sources if it and it not in seen and not is_op(it, "Shape")]
            seen.update(queue)
    return label(last)


def _unsummed(graph: ir.Graph) -> set[str | None]:
    found = set(graph.outputs)
    for node in reversed(graph):
        if found.isdisjoint(node.outputs) or is_op(node, "Shape", "Size"):
            continue
        if is_plugin(node) and PLUGINS[node.op_type].sums:
            found.update(filter(None, node.inputs[1:]))
        else:
            found.update(reads(node)[: 1 if is_op(node, "CastLike") else None])
    return {it.name for it in found}


def _checksum(array: Array) -> int:
    return zlib.crc32(_bytes(array)) + 1 if array.any() else 0


def _bytes(array: Array) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
