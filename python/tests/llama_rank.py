"""The example's parts, as test_llama_engine.py drives them.

build MODEL ENGINE         ENGINE is a file named DTYPE-RANKS-fused|unfused-RANK.plan
run REFERENCE ENGINE...    under mpirun; "{}" in an engine's name stands for the rank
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


def build_engine(folder, path):
    dtype, ranks, form, rank = Path(path).stem.split("-")
    model = Llama(Shard(Path(folder), int(rank), int(ranks)), dtype, CONTEXT, form == "fused")
    Path(path).write_bytes(build(model.to_onnx(), CONTEXT, level=0))


def compare(decoder, prompt, wanted):
    """Scores the logits, and takes the tokens and the time from the example's own greedy loop."""
    steps, vocabulary = wanted.shape
    score = follow(decoder.step, prompt, wanted)
    score["tokens"], score["seconds"] = generate(decoder, prompt, steps, vocabulary, [])
    return score


def run_engines(reference, *names):
    with ta.Communicator.from_env(0, timeout=20) as comm:
        for path in (Path(name.format(comm.rank)) for name in names):
            decoder = Decoder(path.read_bytes(), comm)
            results = [compare(decoder, *prompt) for prompt in prompts(reference)]
            path.with_suffix(".json").write_text(json.dumps(results))
            del decoder


{"build": build_engine, "run": run_engines}[sys.argv[1]](*sys.argv[2:])
