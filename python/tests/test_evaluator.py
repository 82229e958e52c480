"""The evaluator that `verify` and a `Session` use on the host device."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from support import on_host, terms

from trt_allreduce.onnx import evaluator

X = terms(0, (2, 3, 8), np.float32)
OURS = 'plugin_namespace="trt_allreduce"'


def model_of(signature, body, opset=17, **arrays):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import:
        ["": {opset}, "trt": 1, "trt_allreduce": 1, "com.microsoft": 1]>
        g {signature} {{ {body} }}""")
    stored = (numpy_helper.from_array(np.asarray(it), name) for name, it in arrays.items())
    model.graph.initializer.extend(stored)
    return model


def unary(body, opset=17, kind="float", **arrays):
    return model_of(f"({kind}[2, 3, 8] x) => ({kind}[] y)", body, opset, **arrays)


def by_onnx_runtime(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


Q_DQ = "q = QuantizeLinear<axis=2>(x, s, z) \n y = DequantizeLinear<axis=2>(q, s, z)"
LOOP = """a, y = Loop(three, "", x) <body = step (int64 i, bool go, float[2, 3, 8] h) =>
    (bool on, float[2, 3, 8] next, float[2, 3, 8] each) {
        on = Identity(go) \n next = Add(h, x) \n each = Neg(next) }>"""
SCAN = """a, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
    scan_output_axes=[2], body = step (float[2, 8] h, float[2, 8] e) =>
    (float[2, 8] next, float[2, 8] each) { next = Add(h, e) \n each = Tanh(next) }>(start, x)"""
LIKE_ONNX_RUNTIME = {
    # Until opset 13, these flatten all the axes from theirs on.
    "old Softmax": unary("y = Softmax<axis=1>(x)", 11),
    "old Hardmax": unary("y = Hardmax(x)", 11),
    "Q/DQ": unary(Q_DQ, s=np.linspace(0.01, 0.1, 8, dtype="f"), z=np.arange(8, dtype=np.int8)),
    "its own operator": unary("y = com.microsoft.QuickGelu(x)"),
    "STFT": unary(
        "r = Reshape(x, to) \n y = STFT(r, four, window)",
        to=np.int64([2, 24, 1]),
        four=np.int64(4),
        window=np.hanning(8).astype("f"),
    ),
    "Loop": unary(LOOP, three=np.int64(3)),
    "Scan": unary(SCAN, start=X[:, 0]),
    "sequence": unary("s = SplitToSequence(x) \n y = ConcatFromSequence<axis=1>(s)"),
}


@pytest.mark.parametrize("name", LIKE_ONNX_RUNTIME)
def test_it_gives_the_answer_of_onnx_runtime(name):
    model = LIKE_ONNX_RUNTIME[name]
    (found,), (wanted,) = evaluator(model).run(None, {"x": X}), by_onnx_runtime(model, x=X)
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_norm_is_computed_in_float32_and_rounded_once(dtype):
    """The squares of these values are beyond float16."""
    x, weight, body = (300 * X).astype(dtype), np.ones(8, dtype), "y = LayerNormalization(x, w)"
    (found,) = evaluator(unary(body, kind=np.dtype(dtype).name, w=weight)).run(None, {"x": x})
    (wanted,) = by_onnx_runtime(unary(body, w=weight.astype("f")), x=x.astype("f"))
    np.testing.assert_array_equal(found, wanted.astype(dtype), strict=True)


def test_a_cast_to_16_bits_rounds():
    (found,) = evaluator(unary("h = Cast<to=10>(x) \n y = Cast<to=1>(h)")).run(None, {"x": X})
    np.testing.assert_array_equal(found, X.astype(np.float16).astype("f"), strict=True)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn", "float4_e2m1fn"])
def test_q_dq_in_blocks_is_as_onnx_defines_it(dtype):
    """The last block is short."""
    scale, zero = np.abs(X[..., :3]) / 4, np.zeros((2, 3, 3), getattr(ml_dtypes, dtype))
    model = unary(Q_DQ.replace("axis=2", "axis=2, block_size=3"), 23, s=scale, z=zero)
    (found,), (wanted,) = (it(model).run(None, {"x": X}) for it in (evaluator, ReferenceEvaluator))
    np.testing.assert_array_equal(found, wanted, strict=True)


def test_tensorrts_fp8_operators_are_onnxs():
    scale, zero = np.float32(0.004), np.zeros((), ml_dtypes.float8_e4m3fn)
    body = "q = trt.TRT_FP8QuantizeLinear(x, s) \n y = trt.TRT_FP8DequantizeLinear(q, s)"
    (found,) = evaluator(unary(body, s=scale)).run(None, {"x": X})
    (wanted,) = by_onnx_runtime(unary(Q_DQ, 19, s=scale, z=zero), x=X)
    np.testing.assert_array_equal(found, wanted, strict=True)


def test_activations_in_nvfp4_keep_each_blocks_largest_value():
    body = """q, t = trt.TRT_FP4DynamicQuantize<axis=-1, block_size=4>(x, s)
        u = DequantizeLinear(t, s) \n y = DequantizeLinear<axis=-1, block_size=4>(q, u)"""
    (found,) = evaluator(unary(body, 23, s=np.float32(0.01))).run(None, {"x": X})
    found, blocks = found.reshape(-1, 4), X.reshape(-1, 4)
    largest = np.abs(blocks).max(1, keepdims=True)
    # The block's scale has 3 bits of mantissa, and FP4's widest step is from 4 to 6.
    np.testing.assert_allclose(np.abs(found).max(1, keepdims=True), largest, rtol=2**-4)
    assert 0 < (np.abs(found - blocks) / largest).max() < 0.18


def test_mxfp8_rounds_a_blocks_scale_up_to_a_power_of_two():
    body = """q, e = trt.TRT_MXFP8DynamicQuantize(x)
        y = trt.TRT_MXFP8DequantizeLinear<output_dtype=1>(q, e)"""
    model = model_of("(float[1, 96] x) => (float[] y, uint8[] e)", body, 23)
    x, wanted = np.zeros((2, 1, 96), np.float32)
    x[0, [0, 1, 32, 33]], wanted[0, [0, 1, 32, 33]] = (
        (448, 0.3, -113, 1.3),
        (448, 0.3125, -112, 1.25),
    )
    found, exponents = evaluator(model).run(None, {"x": x})
    assert exponents.tolist() == [[127, 126, 0]]
    np.testing.assert_array_equal(found, wanted, strict=True)


def test_what_onnx_runtime_lacks_runs_between_the_rest():
    """It has no Erf in float64."""
    model = unary("a = Neg(x) \n b = Erf(a) \n y = Abs(b)", kind="double")
    (found,) = evaluator(model).run(None, {"x": X.astype(float)})
    (wanted,) = by_onnx_runtime(unary("b = Erf(x) \n y = Abs(b)"), x=X)
    np.testing.assert_allclose(found, wanted.astype(float), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Neg(x) \n b = trt.Magic(a) \n y = Abs(b)", "nothing can run the Magic b: "),
        ("a = Neg(x) \n b = Add(a, five) \n y = Abs(b)", "the Add b fails: .*5"),
    ],
)
def test_an_error_names_the_node(body, message):
    with pytest.raises(ValueError, match=message):
        evaluator(unary(body, five=np.ones(5, "f"))).run(None, {"x": X})


def test_a_collective_runs_in_a_loop():
    model = unary(LOOP.replace("Add(h, x)", f"trt_allreduce.AllReduce<{OURS}>(h)"), three=3)
    for (found,) in on_host(2, lambda comm: evaluator(model, comm).run(None, {"x": X})):
        np.testing.assert_array_equal(found, np.stack([-2 * X, -4 * X, -8 * X]), strict=True)


def test_the_products_run_on_their_kernels():
    x, up, down = (terms(at, it, np.float16) for at, it in enumerate([X.shape, (16, 8), (8, 16)]))
    body = f"""h = trt_allreduce.NormMatMul<{OURS}, activation="silu">(x, ones, up)
        y = trt_allreduce.MatMulAllReduce<{OURS}, has_residual=1>(h, down, x)"""
    model = unary(body, kind="float16", ones=(ones := np.ones(8, np.float16)), up=up, down=down)

    def run(comm):
        hidden = comm.norm_matmul(x, ones, up, activation="silu")
        wanted = comm.matmul_all_reduce(hidden, down, residual=x)
        np.testing.assert_array_equal(evaluator(model, comm).run(None, {"x": x})[0], wanted)

    on_host(2, run)
