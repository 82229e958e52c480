"""A backend for torch.distributed. What our kernels cannot do goes to NCCL or to Gloo."""

import socket
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves

from .._communicator import Communicator, unique_id

BACKEND = "trt_allreduce"
_SUMMED_TYPES = torch.float16, torch.bfloat16, torch.float32
_MAX_RANKS = 8


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """`counts[method, library]` says how often "trt_allreduce", "nccl" or "gloo" has run a method.

    Ranks must choose alike, so the choice depends only on the operation and the type.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.counts: Counter[tuple[str, str]] = Counter()
        self._store, self._timeout, self._name = store, timeout, ""
        self._comms: dict[str, Communicator] = {}
        # Every rank must help to make Gloo's group, and its first call may be a send between two.
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        self._others: dict[str, Any] = {"gloo": gloo}
        store.set(f"host {rank}", socket.gethostname())
        self._is_a_node = (
            size <= _MAX_RANKS and len({store.get(f"host {it}") for it in range(size)}) == 1
        )

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    # PyTorch's own would look for a backend that is registered with the group.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def _set_group_desc(self, description: str) -> None:
        pass

    def shutdown(self) -> None:
        for comm in self._comms.values():
            comm.close()
        for other in self._others.values():
            other.shutdown()

    def abort(self) -> None:
        for library in (*self._comms.values(), *self._others.values()):
            library.abort()

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        if not self._sums(tensors, opts):
            return self._hand_on("allreduce", tensors, opts or dist.AllreduceOptions())
        return self._run("allreduce", "all_reduce", tensors, tensors)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Any:
        if not self._sums(tensors, opts):
            return self._hand_on("allreduce_coalesced", tensors, opts)
        return self._run("allreduce_coalesced", "all_reduce", tensors, tensors)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        if not self._is_a_node:
            return self._hand_on_each("_allgather_base", outputs, inputs, opts)
        return self._run("all_gather_single", "all_gather", inputs, outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        if not self._sums(inputs, opts):
            return self._hand_on_each("_reduce_scatter_base", outputs, inputs, opts)
        return self._run("reduce_scatter_single", "reduce_scatter", inputs, outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> Any:
        # Sizes that are equal on this rank need not be on the others.
        if output_sizes or input_sizes or len(input) % self.size() or not self._is_a_node:
            return self._hand_on("alltoall_base", output, input, output_sizes, input_sizes, opts)
        return self._run("all_to_all_single", "all_to_all", [input], [output])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        if not self._is_a_node or len(inputs) != 1 or len({it.shape for it in outputs[0]}) != 1:
            return self._hand_on("allgather", outputs, inputs, opts)
        stacked = inputs[0].new_empty((len(outputs[0]), *outputs[0][0].shape))
        self._run("allgather", "all_gather", inputs, [stacked])
        with torch.no_grad():
            for output, part in zip(outputs[0], stacked, strict=True):
                output.copy_(part)
        return _done(outputs[0])

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Any:
        if (
            not self._sums(outputs, opts)
            or len(outputs) != 1
            or len({it.shape for it in inputs[0]}) != 1
        ):
            return self._hand_on("reduce_scatter", outputs, inputs, opts)
        return self._run("reduce_scatter", "reduce_scatter", [torch.stack(inputs[0])], outputs)

    def barrier(self, opts: Any = None) -> Any:
        """Gloo's waits only for the CPUs, so it comes after this rank's own calls have ended."""
        for comm in self._comms.values():
            comm.synchronize()
        return self._hand_on("barrier", dist.BarrierOptions())

    # Their names before PyTorch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = (
        reduce_scatter_single,
        reduce_scatter_single_coalesced,
    )
    alltoall_base = all_to_all_single

    def _sums(self, tensors: list[Tensor], opts: Any) -> bool:
        is_sum = opts is None or opts.reduceOp == dist.ReduceOp.SUM
        is_dense = all(it.dtype in _SUMMED_TYPES and it.layout == torch.strided for it in tensors)
        return bool(self._is_a_node and is_sum and is_dense)

    def _run(
        self, method: str, collective: str, inputs: list[Tensor], outputs: list[Tensor]
    ) -> Any:
        self.counts[method, BACKEND] += 1
        with torch.no_grad():
            for source, target in zip(inputs, outputs, strict=True):
                dense = target.contiguous()
                flat = [
                    it.view(-1)
                    for it in (dense if source is target else source.contiguous(), dense)
                ]
                getattr(self._communicator(source.device), collective)(*flat)
                if dense is not target:
                    target.copy_(dense)
        return _done(outputs)

    def _communicator(self, device: torch.device) -> Communicator:
        """Made at the first call, since a program makes many groups that it never uses."""
        if device.type not in self._comms:
            if self.rank() == 0:
                self._store.set(f"id {device.type}", unique_id())
            uid, seconds = (
                bytes(self._store.get(f"id {device.type}")),
                self._timeout.total_seconds(),
            )
            self._comms[device.type] = Communicator(
                self.size(), uid, self.rank(), str(device), seconds, name=f"torch {self._name}"
            )
        return self._comms[device.type]

    def _hand_on(self, method: str, *arguments: Any) -> Any:
        on_gpu = any(getattr(it, "is_cuda", False) for it in tree_leaves(arguments))
        library = "nccl" if on_gpu else "gloo"
        if library not in self._others:
            store = dist.PrefixStore(library, self._store)
            self._others[library] = dist.ProcessGroupNCCL(
                store, self.rank(), self.size(), self._timeout
            )
        self.counts[method, library] += 1
        return getattr(self._others[library], method)(*(it for it in arguments if it is not None))

    def _hand_on_each(
        self, method: str, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Any:
        for output, input in zip(outputs, inputs, strict=True):
            self._hand_on(method, output, input, opts).wait()
        return _done(outputs)


def _done(result: list[Tensor]) -> Any:
    """Our kernels run on the caller's stream, so there is nothing to wait for."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _handed_on(method: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._hand_on(method, *arguments)


for _method in "alltoall broadcast gather recv recv_anysource reduce scatter send".split():
    setattr(ProcessGroup, _method, _handed_on(_method))

dist.Backend.register_backend(BACKEND, ProcessGroup, devices=["cpu", "cuda"])
