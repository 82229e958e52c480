"""All-gather, reduce-scatter and all-to-all on an inner axis, and the shapes that imply one."""

import itertools
import math

import numpy as np
import pytest
from support import OnlyDLPack, exact_sum, host_group, on_host, swap_plan, terms

import trt_allreduce as ta

RANKS = 3
AXES = [0, 1, 2, -1, -3]


def numbered(rank, shape, dtype=np.float32):
    """No value occurs twice, on one rank or on two, so that any misplaced element shows."""
    size = math.prod(shape)
    return np.arange(rank * size, (rank + 1) * size).astype(dtype).reshape(shape)


def assert_each_equal(results, wanted):
    for result, array in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, array, strict=True)


@pytest.mark.parametrize("join", [np.concatenate, np.stack])
@pytest.mark.parametrize("dtype", ["float16", "int8", "int64"])
@pytest.mark.parametrize("axis", AXES)
def test_all_gather_concatenates_or_stacks(axis, dtype, join):
    shards = [numbered(rank, (2, 3, 5), dtype) for rank in range(RANKS)]
    wanted = join(shards, axis)

    def gather(comm):
        return comm.all_gather(shards[comm.rank], np.zeros_like(wanted), axis=axis)

    assert_each_equal(on_host(RANKS, gather), [wanted] * RANKS)


@pytest.mark.parametrize("axis", AXES)
def test_reduce_scatter_gives_each_rank_its_part_of_the_exact_sum(axis):
    shape = (3, 6, 15)
    wanted = np.split(exact_sum(RANKS, shape, np.float16), RANKS, axis)

    def scatter(comm):
        x, out = terms(comm.rank, shape, np.float16), np.zeros(wanted[0].shape, np.float16)
        return comm.reduce_scatter(x, out, axis=axis)

    assert_each_equal(on_host(RANKS, scatter), wanted)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("axis", AXES)
def test_all_to_all_swaps_parts_of_the_axis(axis, in_place):
    inputs = [numbered(rank, (3, 6, 15), np.int32) for rank in range(RANKS)]
    parts = [np.split(x, RANKS, axis) for x in inputs]
    wanted = [np.concatenate(received, axis) for received in zip(*parts, strict=True)]

    def swap(comm):
        x = inputs[comm.rank].copy()
        return comm.all_to_all(x, None if in_place else np.zeros_like(x), axis=axis)

    assert_each_equal(on_host(RANKS, swap), wanted)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("shard", [(4, 1), (4,), (0, 1), (4, 0)], ids=str)
def test_a_column_from_each_rank_and_back(shard, ranks):
    wanted = np.column_stack([numbered(rank, shard) for rank in range(ranks)])

    def there_and_back(comm):
        x, whole = numbered(comm.rank, shard), np.zeros_like(wanted)
        comm.all_gather(OnlyDLPack(x), OnlyDLPack(whole), axis=1)
        return whole, comm.reduce_scatter(whole, np.zeros_like(x), axis=1)

    for rank, results in enumerate(on_host(ranks, there_and_back)):
        assert_each_equal(results, [wanted, ranks * numbered(rank, shard)])


def test_ranks_that_disagree_on_the_axis_get_a_mismatch():
    def swap(comm):
        with pytest.raises(ta.MismatchError, match="disagree"):
            comm.all_to_all(np.ones((4, 4), np.float32), axis=comm.rank)

    on_host(2, swap)


@pytest.fixture(scope="module")
def rank_of_two():
    """Its peer makes no call, so a call that is not refused times out."""
    comm, peer = host_group(2, timeout=2)
    with comm, peer:
        yield comm


