"""A `Session` on GPUs, with a fake driver and fake engines. test_session_graphs.py runs this file.

An engine doubles its input, unless it says otherwise. test_session_engine.py has the real ones.
"""

import ctypes
import os
import signal
import sys
import threading

import numpy as np
import pytest
from support_engines import CUDA, CUPY, Context, Counters, Engine, GpuArray, array_at
from support_fake_driver import GROUPS

import trt_allreduce as ta
from trt_allreduce._native.library import library
from trt_allreduce.tensorrt._session.cuda import max_blocks
from trt_allreduce.tensorrt._session.graph_cache import HALF_LIFE, MAX_GRAPHS, GraphCache

pytest_plugins = ["support_fake_driver"]
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def served(serve):
    return serve(Engine())


def replays_of(served, driver, lengths):
    """Whether each call was a replay."""
    replayed = []
    for number, length in enumerate(lengths):
        x, before = np.arange(length) + number, driver.launches
        np.testing.assert_array_equal(served.run({"x": x})["y"], np.float32(2 * x), strict=True)
        replayed.append(driver.launches - before == 2)
    return replayed


def test_shapes_are_replayed_from_their_third_call_whatever_comes_between(served, driver):
    assert replays_of(served, driver, [8, 3, 8, 3, 8, 3, 5, 8]) == [0, 0, 0, 0, 1, 1, 0, 1]
    assert replays_of(served, driver, [5000, 8, 3]) == [0, 1, 1]


def test_ranks_on_one_gpu_leave_half_of_it_empty_unless_told_otherwise(serve, monkeypatch):
    """A fake GPU has nine."""
    serve(Engine())
    serve(Engine(), gpus=(1, 1))
    serve(Engine(), gpus=(1, 1), max_blocks=20)
    monkeypatch.setenv("TRTAR_MAX_BLOCKS", "20")
    serve(Engine(), gpus=(1, 1))
    assert [it.get("max_blocks") for it in GROUPS] == [None, 4, 20, None]
    assert [max_blocks(it) for it in ([0, 0, 1], [0, 0, 0, 1, 1], [0] * 8)] == [4, 2, 2]


def test_a_replay_has_one_transfer_for_each_rank_and_one_back(served, driver):
    replays_of(served, driver, [8, 8])
    before = driver.copies
    assert replays_of(served, driver, [8]) == [1] and driver.copies - before == 3


def test_arrays_that_exceed_the_pinned_memory_go_directly(served, driver):
    assert replays_of(served, driver, [2**21 + 1] * 3) == [0, 0, 1]


def test_texts_that_pass_through_the_same_lengths_make_no_further_graphs(served, driver):
    text = range(1, 3 * MAX_GRAPHS)
    replays_of(served, driver, [100, *text, *text])
    for _ in range(5):
        assert replays_of(served, driver, text) == [int(it <= MAX_GRAPHS) for it in text]
    assert driver.instantiations == 2 * MAX_GRAPHS


def test_the_rarest_shape_gives_way_to_one_that_is_far_more_frequent(served, driver):
    kept = range(1, MAX_GRAPHS)
    replays_of(served, driver, [100, 60, 60, *kept, *kept, *kept])
    assert replays_of(served, driver, [50] * 10) == [0] * 9 + [1]
    assert replays_of(served, driver, [60, *kept]) == [0] + [1] * len(kept)
    assert driver.instantiations - driver.graphs == 2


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


def test_a_kept_output_is_bound_where_it_lies_and_is_freed_with_its_handle(served, driver):
    kept = served.run({"x": [1, 2]}, keep="y")["y"]
    copies = driver.copies
    assert served.run({"x": kept})["y"].tolist() == [4, 8] and driver.copies == copies + 1
    before = driver.allocations
    del kept
    assert driver.allocations == before - 2


def test_a_loop_over_kept_outputs_is_replayed_though_they_move(served, driver):
    kept = [served.run({"x": [1, 2]}, keep="y")["y"]]
    for _ in range(6):
        kept.append(served.run({"x": kept[-1]}, keep="y")["y"])
    assert driver.launches == 2 * 4 and served.run({"x": kept[-1]})["y"].tolist() == [256, 512]


