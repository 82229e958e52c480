"""Which collectives `shard` puts where: shared sums, gathers, and splits that would not pay."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support_shard import normal, save

from trt_allreduce.onnx import shard, verify

ROWS = "(float[tokens, 8] x) => (float[tokens, any] y)"
WEIGHTS = {name: normal(8, 24) for name in ("up", "up2")}
WEIGHTS |= {name: normal(24, 8) for name in ("down", "down2")}
WEIGHTS |= dict(bias=normal(8), thin=normal(24, 2), back=normal(2, 8), first=normal(8, 2))
WEIGHTS |= dict(second=normal(2, 24), last=[-1], halves=[-1, 2, 4])
TWO_BLOCKS = """a = MatMul(x, up) \n b = Tanh(a) \n p = Gemm(b, down, bias)
    c = MatMul(x, up2) \n d = Tanh(c) \n q = MatMul(d, down2) \n"""


def split(folder, body, signature=ROWS, ranks=3, **arrays):
    model = save(folder / "model.onnx", signature, body, **WEIGHTS | arrays)
    report = shard(model, folder, ranks)
    assert (verdict := verify(model, folder)).passed, verdict
    return report


def around_sums(folder):
    """The types of the nodes that make the all-reduces' inputs."""
    nodes = onnx.load(folder / "rank1.onnx").graph.node
    makers = {name: it.op_type for it in nodes for name in it.output}
    return [makers[it.input[0]] for it in nodes if it.op_type.startswith("AllReduce")]


@pytest.mark.parametrize(
    ("nodes", "summed"),
    [
        ("y = Add(p, q)", ["Add"]),
        ("r = Add(x, p) \n y = Sub(r, q)", ["Sub"]),
        ("r = Mul(p, x) \n s = Neg(q) \n y = Sum(r, bias, s)", ["Sum"]),
        ("y = Concat<axis=1>(p, x, q)", ["Concat"]),
        ("r = Add(p, q) \n s = Add(r, x) \n y = Mul(s, bias)", ["Add"]),
        # None of these is linear in both.
        ("y = Mul(p, q)", ["Gemm", "MatMul"]),
        ("y = Max(p, q)", ["Gemm", "MatMul"]),
        ("r = Tanh(p) \n y = Add(r, q)", ["Gemm", "MatMul"]),
        ("r = Mul(p, p) \n y = Add(r, q)", ["Gemm", "MatMul"]),
        ("r = Cast<to=6>(p) \n s = Cast<to=1>(r) \n y = Add(s, q)", ["Gemm", "MatMul"]),
        ("r = Add(p, q) \n s = Tanh(p) \n y = Mul(r, s)", ["Gemm", "MatMul"]),
    ],
)
def test_partial_sums_that_meet_share_an_all_reduce(tmp_path, nodes, summed):
    report = split(tmp_path, TWO_BLOCKS + nodes)
    assert around_sums(tmp_path) == summed and not report.left_whole
    assert len({it.tag for it in report.blocks}) == report.all_reduces == len(summed)


@pytest.mark.parametrize(
    ("nodes", "summed"),
    [
        ("r = Add(p, bias) \n y = Add(r, x)", "MatMul"),
        ("r = Mul(p, x) \n y = Add(r, x)", "MatMul"),
        ("r = Reshape(p, halves) \n y = ReduceSum<keepdims=0>(r, last)", "ReduceSum"),
    ],
)
def test_a_sum_is_put_off_only_if_that_makes_it_smaller(tmp_path, nodes, summed):
    split(tmp_path, f"a = MatMul(x, up) \n b = Tanh(a) \n p = MatMul(b, down) \n {nodes}")
    assert around_sums(tmp_path) == [summed]


@pytest.mark.parametrize(
    ("nodes", "in_term"),
    [
        ("r = Add(x, p) \n y = Add(r, q)", False),
        ("r = Add(p, x) \n s = Add(x, q) \n t = Add(s, bias) \n y = Add(r, t)", False),
        ("r = Add(x, p) \n y = Sub(q, r)", True),
        ("r = Add(x, p) \n s = Mul(r, bias) \n y = Add(s, q)", True),
    ],
)
def test_a_residual_between_two_terms_is_added_behind_their_sum(tmp_path, nodes, in_term):
    assert split(tmp_path, TWO_BLOCKS + nodes).all_reduces == 1
    rank = onnx.load(tmp_path / "rank0.onnx").graph.node
    assert any(it.op_type == "Where" and "x" in it.input for it in rank) == in_term


def test_an_unmerged_adapter_shares_its_layers_sum(tmp_path):
    body = """a = MatMul(x, up) \n l = MatMul(x, first) \n m = MatMul(l, second) \n h = Add(a, m)
        b = Tanh(h) \n p = MatMul(b, down) \n n = MatMul(b, thin) \n q = MatMul(n, back)
        y = Add(p, q)"""
    report = split(tmp_path, body)
    assert report.all_reduces == 1 and [it.node for it in report.left_whole] == ["l", "q"]
    assert "its term of a sum" in report.left_whole[1].reason


