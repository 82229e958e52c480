"""Set-up, failure and Ctrl-C, on the host device."""

import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support import on_host

import trt_allreduce as ta


def reduce_ones(comm, count=8, **options):
    return comm.all_reduce(np.ones(count, np.float32), **options)


def test_a_communicator_knows_its_place():
    places = on_host(2, lambda comm: (comm.rank, comm.world_size, comm.device, comm.uses_nccl))
    assert places == [(0, 2, "host", False), (1, 2, "host", False)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(rank=1), "rank 1 is outside"),
        (dict(rank=2**32), "`rank` is 4294967296"),
        (dict(world_size=1.0), "`world_size` is a float"),
        (dict(uid=b"short"), "128 bytes"),
        (dict(device="tpu"), "unknown device 'tpu'"),
        (dict(timeout=0), "more than zero"),
        (dict(timeout=-1), "positive"),
        (dict(name="a\0b"), "zero byte"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    good = dict(world_size=1, uid=ta.unique_id(), rank=0, device="host")
    with pytest.raises(ValueError, match=message):
        ta.Communicator(**good | arguments)


def test_a_missing_gpu_is_an_error_and_no_fallback():
    with pytest.raises(ta.Error, match="driver|GPU"):
        ta.Communicator(1, ta.unique_id(), 0, "cuda:99")


def test_an_id_may_carry_an_address():
    assert len(ta.unique_id("127.0.0.1:29511")) == len(ta.unique_id())
    with pytest.raises(ta.InvalidArgumentError):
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


def test_an_exception_in_one_rank_ends_the_wait_of_the_others():
    def body(comm):
        if comm.rank == 1:
            raise KeyError
        with pytest.raises(ta.AbortedError, match="rank 1 aborted"):
            reduce_ones(comm)

    with pytest.raises(KeyError):
        on_host(2, body)


WAITER = """
import threading, numpy, trt_allreduce as ta
uid, peers = ta.unique_id(), []
def join(rank): return ta.Communicator(2, uid, rank, "host", timeout=100)
def group():
    peer = threading.Thread(target=lambda: peers.append(join(1)))
    peer.start()
    comm = join(0)
    peer.join()
    return comm
comm = {before}
# This prints only if the wait lets go of the GIL.
threading.Timer(0.5, print, ["waiting"], dict(flush=True)).start()
try:
    {wait}
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize(
    ("before", "wait"),
    [
        ("None", "join(0)"),
        ("group()", "comm.all_reduce(numpy.ones(8, 'f'))"),
        ("group()", "comm.allocate(64)"),
    ],
)
def test_ctrl_c_ends_a_wait(before, wait):
    with subprocess.Popen(
        [sys.executable, "-c", WAITER.format(before=before, wait=wait)],
        stdout=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as waiter:
        assert waiter.stdout.readline() == "waiting\n"
        start = time.monotonic()
        waiter.send_signal(signal.SIGINT)
        assert waiter.stdout.read() == "interrupted\n"
    assert waiter.returncode == 0
    assert time.monotonic() - start < 20
