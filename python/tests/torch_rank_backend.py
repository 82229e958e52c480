"""torch_rank.py's checks of the backend for `torch.distributed`, and ranks that disagree."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch_rank_support import (
    DEVICE,
    FOLDER,
    RANK,
    drawn,
    listed,
    near,
    on_gpu_in_a_graph,
    ops,
    refused,
)

import trt_allreduce as ta
import trt_allreduce.torch
from trt_allreduce.tensorrt._session import tensors
from trt_allreduce.torch._vote import Votes


@listed
def a_repeated_sum_of_the_backend_is_right_for_every_kind_of_tensor(comm):
    """On a GPU, a group's later sums of plain tensors take a shorter way than its first."""
    group = dist.new_group()
    for dtype in [torch.float16, torch.bfloat16, torch.float32] * 2:
        values = torch.arange(6, device=DEVICE).to(dtype)
        views = values.clone(), values.repeat(2)[::2], torch._neg_view(-values), values[:0]
        for x in views:
            wanted = (2 * x).tolist()
            dist.all_reduce(x, group=group)
            assert x.tolist() == wanted
    assert group.counts == {("allreduce", "trt_allreduce"): 24}


@listed
def a_tensor_that_wraps_another_is_unwrapped_or_refused(comm):
    def pending():
        return functional.all_reduce(torch.ones(4, device=DEVICE), "sum", dist.group.WORLD)

    dist.all_reduce(x := pending())
    assert x.tolist() == ops.all_reduce(pending()).tolist() == [4] * 4
    replicated = DTensor.from_local(x.wait(), init_device_mesh(DEVICE, (2,)))
    for call in comm.all_reduce, dist.all_reduce:
        with refused("type DTensor only wraps others"):
            call(replicated[1:])


@listed
def the_backend_does_what_it_can_and_hands_on_the_rest(comm):
    group, other = dist.new_group(), "nccl" if DEVICE == "cuda" else "gloo"
    terms = [drawn(rank, 4, 6) for rank in (0, 1)]
    x, total = terms[RANK], sum(terms)
    dist.all_reduce(strided := x.clone().T, group=group)
    dist.all_gather(parts := [torch.empty_like(x) for _ in terms], x, group=group)
    dist.reduce_scatter_tensor(half := torch.empty_like(x[:2]), x, group=group)
    dist.all_to_all_single(swapped := torch.empty_like(x), x, group=group)
    near(
        [strided, parts, half, swapped],
        [total.T, terms, total.chunk(2)[RANK], torch.cat([it.chunk(2)[RANK] for it in terms])],
    )
    near(functional.all_to_all_single(x, None, None, group) + 0, swapped)
    assert {library for _, library in group.counts} == {"trt_allreduce"}
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        return  # NCCL refuses two ranks on one GPU.
    dist.all_reduce(largest := x.clone(), dist.ReduceOp.MAX, group=group)
    dist.all_reduce(integers := torch.full([3], RANK + 1, device=DEVICE), group=group)
    dist.broadcast(copy := x.clone(), 1, group=group)
    dist.barrier(group)
    near([largest, integers.tolist(), copy], [torch.maximum(*terms), [3] * 3, terms[1]])
    assert [
        group.counts[it] for it in [("allreduce", other), ("broadcast", other), ("barrier", "gloo")]
    ] == [2, 1, 1]


@listed
def a_call_that_one_rank_refuses_pairs_with_no_other(comm):
    x = torch.ones(2, device=DEVICE)

    def fails(call, synchronize):
        with refused("refused"):
            call()
            synchronize()

    with ta.torch.communicator_of(device=DEVICE, timeout=120) as other:
        other.bind("other")
        if RANK:
            with refused("`world_size` is 3"):
                ops.all_gather(x, 3, group="other")
        fails(lambda: ops.all_gather(x, 2, group="other"), other.synchronize)
        dist.barrier()
    group = dist.new_group()
    if RANK:
        with refused("parse"):
            dist.all_gather_into_tensor(x.repeat(2), x.to_sparse(), group)
    fails(lambda: dist.all_gather_into_tensor(x.repeat(2), x, group), lambda: dist.barrier(group))


