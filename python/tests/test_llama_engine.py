"""The Llama example in real TensorRT, against `transformers`. docs/llama.md says how to run it."""

import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from llama_check import CASES, assert_as_right_as_the_whole, model_and_reference
from support import ROOT, mpirun, run

PROGRAM = sys.executable, Path(__file__).with_name("llama_rank.py")

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def results(tmp_path_factory, with_builder, mps):
    """For each case (type, rank count, fused or not), every rank's scores on each prompt."""
    model, reference = model_and_reference()
    folder = tmp_path_factory.mktemp("engines")
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT / "examples/llama"), *sys.path])}

    def engine(case, rank):
        return folder / f"{'-'.join(map(str, case))}-{rank}.plan"

    def build(engine):
        run(*PROGRAM, "build", model, engine, timeout=900, **path)

    # Killing an MPS client can wedge the server and its other clients. So the builders, which have
    # a time limit, run outside MPS, and the ranks end only by their communicator's deadline.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, [engine(case, rank) for case in CASES for rank in range(case[1])]))
    for ranks in 1, 2, 3:
        engines = [engine(case, "{}") for case in CASES if case[1] == ranks]
        mpirun(ranks, *PROGRAM, "run", reference, *engines, timeout=None, **path, **mps)
    return {
        case: [json.loads(engine(case, r).with_suffix(".json").read_text()) for r in range(case[1])]
        for case in CASES
    }


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_split_model_is_as_right_as_the_whole(results, case):
    seconds = statistics.median(score["seconds"] for score in results[case][0])
    print(f"\n{case}: {1e3 * seconds:.2f} ms a token", end="")
    assert_as_right_as_the_whole(results, case)
