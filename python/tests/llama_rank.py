"""The example's parts, as test_llama_engine.py drives them.

build MODEL PLAN         named DTYPE-RANKS-fused|unfused-RANK.plan
run REFERENCE PLAN...    under mpirun; "{}" in a plan's name is the rank
"""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

import trt_allreduce as ta
from checkpoint import Shard
from engine import Decoder, build
from generate import generate
from model import Llama

CONTEXT = 64


def build_plan(folder, plan):
    dtype, ranks, form, rank = Path(plan).stem.split("-")
    model = Llama(Shard(Path(folder), int(rank), int(ranks)), dtype, CONTEXT, form == "fused")
    Path(plan).write_bytes(build(model.to_onnx(), CONTEXT, level=0))


def compare(decoder, prompt, wanted):
    """The logits are taken along the reference's tokens, which one slip would leave."""
    chosen, (steps, vocabulary) = wanted.argmax(-1).tolist(), wanted.shape
    logits = [decoder.step(prompt, 0)]
    logits += [decoder.step([token], at) for at, token in enumerate(chosen[:-1], len(prompt))]
    logits = np.stack(logits)[:, :vocabulary]
    tokens, seconds = generate(decoder, prompt, steps, vocabulary, [])
    return {
        "mean_square_error": float(np.mean((logits - wanted) ** 2)),
        "digest": zlib.crc32(logits.tobytes()),
        "tokens": tokens,
        "right_tokens": sum(a == b for a, b in zip(tokens, chosen, strict=True)),
        "seconds": seconds,
    }


def run_plans(reference, *plans):
    reference = np.load(reference)
    with ta.Communicator.from_env(0, timeout=20) as comm:
        for plan in (Path(name.format(comm.rank)) for name in plans):
            decoder = Decoder(plan.read_bytes(), comm)
            cases = [(reference[f"prompt{n}"].tolist(), reference[f"logits{n}"]) for n in range(3)]
            results = [compare(decoder, *case) for case in cases]
            plan.with_suffix(".json").write_text(json.dumps(results))
            del decoder


{"build": build_plan, "run": run_plans}[sys.argv[1]](*sys.argv[2:])