@listed
def a_call_that_one_rank_refuses_while_compiling_pairs_with_no_other(comm):
    x = torch.ones(2, device=DEVICE)
    with ta.torch.communicator_of(device=DEVICE, timeout=120) as other:
        other.bind("other")
        if RANK:
            with refused("cannot take axis 5"):
                torch.compile(lambda it: ops.all_gather(it, 2, 5, "other"), backend="eager")(x)
        with refused("refused"):
            ops.all_gather(x, 2, group="other")
            other.synchronize()
        dist.barrier()


@listed
def a_session_takes_one_element_of_any_stride_or_with_the_negative_bit(comm):
    x = torch.tensor([2j], device=DEVICE)
    for view in x.imag, x.conj().imag, x.imag[0], x.imag[:0]:
        found = tensors.to_numpy(tensors.converted("x", view, "float32"), "float32")
        assert found.tolist() == tensors.from_numpy(found, view).tolist() == view.tolist()


@listed
def an_all_to_all_that_a_rank_does_not_join_names_it_and_fails_the_group(comm):
    with ta.torch.communicator_of(device=DEVICE, timeout=120) as other:
        if RANK == 0:
            with refused("rank 1 stayed silent"):
                Votes(other, dist.HashStore(), 0.01).is_unanimous(True)
            with refused("aborted"):
                other.check()
        dist.barrier()


@listed
def an_abort_ends_an_asynchronous_call_on_the_cpu(comm):
    for call in dist.all_reduce, lambda x, **how: dist.all_to_all_single(x.clone(), x, **how):
        call(x := torch.ones(2), group=(group := dist.new_group()))
        if RANK == 0:
            work = call(x, group=group, async_op=True)
            group.abort()
            with refused("aborted"):
                work.wait()
        dist.barrier()


@listed
def a_first_send_needs_no_other_call_of_the_peer(comm):
    """In a larger group, the ranks that only look on would not come to make Gloo's."""
    group, x = dist.new_group(), torch.full([2], RANK)
    if RANK == 0:
        sending = dist.isend(x, 1, group)
    dist.barrier()
    if RANK == 0:
        sending.wait()
    else:
        dist.recv(x, 0, group)
    assert x.tolist() == [0, 0]


@listed
def dtensor_runs_on_our_kernels(comm):
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).to(DEVICE),
        drawn(0, 5, 16),
    )
    wanted, mesh = model(x), init_device_mesh(DEVICE, (2,))
    parallelize_module(
        model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, src_data_rank=None
    )
    mesh.get_group().counts.clear()
    near(model(x), wanted)
    assert mesh.get_group().counts == {("allreduce", "trt_allreduce"): 1}


@listed
def a_llama_under_tp_plan_auto_matches_the_whole(comm):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
    whole = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=100)).eval()
    whole.save_pretrained(FOLDER / "llama")
    dist.barrier()
    split = LlamaForCausalLM.from_pretrained(FOLDER / "llama", tp_plan="auto")
    ids, counts = torch.arange(10, device=DEVICE).view(2, 5), dist.group.WORLD.counts
    counts.clear()
    near(split(ids).logits, whole.to(DEVICE)(ids).logits)
    # Two in each layer, and one behind the embedding in the versions of Transformers that split it.
    splits_embedding = any("embed_tokens" in name for name in split.tp_plan)
    assert counts["allreduce", "trt_allreduce"] == 4 + splits_embedding, counts
    assert {library for _, library in counts} == {"trt_allreduce"}, counts
    if DEVICE == "cuda":
        near(
            on_gpu_in_a_graph(lambda it: split(it, use_cache=False).logits, ids), whole(ids).logits
        )
