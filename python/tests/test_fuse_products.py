"""`shard(fuse_products=True)` on small blocks: each spelling, and what only resembles one."""

import math
import re
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser
from support_products import assert_near
from support_rewrite import fields

import trt_allreduce as ta
from trt_allreduce._native.library import limits
from trt_allreduce.onnx import Report, evaluator, make_node, shard
from trt_allreduce.onnx.command import main
from trt_allreduce.onnx.files import protos
from trt_allreduce.onnx.fusion.fuse import fuse_all
from trt_allreduce.onnx.graph.shapes import Shapes

# A weight's name gives its shape. A digit after the name makes another of that shape.
SHAPES = {"scale": [16], "shift": [16], "up": [16, 24], "down": [24, 16], "both": [16, 48]}
SHAPES |= {"up_bias": [24], "down_bias": [16], "both_bias": [48], "narrow": [16, 2]}
SHAPES |= {"up_rows": [24, 16], "down_rows": [16, 24], "table": [4, 16]}
RMS = """wide = Cast<to = 1>(x) squares = Mul(wide, wide) mean = ReduceMean(squares, #[-1])
    tiny = Constant<value = float {1e-5}>() padded = Add(mean, tiny) root = Sqrt(padded)
    unit = Div(wide, root) rounded = Cast<to = KIND>(unit) n = Mul(rounded, scale)"""
LAYER = "n = LayerNormalization(x, scale, shift)"
UP = "g = MatMul(n, up)"
SILU = "s = Sigmoid(g) h = Mul(g, s)"
DOWN = "d = MatMul(h, down) y = Add(x, d)"
CUBIC = "c = Pow(g, #3) k = Mul(c, #0.044715) i = Add(g, k) a = Mul(i, #0.7978846) t = Tanh(a)"
ERF = "a = Div(g, #1.4142135) t = Erf(a)"
HALVED = "p = Add(t, #1) q = Mul(g, p) h = Mul(q, #0.5)"


def model_of(body, kind="float16", opset=20, inputs="", outputs=""):
    """`#0.5` stands for a number of the model's type, and `#[0, 1]` for a list of integers."""
    code = getattr(onnx.TensorProto, kind.upper())
    dtype, random = helper.tensor_dtype_to_np_dtype(code), np.random.default_rng(0)
    arrays = {}

    def constant(found):
        is_list = found[1].startswith("[")
        array = np.array(found[1].strip("[]").split(","), float)
        arrays[name := f"constant{len(arrays)}"] = (
            array.astype(np.int64) if is_list else array[0].astype(dtype)
        )
        return name

    body = re.sub(r"#(\[.*?\]|[-\d.]+)", constant, body.replace("KIND", str(code)))
    for name in sorted(set(re.findall(r"\w+", body))):
        if shape := SHAPES.get(name.rstrip("0123456789")):
            arrays[name] = (random.standard_normal(shape) / len(shape) ** 2).astype(dtype)
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["": {opset}]>
        block ({kind}[batch, length, 16] x {inputs}) => ({kind}[?, ?, ?] y {outputs}) {{{body}}}""")
    model.graph.initializer.extend(numpy_helper.from_array(it, key) for key, it in arrays.items())
    return model


@pytest.fixture
def split(tmp_path):
    """Gives rank 1's nodes and the report, once the ranks have matched the whole model."""

    def run(*parts, ranks=2, feeds=None, strategy="auto", **options):
        onnx.save(model := model_of(" ".join(parts), **options), tmp_path / "model.onnx")
        report = shard(
            tmp_path / "model.onnx", tmp_path, ranks, fuse_products=True, strategy=strategy
        )
        onnx.checker.check_model(tmp_path / "rank1.onnx")
        dtype = helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
        inputs = {"x": np.random.default_rng(1).normal(0.5, 2, (2, 3, 16)).astype(dtype)}
        inputs |= feeds or {}
        with ta.tensorrt.Session(tmp_path, "host", timeout=60, workspace_bytes=1 << 20) as session:
            assert_near(session.run(inputs).values(), evaluator(model).run(None, inputs))
        return list(onnx.load(tmp_path / "rank1.onnx").graph.node), report.fusion

    return run


def types_of(nodes):
    return [it.op_type for it in nodes if it.op_type != "Constant"]


