"""torch_rank.py DEVICE FOLDER RANK 2: one of the two ranks of test_torch.py."""

import contextlib
import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import onnx
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import trt_allreduce as ta
import trt_allreduce.torch
from trt_allreduce.tensorrt._session import tensors
from trt_allreduce.torch._vote import Votes

DEVICE, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
ops = torch.ops.trt_allreduce
CHECKS = []


def listed(check):
    CHECKS.append(check)


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


class Mlp(nn.Module):
    """An MLP, its residual and norm, and an output head: whole, or one rank's part of them."""

    def __init__(self, rank=None):
        super().__init__()
        self.is_whole = rank is None
        weights = [(drawn(1, 16, 32), 1), (drawn(2, 32, 16), 0), (drawn(3, 16, 10), 1)]
        self.up, self.down, self.head = (
            nn.Parameter(it if rank is None else it.chunk(2, axis)[rank].clone())
            for it, axis in weights
        )
        self.weight, self.shift = nn.Parameter(drawn(4, 16)), nn.Parameter(drawn(5, 16))

    def forward(self, x):
        term = torch.relu(x @ self.up) @ self.down
        if self.is_whole:
            total = term + x
            normed = nn.functional.layer_norm(total, [16], self.weight, self.shift)
            return (normed + total + term) @ self.head
        normed, total = ops.all_reduce_layer_norm(term, x, self.weight, self.shift, tag=1)
        return ops.all_gather(
            (normed + total + ops.all_reduce(term, tag=2)) @ self.head, 2, -1, tag=3
        )


class Layers(nn.Module):
    """Two MLPs in float16, with every input that a product has: whole, or one rank's part."""

    def __init__(self, rank=None):
        super().__init__()
        self.is_whole = rank is None
        shapes = dict(up=(32, 16), gate=(32, 16), up_bias=(32,), gate_bias=(32,), down=(16, 32))
        shapes |= dict(bias=(16,), weight=(16,), shift=(16,))
        for seed, (name, shape) in enumerate(shapes.items()):
            value = (drawn(seed, *shape) / 4).half()
            if rank is not None and 32 in shape:
                value = value.chunk(2, shape.index(32))[rank].contiguous()
            setattr(self, name, nn.Parameter(value))

    def forward(self, x):
        if self.is_whole:
            return self.unfused(x)
        gate = dict(gate=self.gate, gate_bias=self.gate_bias, activation="silu", weight_offset=1.0)
        inner = ops.norm_matmul(x, self.weight, self.up, bias=self.up_bias, **gate)
        x = ops.matmul_all_reduce(inner, self.down, residual=x, tag=1)
        inner = ops.norm_matmul(x, self.weight, self.up, norm="layer", shift=self.shift, eps=0.5)
        return ops.matmul_all_reduce(inner, self.down, self.bias, x, tag=1) * 2

    def unfused(self, x):
        linear = nn.functional.linear
        normed = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)
        gate = nn.functional.silu(linear(normed, self.gate, self.gate_bias))
        x = x + linear(gate * linear(normed, self.up, self.up_bias), self.down)
        normed = nn.functional.layer_norm(x, [16], self.weight, self.shift, 0.5)
        return (x + linear(linear(normed, self.up), self.down, self.bias)) * 2


def near_float64(found, x):
    assert found.dtype == torch.half
    assert_close(found.double(), Layers().double()(x.double()), rtol=0.004, atol=0.02)


def near(found, wanted):
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@contextlib.contextmanager
def refused(cause):
    """PyTorch wraps some errors in its own."""
    try:
        yield
    except RuntimeError as error:
        assert cause in str(error)
    else:
        raise AssertionError(f"no error says {cause!r}")


def on_gpu_in_a_graph(run, x):
    """What a replay gives after `x` has doubled."""
    graph = torch.cuda.CUDAGraph()
    dist.barrier()
    with torch.cuda.graph(graph):
        y = run(x)
    x += x
    dist.barrier()
    graph.replay()
    return y