def test_a_shape_beyond_the_profile_is_refused(served):
    with pytest.raises(ta.InvalidArgumentError, match=r"\(0,\), but .* \(1,\) to \(4194304,\)"):
        served.run({"x": np.zeros(0)})


def test_an_engine_whose_contexts_cannot_share_a_profile_runs_eagerly(served, driver, monkeypatch):
    replays_of(served, driver, [3])
    monkeypatch.setattr(Context, "active_optimization_profile", -1)
    monkeypatch.setattr(Context, "set_optimization_profile_async", lambda *_: False, raising=False)
    assert replays_of(served, driver, [8] * 4) == [0] * 4


def test_a_free_waits_for_the_end_of_a_capture(served, driver, monkeypatch):
    kept, execute = [served.run({"x": [1, 2]}, keep="y")], Context.execute_async_v3

    def dropping(context, stream):
        if CUDA.is_capturing(stream):
            kept.clear()
        return execute(context, stream)

    replays_of(served, driver, [100])
    monkeypatch.setattr(Context, "execute_async_v3", dropping)
    before = driver.allocations
    replays_of(served, driver, [2])
    assert (before - driver.allocations, driver.frees_in_captures) == (2, 0)


def test_a_failure_destroys_the_graphs_though_its_traceback_lives(served, driver):
    replays_of(served, driver, [8, 8])
    served.abort()
    with pytest.raises(ta.AbortedError) as raised:
        replays_of(served, driver, [8])
    assert raised.traceback and driver.instantiations - driver.graphs == 2


class Uncapturable(Context):
    """It waits for its stream, as a loop does, and that breaks a capture."""

    def execute_async_v3(self, stream):
        if not CUDA.is_capturing(stream):
            return super().execute_async_v3(stream)
        Counters().breaks_capture = True
        return self.after_the_wait()

    def after_the_wait(self):
        return False


class UncapturableUnawares(Uncapturable):
    def after_the_wait(self):
        return True


class UncapturableBeforeASum(Uncapturable):
    def after_the_wait(self):
        """A layer of ours aborts if it cannot launch."""
        self.comm.abort()
        return False


@pytest.mark.parametrize(
    ("contexts", "groups"),
    [
        ([Uncapturable], 1),
        ([UncapturableUnawares], 1),
        ([Context, Uncapturable], 1),
        ([UncapturableBeforeASum], 2),
    ],
)
def test_an_engine_that_cannot_be_captured_runs_eagerly(serve, driver, contexts, groups):
    assert not any(replays_of(serve(*map(Engine, contexts)), driver, [8, 8, 8, 3, 3, 3, 8]))
    assert driver.captures == len(contexts)
    assert driver.graphs == 0
    assert (driver.launches, len(GROUPS)) == (0, groups)


def test_an_abort_during_a_capture_does_not_count_against_the_engine(serve, driver):
    class Aborted(Context):
        def execute_async_v3(self, stream):
            if CUDA.is_capturing(stream) and len(GROUPS) == 1:
                served.abort()
                return False
            return super().execute_async_v3(stream)

    served = serve(Engine(Aborted))
    with pytest.raises(ta.AbortedError):
        replays_of(served, driver, [8, 8])
    assert replays_of(served, driver, [8, 8]) == [0, 1]


class Positives(Context):
    """y has the positive elements of x."""

    def get_tensor_shape(self, name):
        return (-1,)

    def set_output_allocator(self, name, allocator):
        self.allocator, self.last_bytes = allocator, 1

    def get_max_output_size(self, name):
        return 4 * self.shapes["x"][0]

    def execute_async_v3(self, stream):
        x = array_at(self.addresses["x"], self.shapes["x"])
        y = x[x > 0]
        # As TensorRT 8.6 does, it asks for what the last run needed.
        address = self.allocator.reallocate_output("y", 0, self.last_bytes, 256)
        assert self.allocator.arrays["y"].nbytes >= y.nbytes
        array_at(address, y.shape)[:], self.last_bytes = y, max(y.nbytes, 1)
        self.allocator.notify_shape("y", y.shape)
        return True


