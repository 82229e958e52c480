"""`shard` on small graphs, each of which has one thing that exports seldom show."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import terms

import trt_allreduce as ta
from trt_allreduce.onnx import evaluator, shard, verify

WEIGHTS = dict(up=(8, 12), down=(12, 8), wide=(12,), bias=(8,), per_head=(1, 3, 1), head=(8, 17))
CONSTANTS = """int64[3] heads = {0, 3, 4}, int64[2] rows = {-1, 12}, int64[1] last = {-1},
    int64[1] one = {1}, int64[1] zero = {0}, float scale = {0.05}, int8 origin = {0},
    int64[3] copying = {0, 0, 4}, int64[2] halves = {6, 6}, int64[1] far = {99},
    int64[0] none = {}, int64[2] shift = {1, -1}"""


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
        by_heads('g = Pad(h, shift, "", last)'),
        between("b = Flatten<axis=-1>(a)"),
        between("k, l = Split<axis=1>(a, halves) \n b = Concat<axis=1>(l, k)"),
        between("k = ReduceSum(a, none) \n b = Add(a, k)"),
        between("k = ReduceMean(a, last) \n b = Sub(a, k)"),
        by_heads("g = Flatten<axis=-2>(h)"),
        between("b = ReduceSum<noop_with_empty_axes=1, keepdims=0>(a)"),
        between("b = ReduceMax<noop_with_empty_axes=1>(a, none)"),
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
        (
            between("k = custom.Relu(a) \n b = Add(a, k)"),
            "the custom.Relu k stopped it: there is no rule",
        ),
        (between("b = custom.Relu(a)"), "the custom.Relu b stopped it: there is no rule"),
        ("w = custom.Unpack(down) \n y = MatMul(x, w)", "the custom.Unpack w stopped it"),
        ("y = com.microsoft.MatMulNBits(x, up)", "the com.microsoft.MatMulNBits y stopped it"),
        (
            between("k = ReduceMax(a, last) \n b = Sub(a, k)"),
            "the ReduceMax k stopped it: it needs all",
        ),
        (between("s = Size(a) \n k = Cast<to=1>(s) \n b = Div(a, k)"), "the Size s stopped it"),
        (between("b = Slice(a, last, before, last, last)"), "slices the split axis"),
        (between('b = Pad(a, shift, "", last)'), "it pads the axis"),
        (between("b = Squeeze(a, none)"), "it has no axes"),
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
            "it is in a subgraph",
        ),
    ],
)
def test_what_cannot_be_proved_is_not_split(tmp_path, body, reason):
    model = saved(tmp_path, body, before=np.int64([-99]), order=np.arange(12)[::-1])
    with pytest.raises(
        ValueError, match=f"nothing in .* can be split over 2 ranks: for (up|down), .*({reason})"
    ):
        shard(model, tmp_path / "ranks", 2)
    assert not (tmp_path / "ranks").exists()


def test_a_reshape_that_copies_a_missing_axis_is_refused(tmp_path):
    body = between("h = Reshape(a, last) \n g = Reshape(h, copying) \n b = Reshape(g, rows)")
    with pytest.raises(ValueError, match="Reshape to g copies an axis that its input lacks"):
        shard(saved(tmp_path, body), tmp_path / "ranks", 2)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("b = MatMul(a, up)", "the MatMul b has inner extents of 12 and 8"),
        ("b = MatMul(a)", "the MatMul b lacks its input B"),
        ('k = Transpose("") \n b = Add(a, k)', "the Transpose k lacks its input data"),
        ("b = trt.TRT_FP8DequantizeLinear(a)", "the TRT_FP8DequantizeLinear b lacks an input"),
        ("b = Softmax<axis=[1]>(a)", "the Softmax b has its axis as INTS, and not as INT"),
        ('b = trt.DequantizeLinear<axis="0">(a, scale)', "has its axis as STRING"),
        ("b = Slice(a, zero, one, far)", "an axis or an index of the Slice b is too large"),
        ("k = Gather(heads, far) \n b = Reshape(a, k)", "an index of the Gather k is too large"),
    ],
)
def test_a_malformed_node_is_named(tmp_path, nodes, message):
    with pytest.raises(ValueError, match=message):
        shard(saved(tmp_path, between(nodes)), tmp_path / "ranks", 2)


def test_a_name_that_an_added_tensor_might_get_is_refused(tmp_path):
    body = between('"trt_allreduce/2/AllReduce" = Relu(a) \n b = Neg("trt_allreduce/2/AllReduce")')
    with pytest.raises(ValueError, match="rename the tensor trt_allreduce/2/AllReduce"):
        shard(saved(tmp_path, body), tmp_path / "ranks", 2)


def test_any_number_but_zero_transposes_a_gemms_input(tmp_path):
    body = "a = Gemm<transB=2>(x, down) \n b = Relu(a) \n y = Gemm<transB=-1>(b, up)"
    assert split_and_verified(tmp_path, saved(tmp_path, body)).block_shares == [0.5, 0.5]


def test_the_old_softmax_takes_all_later_axes(tmp_path):
    body = by_heads("g = Softmax<axis=0>(h)")
    assert split_and_verified(tmp_path, saved(tmp_path, body, opset=13)).blocks
    with pytest.raises(ValueError, match="it normalises over"):
        shard(saved(tmp_path, body, opset=12), tmp_path, 2)


def test_a_type_that_cannot_be_summed_stays_whole(tmp_path):
    body = "w = Cast<to=11>(x) \n a = MatMul(w, up) \n z = MatMul(a, down) \n y = Cast<to=1>(z)"
    model = saved(tmp_path, body, up=np.ones((8, 12)), down=np.ones((12, 8)))
    with pytest.raises(ValueError, match="it is of the type DOUBLE"):
        shard(model, tmp_path, 2)


def with_inputs(path, **shapes):
    """Declares these inputs, or declares them anew. One that is also a weight has a default."""
    model = onnx.load(path)
    declared = {value.name: value for value in model.graph.input}
    stored = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    for name, shape in shapes.items():
        value = declared.get(name) or model.graph.input.add()
        value.CopyFrom(helper.make_tensor_value_info(name, stored.get(name, 1), shape))
    onnx.save(model, path)
    return path


def assert_a_session_matches(model, folder, **inputs):
    """A session joins the outputs that stay split, where `verify` compares each rank's part."""
    whole = evaluator(onnx.load(model))
    with ta.tensorrt.Session(folder, "host", timeout=20, workspace_bytes=1 << 20) as session:
        found = session.run(inputs)
    for name, wanted in zip(whole.output_names, whole.run(None, inputs), strict=True):
        np.testing.assert_allclose(found[name], wanted, 1e-4, 1e-4, strict=True)


