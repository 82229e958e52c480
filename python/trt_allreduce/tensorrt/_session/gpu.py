"""Runs the ranks' engines, and replays a CUDA graph for shapes that have come before."""

import sys
import weakref
from collections.abc import Container, Hashable
from functools import partial
from operator import le
from pathlib import Path
from typing import Any

from ..._comm.communicator import Communicator
from ..._comm.group import Group
from ..._errors import AbortedError, Error, InvalidArgumentError
from ..._folder.layout import engine_path
from .._cache_inputs import SLOTS, TOKENS
from .._runtime import context_bytes, create_context, creator_of
from . import cuda
from .gpu_store import GpuStore
from .graph_cache import GraphCache
from .rank import Execution, Rank
from .request import Request
from .transfers import Inputs, Transfers


class FailedCaptureError(Error):
    """A capture has failed the group. The call can be repeated on a new one, and runs eagerly."""


class GpuRunner:
    def __init__(self, folder: Path, devices: list[str], group: str, split: Container[str]) -> None:
        self._streams = cuda.Streams(gpus := [int(name.removeprefix("cuda:")) for name in devices])
        self.max_blocks = cuda.max_blocks(gpus)
        creator_of("AllReduce")
        self._ranks = [Rank(engine_path(folder, it.rank), it) for it in self._streams.each]
        first, self._group, self._split = self._ranks[0], group, split
        self.needs_cache = SLOTS in first.inputs
        self.inputs = [
            {TOKENS: it.inputs[TOKENS]} if SLOTS in it.inputs else it.inputs for it in self._ranks
        ]
        self.outputs = [rank.outputs for rank in self._ranks]
        if any(set(rank.shape_inputs) != set(first.shape_inputs) for rank in self._ranks):
            raise InvalidArgumentError(
                f"the engines in {folder} are of different models: their shape tensors differ"
            )
        self._bounds = {
            name: [tuple(it) for it in first.engine.get_tensor_profile_shape(name, 0)]
            for name, spec in first.inputs.items()
            if -1 in spec.shape
        }
        # By profile.
        self._eager: dict[int, list[Execution]] = {}
        self._graphs: GraphCache[Transfers] = GraphCache()
        # A graph has the addresses of its cache, so each has its own graphs. They are freed only
        # with the next cache, since any thread may drop one, and destroying a context waits for the
        # whole GPU.
        self._of_stores: dict[weakref.ref[GpuStore], GraphCache[Transfers]] = {}
        self._unfinished: list[Execution] = []
        self._can_capture = True

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        for name, (least, _, most) in self._bounds.items():
            shape = shapes[name]
            if not (all(map(le, least, shape)) and all(map(le, shape, most))):
                raise InvalidArgumentError(
                    f"rank 0's {name} has the shape {shape}, but its engine "
                    f"was built for {least} to {most}"
                )

    def store(self, batch: int, length: int) -> GpuStore:
        for dead in [it for it in self._of_stores if it() is None]:
            self._drop_graphs(self._of_stores[dead])
            del self._of_stores[dead]
        store = GpuStore(self._ranks, batch, length)
        # Its steps have only a few shapes.
        self._of_stores[weakref.ref(store)] = GraphCache(sys.maxsize)
        return store

    def run(self, group: Group, request: Request) -> dict[str, list[Any]]:
        step, inputs = request.step, Inputs(request, self._streams, self._ranks)
        graphs = self._of_stores[weakref.ref(step.store)] if step else self._graphs
        # A graph has fixed addresses. Arrays that come back to theirs get one that reads them
        # there, and for others there is one that reads copies.
        choices: list[tuple[Hashable, list[dict[str, int]]]] = [(inputs.key, [])]
        if inputs.locations and any(in_place := inputs.in_place(self._ranks)):
            choices.insert(0, ((inputs.key, *(tuple(it.items()) for it in in_place)), in_place))
        for key, addresses in choices:
            if transfers := graphs.look_up(key):
                operations = transfers.uploads(inputs) + transfers.launches
                break
            if self._can_capture and graphs.admits(key):
                work = partial(
                    self._run_and_capture, group, request, inputs, addresses, graphs, key
                )
                transfers, operations = group.uninterrupted(work), b""
                break
        else:
            work = partial(self._run_eagerly, group, request, inputs, choices[0][1])
            transfers, operations = group.uninterrupted(work), b""
        return transfers.finish(operations, request, self._split, inputs)

    def _run_and_capture(
        self,
        group: Group,
        request: Request,
        inputs: Inputs,
        addresses: list[dict[str, int]],
        graphs: GraphCache[Transfers],
        key: Hashable,
    ) -> Transfers:
        """TensorRT needs a run with the same shapes before a capture."""
        self._eager_executions(group, request)
        if not (executions := self._new_executions(group, request)):
            # The contexts of an engine of TensorRT 8.6 may be unable to share its profile.
            self._can_capture = False
            return self._run_eagerly(group, request, inputs, addresses)
        transfers = self._run(group, executions, request, inputs, addresses, ())
        if self._can_capture and self._capture(group, executions):
            graph_of = (it.graph[0] for it in executions if it.graph)
            transfers.launches = b"".join(map(cuda.launch, range(len(executions)), graph_of))
            self._unfinished = []
            if evicted := graphs.add(key, transfers):
                self._drop(evicted.executions)
        else:
            # The outputs are still to be read, by the shapes and the addresses that stay.
            self._drop(self._unfinished)
        return transfers

    def _run_eagerly(
        self, group: Group, request: Request, inputs: Inputs, addresses: list[dict[str, int]]
    ) -> Transfers:
        executions = self._eager_executions(group, request)
        return self._run(group, executions, request, inputs, addresses, request.kept)

    def _run(
        self,
        group: Group,
        executions: list[Execution],
        request: Request,
        inputs: Inputs,
        addresses: list[dict[str, int]],
        separate: Container[str],
    ) -> Transfers:
        step = request.step
        for number, (rank, execution) in enumerate(zip(self._ranks, executions, strict=True)):
            shapes, own = inputs.shapes(number), addresses[number] if addresses else {}
            if step:
                own = own | (past := step.store.addresses[number])
                shapes |= {it: (step.rows, *rank.inputs[it].shape[1:]) for it in past}
            on_host = inputs.on_host[number] if inputs.on_host else {}
            with rank.stream.entered():
                rank.bind(execution, shapes, on_host, own, separate)
        transfers = Transfers(self._streams, self._ranks, executions, inputs, step)
        self._streams.run(transfers.uploads(inputs), inputs)
        if step and step.store.clearing:
            self._streams.run(step.store.clearing, step.store)
            step.store.clearing = b""

        # TensorRT may wait for its stream after a change of shape, so each rank needs a thread.
        def run_rank(comm: Communicator) -> None:
            rank = self._ranks[comm.rank]
            with rank.stream.entered():
                rank.enqueue(executions[comm.rank], comm)

        group.run(run_rank)
        self._streams.synchronize()
        # TensorRT waits for the GPU to learn such a shape, and a capture allows no wait.
        if any(it.data_dependent for it in executions):
            self._can_capture = False
        return transfers

    def _capture(self, group: Group, executions: list[Execution]) -> bool:
        """Whether every rank has got a graph."""
        try:
            for rank, execution, comm in zip(self._ranks, executions, group.comms, strict=True):
                with rank.stream.entered():
                    execution.graph = rank.stream.capture(partial(rank.enqueue, execution, comm))
            return True
        except Error:
            if group.is_aborted:
                raise AbortedError("the group was aborted") from None
        # The engine has just run, so it is the capture that it refuses, as a loop does whose
        # condition depends on the data.
        self._can_capture = False
        try:
            for comm in group.comms:
                comm.check()
        except Error as error:
            # A layer of ours that follows in the broken capture cannot launch, and so aborts.
            raise FailedCaptureError(str(error)) from None
        return False

    def _profile_for(self, request: Request) -> int:
        """The last profile of the engines for a cache is the best for steps of one token."""
        is_one_token = request.step and request.whole[TOKENS].shape[1] == 1
        return self._ranks[0].engine.num_optimization_profiles - 1 if is_one_token else 0

    def _eager_executions(self, group: Group, request: Request) -> list[Execution]:
        if not self._eager:
            self._attach(group)
        if (profile := self._profile_for(request)) not in self._eager:
            if not (made := self._new_executions(group, request)):
                raise Error(
                    f"TensorRT cannot take the engine's profile {profile}: its log says why"
                )
            self._eager[profile], self._unfinished = made, []
        return self._eager[profile]

    def _attach(self, group: Group) -> None:
        """Peers can address this memory, so a large sum between layers needs no staging copy."""
        blocks = group.run(
            lambda comm: comm.allocate(max(context_bytes(self._ranks[comm.rank].engine), 1))
        )
        for rank, memory in zip(self._ranks, blocks, strict=True):
            rank.memory = memory
        self._streams.attach(group.comms)
        # TensorRT need not attach a later profile's layers until the rank's thread first runs them.
        group.run(lambda comm: comm.bind(self._group))

    def _new_executions(self, group: Group, request: Request) -> list[Execution]:
        """Empty if they cannot take the profile. Until they have an owner, `detach` drops them."""
        profile, self._unfinished = self._profile_for(request), []
        for rank, comm in zip(self._ranks, group.comms, strict=True):
            with rank.stream.entered():
                made = Execution(create_context(rank.engine, comm, self._group, memory=rank.memory))
                made.context.temporary_allocator = rank.allocator
                self._unfinished.append(made)
                # Now, since the profile's layers find the communicator that was bound last.
                if self._bounds and not rank.take_profile(made, profile):
                    self._drop(self._unfinished)
                    return []
        return list(self._unfinished)

    def detach(self) -> None:
        self._streams.detach()
        for graphs in self._graphs, *self._of_stores.values():
            self._drop_graphs(graphs)
        while self._eager:
            self._drop(self._eager.popitem()[1])
        self._drop(self._unfinished)
        for rank in self._ranks:
            rank.memory = None
            rank.allocator.clear()

    def _drop_graphs(self, graphs: GraphCache[Transfers]) -> None:
        while graphs.graphs:
            self._drop(graphs.graphs.popitem()[1].executions)

    def _drop(self, executions: list[Execution]) -> None:
        """TensorRT frees a context's resources on the GPU that is current."""
        while executions:
            with self._ranks[len(executions) - 1].stream.entered():
                # A traceback may keep the execution until a collection, which could then destroy
                # these on a rank's thread, and wait there for the whole GPU.
                dropped = executions.pop()
                dropped.graph = dropped.context = None
