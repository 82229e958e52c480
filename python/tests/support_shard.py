"""Small models of what no exporter at hand writes: ONNX's Attention, and quantised weights."""

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper, parser
from support_onnx import stock_export

WIDTH, HIDDEN = 96, 768
FP8, FP4, INT4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.int4


def normal(*shape):
    """Scaled so that a product keeps the size of its input. Each call gives other values."""
    return (_RANDOM.standard_normal(shape) / np.sqrt(max(shape))).astype(np.float32)


_RANDOM = np.random.default_rng(0)


def save(path, signature, body, opset=21, **arrays):
    model = parser.parse_model(f"""<ir_version: 11, opset_import: ["": {opset}, "trt": 1]>
        whole {signature} {{ {body} }}""")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(it), name) for name, it in arrays.items()
    )
    onnx.save(model, path)
    return path


def attention(path, nodes, inputs="", outputs=""):
    """Twelve heads share six key-value heads. The nodes make `a` of `q`, `k` and `v`."""
    tokens = f"float[batch, length, {WIDTH}]"
    body = f"q = MatMul(x, wq) \n k = MatMul(x, wk) \n v = MatMul(x, wv) \n {nodes}"
    weights = dict(wq=normal(WIDTH, 192), wk=normal(WIDTH, 96), wv=normal(WIDTH, 96))
    weights |= dict(wo=normal(192, WIDTH), apart=[0, 0, -1, 16], together=[0, 0, -1])
    signature = f"({tokens} x {inputs}) => ({tokens} y {outputs})"
    return save(path, signature, f"{body} \n y = MatMul(a, wo)", 24, **weights)


def _by_heads(nodes):
    apart = "{0}s = Reshape({0}, apart) \n {0}h = Transpose<perm=[0, 2, 1, 3]>({0}s) \n"
    together = "s = Transpose<perm=[0, 2, 1, 3]>(h) \n a = Reshape(s, together)"
    return f"{''.join(map(apart.format, 'qkv'))} {nodes} \n {together}"


def _caches(length, *names):
    return "".join(f", float[batch, 6, {length}, 16] {name}" for name in names)


def attention_3d(path):
    return attention(path, "a = Attention<q_num_heads=12, kv_num_heads=6>(q, k, v)")


def attention_past(path):
    nodes = _by_heads('h, keys, values = Attention(qh, kh, vh, "", pk, pv)')
    return attention(path, nodes, _caches("past", "pk", "pv"), _caches("total", "keys", "values"))


def attention_scatter(path):
    nodes = _by_heads("""keys = TensorScatter(pk, kh, at) \n values = TensorScatter(pv, vh, at)
        h = Attention(qh, keys, values)""")
    inputs = _caches(16, "pk", "pv") + ", int64[batch] at"
    return attention(path, nodes, inputs, _caches(16, "keys", "values"))


def quantised_mlp(path, layer, opset=23, hidden=HIDDEN):
    """`layer(name, rows, columns)` gives the nodes that make `{name}y` of `{name}x`, and arrays."""
    (up, first), (down, second) = layer("u", 128, hidden), layer("d", hidden, 128)
    body = f"ux = Identity(x) \n {up} \n dx = Relu(uy) \n {down} \n y = Identity(dy)"
    signature = "(float[tokens, 128] x) => (float[tokens, 128] y)"
    return save(path, signature, body, opset, **first, **second)


def named(name, nodes, **arrays):
    return nodes.replace("#", name), {name + key: it for key, it in arrays.items()}


def levels(kind, *shape):
    return _RANDOM.integers(-4, 5, shape).astype(np.float32).astype(kind)


def scales(*shape):
    return _RANDOM.uniform(0.01, 0.03, shape).astype(np.float32)