X = terms(0, (5, 8), np.float32)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(("start", "end"), [(4, 12), (0, 8), (2, 10)])
def test_the_ranks_cover_an_input_and_an_output_of_which_a_block_reads_a_slice(
    tmp_path, ranks, start, end
):
    body = """a = MatMul(x, up) \n h = Add(a, more) \n b = Slice(h, start, end, last)
        y = MatMul(b, short)"""
    arrays = dict(start=np.int64([start]), end=np.int64([end]), short=terms(9, (8, 8), np.float32))
    model = saved(tmp_path, body, outputs=", float[tokens, 12] h", **arrays)
    with_inputs(model, more=["tokens", 12])
    assert shard(model, tmp_path / "ranks", ranks).split_tensors == ["h", "more"]
    assert_a_session_matches(model, tmp_path / "ranks", x=X, more=terms(1, (5, 12), np.float32))


SCALED_BY_SHAPE = "s = Shape(q) \n k = Cast<to=1>(s) \n l = ReduceProd(k) \n b = Mul(p, l)"


@pytest.mark.parametrize(
    "nodes",
    [
        f"d = MatMul(x, double) \n p, q = Split<axis=1, num_outputs=2>(d) \n {SCALED_BY_SHAPE}",
        f"p, q = Split<axis=1>(a, all_and_none) \n {SCALED_BY_SHAPE}",
        f"h = Reshape(a, heads) \n g, q = LayerNormalization(h, four) \n p = Reshape(g, rows) \n "
        f"{SCALED_BY_SHAPE}",
        f"p, q = Dropout(a) \n {SCALED_BY_SHAPE}",
        "b = Split<axis=1, num_outputs=1>(a)",
        "b, q = Split<axis=1>(a, all_and_none)",
    ],
)
def test_a_further_output_keeps_its_shape(tmp_path, nodes):
    """The second MLP can always be split, so that leaving the first whole is no error."""
    body = f"""a = MatMul(x, up) \n {nodes} \n z = MatMul(b, down)
        m = Softmax(z) \n n = Add(m, z) \n c = MatMul(n, up) \n y = MatMul(c, down)"""
    arrays = dict(double=terms(9, (8, 24), np.float32), four=terms(9, 4, np.float32))
    model = saved(tmp_path, body, all_and_none=np.int64([12, 0]), **arrays)
    shard(model, tmp_path / "ranks", 3)
    onnx.checker.check_model(tmp_path / "ranks/rank2.onnx", full_check=True)
    assert_a_session_matches(model, tmp_path / "ranks", x=X)


