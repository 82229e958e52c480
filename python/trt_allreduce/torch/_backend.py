"""A backend for torch.distributed. What our kernels cannot do goes to NCCL or to Gloo."""

import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native.library import limits
from ._libraries import BACKEND, SUM, SUMMED_TYPES, Libraries, tensors_in
from ._work import Work


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """`counts[method, library]` says how often "trt_allreduce", "nccl" or "gloo" has run a method.

    Ranks must choose the same library. So the choice depends only on what they must all pass alike,
    which is the operation, the type and the parts' sizes, and never on shapes or strides.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._libraries = Libraries(store, rank, size, timeout)
        self.counts, self._description = self._libraries.counts, ""
        store.set(f"host {rank}", socket.gethostname())
        self._is_a_node = (
            size <= limits().node_ranks
            and len({store.get(f"host {it}") for it in range(size)}) == 1
        )

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    # PyTorch's own versions of these look for a backend that is registered with the group. Only a
    # backend that is written in C++ can be.
    def _set_group_name(self, name: str) -> None:
        self._libraries.name = name

    def getGroupName(self) -> str:  # noqa: N802
        return self._libraries.name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(
            name=self.getBackendName,
            supports_splitting=False,
            supports_coalescing=device.type == "cuda",
        )

    def _start_coalescing(self, device: torch.device) -> None:
        self._libraries.batch = []

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._libraries.end_batch()

    def shutdown(self) -> None:
        self._libraries.shutdown()

    def abort(self) -> None:
        self._libraries.abort()

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        if (work := self._libraries.sum_again(tensors, opts)) is not None:
            return work
        if not self._sums(tensors, opts):
            return self._hand_on("allreduce", tensors, opts)
        return self._run("allreduce", "all_reduce", tensors, tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Any:
        if not self._sums(tensors, opts):
            return self._hand_on("allreduce_coalesced", tensors, opts)
        return self._run("allreduce_coalesced", "all_reduce", tensors, tensors, opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        if not self._is_a_node:
            return self._hand_on_each("_allgather_base", outputs, inputs, opts)
        return self._run("all_gather_single", "all_gather", inputs, outputs, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        if not self._sums(inputs, opts):
            return self._hand_on_each("_reduce_scatter_base", outputs, inputs, opts)
        return self._run("reduce_scatter_single", "reduce_scatter", inputs, outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> Any:
        libraries, ranks = self._libraries, self.size()
        is_even = (
            output.numel() == input.numel()
            and _splits_evenly(output, output_sizes, ranks)
            and _splits_evenly(input, input_sizes, ranks)
        )

        def call() -> Any:
            # A rank knows only the parts that it sends and receives. Those may be equal while two
            # other ranks' are not, whether or not it gives sizes. So the ranks have to confer.
            if self._is_a_node and libraries.everywhere(is_even, input.device):
                return libraries.ours("all_to_all_single", "all_to_all", [input], [output], opts)
            arguments = output, input, output_sizes, input_sizes, opts
            return libraries.theirs("alltoall_base", input.is_cuda, *arguments)

        return libraries.in_order(call, [output], opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        if not self._is_a_node or not _are_equal_parts(outputs):
            return self._hand_on("allgather", outputs, inputs, opts)
        return self._run("allgather", "all_gather", inputs, outputs, opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Any:
        if not self._sums(outputs, opts) or not _are_equal_parts(inputs):
            return self._hand_on("reduce_scatter", outputs, inputs, opts)
        return self._run("reduce_scatter", "reduce_scatter", inputs, outputs, opts)

    def barrier(self, opts: Any = None) -> Any:
        """Gloo's waits only for the CPUs, so it comes after this rank's own calls have ended."""

        def call() -> Any:
            self._libraries.synchronize()
            return self._libraries.theirs("barrier", False, opts or dist.BarrierOptions())

        return self._libraries.in_order(call, [], opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._point_to_point("send", tensors, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._point_to_point("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self._point_to_point("recv_anysource", tensors, tag)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _sums(self, tensors: list[Tensor], opts: Any) -> bool:
        for tensor in tensors:
            if tensor.dtype not in SUMMED_TYPES or tensor.layout is not torch.strided:
                return False
        return self._is_a_node and (opts is None or opts.reduceOp == SUM)

    def _run(
        self, method: str, collective: str, inputs: list[Any], outputs: list[Any], opts: Any
    ) -> Any:
        call = partial(self._libraries.ours, method, collective, inputs, outputs, opts)
        return self._libraries.in_order(call, tensors_in(outputs), opts)

    def _hand_on(self, method: str, *arguments: Any) -> Any:
        # A rank that is not the root of a gather has no output, and its input tells the device.
        outputs = tensors_in(arguments[:1]) or tensors_in(arguments)
        call = partial(self._libraries.theirs, method, outputs[0].is_cuda, *arguments)
        return self._libraries.in_order(call, outputs, arguments[-1])

    def _hand_on_each(
        self, method: str, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Any:
        def call() -> Any:
            pairs = zip(outputs, inputs, strict=True)
            works = [self._libraries.theirs(method, x.is_cuda, out, x, opts) for out, x in pairs]
            return works[0] if len(works) == 1 else Work(outputs, works)

        return self._libraries.in_order(call, outputs, opts)

    def _point_to_point(self, method: str, tensors: list[Tensor], *arguments: int) -> Any:
        """These pair by peer and tag, and so do not queue behind collectives."""
        libraries, on_gpu = self._libraries, tensors[0].is_cuda
        if not on_gpu or not (size := _size_of_uncoalesced_batch()):
            return libraries.batched(libraries.theirs(method, on_gpu, tensors, *arguments))
        batch = libraries.batch = libraries.batch or []
        try:
            batch.append(libraries.theirs(method, on_gpu, tensors, *arguments))
        except BaseException:
            libraries.end_batch()
            raise
        return libraries.end_batch() if len(batch) == size else None


def _size_of_uncoalesced_batch() -> int:
    """How many calls the `batch_isend_irecv` that makes this one has, or 0 if it coalesces them.

    NCCL can deadlock on a batch that is not coalesced. Before PyTorch 2.16, that function does not
    coalesce for a group that is written in Python, and only its frame tells of the batch.
    """
    # Between this frame and that one are `_point_to_point`, `send` and `isend`, or those of `recv`.
    frame = sys._getframe(3).f_back
    if frame is None or frame.f_code is not dist.batch_isend_irecv.__code__:
        return 0
    return 0 if "cm" in frame.f_locals else len(frame.f_locals["p2p_op_list"])


def _splits_evenly(tensor: Tensor, sizes: list[int], ranks: int) -> bool:
    if not (shape := tensor.shape) or shape[0] % ranks:
        return False
    return not sizes or list(sizes) == [shape[0] // ranks] * ranks


def _are_equal_parts(lists: list[list[Tensor]]) -> bool:
    return len(lists) == 1 and len({it.numel() for it in lists[0]}) == 1


def _handed_on(method: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._hand_on(method, *arguments)


for _method in "allgather_coalesced alltoall broadcast gather gather_single reduce scatter".split():
    setattr(ProcessGroup, _method, _handed_on(_method))

dist.Backend.register_backend(BACKEND, ProcessGroup, devices=["cpu", "cuda"])