@listed
def every_operator_is_right_and_has_a_true_fake():
    terms = [drawn(rank, 4, 6) for rank in (0, 1)]
    x, total, residual, weight = terms[RANK], sum(terms), drawn(7, 4, 6), drawn(8, 6)
    normed = nn.functional.rms_norm(total + residual, [6], 1 + weight, 1e-6)
    for name, arguments, wanted in [
        ("all_reduce", [x.T], total.T),
        ("all_gather", [x, 2, 1], torch.cat(terms, 1)),
        ("reduce_scatter", [x, 2, -1], total.chunk(2, -1)[RANK]),
        ("all_to_all", [x], torch.cat([it.chunk(2)[RANK] for it in terms])),
        ("all_reduce_rms_norm", [x, residual, weight, None, 1e-6, 1.0], (normed, total + residual)),
    ]:
        near(getattr(ops, name)(*arguments), wanted)
        torch.library.opcheck(
            getattr(ops, f"_{name}"),
            tuple(arguments),
            test_utils=["test_schema", "test_faketensor"],
        )
    quantised, _ = ops.all_reduce_rms_norm(x, residual, weight, weight_offset=1.0, out_scale=0.5)
    assert_close(quantised.float() / 2, normed, rtol=0.07, atol=0.01)


@listed
def an_operator_has_no_gradient():
    for operator in ops.all_reduce, ops._all_reduce:
        with torch.enable_grad(), refused("no gradient"):
            operator(drawn(0, 3).requires_grad_()).sum().backward()


@listed
def it_compiles_with_no_graph_break():
    compiled = torch.compile(
        Mlp(RANK), fullgraph=True, dynamic=True, backend=os.environ["COMPILER"]
    )
    for tokens in 3, 5:
        near(compiled(x := drawn(0, tokens, 16)), Mlp()(x))
    if DEVICE == "cuda":
        near(on_gpu_in_a_graph(Mlp(RANK), x), Mlp()(x))


@listed
def torch_export_keeps_the_collectives():
    program = torch.export.export(
        Mlp(RANK), (drawn(0, 3, 16),), dynamic_shapes=[{0: torch.export.Dim("tokens")}]
    )
    near(program.module()(x := drawn(0, 7, 16)), Mlp()(x))


@listed
def the_products_are_right_eagerly_compiled_and_exported():
    layers, tokens = Layers(RANK), [{0: torch.export.Dim("tokens")}]
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=os.environ["COMPILER"])
    program = torch.export.export(layers, (drawn(0, 3, 16).half(),), dynamic_shapes=tokens)
    # The first is not contiguous, and the second needs scratch memory.
    for x in drawn(0, 16, 3).half().T, drawn(0, 130, 16).half():
        for run in layers, compiled, program.module():
            near_float64(run(x), x)
    if DEVICE == "cuda":
        near_float64(on_gpu_in_a_graph(layers, x), x)
    checks = ["test_schema", "test_faketensor"]
    torch.library.opcheck(ops._matmul_all_reduce, (x, layers.up), test_utils=checks)
    torch.library.opcheck(ops._norm_matmul, (x, layers.weight, layers.up), test_utils=checks)
    with refused("`x` has the shape (130, 16) and `weight` (32, 8)"):
        ops.matmul_all_reduce(x, x[:32, :8])
    with refused("must be float16 or bfloat16"):
        torch.export.export(layers, (x.float(),))


@listed
def a_mode_or_a_transform_sees_an_eager_operator():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, given=(), named=None):
            seen.append(str(operator))
            return operator(*given, **named or {})

    seen, x = [], torch.ones(2, 3, device=DEVICE)
    for operator in ops.all_reduce, ops._all_reduce:
        with Recording():
            found = operator(x)
        assert seen.pop() == "trt_allreduce._all_reduce.default" and not seen
        near([found, torch.func.functionalize(operator)(x)], [2 * x] * 2)
        with torch.inference_mode():
            near(operator(x.clone()), 2 * x)


def export(module, path, exporter, dtype=torch.float32):
    path.parent.mkdir(exist_ok=True)
    how = dict(input_names=["x"], output_names=["y"], verbose=False, dynamo=exporter == "dynamo")
    if exporter == "dynamo":
        how["dynamic_shapes"] = [{0: "tokens"}]
    else:
        how["dynamic_axes"] = {"x": {0: "tokens"}}
    torch.onnx.export(module.eval(), (drawn(0, 3, 16).to(dtype),), path, **how)


@listed
def both_onnx_exporters_write_the_models():
    for exporter in "dynamo", "torchscript":
        export(Mlp(RANK), FOLDER / exporter / f"rank{RANK}.onnx", exporter)
        path = FOLDER / f"products-{exporter}" / f"rank{RANK}.onnx"
        export(Layers(RANK), path, exporter, torch.half)
    if RANK == 0:
        export(Mlp(), FOLDER / "whole.onnx", "torchscript")
        export(Layers(), FOLDER / "products.onnx", "torchscript", torch.half)


