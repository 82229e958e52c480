"""`shard` on small graphs, each of which has one thing that exports seldom show."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import terms

from trt_allreduce.onnx import shard, verify

WEIGHTS = dict(up=(8, 12), down=(12, 8), wide=(12,), bias=(8,), per_head=(1, 3, 1), head=(8, 17))
CONSTANTS = """int64[3] heads = {0, 3, 4}, int64[2] rows = {-1, 12}, int64[1] last = {-1},
    int64[1] one = {1}, int64[1] zero = {0}, float scale = {0.05}, int8 origin = {0},
    int64[3] copying = {0, 0, 4}, int64[2] halves = {6, 6}, int64[1] far = {99}"""


def saved(folder, body, opset=21, outputs="", **more):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": {opset}, "custom": 1]>
        whole (float[tokens, 8] x) => (float[tokens, any] y {outputs}) <{CONSTANTS}> {{
            {body} }}""")
    arrays = {
        name: terms(seed, shape, np.float32) for seed, (name, shape) in enumerate(WEIGHTS.items())
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(it, name) for name, it in (arrays | more).items()
    )
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def between(nodes):
    """An MLP in which the nodes make `b` of `a`."""
    return f"a = MatMul(x, up) \n {nodes} \n y = MatMul(b, down)"


def by_heads(nodes):
    return between(f"h = Reshape(a, heads) \n {nodes} \n b = Reshape(g, rows)")


def split_and_verified(folder, model, ranks=2):
    report = shard(model, folder, ranks)
    assert (verdict := verify(model, folder)).passed, verdict
    return report


@pytest.mark.parametrize(
    "body",
    [
        between("b = PRelu(a, wide)"),
        between("k = Softmax<axis=0>(a) \n b = Clip(k, scale)"),
        between(
            "k = Transpose(a) \n l = Unsqueeze(k, one) \n m = Squeeze(l, one) \n b = Transpose(m)"
        ),
        between("s = Shape(a) \n k = Cast<to=1>(s) \n l = ReduceSum(k) \n b = Div(a, l)"),
        between("s = Shape<start=1>(a) \n k = Cast<to=1>(s) \n b = Div(a, k)"),
        between("k = CastLike(wide, a) \n b = Add(a, k)"),
        by_heads("g = Add(h, per_head)"),
        by_heads("k = Softmax(h) \n l = Flatten(k) \n g = Relu(l)"),
        by_heads("k = ReduceMean(h, last) \n g = Sub(h, k)"),
        by_heads(
            "k = Slice(h, last, far, last) \n l = Slice(h, zero, last, last) \n g = "
            "Concat<axis=2>(k, l)"
        ),
        by_heads("k = Gather<axis=2>(h, one) \n s = Shape(h) \n g = Expand(k, s)"),
        by_heads("g = Reshape(h, copying)"),
        "a = Gemm<alpha=0.5>(x, up, wide) \n b = Relu(a) \n y = Gemm<beta=2.0>(b, down, bias)",
        "a = Gemm<transB=1>(x, down) \n b = Transpose(a) \n y = Gemm<transA=1, transB=1>(b, up, "
        "bias)",
        "w = Transpose(up) \n a = MatMul(x, up) \n b = Relu(a) \n y = MatMul(b, w)",
    ],
)
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_split_is_followed_through(tmp_path, body, ranks):
    report = split_and_verified(tmp_path, saved(tmp_path, body), ranks)
    assert (len(report.blocks), report.left_whole) == (1, [])
    assert sum(report.block_shares) == pytest.approx(1)


