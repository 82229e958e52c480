"""Stock exports through `shard`, `build` and a `Session`, in real TensorRT on two ranks.

`TRTAR_EXPORTS` may name a folder with minilm.onnx, the export of Xenova/all-MiniLM-L6-v2.
"""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import pytest
from support_cache import Texts
from support_folder import X, outputs_of, save_mlp
from support_onnx import stock_export

import trt_allreduce as ta
from trt_allreduce._native import driver
from trt_allreduce.onnx import build, shard
from trt_allreduce.onnx.files import protos
from trt_allreduce.onnx.verifying import evaluation
from trt_allreduce.tensorrt._session.cuda import Stream
from trt_allreduce.tensorrt._session.rank import Rank

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("with_builder")]


def served(model, folder, least=None, most=None, cache=None, **how):
    shard(model, folder, 2, **how)
    build(folder, min_shapes=least, max_shapes=most, cache=cache, level=0, tf32=False)
    return ta.tensorrt.Session(folder, [0, 1 % len(driver.gpu_names())], timeout=20)


def assert_near(found, model, inputs):
    for name, wanted in evaluation.run(evaluation.evaluator(model), inputs).items():
        np.testing.assert_allclose(found[name], wanted, rtol=0, atol=1e-4 * abs(wanted).max())


@pytest.mark.parametrize("weights", ["random", "minilm"])
def test_an_encoder_serves_changing_shapes_from_several_threads(tmp_path, weights):
    model = Path(os.environ.get("TRTAR_EXPORTS", ""), "minilm.onnx")
    if weights == "random":
        model = stock_export("bert-optimum", tmp_path)
    elif not model.exists():
        pytest.skip("needs minilm.onnx in TRTAR_EXPORTS, beside the GPU")

    def request(number):
        ids = np.random.default_rng(number).integers(100, size=(1 + number % 2, 4 + number % 3))
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids % 2}

    requests, whole = list(map(request, range(48))), protos.with_weights(protos.load(model))
    with (
        served(model, tmp_path, {"*": [1, 1]}, {"*": [4, 32]}) as session,
        ThreadPoolExecutor(4) as pool,
    ):
        for found, inputs in zip(pool.map(session.run, requests), requests, strict=True):
            assert_near(found, whole, inputs)
        session.abort()
        with pytest.raises(ta.AbortedError):
            session.run(requests[0])
        assert_near(session.run(requests[0]), whole, requests[0])


def test_a_callers_array_on_the_gpu_is_read_afresh_by_each_replay(tmp_path):
    """The first array is read where it lies. The second is not aligned, and so is copied."""
    cupy, wanted = pytest.importorskip("cupy"), outputs_of(1)["y"]
    with served(save_mlp(tmp_path / "model.onnx", with_hidden=False), tmp_path) as session:
        for offset in 0, 1:
            x = cupy.empty(offset + X.size, np.float32)[offset:].reshape(X.shape)
            for scale in 1, 2, 3, 4:
                x.set(scale * X)
                np.testing.assert_array_equal(session.run({"x": x})["y"].get(), scale * wanted)
            graphs = session._runner._graphs.graphs.values()
            is_bound = any(it.executions[0].addresses["x"] == x.data.ptr for it in graphs)
            assert is_bound == (offset == 0)


@pytest.mark.parametrize("name", ["llama-optimum", "gemma-optimum"])
def test_a_decoder_keeps_its_cache_on_the_gpus(tmp_path, name):
    """Gemma's norms have a weight offset."""
    model, (heads, size) = stock_export(name, tmp_path), (2, 12) if "llama" in name else (1, 16)
    least = {"*_ids": [1, 1], "attention_mask": [1, 1], "past*": [1, heads, 0, size]}
    most = {"*_ids": [1, 8], "attention_mask": [1, 16], "past*": [1, heads, 8, size]}
    with served(model, tmp_path, least, most) as session:
        caches = [it for it in session.inputs if it.startswith("past")]
        empty = dict.fromkeys(caches, np.zeros(least["past*"], np.float32))

        def request(start, end):
            ids = np.arange(start, end)[None]
            inputs = {
                "input_ids": ids + 5,
                "position_ids": ids,
                "attention_mask": np.ones((1, end), int),
            }
            return {name: it for name, it in inputs.items() if name in session.inputs}

        first = session.run(request(0, 3) | empty, keep="present*")
        kept = {it: first[it.replace("past_key_values", "present")] for it in caches}
        found = session.run(request(3, 4) | kept)
        found["logits"] = np.concatenate([first["logits"], found["logits"]], 1)
        assert_near(found, protos.with_weights(protos.load(model)), request(0, 4) | empty)


@pytest.mark.parametrize("name", ["llama_3_groups", "qwen3", "gemma", "mistral"])
def test_steps_with_a_cache_give_the_whole_models_logits(tmp_path, name):
    with served(model := stock_export(f"{name}-optimum", tmp_path), tmp_path, cache="3x300") as it:
        Texts(it, model, 3, 300).go_through_every_shape()
        Texts(it, model, 1, 9).append(9)


@pytest.mark.parametrize("how", [{}, {"fuse_products": True}], ids=["norms", "products"])
def test_a_float16_decoder_takes_a_cache(tmp_path, how):
    model = stock_export("llama-optimum-float16", tmp_path)
    with served(model, tmp_path, cache="3x300", **how) as session:
        Texts(session, model, 3, 300, tolerance=1e-2).go_through_every_shape()


