"""PyTorch and CuPy arrays, on two processes that take turns on GPU 0."""

import functools
import gc
import importlib
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor, wait

import ml_dtypes
import numpy as np
import pytest
from support import OnlyDLPack, exact_sum, need_module, terms

import trt_allreduce as ta

pytestmark = pytest.mark.gpu

RANKS = 2
SHAPE = (33, 1000)
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}


class Torch:
    def __init__(self):
        self.torch = importlib.import_module("torch")

    def dtype(self, name):
        return getattr(self.torch, name)

    def upload(self, array):
        return self.torch.from_numpy(array.view(np.uint8)).cuda().view(self.dtype(array.dtype.name))

    def copy(self, target, source):
        target.copy_(source)

    def bytes(self, tensor):
        return tensor.view(self.torch.uint8).cpu().numpy().tobytes()

    def stream(self):
        return self.torch.cuda.Stream()

    def capture(self, work):
        graph, self.capturing_stream = self.torch.cuda.CUDAGraph(), self.stream()
        with self.torch.cuda.graph(graph, stream=self.capturing_stream):
            work()
        return graph.replay


class CuPy:
    def __init__(self):
        self.cupy = importlib.import_module("cupy")

    def dtype(self, name):
        return DTYPES[name]

    def upload(self, array):
        return self.cupy.asarray(array.view(np.uint8)).view(array.dtype)

    def copy(self, target, source):
        target.data.copy_from_device(source.data, source.nbytes)

    def bytes(self, array):
        return array.view(np.uint8).get().tobytes()

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def capture(self, work):
        self.capturing_stream = self.stream()
        with self.capturing_stream as stream:
            stream.begin_capture()
            work()
            return stream.end_capture().launch


class OnlyCudaInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


each_framework = pytest.mark.parametrize("framework", [Torch, CuPy])
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def rank_main(body, framework, arguments, uid, rank):
    arrays = framework()
    with ta.Communicator(RANKS, uid, rank, timeout=20) as comm:
        return body(comm, arrays, *arguments)


@pytest.fixture(scope="module")
def on_gpu():
    """Runs `body(comm, arrays, ...)` on every rank. Processes are reused: PyTorch loads slowly."""
    need_module("torch")
    need_module("cupy")
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:

        def run(body, framework, *arguments):
            main = functools.partial(rank_main, body, framework, arguments, ta.unique_id())
            outcomes = [pool.submit(main, rank) for rank in range(RANKS)]
            wait(outcomes)
            # A rank that fails aborts its peer, so raise the first rank's error and not the abort.
            outcomes.sort(key=lambda outcome: isinstance(outcome.exception(), ta.AbortedError))
            return [outcome.result() for outcome in outcomes]

        yield run


def own_terms(comm, arrays, dtype):
    return arrays.upload(terms(comm.rank, SHAPE, DTYPES[dtype]))


def zeros(arrays, dtype):
    return arrays.upload(np.zeros(SHAPE, DTYPES[dtype]))


def is_sum(arrays, array, dtype):
    return arrays.bytes(array) == exact_sum(RANKS, SHAPE, DTYPES[dtype]).tobytes()


def eagerly(comm, arrays, dtype):
    x, out = own_terms(comm, arrays, dtype), zeros(arrays, dtype)
    comm.all_reduce(x, out, "oneshot")
    comm.synchronize()
    stream = arrays.stream()
    comm.all_reduce(x, strategy="twoshot", stream=stream)
    comm.synchronize(stream)
    return is_sum(arrays, out, dtype), is_sum(arrays, x, dtype)


@each_framework
@each_dtype
def test_sums_are_exact(on_gpu, framework, dtype):
    assert on_gpu(eagerly, framework, dtype) == [(True, True)] * RANKS


def in_a_graph(comm, arrays, dtype):
    x, out = zeros(arrays, dtype), zeros(arrays, dtype)
    replay = arrays.capture(lambda: comm.all_reduce(x, out))
    arrays.copy(x, own_terms(comm, arrays, dtype))
    for _ in range(3):
        comm.synchronize()
        comm.all_reduce(zeros(arrays, dtype), out)
        replay()
    comm.synchronize()
    return is_sum(arrays, out, dtype), comm.call_counts().total


@each_framework
@each_dtype
def test_a_graph_captures_the_current_stream_and_mixes_with_eager_calls(on_gpu, framework, dtype):
    assert on_gpu(in_a_graph, framework, dtype) == [(True, 6)] * RANKS


def registered(comm, arrays, dtype):
    x = comm.empty(SHAPE, arrays.dtype(dtype))
    gc.collect()
    comm.empty(0, arrays.dtype(dtype))  # The next allocation reclaims any freed memory.
    arrays.copy(x, own_terms(comm, arrays, dtype))
    comm.all_reduce(x, strategy="twoshot")
    comm.synchronize()
    return is_sum(arrays, x, dtype), comm.call_counts().direct


