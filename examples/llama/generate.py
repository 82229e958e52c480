"""Generates text with a Llama, Mistral, Qwen or Gemma that is split over several GPUs.

python generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --devices 0,1
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from tokenizers import Tokenizer

import trt_allreduce as ta
from prepare import exported, split
from trt_allreduce.onnx import build

LOCAL_RANKS = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID", "PMI_RANK", "TRTAR_RANK"
# Engines serve any text up to their context. Longer texts get the next power of two.
LEAST_CONTEXT = 1024


def generate(session: Any, prompt: list[int], count: int, stop: Any) -> tuple[list[int], float]:
    """The new tokens, and the median seconds of a step."""
    cache, tokens, times = session.cache(1, len(prompt) + count), list[int](), [time.perf_counter()]
    while len(tokens) < count and not (tokens and tokens[-1] in stop):
        logits = session.run({"input_ids": [tokens[-1:] or prompt]}, cache=cache, last=True)
        # NumPy compares float16 in software, which takes longer than the conversion.
        tokens.append(int(logits["logits"].astype(np.float32).argmax()))
        times.append(time.perf_counter())
    return tokens, statistics.median(np.diff(times))


def devices_for(listed: str | None) -> list[str]:
    """A launcher only gives the number of ranks. Its first process runs them all."""
    devices, ranks = (listed or "").replace(",", " ").split(), 2
    if any(name in os.environ for name in LOCAL_RANKS):
        with ta.Communicator.from_env("host") as job:
            if job.rank > 0:
                sys.exit()
            ranks = job.world_size
    if not devices or len(set(devices)) < len(devices):
        # Ranks that share a GPU need these, and CUDA reads them when it starts.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")
    if devices:
        return devices
    from cuda.bindings import runtime as cuda

    if not (gpus := cuda.cudaGetDeviceCount()[1]):
        sys.exit("found no GPU: pass --devices host,host to run on the CPU")
    return [str(rank % gpus) for rank in range(ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, a checkpoint's folder, or Optimum's export")
    add("prompt")
    add("--devices", help="each rank's GPU, or host,host (default: two ranks, or a launcher's)")
    add("--tokens", type=int, default=32, help="the most to generate (default: 32)")
    add("--dtype", choices=["float16", "float32"], default="float16", help="of a new export")
    add("--unfused", action="store_true", help="leave the products and the norms to TensorRT")
    add("--level", type=int, default=3, help="how hard the builder tries, 0 to 5 (default: 3)")
    add("--keep", type=Path, default=Path("engines"), help="for what it makes (default: engines)")
    args = parser.parse_args()

    devices = devices_for(args.devices)
    name = os.path.abspath(args.model) if os.path.isdir(args.model) else args.model
    kept = args.keep / quote(name, safe="") / args.dtype
    export = exported(args.model, args.dtype, kept)
    tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt or args.tokens < 1:
        parser.error("the prompt and --tokens must not be empty")
    stop = np.ravel(json.loads((export / "config.json").read_bytes()).get("eos_token_id"))

    context = max(LEAST_CONTEXT, 1 << (len(prompt) + args.tokens - 1).bit_length())
    # The host device emulates the products' kernels, which is far slower than ONNX Runtime.
    fusion = "unfused" if args.unfused else "norms" if "host" in devices else "products"
    folder = kept / f"{len(devices)}-ranks-{fusion}-{context}"
    split(export, folder, len(devices), fusion)
    if "host" not in devices:
        build(folder, cache=(1, context), level=args.level, tf32=False, progress=print)
    with ta.tensorrt.Session(folder, devices) as session:
        tokens, seconds = generate(session, prompt, args.tokens, stop)
    print(tokenizer.decode(prompt + tokens))
    print(f"{seconds * 1e3:.2f} ms a token on {len(devices)} ranks")


if __name__ == "__main__":
    main()
