"""The Llama example on real weights and the host device. docs/llama.md says how to run it."""

from pathlib import Path

import pytest
from llama_check import (
    CASES,
    CONTEXT,
    assert_as_right_as_the_whole,
    follow,
    model_and_reference,
    prompts,
)
from support import on_host

pytest.importorskip("onnx")
pytest.importorskip("safetensors")

from llama_host import HostDecoder  # noqa: E402

pytestmark = [
    pytest.mark.checkpoint,
    # The evaluator's sigmoid computes two formulas, and drops the one that overflows.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:onnx.reference.ops.op_sigmoid"),
]


@pytest.fixture(scope="module")
def results():
    model, reference = model_and_reference()

    def score(dtype, ranks, form):
        def rank_main(comm):
            decoder = HostDecoder(Path(model), comm, dtype, CONTEXT, form == "fused")
            return [follow(decoder.step, *prompt) for prompt in prompts(reference)]

        # The deadline also covers the wait for the slowest rank's weights.
        return on_host(ranks, rank_main, timeout=120)

    return {case: score(*case) for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_split_model_is_as_right_as_the_whole(results, case):
    assert_as_right_as_the_whole(results, case)
