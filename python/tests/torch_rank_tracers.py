"""torch_rank.py's checks of what compilers, tracers and ONNX exporters make of the calls."""

import os

import onnx
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch_rank_models import Layers, Mlp, export
from torch_rank_support import DEVICE, FOLDER, RANK, drawn, listed, ops, refused


@listed
def both_onnx_exporters_write_the_models(comm):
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
def no_compiler_drops_merges_or_reorders_an_operator(comm):
    def calls():
        comm.synchronize()
        return comm.call_counts().total

    others = {
        "jit.trace": lambda module, x: torch.jit.trace(module, x),
        "jit.freeze": lambda module, x: torch.jit.freeze(torch.jit.trace(module.eval(), x)),
    }
    keep_every_call(COMPILERS | others, ops.all_reduce, calls)


@listed
def no_compiler_drops_merges_or_reorders_a_functional_collective(comm):
    group = dist.group.WORLD
    keep_every_call(
        COMPILERS,
        lambda x: functional.all_reduce(x, "sum", group),
        lambda: group.counts["allreduce", "trt_allreduce"],
    )


@listed
def a_tracer_that_would_miss_a_call_of_the_backend_is_refused(comm):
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
def an_onnx_export_refuses_a_call_whose_result_is_unused(comm):
    for dynamo in True, False:
        for forward in [
            lambda x: (ops.all_reduce(x * 100).relu(), ops.all_reduce(x + 1))[1],
            lambda x: x + torch.zeros_like(ops.all_reduce(x)),
        ]:
            with refused("no output of the model depends on the result"):
                to_onnx(forward, dynamo)


@listed
def an_onnx_export_gives_equal_calls_tags_of_their_own(comm):
    def forward(x):
        first, second = ops.all_reduce(x), ops.all_reduce(x)
        (in_place := x.clone())[:2] += ops.all_reduce(x, tag=7)[:2]
        return second * first + in_place + ops.all_reduce(x, tag=7)

    for dynamo in True, False:
        tags = [onnx.helper.get_node_attr_value(it, "tag") for it in to_onnx(forward, dynamo)]
        assert tags == [0, 65536, 7, 65543], (dynamo, tags)
