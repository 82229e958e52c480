"""Stock exports through `shard`, `build` and a `Session`, in real TensorRT on two ranks.

`TRTAR_EXPORTS` may name a folder with minilm.onnx, the export of Xenova/all-MiniLM-L6-v2.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support_onnx import stock_export

import trt_allreduce as ta
from trt_allreduce import _driver
from trt_allreduce.onnx import build, evaluation, shard

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("with_builder")]


def served(model, folder, least, most):
    shard(model, folder, 2)
    build(folder, min_shapes=least, max_shapes=most, level=0, tf32=False)
    return ta.tensorrt.Session(folder, [0, 1 % len(_driver.gpu_names())], timeout=20)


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

    requests, whole = list(map(request, range(48))), evaluation.load(model)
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
        assert_near(found, evaluation.load(model), request(0, 4) | empty)