def ones(shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("export", [np.asarray, OnlyDLPack])
@pytest.mark.parametrize(
    ("shard", "whole"),
    [
        ((4, 1), (4, 2)),
        ((2, 1), (2, 2)),
        ((4, 1), (4, 1, 2)),
        ((4, 1), (4, 2, 1)),
        ((4, 1), (1, 4, 2)),
        ((2, 1), (2, 1, 2)),
        ((1, 4), (1, 4, 2)),
        ((1, 4), (4, 2)),
        ((1, 4, 1), (1, 4, 2)),
        ((2, 1, 3), (2, 2, 3)),
        ((4, 3), (4, 6)),
    ],
    ids=str,
)
def test_shapes_that_imply_an_inner_axis_are_refused_without_it(rank_of_two, shard, whole, export):
    shard, whole = export(ones(shard)), export(ones(whole))
    with pytest.raises(ta.InvalidArgumentError, match="on the first axis: .*pass `axis`"):
        rank_of_two.all_gather(shard, whole)
    with pytest.raises(ta.InvalidArgumentError, match="on the first axis: .*pass `axis`"):
        rank_of_two.reduce_scatter(whole, shard)


@pytest.mark.parametrize(
    ("x", "out"), [((8, 1), (4, 2)), ((4, 2), (8, 1)), ((4, 1, 3), (2, 2, 3))], ids=str
)
def test_an_all_to_all_that_would_join_on_another_axis_is_refused(rank_of_two, x, out):
    with pytest.raises(ta.InvalidArgumentError, match="all_to_all .* on the first axis"):
        rank_of_two.all_to_all(ones(x), ones(out))
    with pytest.raises(ta.InvalidArgumentError, match=r"run_plan .* on the first axis: .*\)$"):
        rank_of_two.run_plan(ta.Plan(swap_plan()), ones(x), ones(out))


@pytest.mark.parametrize(
    ("x", "out"),
    [((2, 2), (2, 2, 1)), ((2, 2), (1, 4)), ((1, 4), (2, 2)), ((4, 2), (8,)), ((8, 1), (2, 4))],
    ids=str,
)
def test_an_all_to_all_may_reshape_shards_that_lie_end_to_end(x, out):
    halves = [np.split(numbered(rank, x).ravel(), 2) for rank in range(2)]
    wanted = [np.concatenate(received).reshape(out) for received in zip(*halves, strict=True)]
    swapped = on_host(2, lambda comm: comm.all_to_all(numbered(comm.rank, x), ones(out)))
    assert_each_equal(swapped, wanted)


def test_a_gather_without_an_axis_is_refused_unless_numpy_would_give_the_same():
    """For each small shard, and each output that concatenating or stacking it can give."""
    shapes = [shape for axes in (2, 3) for shape in itertools.product([1, 2, 4], repeat=axes)]

    def gather_all(comm):
        for shape in shapes:
            shards, readings = [numbered(rank, shape) for rank in range(2)], {}
            for join, axes in (np.concatenate, len(shape)), (np.stack, len(shape) + 1):
                for joined in (join(shards, axis) for axis in range(axes)):
                    readings.setdefault(joined.shape, []).append(joined.ravel().tolist())
            end_to_end = np.ravel(shards).tolist()
            for whole, contents in readings.items():
                if end_to_end in contents:
                    gathered = comm.all_gather(shards[comm.rank], ones(whole))
                    assert gathered.ravel().tolist() == end_to_end
                else:
                    with pytest.raises(ta.InvalidArgumentError, match="pass `axis`"):
                        comm.all_gather(shards[comm.rank], ones(whole))

    on_host(2, gather_all)


@pytest.mark.parametrize(
    ("method", "arrays", "options", "message"),
    [
        ("all_gather", [(4, 1), (4, 2)], dict(axis=2), r"`axis` is 2, but `out` .* \(4, 2\)"),
        ("reduce_scatter", [(4, 2), (4, 1)], dict(axis=-3), r"`axis` is -3, but `x` .* \(4, 2\)"),
        ("all_gather", [(4, 1), (4, 2)], dict(axis=0), r"joins 2 equal shards on axis 0: .*4, 1"),
        ("all_gather", [(4, 1), (8,)], dict(axis=0), "joins 2 equal shards on axis 0"),
        ("reduce_scatter", [(4, 3), (4, 1)], dict(axis=1), "splits 2 equal shards on axis 1"),
        ("all_to_all", [(4, 3)], dict(axis=1), "axis 1 divides among 2 ranks"),
        ("all_to_all", [(4, 2), (2, 4)], dict(axis=1), "needs one shape"),
        ("all_to_all", [(4, 2)], dict(axis=1.0), "`axis` is 1.0"),
        ("all_to_all", [(4, 2)], dict(axis=1, out=ones((4, 2), np.int32)), "holds 8 int32"),
        ("all_to_all", [], dict(x=4096, count=1, dtype="fp32", axis=0), "address has no shape"),
    ],
)
def test_an_axis_that_does_not_fit_is_named(rank_of_two, method, arrays, options, message):
    with pytest.raises(ta.InvalidArgumentError, match=message):
        getattr(rank_of_two, method)(*map(ones, arrays), **options)