def test_an_input_with_a_default_stays_an_input(tmp_path):
    body = "a = Gemm(x, up, wide) \n b = Mul(a, scale) \n y = Gemm(b, down, bias)"
    shapes = {name: WEIGHTS[name] for name in ("up", "wide", "down", "bias")} | {"scale": ()}
    model = with_inputs(saved(tmp_path, body), **shapes)
    report = split_and_verified(tmp_path / "ranks", model)
    assert (report.block_shares, report.split_tensors) == ([0.5, 0.5], ["down", "up", "wide"])
    for name, shape in shapes.items():
        given = {"x": X, name: terms(20, shape, np.float32)}
        assert verify(model, tmp_path / "ranks", given).passed


def test_the_default_of_an_input_proves_no_shape(tmp_path):
    model = with_inputs(saved(tmp_path, by_heads("g = Softmax(h)")), heads=[3])
    with pytest.raises(ValueError, match="nothing in .* can be split"):
        shard(model, tmp_path / "ranks", 3)


def test_before_ir_version_4_an_initializer_is_no_input(tmp_path):
    model = onnx.load(saved(tmp_path, by_heads("g = Softmax(h)"), opset=13))
    model.ir_version = 3
    onnx.save(model, path := tmp_path / "model.onnx")
    with_inputs(path, **{it.name: it.dims for it in model.graph.initializer})
    assert split_and_verified(tmp_path / "ranks", path, 3).split_tensors == []


def branch_on(node):
    graph = f"branch () => (float[tokens, 12] u) {{ u = {node} }}"
    return f"If(yes) <then_branch = {graph}, else_branch = {graph}>"


def with_dropout(folder, nodes):
    flags = dict(yes=np.array(True), no=np.array(False), maybe=np.array(False))
    model = onnx.load(saved(folder, between(nodes), never=np.float32(0), **flags))
    header = '<domain: "custom", opset_import: ["": 21]>'
    model.functions.extend(
        onnx.parser.parse_function(f"{header} {it}")
        for it in [
            "Drop (x, p, training) => (u) { u = Dropout(x, p, training) }",
            "Noise (x) => (u) { u = RandomNormalLike(x) }",
        ]
    )
    onnx.save(model, folder / "model.onnx")
    return with_inputs(folder / "model.onnx", maybe=())


@pytest.mark.parametrize(
    "nodes",
    [
        "b = Dropout(a, scale, yes)",
        'b = Dropout(a, "", yes)',
        "b = Dropout(a, scale, maybe)",
        "k = Not(no) \n b = Dropout(a, scale, k)",
        "b = ai.onnx.Bernoulli(a)",
        "b = com.microsoft.BiasDropout(a, wide, a, scale, yes)",
        f"b = {branch_on('Dropout(a, scale, yes)')}",
        "b = custom.Drop(a, scale, yes)",
        "b = custom.Noise(a)",
    ],
)
def test_a_model_that_draws_random_numbers_is_refused(tmp_path, nodes):
    with pytest.raises(ValueError, match="each rank would draw other random numbers in the"):
        shard(with_dropout(tmp_path, nodes), tmp_path / "ranks", 2)


