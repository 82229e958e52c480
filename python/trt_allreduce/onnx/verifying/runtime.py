"""Runs ONNX's own operators on ONNX Runtime, and in ONNX's reference evaluator if it lacks one.

ONNX Runtime has few 16-bit kernels for a CPU, so it computes those types in float32. Weights are
inputs like any other. So nodes are compiled without them, and equal layers share that work.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import defs
from onnx.reference import ReferenceEvaluator

from ..files import protos, weights
from ..graph.nodes import describe, is_op, quantises

Array = Any
_HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_HALF_DTYPES = frozenset(it.numpy() for it in _HALVES)
# The attributes whose integer names an element type.
_TYPE_ATTRIBUTES = "to dtype output_dtype output_datatype precision softmax_precision stash_type"
# With this many input elements, a lone node gains more from threads than they cost to start.
_THREADED_ELEMENTS = 1 << 22
_MOST_COMPILED = 1024


class NodeError(ValueError):
    """Its message names the node that failed."""


class Unrunnable(NodeError):
    """Nothing here has the operator for these types. Other inputs would not help."""


class _Compiled(NamedTuple):
    run: Callable[[None, dict[str, Array]], list[Array]]
    # The 16-bit type that each output is rounded to, or None.
    halves: list[Any]


_COMPILED: dict[Hashable, _Compiled | str] = {}


def is_half(array: Array) -> bool:
    return getattr(array, "dtype", None) in _HALF_DTYPES


def widened(array: Array) -> Array:
    return array.astype(np.float32) if is_half(array) else array


class Segment:
    """Consecutive nodes that run in one call. With `rounds`, outputs get the model's types."""

    def __init__(self, nodes: Sequence[ir.Node], model: ir.Model, rounds: bool) -> None:
        self.nodes, self._model, self._rounds = nodes, model, rounds
        made, members = [it for node in nodes for it in node.outputs], set(nodes)
        read = dict.fromkeys(it for node in nodes for it in node.inputs if it is not None)
        self.inputs = [it for it in read if it.producer() not in members]
        self.outputs = [
            it for it in made if it.is_graph_output() or not members.issuperset(it.consumers())
        ]
        self._names = {it: f"v{at}" for at, it in enumerate([*self.inputs, *made]) if it.name}
        self._feeds = [self._names[it] for it in self.inputs]
        # A tuple would be hashed anew at each call.
        self._key = repr((self._signature(), dict(model.opset_imports), rounds))

    @cached_property
    def halves(self) -> list["Segment"]:
        middle = len(self.nodes) // 2
        parts = self.nodes[:middle], self.nodes[middle:]
        return [Segment(it, self._model, self._rounds) for it in parts]

    def run(self, arrays: Sequence[Array], wide: Mapping[ir.Value, Array] = {}) -> list[Array]:
        """`wide` has those inputs that are in float32 already."""
        is_large = len(self.nodes) == 1 and sum(map(_size, arrays)) >= _THREADED_ELEMENTS
        key = self._key, tuple(map(_kind, arrays))
        # Each session has threads of its own, so one that has several is not kept.
        if is_large or (compiled := _COMPILED.get(key)) is None:
            compiled = self._compile(arrays, threads=0 if is_large else 1)
            if len(_COMPILED) >= _MOST_COMPILED:
                _COMPILED.clear()
            if not is_large:
                _COMPILED[key] = compiled
        if isinstance(compiled, str):
            raise Unrunnable(f"nothing can run {describe(self.nodes[0])}: {compiled}")
        feeds = {
            name: wide[value] if value in wide else _fed(array)
            for name, value, array in zip(self._feeds, self.inputs, arrays, strict=True)
        }
        try:
            # A mask may overflow to infinity on purpose.
            with np.errstate(all="ignore"):
                results = compiled.run(None, feeds)
                return list(map(_rounded, results, compiled.halves))
        except MemoryError:
            raise
        except Exception as error:
            # ONNX Runtime's errors have no common base, and the reference passes on NumPy's.
            found = re.search(r"'#(\d+)#'", str(error))
            node = self.nodes[int(found[1]) if found else 0]
            raise NodeError(f"{describe(node)} fails: {_reason(error)}") from None

    def _signature(self) -> list[Any]:
        def plain(given: ir.Attr) -> Any:
            if given.type != ir.AttributeType.TENSOR:
                return str(given.value)
            return given.value.dtype, given.value.shape, weights.readable(given.value).tobytes()

        return [self._names[it] for it in self.outputs] + [
            (
                node.op_identifier(),
                [self._names.get(it) if it else None for it in (*node.inputs, *node.outputs)],
                [(name, plain(given)) for name, given in node.attributes.items()],
            )
            for node in self.nodes
        ]

    def _compile(self, arrays: Sequence[Array], threads: int) -> _Compiled | str:
        """Or else says why it cannot."""
        # It takes long to import, and `shard` and `build` do not need it.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # Its optimiser may change results, and its arena would keep the largest weight's memory.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        model, halves = self._as_model(arrays), self._output_halves(arrays)
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )
            types = " ".join(it.type for it in (*session.get_inputs(), *session.get_outputs()))
            if not (odd := re.search(r"float[468]\w+|u?int[24]\b", types)):
                return _Compiled(session.run, halves)
            reason = f"ONNX Runtime takes no array of {odd[0]}"
        except Exception as error:
            reason = _reason(error)
        if len(self.nodes) == 1 and self._suits_reference(self.nodes[0]):
            try:
                return _Compiled(ReferenceEvaluator(model).run, halves)  # type: ignore[arg-type]
            except (NotImplementedError, RuntimeError):
                pass
        return reason

    def _suits_reference(self, node: ir.Node) -> bool:
        """It gives many operators of the opsets before 13 the meaning that they have today."""
        opset = self._model.opset_imports.get("", 1)
        if node.domain or quantises(node) or not defs.has(node.op_type, opset):
            return False
        return self._version(node) >= min(13, defs.get_schema(node.op_type).since_version)

    def _version(self, node: ir.Node) -> int:
        """The oldest opset in which the node means the same. ONNX Runtime lags behind ONNX."""
        opset = self._model.opset_imports.get("", 1)
        if node.domain or not defs.has(node.op_type, opset):
            return min(opset, 21)
        return max(defs.get_schema(node.op_type, opset).since_version, min(opset, 7))

    def _as_model(self, arrays: Sequence[Array]) -> protos.Model:
        own = {it: ir.val(name) for it, name in self._names.items()}
        for value, array in zip(self.inputs, arrays, strict=True):
            element = ir.TensorType(_wide_type(_type_of(array)))
            own[value].type = ir.SequenceType(element) if isinstance(array, list) else element
        nodes = []
        for index, node in enumerate(self.nodes):
            inputs = [own.get(it) if it else None for it in node.inputs]
            if self._rounds and is_op(node, "Cast") and node.attributes["to"].value in _HALVES:
                # The model asks for this rounding, so the cast is kept, and its result widened.
                rounded = ir.val(f"rounded{index}")
                nodes.append(ir.node("Cast", inputs, node.attributes, outputs=[rounded]))
                inputs = [rounded]
            outputs = [own.get(it) or ir.val("") for it in node.outputs]
            given = {name: _wide_attribute(it) for name, it in node.attributes.items()}
            place = {"domain": node.domain, "name": f"#{index}#", "outputs": outputs}
            nodes.append(ir.node(node.op_type, inputs, given, **place))  # type: ignore[arg-type]
        opsets = {it.domain: self._model.opset_imports.get(it.domain, 1) for it in self.nodes}
        graph = ir.Graph(
            [own[it] for it in self.inputs],
            [own[it] for it in self.outputs],
            nodes=nodes,
            opset_imports=opsets | {"": max(map(self._version, self.nodes))},
            name="segment",
        )
        return protos.with_weights(ir.Model(graph, ir_version=10))

    def _output_halves(self, arrays: Sequence[Array]) -> list[Any]:
        if not self._rounds:
            return [None] * len(self.outputs)
        types = dict(zip(self.inputs, map(_type_of, arrays), strict=True))
        for node in self.nodes:
            inputs = [it for it in node.inputs if it is not None]
            given: Any = {it.name: (types[it], None) for it in inputs}
            found = protos.infer(node, self._model, given, {})
            # ONNX knows nothing of ONNX Runtime's own operators, most of which keep their type.
            usual = types[inputs[0]] if inputs else ir.DataType.FLOAT
            for it in node.outputs:
                types[it] = found.get(str(it.name), (None,))[0] or it.dtype or usual
        return [types[it].numpy() if types[it] in _HALVES else None for it in self.outputs]