def test_replays_hold_no_memory_and_end_on_an_abort_or_ctrl_c(tmp_path):
    from cuda.bindings import driver as cuda

    def fill_until(stop):
        threading.Timer(0.02, stop).start()
        while True:
            fill()

    def fill():
        texts.cache.reset()
        for _ in range(200):
            session.run({"input_ids": [[1]]}, cache=texts.cache)
        with session._runner._ranks[0].stream.entered():
            pool = cuda.cuPointerGetAttribute(of_pool, texts.cache._store._blocks[0].memory.address)
            held = cuda.cuMemPoolGetAttribute(pool[1], reserved)[1]
        return int(held), int(Path("/proc/self/statm").read_text().split()[1])

    of_pool = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
    reserved = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    with served(
        model := stock_export("llama-optimum", tmp_path), tmp_path, cache="1x200"
    ) as session:
        texts = Texts(session, model, 1, 200)
        (on_gpu, pages), *_, (later_on_gpu, later_pages) = [fill() for _ in range(52)][1:]
        assert on_gpu == later_on_gpu > 0 and later_pages - pages < 256
        interrupt = partial(os.kill, os.getpid(), signal.SIGINT)
        for stop, error in (session.abort, ta.AbortedError), (interrupt, KeyboardInterrupt):
            with pytest.raises(error):
                fill_until(stop)
            texts.reset(0)
            for count in 9, 1, 1, 1:
                texts.append(count)


# NonZero makes TensorRT wait for the GPU, to learn how many elements it found.
WITH_NONZERO = """<ir_version: 8, opset_import: ["": 17]>
model (float[2, 16] x) => ({output} y) {{
    up = MatMul(x, w0)
    active = Relu(up)
    h = MatMul(active, w1)
    positive = Relu(h)
    found = NonZero(positive)
    {rest}
}}"""
PLUS_INDICES = """indices = Cast<to = 1>(found)
    total = ReduceSum(indices)
    {} = Add(h, total)"""
SECOND_BLOCK = """
    up2 = MatMul(g, w2)
    active2 = Relu(up2)
    y = MatMul(active2, w3)"""
UNCAPTURABLE = {
    "output": ("int64[2, n]", "y = Identity(found)"),
    "inner": ("float[2, 16]", PLUS_INDICES.format("y")),
    "before_a_sum": ("float[2, 16]", PLUS_INDICES.format("g") + SECOND_BLOCK),
}


@pytest.fixture
def late_rank(monkeypatch):
    """Rank 0 then already waits for NonZero's count, behind its sum, when rank 1 allocates."""

    def enqueue(rank, execution, comm, real=Rank.enqueue):
        time.sleep(0.1 * comm.rank)
        real(rank, execution, comm)

    monkeypatch.setattr(Rank, "enqueue", enqueue)


def with_nonzero(where):
    """All its values are small integers, so that no rounding can change what NonZero finds."""
    output, rest = UNCAPTURABLE[where]
    model = onnx.parser.parse_model(WITH_NONZERO.format(output=output, rest=rest))
    for index in range(4 if "w3" in rest else 2):
        shape = (32, 16) if index % 2 else (16, 32)
        weight = np.random.default_rng(index).integers(-1, 2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
    return model


@pytest.mark.usefixtures("late_rank")
@pytest.mark.parametrize("where", UNCAPTURABLE)
def test_an_engine_that_cannot_be_captured_runs_eagerly(tmp_path, monkeypatch, where):
    captures, capture = [], Stream.capture
    monkeypatch.setattr(Stream, "capture", lambda *it: (captures.append(1), capture(*it))[1])
    onnx.save(model := with_nonzero(where), tmp_path / "model.onnx")
    whole = onnx.reference.ReferenceEvaluator(model)
    with served(tmp_path / "model.onnx", tmp_path) as session:
        first_group = session._group
        # With zeros, NonZero finds nothing.
        for seed, scale in enumerate([1, 1, 1, 1, 0, 1]):
            x = np.float32(scale * np.random.default_rng(seed).integers(-2, 3, (2, 16)))
            (wanted,), found = whole.run(None, {"x": x}), session.run({"x": x})["y"]
            np.testing.assert_array_equal(found, wanted, f"call {seed}")
        assert not session._runner._graphs.graphs, "TensorRT has captured this engine after all"
        assert len(captures) == (where != "output")
        # A sum that follows in the broken capture aborts the group, which is then replaced.
        assert session._group is first_group or where == "before_a_sum"


@pytest.mark.usefixtures("late_rank")
@pytest.mark.parametrize("where", ["output", "before_a_sum"])
def test_a_late_rank_gets_more_memory_than_its_pool_has(tmp_path, where):
    """A pool grows by 32 MiB at a time. With zeros, NonZero finds nothing."""
    model, x = with_nonzero(where), np.zeros((1 << 19, 16), np.float32)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(x)
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(model, tmp_path / "model.onnx")
    with served(tmp_path / "model.onnx", tmp_path) as session:
        found = session.run({"x": x})["y"]
    assert found.shape == ((2, 0) if where == "output" else x.shape) and not found.any()
