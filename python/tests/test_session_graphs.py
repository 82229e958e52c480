"""When a `Session` on GPUs captures and replays, with a fake driver and fake engines.

Each engine doubles its input. test_session_engine.py has the real ones.
"""

import ctypes
import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import trt_allreduce as ta
from trt_allreduce import _driver, _group
from trt_allreduce._session import cuda, gpu, session
from trt_allreduce._session.graph_cache import HALF_LIFE, MAX_GRAPHS, GraphCache


class Driver:
    """Its memory is the host's, and a graph is a list of functions."""

    def __init__(self):
        self.counts, self.live, self.captured, self.handles = (
            Counter(),
            {},
            None,
            itertools.count(1),
        )

    def __call__(self, function, *arguments):
        self.counts[function] += 1
        values = [getattr(it, "value", it) for it in arguments]
        if function == "cuMemAllocAsync":
            memory = ctypes.create_string_buffer(values[1])
            self.give(arguments[0], memory, ctypes.addressof(memory))
        elif function == "cuGraphInstantiateWithFlags":
            self.give(arguments[0], self.ended, next(self.handles))
        elif function == "cuStreamEndCapture":
            self.ended, self.captured = self.captured, None
        elif function in ("cuMemFreeAsync", "cuGraphExecDestroy"):
            self.counts["frees in a capture"] += self.captured is not None
            del self.live[values[0]]
        elif function == "cuMemcpyAsync":
            ctypes.memmove(*values[:3])
        elif function == "cuStreamBeginCapture_v2":
            self.captured = []
        elif function == "cuGraphLaunch":
            self.live[values[0]][0]()

    def give(self, reference, thing, handle):
        reference._obj.value, self.live[handle] = handle, thing


class Context:
    active_optimization_profile = 0

    def __init__(self, driver):
        self.driver, self.addresses = driver, {}
        self.set_tensor_address = self.addresses.__setitem__

    def set_input_shape(self, name, shape):
        self.shape = shape
        return True

    def get_tensor_shape(self, name):
        return self.shape

    def execute_async_v3(self, stream):
        addresses, count = dict(self.addresses), self.shape[0]

        def double():
            assert all(it in self.driver.live for it in addresses.values())
            x, y = (
                np.ctypeslib.as_array((ctypes.c_float * count).from_address(addresses[it]))
                for it in "xy"
            )
            y[:] = 2 * x

        double() if self.driver.captured is None else self.driver.captured.append(double)
        return True


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    engine = SimpleNamespace(
        num_io_tensors=2,
        device_memory_size=0,
        get_tensor_name="xy".__getitem__,
        get_tensor_dtype=lambda _: SimpleNamespace(name="FLOAT"),
        get_tensor_shape=lambda _: (-1,),
        get_tensor_mode=lambda name: name,
        get_tensor_profile_shape=lambda *_: [(1,), (8,), (100,)],
    )
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda _: engine)
    trt = SimpleNamespace(Runtime=lambda _: runtime, TensorIOMode=SimpleNamespace(INPUT="x"))
    for module, name, fake in [
        (_driver, "call", driver),
        (cuda, "call", driver),
        (gpu, "bindings", lambda: trt),
        (gpu, "logger", lambda: None),
        (gpu, "creator_of", lambda _: None),
        (gpu, "create_context", lambda *_, memory: Context(driver)),
        (session, "Group", lambda *_, name: _group.Group(["host"] * 2, workspace_bytes=1 << 20)),
    ]:
        monkeypatch.setattr(module, name, fake)
    return driver


@pytest.fixture
def served(driver, tmp_path):
    for rank in 0, 1:
        (tmp_path / f"rank{rank}.plan").touch()
    with ta.tensorrt.Session(tmp_path, [0, 1]) as made:
        yield made


def replays_of(served, driver, lengths):
    """Whether each call was a replay."""
    replayed = []
    for number, length in enumerate(lengths):
        x, before = np.arange(length) + number, driver.counts["cuGraphLaunch"]
        np.testing.assert_array_equal(served.run({"x": x})["y"], np.float32(2 * x), strict=True)
        replayed.append(driver.counts["cuGraphLaunch"] - before == 2)
    return replayed


