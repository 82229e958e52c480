"""Random graphs with ModelOpt's quantising operators, which are of the domain `trt`."""

import numpy as np
from onnx import TensorProto, helper
from random_graphs import RandomGraph, is_dynamic
from support_shard import FP4, FP8, INT4

_TO_FLOAT = {"output_dtype": TensorProto.FLOAT}


class QuantisedGraph(RandomGraph):
    """A node's type has its domain before it, as in `trt.DequantizeLinear`, until `model`."""

    def model(self):
        model = super().model()
        model.opset_import.append(helper.make_opsetid("trt", 1))
        for node in model.graph.node:
            node.domain, _, node.op_type = node.op_type.rpartition(".")
        return model

    def block(self, x):
        # FP4 came with this opset.
        self.opset = max(self.opset, 23)
        if self.chance(0.8):
            return super().block(x)
        # Only blocks of 128 may be halved, so those need a wide MLP.
        hidden = self.product(x, self.pick([128, 192, 256, 384]))
        return self.product(self.unary(hidden), x.shape[-1])

    def product(self, x, columns):
        rows = x.shape[-1]
        if not rows or not columns or self.chance(0.3):
            return super().product(x, columns)
        draw = self.pick([self.in_rows, self.in_levels, self.in_levels, self.rounded_weight])
        if self.chance(0.5):
            weight = draw(rows, columns)
        else:
            weight = self.node("Transpose", [draw(columns, rows)], (rows, columns))
        y = self.node("MatMul", [self.activation(x), weight], (*x.shape[:-1], columns))
        return self.activation(y) if self.chance(0.3) else y

    def activation(self, x):
        if 0 in x.shape or self.chance(0.5):
            return x
        return self.pick([self.rounded, self.in_nvfp4, self.in_mxfp8])(x)

    def rounded_weight(self, *shape):
        return self.rounded(self.weight(*shape))

    def scales(self, *shape):
        return self.stored(np.asarray(self.random.uniform(0.1, 0.3, shape), np.float32))

    def levels(self, kind, shape):
        return self.stored(self.random.integers(-4, 5, shape).astype(np.float32).astype(kind))

    def block_size(self, extent, is_even=False):
        sizes = [it for it in (1, 2, 3, 4, 6, 128) if extent % it == 0 or not is_even]
        return 128 if extent >= 128 and 128 in sizes else self.pick(sizes[:5])

    def blocks(self, shape):
        """The scales' shape and the attributes, for blocks along a static axis."""
        at = self.pick([at for at, it in enumerate(shape) if not is_dynamic(it)] + [len(shape) - 1])
        size = self.block_size(shape[at])
        counts = [-(-it // size) if axis == at else it for axis, it in enumerate(shape)]
        return counts, {"axis": self.spelt(at, len(shape)), "block_size": size}

    def granularity(self, shape):
        """As `blocks`, or for a tensor, a channel, square blocks, or those that a shape tells."""
        kinds = ["tensor", "channel"] + ["stated", "square", "told"] * (
            not any(map(is_dynamic, shape))
        )
        if (kind := self.pick(kinds)) == "stated":
            return self.blocks(shape)
        if kind == "square":
            size = self.block_size(max(shape))
            return [-(-it // size) for it in shape], {"block_size": size}
        if kind == "told" and len(shape) > 1:
            return [it // self.pick([1, it, self.block_size(it, True)]) for it in shape], {}
        if kind == "channel" and not is_dynamic(shape[at := self.random.integers(len(shape))]):
            is_default = at == 0 and self.chance(0.5)
            return [shape[at]], {} if is_default else {"axis": self.spelt(at, len(shape))}
        return self.pick([[], [1]]), {}

    def rounded(self, x):
        kind, (counts, fields) = self.pick(["FP8", "FP8", "INT4"]), self.granularity(x.shape)
        scales = self.scales(*counts)
        small = self.node(f"trt.TRT_{kind}QuantizeLinear", [x, scales], x.shape, **fields)
        return self.node(f"trt.TRT_{kind}DequantizeLinear", [small, scales], x.shape, **fields)

    def in_levels(self, *shape):
        """A weight that is stored in its narrow type."""
        name, kind = self.pick([("FP8", FP8), ("INT4", INT4), ("MXFP8", FP8), ("NVFP4", FP4)])
        op_type = f"trt.TRT_{name}DequantizeLinear"
        counts, fields = self.granularity(shape) if name in ("FP8", "INT4") else self.blocks(shape)
        if name == "MXFP8":
            scales = self.stored(self.random.integers(123, 126, counts, np.uint8))
            fields |= _TO_FLOAT
        elif name == "NVFP4":
            small = self.stored(self.random.uniform(0.5, 2, counts).astype(FP8))
            op_type = "DequantizeLinear"
            scales = self.node(op_type, [small, self.scales()], counts)
        else:
            scales = self.scales(*counts)
        return self.node(op_type, [self.levels(kind, shape), scales], shape, **fields)

    def in_rows(self, *shape):
        """ModelOpt's INT4 weight, which has one block in each row until a Reshape."""
        size = self.block_size(shape[1], True)
        count = shape[0] * shape[1] // size
        inputs = [self.stored(self.values((count, size)) / 2), self.scales(count, 1)]
        rows = self.node("trt.DequantizeLinear", inputs, (count, size), axis=0, block_size=size)
        return self.node("Reshape", [rows, self.integers(shape)], shape)

    def in_nvfp4(self, x):
        (counts, fields), scale = self.blocks(x.shape), self.scales()
        op_type, shapes = "trt.TRT_FP4DynamicQuantize", [x.shape, counts]
        small, own = self.several(op_type, [x, scale], shapes, **fields)
        self.observe(scales := self.node("DequantizeLinear", [own, scale], counts))
        return self.node("DequantizeLinear", [small, scales], x.shape, **fields)

    def in_mxfp8(self, x):
        counts, fields = self.blocks(x.shape)
        pair = self.several("trt.TRT_MXFP8DynamicQuantize", [x], [x.shape, counts], **fields)
        return self.node("trt.TRT_MXFP8DequantizeLinear", pair, x.shape, **fields, **_TO_FLOAT)
