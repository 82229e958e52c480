"""`Session.cache` on the host device. test_session_engine.py has it in real TensorRT."""

import copy
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import ROOT, python_with_torch, run
from support_cache import Texts
from support_folder import save_mlp
from support_onnx import stock_export

import trt_allreduce as ta
from trt_allreduce.onnx import shard


def served(model, **how):
    shard(model, model.parent / "ranks", 2, **how)
    return ta.tensorrt.Session(model.parent / "ranks", "host", workspace_bytes=1 << 20)


@pytest.mark.parametrize("name", ["llama_3_groups", "qwen3", "gemma", "mistral"])
def test_steps_give_the_whole_models_logits(tmp_path, name):
    """Gemma has no input for its positions, and Mistral has a sliding window."""
    with served(model := stock_export(f"{name}-optimum", tmp_path)) as session:
        Texts(session, model, 3, 300).go_through_every_shape()


@pytest.mark.parametrize("name", ["gpt2", "bloom", "falcon", "gpt_neox", "phi3", "olmo2"])
def test_other_decoders_fill_a_cache_as_long_as_their_positions(tmp_path, name):
    with served(model := stock_export(f"{name}-optimum", tmp_path)) as session:
        texts = Texts(session, model, 2, 64)
        for counts in (3, 20), (1, 1), (59, 1), (1, 42):
            texts.append(*counts)


def with_values_first(graph):
    """As onnxslim and GraphSurgeon order the nodes. A value has no rotary embedding."""
    key = next(it for it in graph if it.outputs[0].name == "present.0.key")
    value = next(it for it in graph if it.outputs[0].name == "present.0.value")
    graph.insert_before(key, value)


def with_tables_for_each_layer(graph):
    """As in Gemma 3, whose global layers have other angles than its first."""
    copies = {}
    for node in list(graph):
        inputs = [copies.get(it, it) for it in node.inputs]
        if "/rotary_emb/" in node.name or (
            node.op_type == "Unsqueeze" and node.inputs[0] in copies
        ):
            node.append(twin := ir.Node("", node.op_type, inputs, node.attributes.values()))
            copies[node.outputs[0]] = twin.outputs[0]
        elif "/layers.1/" in node.name:
            for at, it in enumerate(inputs):
                node.replace_input_with(at, it)


def with_one_unsqueeze(graph):
    """As onnxslim merges the two that lead from the positions to the rotary tables."""
    second = next(
        it
        for it in graph
        if it.op_type == "Unsqueeze" == it.inputs[0].producer().op_type and "rotary_emb" in it.name
    )
    second.prepend(axes := ir.node("Constant", [], {"value_ints": [0, -2]}))
    second.replace_input_with(0, second.inputs[0].producer().inputs[0])
    second.replace_input_with(1, axes.outputs[0])


@pytest.mark.parametrize(
    "change", [with_values_first, with_tables_for_each_layer, with_one_unsqueeze]
)
def test_every_layer_gets_the_true_positions(tmp_path, change):
    model = ir.load(path := stock_export("gemma-optimum", tmp_path))
    change(model.graph)
    model.graph.sort()
    ir.save(model, path)
    with served(path) as session:
        texts = Texts(session, path, 2, 256)
        for counts in (3, 5), (1, 1):
            texts.append(*counts)


def test_a_cache_is_no_longer_than_the_models_table_of_positions(tmp_path):
    with served(stock_export("gpt2-optimum", tmp_path)) as session:
        with pytest.raises(ta.InvalidArgumentError, match="has 64 positions, .* length of 65"):
            session.cache(1, 65)


def test_a_decoder_whose_products_are_fused_takes_a_cache(tmp_path):
    model = stock_export("llama-optimum-float16", tmp_path)
    with served(model, fuse_products=True) as session:
        texts = Texts(session, model, 2, 64, tolerance=1e-2)
        for counts in (3, 20), (1, 1):
            texts.append(*counts, last=True)
    ours = {it.op_type for it in onnx.load(tmp_path / "ranks/rank0.onnx").graph.node}
    assert {"NormMatMul", "MatMulAllReduce"} <= ours


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with served(
        model := stock_export("llama-optimum", tmp_path_factory.mktemp("llama"))
    ) as session:
        yield session, model


@pytest.mark.parametrize("length", [1, 2, 8, 9])
def test_a_prompt_fills_a_short_cache(llama, length):
    Texts(*llama, 1, length).append(length)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": [[1]]}, r"a row for each sequence .* \(2, tokens\)"),
        ({"input_ids": [1, 2]}, "a row for each sequence"),
        ({"input_ids": "ab"}, "has 'a', but a token is an integer"),
        ({"input_ids": [[1], [101]]}, "has 101, but a token is an integer from 0 to 100"),
        ({"input_ids": np.array([[1], [-1]])}, "has -1"),
        ({"input_ids": np.ones((2, 1))}, "has 1.0"),
        ({"input_ids": np.ones((2, 1, 1), int)}, r"has \[1\]"),
        ({"input_ids": [[], []]}, "no tokens"),
        ({"input_ids": [[1], [2]], "attention_mask": [[0], [0]]}, "no tokens"),
        ({"input_ids": [[1], [2]], "attention_mask": np.ones((2, 4))}, "nothing for the tokens"),
        ({"input_ids": [[1], [2]], "position_ids": [[3], [3]]}, "got input_ids, position_ids"),
        ({"input_ids": [[1] * 6, [2]]}, "full: sequence 0 has 3 of its 8 tokens, and got 6"),
    ],
)
def test_a_bad_call_leaves_the_cache_as_it_was(llama, inputs, message):
    texts = Texts(*llama, 2, 8)
    texts.append(3, 2)
    with pytest.raises(ta.InvalidArgumentError, match=message):
        texts.session.run(inputs, cache=texts.cache)
    texts.append(1, 1)