@pytest.mark.parametrize(
    "nodes",
    [
        "b = Dropout(a, scale)",
        "b = Dropout(a, scale, no)",
        "b = Dropout(a, never, yes)",
        "k = Constant<value_int=0>() \n l = Cast<to=9>(k) \n b = Dropout(a, scale, l)",
        "b = custom.Drop(a, scale, no)",
    ],
)
def test_a_dropout_that_drops_nothing_is_split(tmp_path, nodes):
    assert split_and_verified(tmp_path / "ranks", with_dropout(tmp_path, nodes)).blocks


@pytest.mark.parametrize(
    ("strategy", "of_the_gather"),
    [("oneshot", "oneshot"), ("twoshot", "auto"), ("ring", "auto"), ("nccl", "nccl")],
)
def test_the_sums_get_the_strategy_and_a_gather_one_that_it_has(tmp_path, strategy, of_the_gather):
    body = """a = MatMul(x, up) \n s = MatMul(a, down) \n h = Add(s, x)
        n = LayerNormalization(h, bias) \n c = MatMul(n, up) \n t = MatMul(c, down)
        y = MatMul(t, head)"""
    shard(model := saved(tmp_path, body), tmp_path / "ranks", 2, strategy=strategy)
    ours = [it for it in onnx.load(tmp_path / "ranks/rank1.onnx").graph.node if it.domain]
    assert {it.op_type: helper.get_node_attr_value(it, "strategy").decode() for it in ours} == {
        "AllReduceLayerNorm": strategy,
        "AllReduce": strategy,
        "AllGather": of_the_gather,
    }
    assert verify(model, tmp_path / "ranks").passed


@pytest.mark.parametrize("domains", [["ai.onnx"], ["ai.onnx", ""]])
def test_the_default_domain_may_be_spelt_out(tmp_path, domains):
    model = onnx.load(saved(tmp_path, by_heads("g = Softmax(h)")))
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(it, 21) for it in domains)
    for node in model.graph.node:
        node.domain = "ai.onnx"
    onnx.save(model, path := tmp_path / "model.onnx")
    assert split_and_verified(tmp_path / "ranks", path, 3).blocks
    model.opset_import.append(helper.make_opsetid("", 13))
    onnx.save(model, path)
    with pytest.raises(ValueError, match="imports ONNX's opsets 13 and 21 together"):
        shard(path, tmp_path / "ranks", 3)


def test_a_residual_with_a_dynamic_extent_of_its_own_is_fused_and_broadcast(tmp_path):
    body = """a = MatMul(x, up) \n s = MatMul(a, down) \n h = Add(s, r)
        y = LayerNormalization(h, bias)"""
    model = with_inputs(saved(tmp_path, body), r=["others", 8])
    assert shard(model, tmp_path / "ranks", 2).fusion.fused == [1]
    for x, r in (X, X[:1]), (X[:1], X), (X, X):
        assert_a_session_matches(model, tmp_path / "ranks", x=x, r=r)


@pytest.mark.parametrize("text", [{"value_string": "größe"}, {"value_strings": ["größe", "大"]}])
def test_text_beyond_ascii_is_kept(tmp_path, text):
    model = onnx.load(path := saved(tmp_path, between("b = Relu(a)")))
    model.graph.node.append(helper.make_node("Constant", [], ["text"], **text))
    model.graph.output.append(helper.make_tensor_value_info("text", onnx.TensorProto.STRING, None))
    onnx.save(model, path)
    shard(path, tmp_path / "ranks", 2)
    graph = onnx.load(tmp_path / "ranks/rank1.onnx").graph
    tensors = [*graph.initializer, *(it.t for node in graph.node for it in node.attribute)]
    (kept,) = (numpy_helper.to_array(it).tolist() for it in tensors if it.string_data)
    assert [kept] == [*text.values()]
