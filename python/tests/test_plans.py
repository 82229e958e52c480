"""Execution plans, on the host device."""

import pickle

import numpy as np
import pytest
from support import on_host, swap_plan, terms

import trt_allreduce as ta


def test_a_plan_runs_in_place_and_apart(tmp_path):
    (tmp_path / "plan.json").write_text(swap_plan(), "utf-8-sig")
    plan = pickle.loads(pickle.dumps(ta.Plan.load(tmp_path / "plan.json")))
    assert (plan.world_size, plan.shards, plan.granule_bytes) == (2, (2, 2), 16)

    def both(comm):
        x = terms(comm.rank, (2, 40), np.float16)
        with pytest.raises(ta.InvalidArgumentError, match="multiple of 8 float16, not 20"):
            comm.run_plan(plan, x[0])
        comm.prepare_plan(plan)
        return comm.run_plan(plan, x, np.empty_like(x)), comm.run_plan(plan, x, tag=1)

    everything = np.stack([terms(rank, (2, 40), np.float16) for rank in range(2)])
    for rank, outputs in enumerate(on_host(2, both)):
        np.testing.assert_array_equal(outputs, [everything[:, rank]] * 2)


def test_a_bad_plan_is_named_with_its_file_and_step(tmp_path):
    (tmp_path / "plan.json").write_text(swap_plan().replace("upkt", "fold", 1))
    with pytest.raises(ta.InvalidArgumentError, match=r"plan.json: rank 0, block 0, step 1 \(fold"):
        ta.Plan.load(tmp_path / "plan.json")
    with pytest.raises(ta.InvalidArgumentError, match="absent: No such file"):
        ta.Plan.load(tmp_path / "absent")


def test_a_number_is_not_taken_for_a_file_descriptor(tmp_path):
    (tmp_path / "plan.json").write_text(swap_plan())
    with open(tmp_path / "plan.json") as file:
        with pytest.raises(ta.InvalidArgumentError, match="`path` is a int, not a path"):
            ta.Plan.load(file.fileno())