def reasons_of(left):
    return {it.node: it.reason for it in left}


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("spelling", "activation"),
    [
        (SILU, "silu"),
        ("w = Cast<to = 1>(g) s = Sigmoid(w) m = Mul(s, w) h = Cast<to = KIND>(m)", "silu"),
        ("h = Gelu(g)", "gelu"),
        (f"{ERF} {HALVED}", "gelu"),
        ("a = Mul(#0.7071068, g) t = Erf(a) m = Div(g, #2) q = Mul(m, t) h = Add(m, q)", "gelu"),
        ('h = Gelu<approximate = "tanh">(g)', "gelu_tanh"),
        (f"{CUBIC} {HALVED}", "gelu_tanh"),
        (
            "k = Mul(g, #0.044715) c = Mul(k, g) i = Add(c, #1) j = Mul(g, #0.79788456) "
            f"a = Mul(j, i) t = Tanh(a) {HALVED}",
            "gelu_tanh",
        ),
    ],
)
def test_an_mlp_becomes_two_nodes(split, spelling, activation, kind):
    nodes, report = split(RMS, UP, spelling, DOWN, kind=kind)
    assert types_of(nodes) == ["NormMatMul", "MatMulAllReduce"]
    assert fields(nodes[0])["activation"] == activation.encode()
    assert [(it.node, it.plugin) for it in report.products] == [
        ("g", "NormMatMul"),
        ("d", "MatMulAllReduce"),
    ]
    assert not (report.fused or report.not_fused or report.products_left or report.residuals_left)


@pytest.mark.parametrize(
    "spelling",
    [
        "h = Relu(g)",
        "a = Mul(g, #1.702) s = Sigmoid(a) h = Mul(g, s)",
        "s = Sigmoid(g) h = Mul(s, s)",
        "s = Sigmoid(g) h = Add(g, s)",
        "t = Tanh(g) " + HALVED,
        f"{CUBIC.replace('0.044715', '0.045')} {HALVED}",
        f"{CUBIC.replace('#3', '#2')} {HALVED}",
        f"{ERF.replace('Div(g, #1.4142135)', 'Mul(g, #1.4142135)')} {HALVED}",
        f"{ERF} {HALVED.replace('#0.5', '#0.501')}",
        f"{ERF} {HALVED.replace('Add(t, #1)', 'Sub(#1, t)')}",
        "s = Sigmoid(g) m = Mul(g, s) h = Max(m, s)",
    ],
)
def test_what_only_resembles_an_activation_stays_behind_the_product(split, spelling):
    nodes, _ = split(RMS, UP, spelling, DOWN)
    assert types_of(nodes) == ["NormMatMul", *re.findall(r"= (\w+)", spelling), "MatMulAllReduce"]
    assert "activation" not in fields(nodes[0])


def test_an_activation_whose_input_is_an_output_stays(split):
    nodes, _ = split(RMS, UP, SILU, DOWN, outputs=", float16[batch, length, 24] g")
    assert types_of(nodes) == ["NormMatMul", "Sigmoid", "Mul", "MatMulAllReduce"]


BIASED = "g0 = MatMul(n, up) g = Add(up_bias, g0) u0 = MatMul(n, up2) u = Add(u0, up_bias2)"
JOINED = "j0 = MatMul(n, both) j = Add(j0, both_bias)"
GATED = "s = Sigmoid(g) a = Mul(g, s) h = Mul(a, u)"


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize(
    "spelling",
    [
        f"{BIASED} {GATED}",
        f"{BIASED} s = Sigmoid(g) a = Mul(u, g) h = Mul(a, s)",
        f"{BIASED} a = Gelu(u) h = Mul(g, a)",
        f"{JOINED} g, u = Split<axis = -1, num_outputs = 2>(j) {GATED}",
        f"{JOINED} u = Slice(j, #[0], #[24], #[2]) g = Slice(j, #[-24], #[99], #[2]) {GATED}",
    ],
)
def test_a_gated_mlp_with_biases_becomes_two_nodes(split, spelling, ranks):
    down = "d = MatMul(h, down) b = Add(d, down_bias) y = Add(b, x)"
    nodes, _ = split(LAYER, spelling, down, ranks=ranks)
    assert [len(it.input) for it in nodes] == [7, 4]
    assert types_of(nodes) == ["NormMatMul", "MatMulAllReduce"]


def test_a_gate_of_another_width_stays(split):
    gate = "g = MatMul(n, up) w = MatMul(n, narrow) u = ReduceSum(w, #[-1])"
    nodes, _ = split(RMS, gate, GATED, DOWN)
    assert types_of(nodes).count("NormMatMul") == 2 and "Mul" in types_of(nodes)


@pytest.mark.parametrize("opset", [11, 17])
def test_plain_products_are_joined_and_a_missing_bias_is_zero(split, opset):
    norm = RMS.replace("ReduceMean(squares, #[-1])", "ReduceMean<axes = [-1]>(squares)")
    mixed = "k = MatMul(n, up3) m = Max(g, u) h = Mul(m, k)"
    nodes, _ = split(norm, BIASED, mixed, DOWN, opset=opset)
    assert types_of(nodes) == ["NormMatMul", "Split", "Max", "Mul", "MatMulAllReduce"]