@each_framework
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_registered_arrays_are_reduced_directly(on_gpu, framework, dtype):
    assert on_gpu(registered, framework, dtype) == [(True, 1)] * RANKS


def by_protocol(comm, arrays, exporter, dtype):
    x = own_terms(comm, arrays, dtype)
    comm.all_reduce(exporter(x))
    comm.synchronize()
    return is_sum(arrays, x, dtype)


@pytest.mark.parametrize(
    ("framework", "exporter", "dtype"),
    [
        (Torch, OnlyDLPack, "bfloat16"),
        (CuPy, OnlyDLPack, "float32"),
        (Torch, OnlyCudaInterface, "float32"),
        (CuPy, OnlyCudaInterface, "float16"),
    ],
)
def test_other_arrays_go_by_protocol(on_gpu, framework, exporter, dtype):
    assert on_gpu(by_protocol, framework, exporter, dtype) == [True] * RANKS


def mlp(comm, arrays, tokens, how):
    """The error of two products against float64, in units of the largest value."""
    x, scale = terms(7, (tokens, 256), np.float16), terms(8, 256, np.float16)
    ups, downs = terms(9, (RANKS, 64, 256), np.float16), terms(10, (RANKS, 256, 64), np.float16)
    given = [arrays.upload(it) for it in (x, scale, ups[comm.rank], downs[comm.rank])]
    stream, results = arrays.stream() if how == "on a stream" else None, []

    def run(x, scale, up, down, inner=None, out=None):
        inner = comm.norm_matmul(x, scale, up, out=inner, stream=stream)
        results[:] = inner, comm.matmul_all_reduce(inner, down, residual=x, out=out, stream=stream)

    comm.synchronize()
    if how == "by DLPack":
        given += [arrays.upload(np.zeros((tokens, it), np.float16)) for it in (64, 256)]
        run(*map(OnlyDLPack, given))
        results[1] = given[-1]
    else:
        run(*given)
    comm.synchronize()
    if how == "in a graph":
        replay = arrays.capture(lambda: run(*given))
        replay()
        comm.synchronize()
        # Were the scratch memory back in a pool, one of these would get it, and be overwritten.
        with arrays.capturing_stream:
            bystanders = [arrays.upload(np.zeros(1 << it, np.uint8)) for it in range(9, 20)]
        comm.synchronize()
        replay()
        comm.synchronize()
        assert not any(any(arrays.bytes(it)) for it in bystanders)
    wide = x.astype(np.float64)
    normed = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * scale
    wanted = wide + sum(normed @ up.T @ down.T for up, down in zip(ups, downs, strict=True))
    found = np.frombuffer(arrays.bytes(results[1]), np.float16).reshape(wanted.shape)
    return abs(found - wanted).max() / abs(wanted).max()


@each_framework
@pytest.mark.parametrize("tokens", [3, 300], ids=["no scratch", "scratch"])
@pytest.mark.parametrize("how", ["eagerly", "on a stream", "in a graph", "by DLPack"])
def test_the_products_get_memory_that_is_safe(on_gpu, framework, tokens, how):
    assert max(on_gpu(mlp, framework, tokens, how)) < 2e-3


def refusals(comm, arrays):
    x = zeros(arrays, "float32")
    bad = x.T, arrays.upload(np.zeros(4, np.int32)), np.zeros(4, np.float32), OnlyDLPack(x[:, ::2])
    messages = []
    for array in bad:
        try:
            comm.all_reduce(array)
        except ta.InvalidArgumentError as error:
            messages.append(str(error))
    return messages


@each_framework
def test_bad_arrays_are_named(on_gpu, framework):
    causes = "not contiguous", "int32", "wrong device: host", "not contiguous"
    for message, cause in zip(on_gpu(refusals, framework)[0], causes, strict=True):
        assert cause in message


def alone_through_nccl(comm, arrays):
    # NCCL refuses two ranks on one GPU.
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    x, out = own_terms(comm, arrays, "float32"), zeros(arrays, "float32")
    with ta.Communicator(1, ta.unique_id(), 0, timeout=20) as alone:
        alone.all_reduce(x, out, "nccl")
        alone.synchronize()
    return arrays.bytes(out) == arrays.bytes(x)


def test_the_nccl_strategy(on_gpu):
    assert on_gpu(alone_through_nccl, Torch) == [True] * RANKS


def interrupted(comm, arrays):
    start = time.monotonic()
    if comm.rank == 0:
        comm.all_reduce(zeros(arrays, "float32"))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            comm.synchronize()
        except KeyboardInterrupt:
            return time.monotonic() - start
        return None
    time.sleep(1)
    return 0


def test_ctrl_c_ends_a_wait_for_the_gpu(on_gpu):
    assert 0.3 <= on_gpu(interrupted, Torch)[0] < 10