def test_gate_and_up_may_be_interleaved(tmp_path):
    body = """a = MatMul(x, up) \n g = Slice(a, zero, far, last, step)
        u = Slice(a, one, far, last, step)
        b = Mul(g, u) \n y = MatMul(b, short)"""
    model = saved(tmp_path, body, step=np.int64([2]), short=terms(9, (6, 8), np.float32))
    assert split_and_verified(tmp_path, model).block_shares == [0.5, 0.5]


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("stored", [np.int8, np.float32])
def test_weights_behind_quantisation_are_split_with_their_scales(tmp_path, axis, stored):
    arrays, nodes = {}, []
    for name in "up", "down":
        scales = np.float32(0.05) * (1 if axis is None else 1 + np.arange(WEIGHTS[name][axis]))
        arrays |= {
            f"{name}_s": np.float32(scales),
            f"{name}_z": np.zeros(np.shape(scales), np.int8),
        }
        arrays[f"{name}_w"] = (20 * terms(1, WEIGHTS[name], np.float32)).astype(stored)
        rest = f"<axis={axis or 0}>({{}}, {name}_s, {name}_z)"
        if stored == np.float32:
            nodes.append(f"{name}_q = QuantizeLinear{rest.format(f'{name}_w')}")
        nodes.append(
            f"{name}_d = "
            f"DequantizeLinear{rest.format(name + ('_q' if stored == np.float32 else '_w'))}"
        )
    nodes.append("a = MatMul(x, up_d) \n q = QuantizeLinear(a, scale, origin)")
    nodes.append("b = DequantizeLinear(q, scale, origin) \n y = MatMul(b, down_d)")
    assert split_and_verified(
        tmp_path, saved(tmp_path, "\n".join(nodes), **arrays)
    ).block_shares == [0.5, 0.5]
    held = onnx.load(tmp_path / "rank1.onnx").graph.initializer
    assert sorted(list(it.dims) for it in held if len(it.dims) == 2) == [[6, 8], [8, 6]]


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_a_head_that_does_not_divide_evenly_is_padded_and_trimmed(tmp_path, ranks):
    model = saved(tmp_path, "y = Gemm(x, head, offsets)", offsets=terms(0, 17, np.float32))
    assert [it.kind for it in split_and_verified(tmp_path, model, ranks).blocks] == ["output head"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (between("b = Softmax(a)"), "the Softmax b stopped it: it normalises over the axis"),
        (between("b = LayerNormalization(a, wide)"), "it normalises over the axis"),
        (between("b = CumSum(a, one)"), "the CumSum b stopped it: there is no rule"),
        (between("k = custom.Relu(a) \n b = Add(a, k)"), "cannot be inferred"),
        (
            between("k = ReduceMax(a, last) \n b = Sub(a, k)"),
            "the ReduceMax k needs all of its output",
        ),
        (
            between("k, l = Split<axis=1>(a, halves) \n b = Concat<axis=1>(l, k)"),
            "it joins the axis",
        ),
        (between("s = Size(a) \n k = Cast<to=1>(s) \n b = Div(a, k)"), "the Size s needs all"),
        (between("b = Slice(a, last, before, last, last)"), "slices the split axis"),
        (between("b = Gather<axis=1>(a, order)"), "it gathers along the axis"),
        (by_heads("g = Softmax<axis=1>(h)"), "it normalises over the axis"),
        (
            between("""k = Cast<to=9>(scale)
                l = If(k) <then_branch = t () => (float[n, 12] u) { u = Neg(a) },
                    else_branch = e () => (float[n, 12] v) { v = Abs(a) }>
                b = Add(a, wide)
                m = ReduceSum(l)""").replace(
                "y = MatMul(b, down)", "z = MatMul(b, down) \n y = Add(z, m)"
            ),
            "the Neg u needs all of its output",
        ),
    ],
)
def test_what_cannot_be_proved_is_not_split(tmp_path, body, reason):
    model = saved(tmp_path, body, before=np.int64([-99]), order=np.arange(12)[::-1])
    with pytest.raises(
        ValueError, match=f"nothing in .* can be split over 2 ranks: for y?z?, .*({reason})"
    ):
        shard(model, tmp_path / "ranks", 2)
    assert not (tmp_path / "ranks").exists()


def test_the_old_softmax_takes_all_later_axes(tmp_path):
    body = by_heads("g = Softmax<axis=0>(h)")
    assert split_and_verified(tmp_path, saved(tmp_path, body, opset=13)).blocks
    with pytest.raises(ValueError, match="it normalises over"):
        shard(saved(tmp_path, body, opset=12), tmp_path, 2)


def test_weights_of_four_bits_stay_whole(tmp_path):
    model = onnx.load(
        saved(
            tmp_path,
            "w = DequantizeLinear(packed, scale) \n" + between("b = Relu(a)").replace("up", "w"),
        )
    )
    model.graph.initializer.append(
        helper.make_tensor("packed", onnx.TensorProto.INT4, (8, 12), [1] * 96)
    )
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="packed has elements of less than a byte"):
        shard(tmp_path / "model.onnx", tmp_path, 2)


def test_a_type_that_cannot_be_summed_stays_whole(tmp_path):
    body = "w = Cast<to=11>(x) \n a = MatMul(w, up) \n z = MatMul(a, down) \n y = Cast<to=1>(z)"
    model = saved(tmp_path, body, up=np.ones((8, 12)), down=np.ones((12, 8)))
    with pytest.raises(ValueError, match="it is of the type DOUBLE"):
        shard(model, tmp_path, 2)


def test_a_residual_of_another_shape_fails_and_is_right_unfused(tmp_path):
    model = onnx.load(
        saved(
            tmp_path,
            "a = MatMul(x, up) \n s = MatMul(a, down) \n h = Add(s, r) \n"
            "y = LayerNormalization(h, bias)",
        )
    )
    for values, name in (model.graph.input, "x"), (model.graph.output, "y"):
        values[0].CopyFrom(helper.make_tensor_value_info(name, 1, [f"{name}0", f"{name}1", 8]))
    model.graph.input.append(helper.make_tensor_value_info("r", 1, ["r0", "r1", 8]))
    onnx.save(model, path := tmp_path / "model.onnx")
    shard(path, tmp_path, 2)
    assert "--no-fuse" in verify(path, tmp_path, shapes="x:2x1x8,r:1x2x8").failure
    shard(path, tmp_path, 2, fuse=False)
    assert verify(path, tmp_path, shapes="x:2x1x8,r:1x2x8").passed