def test_the_weights_offset_and_a_layer_norm_with_no_shift(split):
    nodes, _ = split("w = Add(scale, #1)", RMS.replace("scale", "w"), UP, SILU, DOWN)
    assert fields(nodes[0])["weight_offset"] == 1 and len(nodes) == 2
    nodes, _ = split("n = LayerNormalization<epsilon = 4.0>(x, scale)", UP, SILU, DOWN)
    assert types_of(nodes) == ["NormMatMul", "MatMulAllReduce"]


GEMMS = """rows = Shape<end = 2>(n) flat = Reshape(n, #[-1, 16])
    g0 = Gemm<transB = 1>(flat, up_rows, up_bias) inner = Concat<axis = 0>(rows, #[24])
    g = Reshape(g0, inner) h = Gelu(g) h0 = Reshape(h, #[-1, 24])
    turned = Transpose(down_rows) d0 = Gemm(h0, turned, down_bias)
    outer = Concat<axis = 0>(rows, #[16]) d = Reshape(d0, outer) y = Add(x, d)"""


def test_gemms_lose_the_reshapes_around_them(split):
    assert types_of(split(LAYER, GEMMS)[0]) == ["NormMatMul", "MatMulAllReduce"]


def test_a_reshape_moves_before_a_gemm_whose_input_is_flat(split):
    nodes, report = split(
        LAYER, GEMMS.replace("g = Reshape(g0, inner) h = Gelu(g)", "h = Gelu(g0)")
    )
    assert types_of(nodes)[-2:] == ["Reshape", "MatMulAllReduce"]
    assert "not known to be undone" in reasons_of(report.products_left)["g0"]


BLOCK = f"{LAYER} {UP} {SILU} d = MatMul(h, down) r = Add(x, d) n2 = LayerNormalization(r, scale2)"
LAST = "y = MatMul(n2, narrow)"
SUM_KEEPS_NORM = "its sum is fused with a norm that no later product takes"


@pytest.mark.parametrize(
    ("last", "options", "reason"),
    [
        (LAST, {"outputs": ", float16[?, ?, 16] n2"}, "other readers than products"),
        ("p = MatMul(n2, down_rows) q = MatMul(p, down2) y = Add(q, n2)", {}, "post-norm"),
        (LAST, {"inputs": ", float16[16, 2] narrow"}, "its weight is not a constant"),
        (
            "t = Transpose(table) y = MatMul(n2, t) z = Gather(table, #[3])",
            {"outputs": ", float16[1, 16] z"},
            "its weight is tied to another layer",
        ),
        (
            "bytes = Cast<to = 3>(narrow) w = DequantizeLinear(bytes, #0.5) y = MatMul(n2, w)",
            {"opset": 21},
            "its weight is quantised",
        ),
    ],
)
def test_a_norm_that_no_product_takes_is_fused_with_its_sum(split, last, options, reason):
    nodes, report = split(BLOCK, last, **options)
    left = reasons_of(report.products_left)
    assert "AllReduceLayerNorm" in types_of(nodes) and report.fused == [1]
    assert left.pop("d") == SUM_KEEPS_NORM and reason in next(iter(left.values()))


def test_float32_is_fused_as_it_is_without_the_option(split):
    nodes, report = split(BLOCK, LAST, kind="float")
    assert {it.reason for it in report.products_left} == {"it is float32, not float16 or bfloat16"}
    assert report.fused == [1] and "NormMatMul" not in types_of(nodes)


@pytest.mark.parametrize(("strategy", "is_fused"), [("twoshot", True), ("ring", False)])
def test_the_strategy_that_was_asked_for_is_kept(split, strategy, is_fused):
    nodes, report = split(BLOCK, LAST, strategy=strategy)
    (collective,) = (it for it in nodes if it.op_type.endswith("AllReduce"))
    assert fields(collective)["strategy"] == strategy.encode()
    expected = {} if is_fused else {"d": "MatMulAllReduce has no strategy ring"}
    assert reasons_of(report.products_left) == expected


@pytest.mark.parametrize("shape", [(2, 3, 16), (1, 3, 16), (2, 1, 16)])
def test_a_residual_that_may_be_broadcast_is_added_afterwards(split, shape):
    options = {"inputs": ", float16[?, ?, 16] other", "feeds": {"other": np.ones(shape, "f2")}}
    nodes, report = split(RMS, UP, SILU, DOWN.replace("(x", "(other"), **options)
    assert types_of(nodes) == ["NormMatMul", "MatMulAllReduce", "Add"]
    assert "may be broadcast" in reasons_of(report.residuals_left)["d"]


