"""The Llama example in real TensorRT, against `transformers`. docs/llama.md says how to run it."""

import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
from support import ROOT, mpirun, run

PROGRAM = sys.executable, Path(__file__).with_name("llama_rank.py")
SPLITS = [(1, "unfused"), *product([2, 3], ["fused", "unfused"])]
# The slower builds come first.
DTYPES = ["float16", "float32"]

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def results(tmp_path_factory, with_builder):
    """By type, rank count and form: for each rank, what it made of each prompt."""
    model, reference = map(os.environ.get, ["TRTAR_LLAMA", "TRTAR_LLAMA_REFERENCE"])
    if not (model and reference):
        pytest.skip("needs TRTAR_LLAMA and TRTAR_LLAMA_REFERENCE, beside a GPU")
    folder = tmp_path_factory.mktemp("plans")
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT / "examples/llama"), *sys.path])}
    cases = [(dtype, *split) for dtype in DTYPES for split in SPLITS]

    def plan(case, rank):
        return folder / f"{'-'.join(map(str, case))}-{rank}.plan"

    def build(plan):
        run(*PROGRAM, "build", model, plan, timeout=900, **path)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, [plan(case, rank) for case in cases for rank in range(case[1])]))
    for ranks in 1, 2, 3:
        plans = [plan(case, "{}") for case in cases if case[1] == ranks]
        mpirun(ranks, *PROGRAM, "run", reference, *plans, timeout=900, **path)
    return {
        case: [json.loads(plan(case, r).with_suffix(".json").read_text()) for r in range(case[1])]
        for case in cases
    }


def error(prompts):
    return statistics.mean(prompt["mean_square_error"] for prompt in prompts) ** 0.5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ranks", "form"), SPLITS)
def test_the_split_model_is_as_right_as_the_whole(results, dtype, ranks, form):
    first, *others = results[dtype, ranks, form]
    right = sum(prompt["right_tokens"] for prompt in first)
    milliseconds = 1e3 * statistics.median(prompt["seconds"] for prompt in first)
    figures = f"error {error(first):.2g}, {right} of 96 tokens, {milliseconds:.2f} ms"
    print(f"\n{dtype}, {ranks}, {form}: {figures}")
    for other, prompt, key in product(others, range(3), ["digest", "tokens"]):
        assert other[prompt][key] == first[prompt][key]
    assert error(first) <= 1.5 * error(results[dtype, 1, "unfused"][0])
    assert error(first) < {"float32": 1e-3, "float16": 0.2}[dtype]
    assert dtype != "float32" or right == 96
