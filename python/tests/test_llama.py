"""The example that generates from a stock export."""

from itertools import islice

import numpy as np
import pytest
from support_onnx import stock_export

import trt_allreduce as ta
from from_export import greedy_tokens, prepare
from trt_allreduce.onnx import evaluation

PROMPT = [5, 1, 30]


def with_no_cache(model, tokens):
    """The whole model's next token at each position."""
    whole, ids = evaluation.load(model), np.array([tokens])
    inputs = dict(input_ids=ids, attention_mask=ids * 0 + 1, position_ids=np.arange(ids.size)[None])
    for value in whole.graph.input:
        if value.name not in inputs:
            _, heads, _, size = (it.dim_value for it in value.type.tensor_type.shape.dim)
            inputs[value.name] = np.zeros((1, heads, 0, size), np.float32)
    inputs = {value.name: inputs[value.name] for value in whole.graph.input}
    return evaluation.run(evaluation.evaluator(whole), inputs)["logits"][0].argmax(-1).tolist()


@pytest.mark.parametrize("device", ["host", pytest.param("0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma"])
def test_it_picks_the_whole_models_tokens_and_keeps_its_ranks(request, tmp_path, name, device):
    if device != "host":
        request.getfixturevalue("with_builder")
    model, devices = stock_export(f"{name}-optimum", tmp_path), [device] * 2
    folder = prepare(model, devices, 16, 0)
    with ta.tensorrt.Session(folder, devices) as session:
        tokens = list(islice(greedy_tokens(session, PROMPT), 6))
    assert tokens == with_no_cache(model, PROMPT + tokens[:-1])[len(PROMPT) - 1 :]

    written = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    prepare(model, devices, 16, 0)
    assert written == {path: path.stat().st_mtime_ns for path in folder.iterdir()}