def test_shapes_are_replayed_from_their_third_call_until_a_tensor_moves(served, driver):
    assert replays_of(served, driver, [8, 3, 8, 3, 8, 3, 5, 8]) == [0, 0, 0, 0, 1, 1, 0, 1]
    assert replays_of(served, driver, [50, 8, 8]) == [0, 0, 1]


def test_texts_that_pass_through_the_same_lengths_make_no_further_graphs(served, driver):
    text = range(1, 3 * MAX_GRAPHS)
    replays_of(served, driver, [100, *text, *text])
    for _ in range(5):
        assert replays_of(served, driver, text) == [int(it <= MAX_GRAPHS) for it in text]
    assert driver.counts["cuGraphInstantiateWithFlags"] == 2 * MAX_GRAPHS


def test_the_rarest_shape_gives_way_to_one_that_is_far_more_frequent(served, driver):
    kept = range(1, MAX_GRAPHS)
    replays_of(served, driver, [100, 60, 60, *kept, *kept, *kept])
    assert replays_of(served, driver, [50] * 10) == [0] * 9 + [1]
    assert replays_of(served, driver, [60, *kept]) == [0] + [1] * len(kept)
    assert driver.counts["cuGraphExecDestroy"] == 2


def test_old_traffic_is_forgotten():
    cache = GraphCache()
    for shapes in [*range(MAX_GRAPHS)] * 500:
        if cache.look_up(shapes) is None:
            cache.add(shapes, "graph")
    for length in range(10 * HALF_LIFE):
        cache.look_up((length,))
    for _ in range(5):
        cache.look_up("new")
    assert cache.admits("new") and len(cache._counts) <= HALF_LIFE


def test_a_replay_reports_a_failed_group_and_the_next_call_has_a_new_one(served, driver):
    replays_of(served, driver, [8, 8])
    served.abort()
    with pytest.raises(ta.AbortedError):
        replays_of(served, driver, [8])
    assert replays_of(served, driver, [8, 8]) == [0, 1]


def test_a_kept_output_is_an_input_and_is_freed_with_its_handle(served, driver):
    kept = served.run({"x": [1, 2]}, keep="y")["y"]
    assert served.run({"x": kept})["y"].tolist() == [4, 8]
    before = len(driver.live)
    del kept
    assert len(driver.live) == before - 2


def test_a_shape_beyond_the_profile_is_refused(served):
    with pytest.raises(ta.InvalidArgumentError, match=r"\(101,\), but .* \(1,\) to \(100,\)"):
        served.run({"x": np.zeros(101)})


def test_an_engine_whose_contexts_cannot_share_a_profile_runs_eagerly(served, driver, monkeypatch):
    monkeypatch.setattr(Context, "active_optimization_profile", -1)
    monkeypatch.setattr(Context, "set_optimization_profile_async", lambda *_: False, raising=False)
    assert replays_of(served, driver, [8] * 4) == [0] * 4


def test_a_free_waits_for_the_end_of_a_capture(served, driver, monkeypatch):
    kept, execute = [served.run({"x": [1, 2]}, keep="y")], Context.execute_async_v3

    def dropping(context, stream):
        if driver.captured is not None:
            kept.clear()
        return execute(context, stream)

    monkeypatch.setattr(Context, "execute_async_v3", dropping)
    frees = driver.counts["cuMemFreeAsync"]
    replays_of(served, driver, [2])
    assert driver.counts["cuMemFreeAsync"] == frees + 2
    # The fake has one capture for both streams, so only the other rank's free may fall into it.
    assert driver.counts["frees in a capture"] == 1


def test_a_failure_destroys_the_graphs_though_its_traceback_lives(served, driver):
    replays_of(served, driver, [8, 8])
    served.abort()
    with pytest.raises(ta.AbortedError) as raised:
        replays_of(served, driver, [8])
    assert raised.traceback and driver.counts["cuGraphExecDestroy"] == 2
