"""Small random models with blocks that `shard` may split, and with much that gets in its way."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Stands for the dynamic extent in a shape. It is a prime that no static extent reaches, so an
# extent is dynamic if it is a multiple of this.
TOKENS = 1009
FAR = 2**62


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]


def is_dynamic(extent):
    return extent > 0 and extent % TOKENS == 0


def _stretches(shape, target):
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return shape != target and len(shape) <= len(target) and all(a in (1, b) for a, b in pairs)


class RandomGraph:
    """Each of `STEPS` makes a tensor of another, or gives None if it does not apply to that one."""

    def __init__(self, random):
        self.random = random
        self.opset = self.pick([13, 17, 18, 21, 23, 24, 24])
        self.nodes, self.weights, self.tensors = [], {}, []
        self.inputs, self.outputs, self.defaults = [], [], []
        # Inputs with a dynamic extent of their own, which may be 1 while the others' is not.
        self.broadcast_inputs = set()
        leading = self.pick([(TOKENS,), (TOKENS,), (2, TOKENS), (TOKENS, 1), (1,), (4,)])
        width, table = self.pick([4, 6, 8]), None
        if self.chance(0.1):
            table = self.weight(17, width)
            x = self.node("Gather", [table, self.chosen(leading, 17)], (*leading, width))
        else:
            x = self.input((*leading, width))
        for _ in range(self.pick([1, 1, 2])):
            x = self.block(x)
        if table and x.shape[-1] == width:
            tied = self.node("Transpose", [table], (width, 17))
            self.outputs.append(self.node("MatMul", [x, tied], (*x.shape[:-1], 17)))
        elif self.chance(0.15):
            self.outputs += [self.product(x, it) for it in (17, 24, 19)[: self.pick([1, 1, 2, 3])]]
        else:
            self.outputs.append(x)

    def model(self):
        def declared(tensor):
            name = "others" if tensor.name in self.broadcast_inputs else "tokens"
            shape = [{TOKENS: name}.get(it) if is_dynamic(it) else it for it in tensor.shape]
            return helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, shape)

        graph = helper.make_graph(
            self.nodes,
            "random",
            [*map(declared, self.inputs + self.defaults)],
            [*map(declared, dict.fromkeys(self.outputs))],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
        # Some exporters declare the inner tensors' shapes, and some do not.
        return onnx.shape_inference.infer_shapes(model) if self.chance(0.5) else model

    def feeds(self, tokens):
        def extent(name, it):
            own = 1 if name in self.broadcast_inputs else tokens
            return it // TOKENS * own if is_dynamic(it) else it

        return {
            name: self.values([extent(name, it) for it in shape]) for name, shape in self.inputs
        }

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def values(self, shape):
        return np.asarray(self.random.standard_normal(shape), np.float32)

    def axis(self, x, static=False):
        """Mostly the last, which is where a split starts. None if there is no such axis."""
        axes = [at for at, it in enumerate(x.shape) if not (static and is_dynamic(it))]
        return self.pick(axes + axes[-1:]) if axes else None

    def spelt(self, axis, count):
        return axis - count * self.chance(0.5)

    def input(self, shape):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", tuple(shape)))
        return self.inputs[-1]

    def stored(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = array
        return Tensor(name, array.shape)

    def integers(self, values):
        return self.stored(np.array(values, np.int64))

    def weight(self, *shape):
        alike = [
            Tensor(name, shape)
            for name, it in self.weights.items()
            if it.shape == shape and it.dtype == np.float32
        ]
        if alike and self.chance(0.4):
            return self.pick(alike)
        weight = self.stored(np.asarray(self.values(shape) / 2))
        if self.chance(0.05):
            self.defaults.append(weight)
        return weight

    def operand(self, shape):
        """A weight or an input."""
        is_input = any(map(is_dynamic, shape)) or self.chance(0.3)
        return self.input(shape) if is_input else self.weight(*shape)

    def chosen(self, shape, count):
        """Indices that an input decides. They may count from the end."""
        scores = self.input((*shape, count))
        indices = self.node("ArgMax", [scores], shape, axis=-1, keepdims=0)
        return self.node("Sub", [indices, self.integers(self.pick([0, count]))], shape)

    def several(self, op_type, inputs, shapes, **attributes):
        outputs = [Tensor(f"t{len(self.nodes)}_{at}", tuple(it)) for at, it in enumerate(shapes)]
        names = ([it.name for it in tensors] for tensors in (inputs, outputs))
        self.nodes.append(helper.make_node(op_type, *names, **attributes))
        return outputs

    def node(self, op_type, inputs, shape, **attributes):
        return self.several(op_type, inputs, [shape], **attributes)[0]

    def block(self, x):
        self.tensors = [it for it in self.tensors if self.chance(0.3)]
        width = self.pick([4, 6, 8, 12, 12, 24, 24, 1, 0])
        h = self.product(x, width)
        if self.chance(0.2):
            self.tensors.append(self.product(x, width))
        if self.chance(0.3):
            h = self.attention(h) or h
        for _ in range(self.random.integers(5)):
            self.observe(h)
            self.tensors.append(h)
            h = self.pick(STEPS)(self, h) or h
        self.observe(h)
        if len(h.shape) > len(x.shape) and self.chance(0.8):
            h = self.reshaped(h, [*h.shape[:-2], math.prod(h.shape[-2:])])
        if self.chance(0.7) and len(h.shape) == 1 and not is_dynamic(h.shape[0]):
            h = self.node("Unsqueeze", [h, self.integers([0])], (1, *h.shape))
        if not h.shape or is_dynamic(h.shape[-1]):
            self.outputs.append(h)
            return x
        y = self.product(h, x.shape[-1])
        self.observe(y)
        if self.chance(0.1):
            self.outputs.append(self.product(self.unary(h), 4))
        if self.chance(0.35):
            y = self.with_second_sum(x, h, y)
        for _ in range(self.pick([0, 0, 0, 0, 1, 1, 3])):
            y = self.pick([*STEPS, *LINEAR_STEPS])(self, y) or y
        if not y.shape or is_dynamic(y.shape[-1]):
            self.outputs.append(y)
            return x
        return self.residual_and_norm(x, y) if self.chance(0.5) else y

    def with_second_sum(self, x, h, y):
        """Joins y with an adapter's result, or with that of a block beside its own."""
        if self.chance(0.5):
            other = self.product(self.product(h, 2), x.shape[-1])
        else:
            other = self.product(self.unary(self.product(x, 12)), x.shape[-1])
        pair = [y, other]
        for index in self.random.integers(2, size=self.random.integers(4)):
            changed = self.pick(LINEAR_STEPS)(self, pair[index]) or pair[index]
            pair[index] = changed if changed.shape == pair[index].shape else pair[index]
            self.observe(pair[index])
        if y.shape != other.shape:
            self.outputs.append(other)
            return y
        op_type = self.pick(["Add", "Add", "Sub", "Sum", "Mul", "Concat", "Where"])
        if op_type == "Concat":
            return self.node(op_type, pair, (*y.shape[:-1], 2 * y.shape[-1]), axis=-1)
        condition = [self.stored(self.values(y.shape[-1]) > 0)] if op_type == "Where" else []
        return self.node(op_type, condition + pair, y.shape)

    def observe(self, x):
        """Sometimes makes the tensor an output, or gives it a second reader."""
        if self.chance(0.15):
            self.outputs.append(x)
        if self.chance(0.1):
            self.outputs.append(self.shape_of(x))
        if self.chance(0.02):
            self.outputs.append(self.branch(x))
        if self.chance(0.1) and (seen := self.pick([*STEPS, *[RandomGraph.slice] * 6])(self, x)):
            self.outputs.append(seen)

    def shape_of(self, x):
        shape = self.node("Shape", [x], [len(x.shape)])
        return self.node("Cast", [shape], shape.shape, to=TensorProto.FLOAT)

    def branch(self, x):
        """Reads the tensor in a subgraph."""
        op_type, name = self.pick(["Neg", "Identity"]), f"inner{len(self.nodes)}"
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        body = helper.make_graph([helper.make_node(op_type, [x.name], [name])], name, [], [result])
        condition = self.stored(np.array(True))
        return self.node("If", [condition], x.shape, then_branch=body, else_branch=body)

    def product(self, x, columns):
        rows, shape = x.shape[-1], (*x.shape[:-1], columns)
        if self.opset >= 21 and rows and columns and self.chance(0.15):
            return self.node("MatMul", [x, self.quantised(rows, columns)], shape)
        if len(x.shape) == 2 and x.shape[0] <= TOKENS and self.chance(0.15):
            return self.by_experts(x, columns)
        if len(x.shape) == 2 and self.chance(0.3):
            swapped = self.chance(0.5)
            weight = self.weight(columns, rows) if swapped else self.weight(rows, columns)
            bias = [self.weight(*self.pick([(columns,), (1, columns), ()]))] * self.chance(0.6)
            return self.node("Gemm", [x, weight, *bias], shape, transB=int(swapped), beta=0.5)
        if self.chance(0.2):
            weight = self.node("Transpose", [self.weight(columns, rows)], (rows, columns))
            return self.node("MatMul", [x, weight], shape)
        return self.node("MatMul", [x, self.weight(rows, columns)], shape)

    def quantised(self, *shape):
        axis, size = self.pick([0, 1]), self.pick([2, 3, 4])
        scales = [-(-it // size) if at == axis else it for at, it in enumerate(shape)]
        kind = self.pick([np.int8, ml_dtypes.int4])
        inputs = [self.stored(self.random.integers(-4, 4, shape).astype(kind))]
        inputs.append(self.stored(self.values(scales) / 4))
        if self.chance(0.3):
            inputs.append(self.stored(self.random.integers(-2, 2, scales).astype(kind)))
        return self.node("DequantizeLinear", inputs, shape, axis=axis, block_size=size)

    def by_experts(self, x, columns):
        """Each token takes one of three matrices, which stands on the left or on the right."""
        (tokens, rows), is_left = x.shape, self.chance(0.5)
        matrix = (columns, rows) if is_left else (rows, columns)
        op_type, indices = self.pick([("Gather", (tokens,)), ("GatherND", (tokens, 1))])
        stack = [self.weight(3, *matrix), self.chosen(indices, 3)]
        weight, axis = self.node(op_type, stack, (tokens, *matrix)), self.integers([1 + is_left])
        vector = self.node("Unsqueeze", [x, axis], ())
        result = self.node("MatMul", [weight, vector] if is_left else [vector, weight], ())
        return self.node("Squeeze", [result, axis], (tokens, columns))

    def residual_and_norm(self, x, y):
        residual = x if x.shape == y.shape and self.chance(0.6) else self.input(y.shape)
        if residual is not x and self.chance(0.6):
            self.broadcast_inputs.add(residual.name)
        h = self.node("Add", [y, residual], y.shape)
        if self.opset < 17 or 0 in h.shape:
            return h
        return self.node("LayerNormalization", [h, self.weight(h.shape[-1])], h.shape, epsilon=0.5)

    def reshaped(self, x, shape):
        """The target gives a dynamic extent as -1 or as exporters do, from the tensor's shape."""
        dynamic = [at for at, it in enumerate(shape) if is_dynamic(it)]
        if 0 in shape or len(dynamic) > 1:
            return x
        if dynamic and shape[dynamic[0]] in x.shape and self.chance(0.5):
            at, source = dynamic[0], x.shape.index(shape[dynamic[0]])
            extents = self.node("Shape", [x], [len(x.shape)])
            extent = self.node("Gather", [extents, self.integers([source])], [1])
            parts = [self.integers(shape[:at]), extent, self.integers(shape[at + 1 :])]
            return self.node(
                "Reshape", [x, self.node("Concat", parts, [len(shape)], axis=0)], shape
            )
        target = [
            0 if x.shape[at : at + 1] == (it,) and self.chance(0.5) else -1 if at in dynamic else it
            for at, it in enumerate(shape)
        ]
        if -1 not in target and self.chance(0.3):
            target[-1] = -1
        return self.node("Reshape", [x, self.integers(target)], shape)

    def unary(self, x):
        return self.node(self.pick(["Relu", "Tanh", "Neg", "Identity", "Dropout"]), [x], x.shape)

    def binary(self, x):
        alike = [it for it in self.tensors if it.shape == x.shape]
        if alike and self.chance(0.6):
            other = self.pick(alike)
        else:
            shape = [1 if self.chance(0.3) or it > TOKENS else it for it in x.shape]
            other = self.operand(shape[self.random.integers(len(shape) + 1) :])
        return self.node(self.pick(["Add", "Mul", "Sub", "Max"]), [x, other], x.shape)

    def divide_axis(self, x):
        if (at := self.axis(x, static=True)) is None or not (extent := x.shape[at]):
            return None
        first = self.pick([it for it in range(1, extent + 1) if extent % it == 0])
        return self.reshaped(x, [*x.shape[:at], first, extent // first, *x.shape[at + 1 :]])

    def merge_axes(self, x):
        if not (at := self.axis(x)):
            return None
        merged = x.shape[at - 1] * x.shape[at]
        return self.reshaped(x, [*x.shape[: at - 1], merged, *x.shape[at + 1 :]])

    def flatten(self, x):
        if (at := self.axis(x)) is None:
            return None
        shape = math.prod(x.shape[:at]), math.prod(x.shape[at:])
        return self.node("Flatten", [x], shape, axis=self.spelt(at, len(x.shape)))

    def transpose(self, x):
        if len(x.shape) < 2:
            return None
        order = self.random.permutation(len(x.shape))
        moved = self.node("Transpose", [x], [x.shape[at] for at in order], perm=order.tolist())
        moved = self.pick(STEPS)(self, moved) or moved
        if len(moved.shape) != len(order):
            return moved
        back = np.argsort(order).tolist()
        return self.node("Transpose", [moved], [moved.shape[at] for at in back], perm=back)

    def unsqueeze(self, x):
        at = self.random.integers(len(x.shape) + 1)
        axes = self.integers([self.spelt(at, len(x.shape) + 1)])
        return self.node("Unsqueeze", [x, axes], [*x.shape[:at], 1, *x.shape[at:]])

    def squeeze(self, x):
        if 1 not in x.shape:
            return None
        at = x.shape.index(1)
        axes = self.integers([self.spelt(at, len(x.shape))])
        return self.node("Squeeze", [x, axes], x.shape[:at] + x.shape[at + 1 :])

    def repeat(self, x):
        if (at := self.axis(x, static=True)) is None:
            return None
        times = self.pick([1, 2, 3])
        shape = [it * times if axis == at else it for axis, it in enumerate(x.shape)]
        counts = [times if axis == at else 1 for axis in range(len(shape))]
        if alike := [it for it in self.tensors if _stretches(x.shape, it.shape)]:
            like = self.pick(alike)
            target = self.node("Shape", [like], [len(like.shape)])
            return self.node("Expand", [x, target], like.shape)
        if x.shape[at] == 1 and self.chance(0.7):
            return self.node("Expand", [x, self.integers(counts[self.pick([0, at]) :])], shape)
        return self.node("Tile", [x, self.integers(counts)], shape)

    def slice(self, x):
        if self.axis(x, static=True) is None:
            return None
        shape, bounds = list(x.shape), []
        for at in {self.axis(x, static=True) for _ in range(self.pick([1, 1, 1, 2]))}:
            extent = shape[at]
            start = self.pick([0, 0, 1, extent // 3, extent // 2, -(extent // 2), -FAR])
            end = self.pick([FAR, FAR, FAR, extent, -1, 2 * extent // 3, start + 1, start])
            step = self.pick([1, 1, 1, 2])
            if self.chance(0.05):
                start, end, step = -1, -FAR, -1
            shape[at] = len(range(extent)[start:end:step])
            bounds.append((start, end, self.spelt(at, len(shape)), step))
        return self.node("Slice", [x, *map(self.integers, zip(*bounds, strict=True))], shape)

    def gather(self, x):
        if (at := self.axis(x, static=True)) is None or not (extent := x.shape[at]):
            return None
        indices = self.random.integers(-extent, extent, self.pick([(), (1,), (1,), (2,), (1, 1)]))
        shape = [*x.shape[:at], *indices.shape, *x.shape[at + 1 :]]
        axis = self.spelt(at, len(x.shape))
        return self.node("Gather", [x, self.integers(indices)], shape, axis=axis)

    def split(self, x):
        if (at := self.axis(x, static=True)) is None:
            return None
        extent, count = x.shape[at], self.pick([1, 2, 2, 2, 3])
        attributes, given = {"axis": self.spelt(at, len(x.shape))}, []
        if extent and extent % count == 0 and self.chance(0.6):
            sizes = [extent // count] * count
            attributes["num_outputs"] = count if self.opset >= 18 else None
        else:
            cuts = sorted(self.random.integers(extent + 1, size=count - 1))
            sizes = np.diff([0, *cuts, extent]).tolist()
            given = [self.integers(sizes)]
        shapes = [[*x.shape[:at], size, *x.shape[at + 1 :]] for size in sizes]
        return self.one_of(self.several("Split", [x, *given], shapes, **attributes))

    def one_of(self, outputs):
        """Each other one is multiplied with it, an output, read for its shape, or unread."""
        kept = outputs.pop(self.random.integers(len(outputs)))
        for other in outputs:
            if other.shape == kept.shape and self.chance(0.4):
                kept = self.node("Mul", [kept, other], kept.shape)
            elif self.chance(0.6):
                self.outputs.append(self.shape_of(other) if self.chance(0.6) else other)
        return kept

    def concat(self, x):
        """As a cache is appended to."""
        if (at := self.axis(x)) is None or max(x.shape) > TOKENS:
            return None
        extent = x.shape[at] if is_dynamic(x.shape[at]) else self.pick([0, 1, 2])
        before, after = x.shape[:at], x.shape[at + 1 :]
        inputs, shape = [self.operand([*before, extent, *after]), x], [*before, extent, *after]
        shape[at] += x.shape[at]
        return self.node("Concat", inputs, shape, axis=self.spelt(at, len(shape)))

    def reduce(self, x):
        op_type = self.pick(["ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax"])
        if not x.shape or (0 in x.shape and op_type != "ReduceSum"):
            return None
        axes = {self.axis(x) for _ in range(self.pick([0, 1, 1, 1, 2]))}
        spelt, attributes = [self.spelt(at, len(x.shape)) for at in axes], {}
        if op_type == "ReduceSum" or self.opset >= 18:
            given = [self.integers(spelt)] * (bool(axes) or self.chance(0.5))
            attributes["noop_with_empty_axes"] = int(self.chance(0.7))
        else:
            given, attributes["axes"] = [], spelt or None
        if not axes and not attributes.get("noop_with_empty_axes"):
            axes = range(len(x.shape))
        keeps = self.chance(0.5)
        shape = [
            1 if at in axes else it for at, it in enumerate(x.shape) if keeps or at not in axes
        ]
        reduced = self.node(op_type, [x, *given], shape, keepdims=int(keeps), **attributes)
        return self.node("Add", [x, reduced], x.shape) if keeps and self.chance(0.5) else reduced

    def softmax(self, x):
        if (at := self.axis(x)) is None:
            return None
        return self.node("Softmax", [x], x.shape, axis=self.spelt(at, len(x.shape)))

    def norm(self, x):
        if self.opset < 17 or not x.shape or is_dynamic(x.shape[-1]) or 0 in x.shape:
            return None
        if self.opset >= 23 and self.chance(0.7):
            inputs = [x, self.weight(x.shape[-1])]
            return self.node("RMSNormalization", inputs, x.shape, epsilon=0.5)
        shapes = [x.shape, *[(*x.shape[:-1], 1)] * self.pick([0, 1, 2])]
        inputs = [x, self.weight(x.shape[-1])]
        y, *statistics = self.several("LayerNormalization", inputs, shapes, epsilon=0.5)
        self.outputs += [self.shape_of(it) for it in statistics if self.chance(0.5)]
        return y

    def attend(self, x):
        if len(x.shape) < 3:
            return None
        *leading, rows, columns = x.shape
        order = [*range(len(leading)), len(leading) + 1, len(leading)]
        keys = self.node("Transpose", [x], [*leading, columns, rows], perm=order)
        scores = self.node("MatMul", [x, keys], [*leading, rows, rows])
        return self.node("MatMul", [self.node("Tanh", [scores], scores.shape), x], x.shape)

    def join(self, x):
        """As FLUX joins an attention and an MLP before one projection."""
        others = [it for it in [x, *self.tensors] if it.shape[:-1] == x.shape[:-1] and it.shape]
        if (
            not (x.shape and others)
            or is_dynamic((other := self.pick(others)).shape[-1])
            or is_dynamic(x.shape[-1])
        ):
            return None
        shape = *x.shape[:-1], x.shape[-1] + other.shape[-1]
        return self.node("Concat", [x, other], shape, axis=-1)

    def scatter(self, x):
        """Writes the tensor into every second row of a longer one."""
        if not x.shape or is_dynamic(x.shape[0]) or max(x.shape) > TOKENS or 0 in x.shape:
            return None
        shape, rows = (2 * x.shape[0], *x.shape[1:]), np.arange(0, 2 * x.shape[0], 2)[:, None]
        reduction = self.pick(["none", "add", "mul"]) if self.opset >= 17 else None
        inputs = [self.operand(shape), self.integers(rows), x]
        return self.node("ScatterND", inputs, shape, reduction=reduction)

    def overwrite(self, x):
        """Writes other values over the tensor's first column."""
        if not x.shape or is_dynamic(x.shape[-1]) or max(x.shape) > TOKENS or 0 in x.shape:
            return None
        update = self.operand((*x.shape[:-1], 1))
        zero = helper.make_tensor("zero", TensorProto.INT64, [1], [0])
        extents = self.node("Shape", [update], [len(x.shape)])
        indices = self.node("ConstantOfShape", [extents], update.shape, value=zero)
        return self.node("ScatterElements", [x, indices, update], x.shape, axis=-1)

    def pad(self, x):
        if (at := self.axis(x, static=True)) is None or 0 in x.shape:
            return None
        shape, pads = list(x.shape), np.zeros((2, len(x.shape)), int)
        pads[:, at] = self.pick([(0, 1), (2, 0), (1, -1)])
        shape[at] += int(pads.sum())
        return self.node("Pad", [x, self.integers(pads.ravel())], shape)

    def divide(self, x):
        divisor = self.stored(2 + np.abs(self.values([1])))
        return self.node("Div", [x, divisor], x.shape or (1,))

    def select(self, x):
        pair = [x, self.weight()][:: self.pick([1, -1])]
        return self.node("Where", [self.stored(np.array(self.chance(0.5))), *pair], x.shape)

    def attention(self, x):
        """ONNX's operator, on three axes or on four, with or without a cache."""
        if self.opset < 23 or len(x.shape) not in (2, 3) or 0 in x.shape or max(x.shape) > TOKENS:
            return None
        if is_dynamic(width := x.shape[-1]):
            return None
        shape, heads = x.shape, self.pick([it for it in (1, 2, 3, 4, 6, 6) if width % it == 0])
        x = x if len(shape) == 3 else self.reshaped(x, (1, *shape))
        (batch, length, _), columns = x.shape, width // heads
        groups = self.pick([it for it in (1, 2, 3, heads, heads) if heads % it == 0])
        source = self.input((batch, length, 4))
        inputs = [x, *(self.product(source, groups * columns) for _ in "kv")]
        counts = dict(q_num_heads=heads, kv_num_heads=groups)
        if columns % 2 == 0 and self.chance(0.8):
            angles = [self.input((batch, length, columns // 2)) for _ in "cs"]
            inputs[0] = self.node("RotaryEmbedding", [x, *angles], x.shape, num_heads=heads)
        caches = [self.input((batch, groups, 5, columns)) for _ in "kv" * self.chance(0.6)]
        if has_four_axes := self.chance(0.5) and x.shape[:2].count(TOKENS) < 2:
            counts, apart = {}, [(batch, length, it, columns) for it in (heads, groups, groups)]
            inputs = [self.swapped(self.reshaped(*it)) for it in zip(inputs, apart, strict=True)]
        shapes = [inputs[0].shape]
        if caches and has_four_axes and self.opset >= 24 and self.chance(0.8):
            pairs = zip(caches, inputs[1:], strict=True)
            inputs[1:] = [self.node("TensorScatter", it, it[0].shape) for it in pairs]
            self.outputs += inputs[1:]
        elif caches:
            inputs += [Tensor("", ()), *caches]
            shapes += [(batch, groups, 2 * TOKENS if length == TOKENS else 5 + length, columns)] * 2
        elif self.chance(0.5):
            inputs.append(self.input((self.pick([1, heads]), length, length)))
        y, *present = self.several("Attention", inputs, shapes, **counts)
        self.outputs += present
        return self.reshaped(self.swapped(y) if has_four_axes else y, shape)

    def swapped(self, x):
        order = 0, 2, 1, 3
        return self.node("Transpose", [x], [x.shape[at] for at in order], perm=order)


def _steps(names):
    return [getattr(RandomGraph, name) for name in names.split()]


STEPS = _steps("""unary binary binary divide_axis divide_axis divide_axis merge_axes flatten
    transpose unsqueeze squeeze repeat slice slice gather split split concat reduce reduce softmax
    norm norm attend join pad scatter attention""")
# A partial sum can pass most of these.
LINEAR_STEPS = _steps("binary binary binary unary divide select overwrite scatter transpose reduce")
