"""Set-up, failure and Ctrl-C, on the host device."""

import asyncio
import pickle
import socket
import subprocess
import sys
import threading
from concurrent import futures

import numpy as np
import pytest
from support import host_group, on_host, run_python, sum_of_ones

import trt_allreduce as ta


def reduce_ones(comm, count=8, **options):
    return comm.all_reduce(np.ones(count, np.float32), **options)


def test_a_communicator_knows_its_place():
    places = on_host(2, lambda comm: (comm.rank, comm.world_size, comm.device, comm.uses_nccl))
    assert places == [(0, 2, "host", False), (1, 2, "host", False)]


def test_a_missing_gpu_is_an_error_and_no_fallback():
    with pytest.raises((ta.UnavailableError, ta.InvalidArgumentError), match="driver|GPU 99"):
        ta.Communicator(1, ta.unique_id(), 0, "cuda:99")


def test_an_id_may_carry_an_address():
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        address = "{}:{}".format(*occupant.getsockname())
        # Rank 0 can only collide with the occupant if it listens at the id's address.
        with pytest.raises(ta.Error, match=f"{address}.*in use"):
            ta.Communicator(2, ta.unique_id(address), 0, "host", 2)
    assert sum_of_ones(*host_group(2, uid=ta.unique_id(address))) == [2, 2]
    with pytest.raises(ta.InvalidArgumentError, match="no port"):
        ta.unique_id("no port")


def test_a_closed_communicator_refuses_calls():
    with ta.Communicator(1, ta.unique_id(), 0, "host") as comm:
        comm.bind("tp")
    comm.close()
    comm.abort()
    for call in (comm.synchronize, comm.bind, lambda: reduce_ones(comm)):
        with pytest.raises(ta.Error, match="closed"):
            call()


def test_a_mismatch_is_sticky_and_can_be_pickled():
    def body(comm):
        with pytest.raises(ta.MismatchError, match="disagree on the tag"):
            reduce_ones(comm, tag=comm.rank)
        with pytest.raises(ta.MismatchError) as raised:
            comm.synchronize()
        return raised.value

    for error in on_host(2, body):
        assert repr(pickle.loads(pickle.dumps(error))) == repr(error)


def test_a_silent_rank_is_named():
    given_up = threading.Event()

    def body(comm):
        if comm.rank == 1:
            return given_up.wait(30)
        with pytest.raises(ta.PeerTimeoutError, match="rank 1 stayed silent"):
            reduce_ones(comm)
        given_up.set()

    assert on_host(2, body, timeout=2)[1]


@pytest.mark.parametrize(
    "raised",
    [KeyError(), KeyboardInterrupt(), SystemExit(3), SystemExit("why"), asyncio.CancelledError()],
    ids=repr,
)
def test_a_rank_that_fails_inside_with_fails_its_peers(raised):
    failing, peer = host_group(2)
    with pytest.raises(type(raised)), failing:
        raise raised
    with pytest.raises(ta.AbortedError, match="rank 0 aborted"):
        reduce_ones(peer)


@pytest.mark.parametrize("raised", [SystemExit(), SystemExit(0), GeneratorExit()], ids=repr)
def test_a_rank_that_ends_in_good_order_leaves_its_peers_alone(raised):
    ending, peer = host_group(2, timeout=2)
    with pytest.raises(type(raised)), ending:
        raise raised
    with pytest.raises(ta.PeerTimeoutError):
        reduce_ones(peer)


def test_an_uncaught_exception_outside_with_fails_the_peers():
    uid = ta.unique_id()
    program = f"import trt_allreduce as ta; comm = ta.Communicator(2, {uid}, 1, 'host'); 1 / 0"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL):
        with ta.Communicator(2, uid, 0, "host", 20) as comm:
            with pytest.raises(ta.AbortedError, match="rank 1 aborted"):
                reduce_ones(comm)


each_allocation = pytest.mark.parametrize(
    "allocate",
    [lambda comm: comm.allocate(64), lambda comm: comm.empty(8, "float32")],
    ids=["allocate", "empty"],
)


def assert_has_failed(comm, error, message):
    for call in comm.check, lambda: reduce_ones(comm), lambda: comm.allocate(64):
        with pytest.raises(error, match=message):
            call()


@each_allocation
def test_a_peers_abort_ends_an_allocation_before_its_deadline(allocate):
    comm, peer = host_group(2, timeout=60)
    with futures.ThreadPoolExecutor(1) as pool:
        allocation = pool.submit(allocate, comm)
        assert not futures.wait([allocation], 0.3).done
        peer.abort()
        with pytest.raises(ta.AbortedError, match="rank 1 aborted"):
            allocation.result(20)
    assert_has_failed(comm, ta.AbortedError, "rank 1 aborted")


@each_allocation
def test_an_allocation_that_times_out_fails_the_group(allocate):
    comm, peer = host_group(2, timeout=2)
    with pytest.raises(ta.PeerTimeoutError, match="rank 1"):
        allocate(comm)
    assert_has_failed(comm, ta.PeerTimeoutError, "rank 1")
    with pytest.raises(ta.AbortedError, match="rank 0"):
        reduce_ones(peer)


# The deadline is longer than the test waits for the program, so only Ctrl-C can end the wait.
INTERRUPTED = """
import os, signal, threading, numpy, trt_allreduce as ta
from support import host_group
comm, peer = host_group(2, timeout=1000)
try:
    # The timer runs only if the wait releases the GIL.
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    {wait}
except KeyboardInterrupt:
    print("interrupted")
for call in {afterwards}:
    try:
        call()
    except ta.Error as error:
        print(type(error).__name__)
"""


def test_ctrl_c_ends_set_up():
    wait = "ta.Communicator(2, ta.unique_id(), 0, 'host', 1000)"
    assert run_python(INTERRUPTED.format(wait=wait, afterwards=[])) == ["interrupted"]


@pytest.mark.parametrize(
    "wait", ["comm.all_reduce(numpy.ones(8, 'f'))", "comm.allocate(64)", "comm.empty(8, 'float32')"]
)
def test_ctrl_c_ends_a_wait_and_fails_the_group(wait):
    afterwards = "comm.check, lambda: comm.allocate(64), lambda: peer.allocate(64)"
    printed = run_python(INTERRUPTED.format(wait=wait, afterwards=afterwards))
    assert printed == ["interrupted"] + ["AbortedError"] * 3