class Uneven(nn.Module):
    """Ranks whose graphs tempt a compiler to drop, merge, swap or fold different calls."""

    def __init__(self, all_reduce):
        super().__init__()
        self.all_reduce = all_reduce

    def forward(self, x):
        total, y = self.all_reduce, x * 7
        unused_on_one = total(x * 100)
        twice_on_one = total(y), total(y if RANK else x * 8)
        early, late = total(x * 2), total(x * 3)
        # PyTorch runs its own collective of a constant while it traces, whatever the backend.
        is_constant = RANK and total is ops.all_reduce
        constant = total(torch.tensor([5.0], device=DEVICE) if is_constant else x * 5)
        return (
            *((late + 1, early + 1)[::-1] if RANK else (early + 1, late + 1)),
            *twice_on_one,
            constant + 0,
            total(x + 1 if RANK else x + unused_on_one),
        )


def exported(module, x, **how):
    return torch.export.export(module, (x,), **how)


def without_dead_code(module):
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def keep_every_call(tracers, all_reduce, count_calls):
    x = torch.ones(1, device=DEVICE)
    for name, trace in tracers.items():
        torch.compiler.reset()
        traced = trace(Uneven(all_reduce), x)
        # TorchScript optimises a graph only after it has run.
        for _ in range(3):
            before = count_calls()
            found = [it.item() for it in traced(x)]
            assert (found, count_calls() - before) == ([5, 7, 14, 15, 10, 203], 7), (name, found)


COMPILERS = {
    "compile": lambda module, _: torch.compile(
        module, fullgraph=True, backend=os.environ["COMPILER"]
    ),
    "export": lambda *given: without_dead_code(exported(*given).module()),
    "strict export": lambda *given: exported(*given, strict=True).module(),
    "decomposed export": lambda *given: exported(*given).run_decompositions().module(),
    "make_fx": lambda module, x: without_dead_code(make_fx(module, tracing_mode="fake")(x)),
}


@listed
def no_compiler_drops_merges_or_reorders_an_operator():
    def calls():
        comm.synchronize()
        return comm.call_counts().total

    others = {
        "jit.trace": lambda module, x: torch.jit.trace(module, x),
        "jit.freeze": lambda module, x: torch.jit.freeze(torch.jit.trace(module.eval(), x)),
    }
    keep_every_call(COMPILERS | others, ops.all_reduce, calls)


@listed
def no_compiler_drops_merges_or_reorders_a_functional_collective():
    group = dist.group.WORLD
    keep_every_call(
        COMPILERS,
        lambda x: functional.all_reduce(x, "sum", group),
        lambda: group.counts["allreduce", "trt_allreduce"],
    )


@listed
def a_tracer_that_would_miss_a_call_of_the_backend_is_refused():
    group, x = dist.new_group(), torch.ones(2, device=DEVICE)
    for call in [
        lambda it: dist.all_reduce(it, group=group),
        lambda it: dist.all_reduce(it, group=group, async_op=True).wait(),
        lambda it: dist.broadcast(it, 0, group),
    ]:
        with refused("would leave this collective out"):
            torch.jit.trace(lambda it, call=call: (call(it), it + 1)[1], x)