def in_blocks(kind, size):
    def layer(name, rows, columns):
        nodes = f"#d = DequantizeLinear<axis=0, block_size={size}>(#w, #s) \n #y = MatMul(#x, #d)"
        own = scales(-(-rows // size), columns)
        return named(name, nodes, w=levels(kind, rows, columns), s=own)

    return layer


def nvfp4(name, rows, columns, x="#x", before=""):
    nodes = f"""{before} #s = DequantizeLinear(#s8, #g)
        #d = DequantizeLinear<axis=-1, block_size=16>(#w, #s)
        #t = Transpose(#d) \n #y = MatMul({x}, #t)"""
    own = (32 * scales(columns, rows // 16)).astype(FP8)
    return named(name, nodes, w=levels(FP4, columns, rows), s8=own, g=np.float32(0.03))


def modelopt_nvfp4(name, rows, columns):
    """The activations are quantised too, by scales that each run finds."""
    before = """#x4, #x8 = trt.TRT_FP4DynamicQuantize<axis=-1, block_size=16, scale_type=17>(#x, #g)
        #xs = DequantizeLinear(#x8, #g)
        #xd = DequantizeLinear<axis=-1, block_size=16>(#x4, #xs)
        """
    return nvfp4(name, rows, columns, "#xd", before)


def modelopt_mxfp8(name, rows, columns):
    """A scale is a power of two, and is stored as its exponent plus 127."""
    blocks = "<axis=-1, block_size=32, output_dtype={}>".format
    nodes = f"""#x8, #xe = trt.TRT_MXFP8DynamicQuantize{blocks(17)}(#x)
        #xd = trt.TRT_MXFP8DequantizeLinear{blocks(1)}(#x8, #xe)
        #d = trt.TRT_MXFP8DequantizeLinear{blocks(1)}(#w, #e)
        #t = Transpose(#d) \n #y = MatMul(#xd, #t)"""
    exponents = _RANDOM.integers(120, 124, (columns, rows // 32), np.uint8)
    return named(name, nodes, w=levels(FP8, columns, rows), e=exponents)


def modelopt_fp8(name, rows, columns):
    nodes = """#xq = trt.TRT_FP8QuantizeLinear(#x, #s)
        #xd = trt.TRT_FP8DequantizeLinear(#xq, #s)
        #wq = trt.TRT_FP8QuantizeLinear(#w, #s)
        #wd = trt.TRT_FP8DequantizeLinear(#wq, #s)
        #t = Transpose(#wd) \n #y = MatMul(#xd, #t)"""
    return named(name, nodes, w=normal(columns, rows), s=np.float32(0.01))


def modelopt_int4(name, rows, columns):
    """The weight is not yet rounded, and is stored with one block in each row."""
    nodes = """#d = trt.DequantizeLinear<axis=0, block_size=128>(#w, #s)
        #r = Reshape(#d, #shape) \n #t = Transpose(#r) \n #y = MatMul(#x, #t)"""
    blocks = rows * columns // 128
    arrays = dict(w=normal(blocks, 128), s=scales(blocks, 1) / 4, shape=[columns, rows])
    return named(name, nodes, **arrays)


_LAYERS = {
    "blocks-int4": in_blocks(INT4, 64),
    "blocks-fp8": in_blocks(FP8, 32),
    "blocks-nvfp4": nvfp4,
    "modelopt-fp8": modelopt_fp8,
    "modelopt-mxfp8": modelopt_mxfp8,
    "modelopt-nvfp4": modelopt_nvfp4,
}
BY_HAND = {
    "attention-3d": attention_3d,
    "attention-past": attention_past,
    "attention-scatter": attention_scatter,
    **{name: lambda path, it=it: quantised_mlp(path, it) for name, it in _LAYERS.items()},
    "modelopt-int4": lambda path: quantised_mlp(path, modelopt_int4, hidden=1536),
}


def any_model(name, folder):
    """Writes one of these or of the stock exports into the folder, and returns its path."""
    return BY_HAND[name](folder / "model.onnx") if name in BY_HAND else stock_export(name, folder)
