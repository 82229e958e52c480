"""torch_rank.py's checks of the operators' results and refusals."""

import os

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_rank_models import Layers, Mlp, near_float64
from torch_rank_support import DEVICE, RANK, drawn, listed, near, on_gpu_in_a_graph, ops, refused


@listed
def every_operator_is_right_and_has_a_true_fake(comm):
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
def an_operator_has_no_gradient(comm):
    for operator in ops.all_reduce, ops._all_reduce:
        with torch.enable_grad(), refused("no gradient"):
            operator(drawn(0, 3).requires_grad_()).sum().backward()


@listed
def it_compiles_with_no_graph_break(comm):
    compiled = torch.compile(
        Mlp(RANK), fullgraph=True, dynamic=True, backend=os.environ["COMPILER"]
    )
    for tokens in 3, 5:
        near(compiled(x := drawn(0, tokens, 16)), Mlp()(x))
    if DEVICE == "cuda":
        near(on_gpu_in_a_graph(Mlp(RANK), x), Mlp()(x))


@listed
def torch_export_keeps_the_collectives(comm):
    program = torch.export.export(
        Mlp(RANK), (drawn(0, 3, 16),), dynamic_shapes=[{0: torch.export.Dim("tokens")}]
    )
    near(program.module()(x := drawn(0, 7, 16)), Mlp()(x))


@listed
def the_products_are_right_eagerly_compiled_and_exported(comm):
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
def a_mode_or_a_transform_sees_an_eager_operator(comm):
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


@listed
def a_view_with_the_negative_or_conjugate_bit_is_right_or_refused(comm):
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
