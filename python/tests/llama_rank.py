"""The example's parts, as test_llama_engine.py drives them.

build MODEL PLAN         named DTYPE-RANKS-fused|unfused-RANK.plan
run REFERENCE PLAN...    under mpirun; "{}" in a plan's name is the rank
"""

import json
import sys
from pathlib import Path

from llama_check import CONTEXT, follow, prompts

import trt_allreduce as ta
from checkpoint import Shard
from engine import Decoder, build
from generate import generate
from model import Llama


def build_plan(folder, plan):
    dtype, ranks, form, rank = Path(plan).stem.split("-")
    model = Llama(Shard(Path(folder), int(rank), int(ranks)), dtype, CONTEXT, form == "fused")
    Path(plan).write_bytes(build(model.to_onnx(), CONTEXT, level=0))


def compare(decoder, prompt, wanted):
    """The tokens are the example's own greedy ones, and so is the time."""
    steps, vocabulary = wanted.shape
    score = follow(decoder.step, prompt, wanted)
    score["tokens"], score["seconds"] = generate(decoder, prompt, steps, vocabulary, [])
    return score


def run_plans(reference, *plans):
    with ta.Communicator.from_env(0, timeout=20) as comm:
        for plan in (Path(name.format(comm.rank)) for name in plans):
            decoder = Decoder(plan.read_bytes(), comm)
            results = [compare(decoder, *prompt) for prompt in prompts(reference)]
            plan.with_suffix(".json").write_text(json.dumps(results))
            del decoder


{"build": build_plan, "run": run_plans}[sys.argv[1]](*sys.argv[2:])
