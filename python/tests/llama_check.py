"""Compares a split Llama's logits with those that llama_reference.py saved."""

import os
import statistics
import zlib
from itertools import product

import numpy as np
import pytest

CONTEXT = 64
SPLITS = [(1, "unfused"), *product([2, 3], ["fused", "unfused"])]
# The slower builds come first.
DTYPES = ["float16", "float32"]
CASES = [(dtype, *split) for dtype in DTYPES for split in SPLITS]


def model_and_reference():
    paths = [os.environ.get(name) for name in ("TRTAR_LLAMA", "TRTAR_LLAMA_REFERENCE")]
    if not all(paths):
        pytest.skip("needs TRTAR_LLAMA and TRTAR_LLAMA_REFERENCE")
    return paths


def prompts(reference):
    """Each prompt's tokens, with the reference's logits: a row for each token that it generated."""
    saved = np.load(reference)
    return [(saved[f"prompt{number}"].tolist(), saved[f"logits{number}"]) for number in range(3)]


def follow(step, prompt, wanted):
    """Feeds `step` the reference's tokens, so that one wrong pick does not spoil later logits."""
    chosen = wanted.argmax(-1).tolist()
    logits = [step(prompt, 0)]
    logits += [step([token], at) for at, token in enumerate(chosen[:-1], len(prompt))]
    logits = np.stack(logits)[:, : wanted.shape[1]]
    return {
        "mean_square_error": float(np.mean((logits - wanted) ** 2)),
        "digest": zlib.crc32(logits.tobytes()),
        "tokens": logits.argmax(-1).tolist(),
        "wanted_tokens": chosen,
    }


def error(scores):
    return statistics.mean(score["mean_square_error"] for score in scores) ** 0.5


def assert_as_right_as_the_whole(results, case):
    """`results[case][rank][prompt]` is what `follow` gave. The whole is the model on one rank."""
    dtype, (first, *others) = case[0], results[case]
    assert len(others) == case[1] - 1
    right = sum(np.equal(score["tokens"], score["wanted_tokens"]).sum() for score in first)
    print(f"\n{case}: error {error(first):.2g}, {right} of 96 tokens")
    for other, prompt, key in product(others, range(3), ["digest", "tokens"]):
        assert other[prompt][key] == first[prompt][key]
    assert error(first) <= 1.5 * error(results[dtype, 1, "unfused"][0])
    assert error(first) < {"float32": 1e-3, "float16": 0.2}[dtype]
    assert dtype != "float32" or right == 96