def _size(array: Array) -> int:
    return int(getattr(array, "size", 0))


def _kind(array: Array) -> Hashable:
    """A sequence is a list of arrays."""
    return (_type_of(array),) if isinstance(array, list) else array.dtype


def _type_of(array: Array) -> ir.DataType:
    if isinstance(array, list):
        return _type_of(array[0]) if array else ir.DataType.FLOAT
    return ir.DataType.from_numpy(array.dtype)


def _wide_type(dtype: Any) -> Any:
    return ir.DataType.FLOAT if dtype in _HALVES else dtype


def _wide_attribute(given: ir.Attr) -> ir.Attr:
    if given.type == ir.AttributeType.TENSOR and given.value.dtype in _HALVES:
        return ir.AttrTensor(given.name, ir.tensor(widened(weights.readable(given.value).numpy())))
    if given.type == ir.AttributeType.INT and given.name in _TYPE_ATTRIBUTES.split():
        return ir.AttrInt64(given.name, int(_wide_type(given.value)))
    return given


def _fed(array: Array) -> Array:
    return list(map(widened, array)) if isinstance(array, list) else widened(array)


def _rounded(result: Any, half: Any) -> Array:
    if isinstance(result, list):
        return [_rounded(it, half) for it in result]
    array = np.asarray(result)
    return array.astype(half) if half and array.dtype == np.float32 else array


def _reason(error: BaseException) -> str:
    """Without ONNX Runtime's codes, its C++ source lines, and the names that a segment made up."""
    text = str(error.__cause__ or error).strip().partition("\n")[0]
    # A source line comes with its function's signature, or with only its name.
    source = r"\S+\.(cc|h):\d+ ([^(]*::[^(]*\(.*?\)|\w+)?"
    noise = rf"\[ONNXRuntimeError\] : \d+ : \w+ : |.*Status Message: |{source}"
    return " ".join(re.sub(rf"{noise}|( with name)? ?[('\"]*#\d+#[)'\"]*", " ", text).split())
