"""`Session` on the host device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support import python_with_torch, run
from support_onnx import stock_export

import trt_allreduce as ta
from trt_allreduce.onnx import evaluator, shard

CACHE = [f"{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four ranks, of which two share each key-value head."""
    folder = tmp_path_factory.mktemp("ranks")
    shard(stock_export("llama-optimum", folder), folder, 4)
    return folder


@pytest.fixture(scope="module")
def whole(folder):
    model, lock = evaluator(onnx.load(folder / "model.onnx")), threading.Lock()

    def outputs_for(inputs):
        with lock:
            return dict(zip(model.output_names, model.run(None, inputs), strict=True))

    return outputs_for


@pytest.fixture
def session(folder):
    with ta.tensorrt.Session(folder, "host", timeout=20, workspace_bytes=1 << 20) as session:
        yield session


def request(tokens, before=None, past=0):
    """The inputs for more tokens, with the cache among the outputs `before`."""
    inputs = {"input_ids": np.array([tokens]), "position_ids": past + np.arange(len(tokens))[None]}
    inputs["attention_mask"] = np.ones((1, past + len(tokens)), int)
    empty = np.zeros((1, 2, 0, 12), np.float32)
    return inputs | {
        f"past_key_values.{it}": before[f"present.{it}"] if before else empty for it in CACHE
    }


def assert_near(found, wanted):
    assert list(found) == list(wanted)
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-5, strict=True)


def test_inputs_and_outputs_are_the_whole_models(session, whole):
    assert session.inputs["past_key_values.0.key"] == ("float32", (-1, 2, -1, 12))
    first = session.run(request([1, 2, 3]))
    assert_near(first, whole(request([1, 2, 3])))
    assert_near(session.run(request([4], first, 3)), whole(request([4], first, 3)))


def test_a_cache_stays_on_its_ranks_even_through_a_failure(session, whole):
    kept = session.run(request([1, 2, 3]), keep="present.*")
    assert (
        kept["present.0.key"].shape == (1, 2, 3, 12)
        and kept["present.0.key"].parts[3].shape[1] == 1
    )
    with pytest.raises(ta.Error, match="Gather fails: .*999"):
        session.run(request([999], kept, 3))
    logits = session.run(request([4], kept, 3), keep="present.*")["logits"]
    np.testing.assert_allclose(logits, whole(request([1, 2, 3, 4]))["logits"][:, 3:], atol=1e-5)


def test_calls_from_many_threads_get_their_own_answers(session, whole):
    requests = [request([number, 5, 6][: 1 + number % 3]) for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        for found, inputs in zip(pool.map(session.run, requests), requests, strict=True):
            assert_near(found, whole(inputs))


def test_an_abort_fails_one_call(session, whole):
    for _ in range(2):
        session.abort()
        with pytest.raises(ta.AbortedError):
            session.run(request([1]))
    assert_near(session.run(request([1])), whole(request([1])))
    session.close()
    with pytest.raises(ta.InvalidArgumentError, match="closed"):
        session.run(request([1]))


@pytest.mark.parametrize(
    ("change", "keep", "message"),
    [
        ({"ids": [[1]]}, (), "takes input_ids, attention_mask.* but got .*ids$"),
        ({"input_ids": [1]}, (), r"has the shape \(1,\), but the model takes \(-1, -1\)"),
        ({"input_ids": [[1.5]]}, (), "input_ids is float64, but the model takes int64"),
        ({"input_ids": [[2**63]]}, (), f"input_ids has {2**63}, but the model takes int64"),
        ({"input_ids": [["a"]]}, (), "but the model takes int64"),
        ({"past_key_values.0.key": np.zeros((1, 1, 0, 12))}, (), r"takes \(-1, 2, -1, 12\)"),
        ({"position_ids": [[0, 1]]}, (), "sequence_length: it is 1 in input_ids, and 2 in posi"),
        ({"attention_mask": [[1], [1]]}, (), "batch_size: it is 1 in input_ids, and 2 in atten"),
        ({}, ["cache"], "there is no output cache"),
    ],
)
def test_a_bad_request_is_refused(session, change, keep, message):
    with pytest.raises(ta.InvalidArgumentError, match=message):
        session.run(request([1]) | change, keep=keep)


def test_inputs_without_names_are_refused(session):
    with pytest.raises(ta.InvalidArgumentError, match="a dictionary of input_ids"):
        session.run([[1]])


def test_a_kept_tensor_fits_only_its_own_session_and_split(folder, session):
    kept = session.run(request([1]), keep="*")
    with pytest.raises(ta.InvalidArgumentError, match="another type or split"):
        session.run(request([1]) | {"past_key_values.0.key": kept["logits"]})
    with ta.tensorrt.Session(folder, ["host"], workspace_bytes=1 << 20) as other:
        with pytest.raises(ta.InvalidArgumentError, match="kept by another session"):
            other.run(request([2], kept, 1))


def test_a_folder_that_lacks_a_rank_or_an_engine_is_named(folder, tmp_path):
    with pytest.raises(ta.InvalidArgumentError, match="there is no .*rank0.onnx"):
        ta.tensorrt.Session(tmp_path, "host")
    with pytest.raises(ta.InvalidArgumentError, match="there is no .*rank0.plan"):
        ta.tensorrt.Session(folder, "0, 1, 2, 3")


def test_models_whose_outputs_differ_are_refused(tmp_path):
    for rank, extent in enumerate([2, 3]):
        text = f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[1] x) => (float[{extent}] y) <int64[1] n = {{{extent}}}> {{ y = Tile(x, n) }}"""
        onnx.save(onnx.parser.parse_model(text), tmp_path / f"rank{rank}.onnx")
    with pytest.raises(ta.InvalidArgumentError, match=r"output y of rank 1 is float32 \(3,\)"):
        ta.tensorrt.Session(tmp_path, "host")


def test_tensors_of_pytorch_give_tensors(folder, tmp_path, whole):
    python, variables = python_with_torch(tmp_path)
    np.savez(tmp_path / "in.npz", **request([1, 2]))
    program = """import sys, numpy, torch, trt_allreduce as ta
inputs = {name: torch.tensor(it) for name, it in numpy.load(sys.argv[2]).items()}
inputs["input_ids"] = inputs["input_ids"].int()
outputs = ta.tensorrt.Session(sys.argv[1], "host").run(inputs)
numpy.savez(sys.argv[2], **{name: it.numpy() for name, it in outputs.items()})"""
    run(python, "-c", program, folder, tmp_path / "in.npz", **variables)
    assert_near(dict(np.load(tmp_path / "in.npz")), whole(request([1, 2])))


def test_a_hand_made_rank_may_spell_out_the_default_domain(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["ai.onnx": 21]>
        part (float[2] x) => (float[2] y) { y = ai.onnx.Neg(x) }""")
    onnx.save(model, tmp_path / "rank0.onnx")
    with ta.tensorrt.Session(tmp_path, "host") as session:
        assert session.run({"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]