def test_an_output_has_the_shape_that_its_data_gives_it(serve, driver):
    served = serve(Engine(Positives))
    for least in -4, -9, 1, -2, -9, 3:
        x = np.arange(least, least + 8, dtype=np.float32)
        np.testing.assert_array_equal(served.run({"x": x})["y"], x[x > 0], strict=True)
    kept = served.run({"x": [1, -2, 3]}, keep="y")["y"]
    assert kept.shape == (2,) and served.run({"x": kept})["y"].tolist() == [1, 3]
    assert (driver.captures, len(GROUPS)) == (0, 1)


def test_temporaries_are_apart_and_reused_until_the_session_closes(serve, driver):
    class WithTemporaries(Context):
        def execute_async_v3(self, stream):
            allocator, nbytes = self.temporary_allocator, 4 * self.shapes["x"][0]
            pair = (
                allocator.allocate(nbytes, 256, 0),
                allocator.allocate_async(nbytes, 0, 0, stream),
            )
            assert abs(pair[0] - pair[1]) >= nbytes and all(map(CUDA.context_of, pair))
            assert allocator.deallocate(pair[0]) and allocator.deallocate_async(pair[1], stream)
            seen.update(pair)
            return super().execute_async_v3(stream)

    seen = set()
    assert replays_of(served := serve(Engine(WithTemporaries)), driver, [40, 64, 33, 33, 33])[-1]
    assert len(seen) == 2 * 2
    served.close()
    assert not any(map(CUDA.context_of, seen))


class Sliced(Context):
    """y is twice x[:n], and m is n - 1. As in TensorRT, only the host reads n and writes m."""

    def get_tensor_shape(self, name):
        assert not any(CUDA.context_of(self.addresses.get(it)) for it in "nm")
        self.n = int(array_at(self.addresses["n"], [1], np.int32)[0])
        if self.n > self.shapes["x"][0]:
            return InvalidDims()
        return (self.n,) if name == "y" else (1,)

    def execute_async_v3(self, stream):
        array_at(self.addresses["m"], [1], np.int32)[0] = self.n - 1
        return super().execute_async_v3(stream)


class InvalidDims:
    def __len__(self):
        return -1


def test_the_values_of_a_shape_tensor_choose_the_graph(serve, driver):
    served, x, n = serve(Engine(Sliced, "xnym")), np.arange(8.0), np.zeros(1, np.int32)
    for n[0] in [5, 2] * 3:
        found = served.run({"x": x, "n": n})
        assert (found["y"].tolist(), found["m"].tolist()) == (list(2 * x[: n[0]]), [n[0] - 1])
    assert driver.launches == 2 * 2
    kept = served.run({"x": x, "n": [4]}, keep="m")["m"]
    assert served.run({"x": x, "n": kept})["y"].tolist() == [0, 2, 4]


def test_inputs_that_tensorrt_finds_at_odds_are_refused_with_their_shapes(serve):
    served = serve(Engine(Sliced, "xnym"))
    with pytest.raises(ta.InvalidArgumentError, match=r"do not fit .*: x \(2,\), n = \[3\]"):
        served.run({"x": [1, 2], "n": [3]})
    assert served.run({"x": [1, 2], "n": [1]})["y"].tolist() == [2]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (dict(dtype="HALF"), r"input x of rank 1 is float16 \(4,\), but .* float32 \(4,\)"),
        (dict(shape=(5,)), r"input x of rank 1 is float32 \(5,\), but .* float32 \(4,\)"),
        (dict(names="x"), "output y of rank 1 is absent"),
        (dict(names="xym"), "output m of rank 1 is int32 .* it is absent"),
        (dict(names="xny"), "their shape tensors differ"),
    ],
)
def test_engines_of_different_models_are_refused(serve, other, message):
    with pytest.raises(ta.InvalidArgumentError, match=message):
        serve(Engine(shape=(4,)), Engine(**{"shape": (4,)} | other))


@pytest.mark.parametrize(
    ("on_gpu", "offset", "peer_copies", "is_bound"), [(0, 0, 1, 1), (0, 4, 1, 0), (2, 0, 3, 0)]
)
def test_an_aligned_array_is_bound_on_its_gpu_and_goes_to_others_by_a_peer_copy(
    serve, driver, monkeypatch, on_gpu, offset, peer_copies, is_bound
):
    monkeypatch.setitem(sys.modules, "cupy", CUPY)
    served, x = serve(first := Engine(), Engine()), GpuArray([1], np.float32, on_gpu, offset)
    for x.values[0] in range(4):
        y = served.run({"x": x})["y"]
        assert (y.device.id, y.tolist()) == (on_gpu, [2 * x.values[0]])
    assert (driver.peer_copies, driver.launches) == (4 * peer_copies, 2 * 2)
    assert [it == x.data.ptr for it in first.addresses_of_x] == [is_bound] * 3


