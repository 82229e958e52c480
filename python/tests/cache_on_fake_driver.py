"""A decoder's cache on GPUs, with a fake driver. test_session_graphs.py runs this file."""

import gc
import tracemalloc

import pytest
from support_cache import Texts
from support_engines import Counters, Engine, ModelEngine
from support_onnx import stock_export

import trt_allreduce as ta
from trt_allreduce.onnx import shard
from trt_allreduce.onnx.building.profile import profiles_for_cache
from trt_allreduce.onnx.caching.rewrite import rewrite_for_cache
from trt_allreduce.onnx.graph import passes
from trt_allreduce.onnx.verifying import evaluation

pytest_plugins = ["support_fake_driver"]
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def decoder(serve, tmp_path):
    """A session of engines for a cache of up to 3x300, and their whole model."""
    (source := tmp_path / "source").mkdir()
    shard(model := stock_export("llama_3_groups-optimum", source), source, 2)
    ranks = [rewrite_for_cache(passes.load(source / f"rank{it}.onnx")) for it in (0, 1)]
    return serve(*(ModelEngine(it, profiles_for_cache(it.graph, 3, 300)) for it in ranks)), model


def test_steps_with_a_cache_give_the_whole_models_logits(decoder):
    Texts(*decoder, 3, 300).go_through_every_shape()


def test_a_step_is_a_replay_that_appends_with_one_copy_for_each_sequence(decoder, driver):
    texts = Texts(*decoder, 2, 64)
    for counts in (9, 3), (1, 1), (1, 1):
        texts.append(*counts)
    counters = Counters()
    texts.append(1, 1)
    assert (counters.launches, counters.allocations, counters.copies) == (2, 0, 2 + 2 * 2 + 1)


def test_engines_that_mix_up_a_batchs_sequences_get_no_cache(decoder, monkeypatch):
    def run(model, inputs, real=evaluation.run):
        slots = inputs["cache.slots"]
        return real(model, inputs | {"cache.slots": slots[[0] * len(slots)]})

    monkeypatch.setattr(evaluation, "run", run)
    with pytest.raises(ta.Error, match="other outputs at another place in the batch"):
        decoder[0].cache(2, 64)


@pytest.mark.parametrize("length", [1, 3, 4])
def test_a_short_cache_passes_its_self_test(decoder, length):
    Texts(*decoder, 2, length).append(length, 1)


def test_a_cache_outlives_a_failed_group(decoder, driver):
    texts = Texts(*decoder, 1, 64)
    for count in 9, 1, 1:
        texts.append(count)
    driver.failing_context = 2
    with pytest.raises(ta.Error, match="cuGraphLaunch"):
        texts.session.run({"input_ids": [[5]]}, cache=texts.cache)
    driver.failing_context = 0
    for _ in range(3):
        texts.append(1)


def test_a_cache_frees_its_memory_at_once_and_its_graphs_with_the_next(decoder, driver):
    texts = Texts(*decoder, 1, 64)
    for _ in range(3):
        texts.append(1)
    before = driver.allocations
    del texts.cache
    assert (before - driver.allocations, driver.graphs) == (2, 2)
    texts.session.cache(1, 8)
    assert driver.graphs == 0


def test_memory_is_flat_over_ten_thousand_steps(decoder, driver, monkeypatch):
    """The engines do no work here."""
    monkeypatch.setattr(ModelEngine.context, "work", lambda _: lambda: None)
    served, cache = decoder[0], decoder[0].cache(1, 300)

    def held_after(texts):
        for _ in range(texts):
            cache.reset()
            for _ in range(300):
                served.run({"input_ids": [[1]]}, cache=cache)
        gc.collect()
        return driver.allocations, driver.instantiations, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    (*before, early), (*after, late) = held_after(1), held_after(34)
    tracemalloc.stop()
    assert before == after and late - early < 10_000


def test_engines_are_for_a_cache_of_some_size_or_for_none(serve, decoder):
    for call, message in [
        (lambda: decoder[0].cache(4, 300), "built for a cache of 3x300: run .* --cache 4x300"),
        (lambda: decoder[0].cache(3, 301), "built for a cache of 3x300"),
        (lambda: decoder[0].run({"input_ids": [[1]]}), "built for a cache: pass cache="),
        (lambda: serve(Engine()).cache(1, 8), "not built for a cache: run .* --cache 1x8"),
    ]:
        with pytest.raises(ta.InvalidArgumentError, match=message):
            call()
