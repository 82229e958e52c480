"""The libraries that run a process group's calls: ours, NCCL and Gloo."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._arrays.tracing import refuse_if_tracing, running_tracer
from .._comm.communicator import Communicator, unique_id
from .._native.arguments import element_type
from .._native.library import AUTO_STRATEGY, check, library
from ._order import StreamOrder, ThreadOrder
from ._staging import Copies, flat, staged, write_back
from ._vote import Votes
from ._work import OnStream, Work

BACKEND = "trt_allreduce"
SUM, SUMMED_TYPES = dist.ReduceOp.SUM, (torch.float16, torch.bfloat16, torch.float32)
_SUMMED_CODES = {it: element_type(it).code for it in SUMMED_TYPES}
_OUR_SUMS = "allreduce", BACKEND
# What a synchronous call on a GPU returns, as the caller's stream needs no wait. NCCL returns None
# there, but C++ would wrap a None from Python in a `Work` that crashes. A new one is slow to make.
_ENQUEUED = Work([])


class Libraries:
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self.name = ""
        self.counts: Counter[tuple[str, str]] = Counter()
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._comms: dict[str, Communicator] = {}
        self._votes: dict[str, Votes] = {}
        # Every rank must help to make Gloo's group, and its first call may be a send between two.
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        self._others: dict[str, Any] = {"gloo": gloo}
        self._threads, self._streams = ThreadOrder(), StreamOrder()
        # While calls are being coalesced: their `Work`, and whether NCCL holds some of them back.
        self.batch: list[Any] | None = None
        self._nccl_is_batching = False
        # NCCL keeps only the addresses of a call that it holds back, so our copies must live on.
        self._held_for_nccl: Copies = []

    def in_order(self, call: Callable[[], Any], outputs: list[Tensor], opts: Any) -> Any:
        """Makes a collective call after the group's earlier ones. No `outputs` means the CPU."""
        if outputs and outputs[0].is_cuda:
            return self.batched(call())
        return self.batched(self._threads.run(call, outputs, is_async(opts), self.abort))

    def ours(
        self, method: str, collective: str, inputs: list[Any], outputs: list[Any], opts: Any
    ) -> Work | None:
        """Runs our kernels on each input and its output. Either may be a list of equal parts."""
        self.counts[method, BACKEND] += 1
        results = tensors_in(outputs)
        device = results[0].device
        comm = self._communicator(device)
        # A tensor on another GPU is refused below, and must not become the one to follow.
        if (on_gpu := results[0].is_cuda) and comm.device == str(device):
            self._streams.follow(device.index)
        for source, target in zip(inputs, outputs, strict=True):
            copies: Copies = []
            try:
                out = flat(target, self._size, copies)
                x = out if source is target else flat(source, self._size, [])
            except BaseException as refusal:
                comm.refuse(str(refusal))
                raise
            getattr(comm, collective)(x, out)
            if copies:
                write_back(copies)
        if on_gpu and (is_async(opts) or self.batch is not None):
            return Work(results, [OnStream(self._streams.stream, comm.check)])
        return _ENQUEUED if on_gpu else None

    def sum_again(self, tensors: list[Tensor], opts: Any) -> Work | None:
        """`in_order` and `ours` in short, for the call that a model makes in every layer.

        That is a synchronous sum of one plain tensor, on the GPU and the stream of the last call.
        For any other it does nothing, and gives None.
        """
        if len(tensors) != 1 or type(x := tensors[0]) is not Tensor or self.batch is not None:
            return None
        if (
            not x.is_cuda
            or (gpu := x.get_device()) != self._streams.gpu
            or (stream := torch._C._cuda_getCurrentRawStream(gpu)) != self._streams.handle
            or (dtype := _SUMMED_CODES.get(x.dtype)) is None
            or x.layout is not torch.strided
            or not x.is_contiguous()
            or x.is_neg()
            or opts is None
            or opts.asyncOp
            or opts.reduceOp != SUM
            or running_tracer()
        ):
            return None
        try:
            handle, address = self._comms["cuda"]._handle, x.data_ptr()
        except RuntimeError:
            return None  # The long way raises this again, and counts it as a refusal.
        self.counts[_OUR_SUMS] += 1
        if status := library().trtar_all_reduce(
            handle.pointer, address, address, x.numel(), dtype, AUTO_STRATEGY, 0, stream
        ):
            check(status)
        return _ENQUEUED

    def theirs(self, method: str, on_gpu: bool, *arguments: Any) -> Any:
        """Runs a method of NCCL or Gloo. It writes at most its first argument."""
        # These methods bypass PyTorch's dispatcher, so a tracer would not see the call.
        refuse_if_tracing()
        other = self._nccl() if on_gpu else self._others["gloo"]
        self.counts[method, "nccl" if on_gpu else "gloo"] += 1
        copies: Copies = []
        inputs: Copies = []
        sends = method == "send" or (method == "broadcast" and self._rank == arguments[1].rootRank)
        first = staged(arguments[0], inputs if sends else copies)
        rest = [staged(it, inputs) for it in arguments[1:] if it is not None]
        work = getattr(other, method)(first, *rest)
        if self._nccl_is_batching:
            self._held_for_nccl += inputs
        # NCCL gives no `Work` for a synchronous call, nor for one that it holds back.
        if work is None or copies:
            return Work(tensors_in(arguments[:1]), [work] if work else [], copies)
        return work

    def everywhere(self, holds: bool, device: torch.device) -> bool:
        """Whether something holds on every rank. Each kind of device has its own order of calls."""
        if (votes := self._votes.get(kind := device.type)) is None:
            store, seconds = dist.PrefixStore(kind, self._store), self._timeout.total_seconds()
            votes = self._votes[kind] = Votes(self._communicator(device), store, seconds)
        return votes.is_unanimous(holds)

    def batched(self, work: Any) -> Any:
        """What a call returns. While NCCL holds it back, a wait must not read its result."""
        if self.batch is None:
            return work
        self.batch.append(work)
        return Work([]) if self._nccl_is_batching else work

    def end_batch(self) -> Work:
        works, self.batch = self.batch or [], None
        if self._nccl_is_batching:
            self._nccl_is_batching = False
            works.insert(0, self._others["nccl"]._end_coalescing())
            self._held_for_nccl = []
        return Work([], [it for it in works if it is not None])

    def synchronize(self) -> None:
        for comm in list(self._comms.values()):
            comm.synchronize()

    def shutdown(self) -> None:
        self._threads.finish(self.abort)
        for comm in self._comms.values():
            comm.close()
        for other in self._others.values():
            other.shutdown()

    def abort(self) -> None:
        for it in (*self._comms.values(), *self._others.values()):
            it.abort()

    def _communicator(self, device: torch.device) -> Communicator:
        """Made at the first call, since a program makes many groups that it never uses."""
        if (comm := self._comms.get(kind := device.type)) is None:
            if self._rank == 0:
                self._store.set(f"id {kind}", unique_id())
            uid, seconds = bytes(self._store.get(f"id {kind}")), self._timeout.total_seconds()
            comm = self._comms[kind] = Communicator(
                self._size, uid, self._rank, str(device), seconds, name=f"torch {self.name}"
            )
        return comm

    def _nccl(self) -> Any:
        if (nccl := self._others.get("nccl")) is None:
            store = dist.PrefixStore("nccl", self._store)
            nccl = dist.ProcessGroupNCCL(store, self._rank, self._size, self._timeout)
            self._others["nccl"] = nccl
        if self.batch is not None and not self._nccl_is_batching:
            nccl._start_coalescing()
            self._nccl_is_batching = True
        return nccl


def is_async(opts: Any) -> bool:
    """A method that is called with no options returns at once, in PyTorch's own backends."""
    return bool(getattr(opts, "asyncOp", True))


def tensors_in(given: Any) -> list[Tensor]:
    """The tensors of nested lists."""
    found = []
    for it in given:
        if isinstance(it, Tensor):
            found.append(it)
        elif isinstance(it, list):
            found += tensors_in(it)
    return found