def test_cuda_starts_with_the_variables_that_ranks_on_one_gpu_need(serve, monkeypatch):
    names, seen = ["CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_MODULE_LOADING"], []
    monkeypatch.setenv(names[0], "16")
    monkeypatch.delenv(names[1], raising=False)

    real = library().trtar_runner_create

    def create(*arguments):
        seen.append(list(map(os.environ.get, names)))
        return real(*arguments)

    monkeypatch.setattr(library(), "trtar_runner_create", create)
    for gpus in [0, 0], [0, 1]:
        serve(Engine(), gpus=gpus)
    assert seen == [["16", "EAGER"], ["16", None]]


@pytest.fixture
def stalled(serve, driver):
    """A session whose rank 1 first calls the functions of a list, in its next replay."""

    class Stalled(Context):
        def work(self):
            work = super().work()
            return lambda: ([stalls.pop(0)() for _ in list(stalls)], work())

    stalls, served = [], serve(Engine(), Engine(Stalled))
    replays_of(served, driver, [8, 8])
    return served, stalls


def until_aborted(served):
    """Without an abort, this rank's peer would wait for a minute, and then report a timeout."""
    group = served._group
    while not group.is_aborted:
        threading.Event().wait(0.01)


def test_ctrl_c_ends_a_replay_and_leaves_the_callers_context_current(stalled, driver):
    served, stalls = stalled
    stalls += [lambda: os.kill(os.getpid(), signal.SIGINT), lambda: until_aborted(served)]
    with pytest.raises(KeyboardInterrupt):
        replays_of(served, driver, [8])
    CUDA.cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
    assert not context and replays_of(served, driver, [8, 8]) == [0, 1]


def test_another_thread_aborts_a_replay(stalled, driver):
    served, stalls = stalled
    stalls += [threading.Thread(target=served.abort).start, lambda: until_aborted(served)]
    with pytest.raises(ta.AbortedError):
        replays_of(served, driver, [8])
    assert replays_of(served, driver, [8, 8]) == [0, 1]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_cannot_launch_ends_its_peers_replay_and_gives_the_cause(
    served, driver, failing
):
    replays_of(served, driver, [8, 8])
    driver.failing_context = failing + 1
    with pytest.raises(ta.Error, match="cuGraphLaunch failed: a flaw"):
        replays_of(served, driver, [8])
    driver.failing_context = 0
    assert replays_of(served, driver, [8, 8]) == [0, 1]


def test_a_signal_handler_closes_the_session_during_a_replay(stalled, driver):
    (served, stalls), handled = stalled, threading.Event()

    def close(*_):
        with pytest.raises(ta.InvalidArgumentError, match="signal handler"):
            served.run({"x": [1]})
        served.close()
        handled.set()

    before = signal.signal(signal.SIGUSR1, close)
    stalls += [lambda: os.kill(os.getpid(), signal.SIGUSR1), handled.wait]
    assert replays_of(served, driver, [8]) == [1]
    signal.signal(signal.SIGUSR1, before)
    assert driver.graphs == 0


def test_dropping_a_kept_output_runs_no_python_code_that_could_lose_a_ctrl_c(served, driver):
    kept, files = served.run({"x": [1, 2]}, keep="y"), set()
    before = driver.allocations
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    kept.clear()
    sys.setprofile(None)
    assert files <= {__file__} and driver.allocations == before - 2


def test_a_session_leaves_no_memory_and_no_thread(serve, driver):
    def threads():
        tasks = (f"/proc/self/task/{it}/comm" for it in os.listdir("/proc/self/task"))
        return sum(os.path.exists(it) and "trtar rank" in open(it).read() for it in tasks)

    before, served = threads(), serve(Engine())
    replays_of(served, driver, [8, 8, 8, 5000])
    assert threads() == before + 2
    served.close()
    del served._runner
    assert (driver.allocations, driver.graphs, threads()) == (0, 0, before)
