"""A call that one rank refuses must not shift which calls meet, and ranks must agree on a norm."""

import threading

import numpy as np
import pytest
from support import host_group, on_host

import trt_allreduce as ta
from trt_allreduce._comm.bound import bound_to
from trt_allreduce._native.library import check, library


def ones(count=4, dtype=np.float32):
    return np.ones(count, dtype)


# The last three are refused by the library, and the others by the package.
BAD_CALLS = {
    "not contiguous": lambda comm: comm.all_reduce(ones(8)[::2]),
    "cannot sum the type": lambda comm: comm.all_reduce(ones(dtype=np.int32)),
    "unknown strategy": lambda comm: comm.all_reduce(ones(), strategy="tree"),
    "`tag` is -1": lambda comm: comm.all_reduce(ones(), tag=-1),
    "has no streams": lambda comm: comm.all_reduce(ones(), stream=7),
    "`weight` holds 3": lambda comm: comm.all_reduce_rms_norm(ones(), ones(), ones(3)),
    "equal shards": lambda comm: comm.all_gather(ones(), ones(7)),
    "use Plan.load": lambda comm: comm.run_plan("plan.json", ones()),
    "`color` is -2": lambda comm: comm.split(-2),
    "no strategy ring": lambda comm: comm.all_to_all(ones(), strategy="ring"),
    "overlap": lambda comm: comm.all_reduce((x := ones(8))[:4], x[2:6]),
    "`memory` is null": lambda comm: check(library().trtar_comm_alloc(comm._handle, 8, None)),
}


def refuse(comm, words):
    with pytest.raises(ta.InvalidArgumentError, match=words):
        BAD_CALLS[words](comm)


@pytest.mark.parametrize("words", BAD_CALLS)
def test_a_call_that_one_rank_refuses_makes_its_next_a_mismatch(words):
    def body(comm):
        if comm.rank == 0:
            refuse(comm, words)
        with pytest.raises(ta.MismatchError) as raised:
            comm.all_reduce(ones())
        return str(raised.value)

    refuser, peer = on_host(2, body)
    assert words in refuser
    assert "rank 0 refused a call" in peer


@pytest.mark.parametrize(
    "call",
    [
        lambda comm: comm.all_reduce(ones(), tags=1),
        lambda comm: comm.all_gather(ones()),
        lambda comm: comm.matmul_all_reduce(ones(), ones(), ones()),
        lambda comm: comm.split(colour=1),
        lambda comm: comm.allocate(bytes=1),
        lambda comm: comm.empty(4),
    ],
)
def test_a_call_that_does_not_fit_the_signature_counts_as_refused(call):
    def body(comm):
        if comm.rank == 0:
            with pytest.raises(TypeError, match="argument"):
                call(comm)
        with pytest.raises(ta.MismatchError, match="refused"):
            comm.all_reduce(ones())

    on_host(2, body)


def test_calls_that_all_ranks_refuse_do_no_harm():
    def body(comm):
        for words in BAD_CALLS:
            refuse(comm, words) if comm.rank == 0 else comm.refuse("a check of the caller's")
            assert comm.all_reduce(ones()).tolist() == [2] * 4

    on_host(2, body)


@pytest.mark.parametrize("what", ["residual", "bias", "weight_offset", "out_scale"])
def test_ranks_that_differ_in_a_norm_get_a_mismatch(what):
    def body(comm):
        given = {"residual": ones(), "bias": ones(), "weight_offset": 1.0, "out_scale": 1.0}
        given[what] *= 1 + comm.rank
        with pytest.raises(ta.MismatchError, match=f"disagree on the {what}"):
            comm.all_reduce_rms_norm(ones(), weight=ones(), out=ones(dtype=np.uint8), **given)

    on_host(2, body)


def on_another_thread(function):
    outcome = []

    def run():
        try:
            outcome.append(function())
        except ta.Error as error:
            outcome.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome[0]


def test_a_thread_that_has_bound_nothing_gets_a_rank_only_if_the_process_has_one():
    (alone,), (first, second) = host_group(1), host_group(2)
    with alone, first, second:
        alone.bind("of one")
        first.bind("of two")
        assert bound_to("of two") is first
        assert on_another_thread(lambda: bound_to("of one")) is alone
        assert "none is bound on this thread" in str(on_another_thread(lambda: bound_to("of two")))
    assert bound_to("of one") is None