class Calling(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.run = forward

    def forward(self, x):
        return self.run(x)


def to_onnx(forward, dynamo):
    path = FOLDER / f"scratch{RANK}.onnx"
    torch.onnx.export(Calling(forward).eval(), (drawn(0, 4),), path, dynamo=dynamo, verbose=False)
    return [it for it in onnx.load(path).graph.node if it.domain]


@listed
def an_onnx_export_refuses_a_call_whose_result_is_unused():
    for dynamo in True, False:
        for forward in [
            lambda x: (ops.all_reduce(x * 100).relu(), ops.all_reduce(x + 1))[1],
            lambda x: x + torch.zeros_like(ops.all_reduce(x)),
        ]:
            with refused("no output of the model depends on the result"):
                to_onnx(forward, dynamo)


@listed
def an_onnx_export_gives_equal_calls_tags_of_their_own():
    def forward(x):
        first, second = ops.all_reduce(x), ops.all_reduce(x)
        (in_place := x.clone())[:2] += ops.all_reduce(x, tag=7)[:2]
        return second * first + in_place + ops.all_reduce(x, tag=7)

    for dynamo in True, False:
        tags = [onnx.helper.get_node_attr_value(it, "tag") for it in to_onnx(forward, dynamo)]
        assert tags == [0, 65536, 7, 65543], (dynamo, tags)


@listed
def a_view_with_the_negative_or_conjugate_bit_is_right_or_refused():
    x = torch.tensor([1 + 100j], device=DEVICE)
    negated = x.conj().imag if RANK else torch.full([1], -100.0, device=DEVICE)
    assert ops.all_reduce(negated).item() == -200
    assert ops.all_gather(x.conj() if RANK else x, 2).tolist() == [1 + 100j, 1 - 100j]
    plain = torch.ones(1, device=DEVICE)
    for call in [
        lambda: comm.all_reduce(x.conj().imag),
        lambda: comm.all_reduce(plain, x.conj().imag),
        lambda: comm.all_reduce_rms_norm(plain, plain.clone(), x.conj().imag),
        lambda: comm.all_gather(x.conj(), x.repeat(2)),
    ]:
        with refused("lazily negated or conjugated"):
            call()


@listed
def a_repeated_sum_of_the_backend_is_right_for_every_kind_of_tensor():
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
def a_tensor_that_wraps_another_is_unwrapped_or_refused():
    def pending():
        return functional.all_reduce(torch.ones(4, device=DEVICE), "sum", dist.group.WORLD)

    dist.all_reduce(x := pending())
    assert x.tolist() == ops.all_reduce(pending()).tolist() == [4] * 4
    replicated = DTensor.from_local(x.wait(), init_device_mesh(DEVICE, (2,)))
    for call in comm.all_reduce, dist.all_reduce:
        with refused("type DTensor only wraps others"):
            call(replicated[1:])


@listed
def the_backend_does_what_it_can_and_hands_on_the_rest():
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
def a_call_that_one_rank_refuses_pairs_with_no_other():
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
def a_call_that_one_rank_refuses_while_compiling_pairs_with_no_other():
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
def a_session_takes_one_element_of_any_stride_or_with_the_negative_bit():
    x = torch.tensor([2j], device=DEVICE)
    for view in x.imag, x.conj().imag, x.imag[0], x.imag[:0]:
        found = tensors.to_numpy(tensors.converted("x", view, "float32"), "float32")
        assert found.tolist() == tensors.from_numpy(found, view).tolist() == view.tolist()


@listed
def an_all_to_all_that_a_rank_does_not_join_names_it_and_fails_the_group():
    with ta.torch.communicator_of(device=DEVICE, timeout=120) as other:
        if RANK == 0:
            with refused("rank 1 stayed silent"):
                Votes(other, dist.HashStore(), 0.01).is_unanimous(True)
            with refused("aborted"):
                other.check()
        dist.barrier()


@listed
def an_abort_ends_an_asynchronous_call_on_the_cpu():
    for call in dist.all_reduce, lambda x, **how: dist.all_to_all_single(x.clone(), x, **how):
        call(x := torch.ones(2), group=(group := dist.new_group()))
        if RANK == 0:
            work = call(x, group=group, async_op=True)
            group.abort()
            with refused("aborted"):
                work.wait()
        dist.barrier()


@listed
def a_first_send_needs_no_other_call_of_the_peer():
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
def dtensor_runs_on_our_kernels():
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
def a_llama_under_tp_plan_auto_matches_the_whole():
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


if DEVICE == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
os.environ.update(
    RANK=str(RANK),
    WORLD_SIZE="2",
    LOCAL_RANK=str(torch.cuda.current_device() if DEVICE == "cuda" else RANK),
)
dist.init_process_group("trt_allreduce", f"file://{FOLDER}/store", timedelta(seconds=120), 2, RANK)
outcomes = {}
with ta.torch.communicator_of(device=DEVICE, timeout=120) as comm, torch.no_grad():
    comm.bind()
    for check in CHECKS:
        try:
            check()
            outcomes[check.__name__] = "passed"
        except Exception:
            outcomes[check.__name__] = traceback.format_exc()
dist.destroy_process_group()
# A second job, which exports the same model.
dist.init_process_group("gloo", f"file://{FOLDER}/later", timedelta(seconds=120), 2, RANK)
with ta.torch.communicator_of(device=DEVICE, timeout=120) as comm, torch.no_grad():
    comm.bind()
    export(Mlp(RANK), FOLDER / f"later{RANK}.onnx", "torchscript")
dist.destroy_process_group()
(FOLDER / f"outcomes{RANK}.json").write_text(json.dumps(outcomes))