def test_a_ranks_share_of_a_mean_is_not_rounded_to_16_bits(tmp_path):
    """`verify` computes in float32, so only a rounded constant could exceed this tolerance."""
    body = "a = MatMul(x, up) \n m = ReduceMean(a, last) \n b = Mul(a, m) \n y = MatMul(b, down)"
    arrays = {name: WEIGHTS[name].astype(ml_dtypes.bfloat16) for name in ("up", "down")}
    signature = ROWS.replace("float", "bfloat16")
    model = save(tmp_path / "model.onnx", signature, body, last=[-1], **arrays)
    assert shard(model, tmp_path, 3).all_reduces == 2
    assert (verdict := verify(model, tmp_path, tolerance=1e-5)).passed, verdict


def test_a_tensor_in_a_block_may_have_other_readers_that_stay_split(tmp_path):
    body = """a = MatMul(x, up) \n b = Tanh(a) \n y = MatMul(b, down)
        c = Reshape(a, heads) \n cache = Transpose<perm=[1, 0, 2]>(c)"""
    signature = ROWS.replace("y)", "y, float[3, tokens, 8] cache)")
    assert split(tmp_path, body, signature, heads=[0, 3, 8]).split_tensors == ["cache"]


@pytest.mark.parametrize("tokens", ["batch, length", "2, 5"])
def test_a_diffusion_block_is_split_although_its_tokens_are_flattened(tmp_path, tokens):
    """Optimisers turn a MatMul and its bias into a Gemm between two Reshape nodes."""
    body = """m = MatMul(time, modulation) \n u = Unsqueeze(m, one)
        s, t = Split<axis=2, num_outputs=2>(u) \n h = Mul(x, s) \n g = Add(h, t)
        f = Reshape(g, rows) \n a = Gemm(f, up) \n b = Gemm(f, up2) \n c = Tanh(a)
        d = Concat<axis=1>(c, b) \n e = Reshape(d, joined) \n y = Gemm(e, both)"""
    inputs = f"float[{tokens}, 8] x, float[{tokens.split(',')[0]}, 8] time"
    arrays = dict(modulation=normal(8, 16), both=normal(48, 8), rows=[-1, 8], joined=[-1, 48])
    report = split(tmp_path, body, f"({inputs}) => (float[all, 8] y)", one=[1], **arrays)
    assert [it.kind for it in report.blocks] == ["modulation", "MLP"] and not report.left_whole


def test_layers_that_share_a_transposed_weight_share_its_part(tmp_path):
    body = """u = Transpose(down2) \n d = Transpose(up2) \n a = MatMul(x, u) \n b = Tanh(a)
        p = MatMul(b, d) \n s = Softmax(p) \n e = MatMul(s, u) \n f = Tanh(e) \n y = MatMul(f, d)"""
    assert split(tmp_path, body).weight_shares == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize(
    "lookup", ["e = Gather(table, ids)", "t = Cast<to=1>(table) \n e = Gather(t, ids)"]
)
def test_a_tied_embedding_is_split_with_its_head(tmp_path, lookup, ranks):
    body = f"{lookup} \n h = Tanh(e) \n w = Transpose(table) \n y = MatMul(h, w)"
    signature = "(int64[batch, length] ids) => (float[batch, length, 131] y)"
    report = split(tmp_path, body, signature, ranks, table=normal(131, 64))
    assert [it.kind for it in report.blocks] == ["embedding", "output head"]
    assert max(report.weight_shares) < 1 / ranks + 0.04
    every_id = {"ids": np.arange(-131, 131).reshape(2, -1)}
    assert verify(tmp_path / "model.onnx", tmp_path, every_id).passed


def test_a_head_stays_whole_if_another_node_needs_all_of_its_weight(tmp_path):
    body = (
        TWO_BLOCKS
        + """r = Add(p, q) \n n = Softmax(r) \n z = MatMul(n, head)
        s = Softmax(head) \n m = ReduceMax(s) \n y = Add(z, m)"""
    )
    report = split(tmp_path, body, head=normal(8, 400))
    assert report.all_gathers == 0 and max(report.weight_shares) < 1
    assert "the Softmax s stopped it" in report.whole_weights[0].reason


def heads(count):
    """A large MLP, and then small heads."""
    lines = ["a = MatMul(x, up) \n b = Tanh(a) \n h = MatMul(b, down)"]
    lines += [f"l{at} = MatMul(h, w{at})" for at in range(count)]
    lines.append(f"y = Concat<axis=1>({', '.join(f'l{at}' for at in range(count))})")
    arrays = {f"w{at}": normal(8, 17 + at) for at in range(count)}
    return "\n".join(lines), arrays | dict(up=normal(8, 1200), down=normal(1200, 8))


def test_heads_that_are_too_small_for_a_gather_each_may_share_one(tmp_path):
    body, arrays = heads(1)
    report = split(tmp_path, body, **arrays)
    assert report.all_gathers == 0 and "too small to repay" in report.left_whole[0].reason
    body, arrays = heads(8)
    report = split(tmp_path, body, **arrays)
    assert (report.all_gathers, len(report.blocks), report.left_whole) == (1, 9, [])