def test_a_failure_between_a_prompts_steps_leaves_the_cache_as_it_was(llama, monkeypatch):
    texts, runner = Texts(*llama, 2, 400), llama[0]._runner
    texts.append(3, 2)
    monkeypatch.setattr(runner, "run", lambda *it, run=runner.run: (run(*it), llama[0].abort())[0])
    with pytest.raises(ta.AbortedError):
        texts.session.run({"input_ids": [[7] * 300, [7]]}, cache=texts.cache)
    monkeypatch.undo()
    texts.append(1, 2)


def test_caches_are_apart_and_belong_to_their_session(llama):
    first, second = Texts(*llama, 1, 16), Texts(*llama, 2, 16)
    for _ in range(2):
        first.append(2)
        second.append(1, 3)
    first.cache.reset()
    assert (first.cache.lengths, second.cache.lengths) == ((0,), (2, 6))
    with ta.tensorrt.Session(llama[1].parent / "ranks", "host") as other:
        with pytest.raises(ta.InvalidArgumentError, match="not from this session"):
            other.run({"input_ids": [[1]]}, cache=first.cache)


def test_a_cache_cannot_be_copied(llama):
    for copied in copy.copy, copy.deepcopy:
        with pytest.raises(TypeError, match="cannot copy a cache"):
            copied(llama[0].cache(1, 8))


def test_an_integer_may_be_of_any_library_and_a_mask_may_be_none(llama):
    session, cache = llama[0], llama[0].cache(2, 8)
    wanted = session.run({"input_ids": [[3], [5]]}, cache=cache)["logits"]
    cache.reset(np.array(1))
    inputs = {"input_ids": [[], [np.array(5)]], "attention_mask": None}
    np.testing.assert_array_equal(session.run(inputs, cache=cache)["logits"][1], wanted[1])


def test_ragged_rows_of_pytorch_give_a_tensor(llama, tmp_path):
    python, variables = python_with_torch(tmp_path)
    program = """import sys, torch, trt_allreduce as ta
session, rows = ta.tensorrt.Session(sys.argv[1], "host"), [torch.tensor([3, 5]), torch.tensor([7])]
print(session.run({"input_ids": rows}, cache=session.cache(2, 8))["logits"].size())"""
    printed = run(python, "-c", program, llama[1].parent / "ranks", **variables)
    assert printed.strip() == "torch.Size([2, 2, 101])"


def test_the_manuals_loop_runs(llama, capsys):
    page = (ROOT / "docs/serving.md").read_text()
    (code,) = (it for it in re.findall(r"(?ms)^```python\n(.*?)^```$", page) if "cache(" in it)
    folder = repr(str(llama[1].parent / "ranks"))
    exec(code.replace('"ranks"', folder).replace("[0, 1]", '"host"'), {"ta": ta})
    assert code.endswith(f"# {capsys.readouterr().out}")


def test_bad_arguments_are_named(llama):
    session, ids = llama[0], {"input_ids": [[1]]}
    for call, message in [
        (lambda: session.cache(0, 8), "`batch` is 0"),
        (lambda: session.cache(1, 8.0), "`length` is 8.0"),
        (lambda: session.cache(2**20, 2**20), r"more than 2\^31"),
        (lambda: session.cache(2, 8).reset(2), "no sequence 2: the cache has 0 to 1"),
        (lambda: session.run(ids, last=True), "`last` is for a cache"),
        (lambda: session.run(ids, cache=session.cache(), keep="logits"), "cannot also keep"),
    ]:
        with pytest.raises(ta.InvalidArgumentError, match=message):
            call()


def test_a_model_that_a_cache_would_get_wrong_is_refused(tmp_path):
    """The second adds the length of its past to the embeddings."""
    model = onnx.load(path := stock_export("gemma-optimum", tmp_path))
    length = next(it for it in model.graph.node if it.name == "/model/Gather").output[0]
    lookup = next(it for it in model.graph.node if it.name == "/model/embed_tokens/Gather")
    scaled = next(
        it for it in model.graph.node if it.op_type == "Mul" and lookup.output[0] in it.input
    )
    model.graph.node.append(onnx.helper.make_node("Cast", [length], ["length"], to=1))
    scaled.input[1] = "length"
    onnx.save(model, path)
    for source, message in [
        (save_mlp(tmp_path / "mlp/model.onnx"), "it has no input of a past"),
        (path, "takes its positions from the length of its past"),
    ]:
        with served(source) as session, pytest.raises(ta.InvalidArgumentError, match=message):
            session.cache()