def fused_by_hand(tmp_path, body, collective):
    model = model_of(body)
    at = next(at for at, it in enumerate(model.graph.node) if "d" in it.input)
    model.graph.node.insert(at, collective)
    onnx.save(model, tmp_path / "rank.onnx")
    model, report = protos.load(tmp_path / "rank.onnx"), Report()
    fuse_all(model, Shapes(model), report, products=True)
    return [it.op_type for it in model.graph], report


def test_a_residual_that_differs_between_ranks_is_added_afterwards(tmp_path):
    body = (
        "p = MatMul(x, up) t = MatMul(p, down) r = RandomUniformLike(x) o = Add(x, r) y = Add(d, o)"
    )
    types, report = fused_by_hand(tmp_path, body, make_node("AllReduce", ["t"], ["d"]))
    assert "MatMulAllReduce" in types and types[-1] == "Add"
    assert reasons_of(report.residuals_left) == {"t": "it may differ between ranks"}


def test_a_term_with_another_reader_keeps_its_product(tmp_path):
    body = "p = MatMul(x, up) t = MatMul(p, down) y = Max(d, t)"
    types, report = fused_by_hand(tmp_path, body, make_node("AllReduce", ["t"], ["d"]))
    assert types == ["MatMul", "MatMul", "AllReduce", "Max"]
    assert reasons_of(report.products_left)["t"] == "its result has other readers than the sum"


def test_rows_too_long_for_the_plugin_keep_their_norm(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "scale", [depth := limits().hidden + 16])
    monkeypatch.setitem(SHAPES, "up", [depth, 16])
    body = f"r = Tile(d, #[1, 1, {depth // 16}]) n = LayerNormalization(r, scale) y = MatMul(n, up)"
    types, report = fused_by_hand(tmp_path, body, make_node("AllReduce", ["x"], ["d"]))
    assert "NormMatMul" not in types and "rows are longer" in reasons_of(report.products_left)["y"]


def layers(count, share=False):
    body = []
    for at in range(count):
        block = f"{LAYER} {UP} u = MatMul(n, up0) {GATED} {DOWN}".replace("y =", "next =")
        block = re.sub(r"\b([xngusahd])\b", rf"\1_{at}", block).replace("next", f"x_{at + 1}")
        body.append(block if share else re.sub(r"\b(up0?|down)\b", rf"\g<1>{at + 1}", block))
    return " ".join(body).replace("x_0", "x").replace(f"x_{count}", "y")


@pytest.mark.parametrize("share", [False, True])
def test_a_rank_holds_each_weight_once(split, tmp_path, share):
    assert len(split(layers(3, share))[0]) == 6
    stored = onnx.load(tmp_path / "rank0.onnx").graph.initializer
    assert sum(math.prod(it.dims) for it in stored) == 2 * 16 + 3 * 16 * 12 * (1 if share else 3)


def test_only_one_weight_is_in_memory_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "up", [16, 1 << 14])
    monkeypatch.setitem(SHAPES, "down", [1 << 14, 16])
    onnx.save(model_of(layers(12)), tmp_path / "model.onnx", save_as_external_data=True)

    def peak(**options):
        tracemalloc.start()
        shard(tmp_path / "model.onnx", tmp_path, 2, **options)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    # A rank has 36 weights of a quarter of a MiB.
    assert peak(fuse_products=True) < peak() + 2 * 2**20


@pytest.mark.parametrize("kind", ["float16", "float"])
def test_the_command_prints_as_much_for_twenty_layers_as_for_ten(tmp_path, capsys, kind):
    def lines(count):
        onnx.save(model_of(layers(count), kind), path := tmp_path / "model.onnx")
        assert main(["shard", str(path), "--ranks=2", f"-o{tmp_path}", "--fuse-products"]) == 0
        return [it for it in capsys.readouterr().out.splitlines() if re.match("fused|did not", it)]

    assert len(lines(10)) == len(printed := lines(20))
    assert printed == {
        "float16": [
            "fused 40 products with their norms, in NormMatMul",
            "fused 20 products with their sums, in MatMulAllReduce",
        ],
        "float": [
            "fused tag 1 with its residual and LayerNorm (and 18 more)",
            "did not fuse tag 20: no norm reads y",
            "did not fuse g_0: it is float32, not float16 or bfloat16 (and 59 more)",
        ],
    }[kind]  # fmt: skip
