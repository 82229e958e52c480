"""The times of a token and of a prompt, for decoders.py's models on two ranks that share GPU 0.

It builds all the engines at once, each in a process of its own, and keeps them in the folder.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import trt_allreduce as ta
from decoders import DECODERS, write
from trt_allreduce._folder.layout import Layout, engine_path, model_path
from trt_allreduce.onnx import shard
from trt_allreduce.onnx.building.build import settings_for
from trt_allreduce.onnx.graph import passes
from trt_allreduce.tensorrt import _builder
from trt_allreduce.tensorrt._cache_inputs import SLOTS, TOKENS

RANKS, LENGTH = 2, 4096
# The steps that are timed lead up to this many cached tokens.
STEPS, SHORT, LONG = 50, 255, 4000
PROMPT = 2048


class Engines(NamedTuple):
    decoder: str
    has_products: bool
    # 0 for the loop with `keep=`.
    batch: int

    def __str__(self) -> str:
        return (
            f"{self.decoder}-{'products' if self.has_products else 'norms'}-{self.batch or 'keep'}"
        )


ALL = {
    str(it): it
    for name in DECODERS
    for it in (Engines(name, *how) for how in [(True, 1), (False, 1), (True, 8), (False, 0)])
}


def build_rank(folder: Path, rank: int, batch: int, level: int) -> None:
    """As `build` would, but that takes one rank after another."""
    if engine_path(folder, rank).exists():
        return
    start, layout = time.perf_counter(), Layout.load(folder, "onnx")
    model = passes.load(model_path(folder, rank))
    past = next(it for it in model.graph.inputs if it.name == "past_key_values.0.key")
    _, heads, _, size = layout.whole_shape(str(past.name), list(past.shape or ()))
    shapes = [
        {"*_ids": [1, new], "attention_mask": [1, new + old], "past*": [1, heads, old, size]}
        for new, old in [(1, 0), (1, SHORT), (256, 512)]
    ]
    cache = (batch, LENGTH) if batch else None
    how = settings_for(model, layout, rank, shapes, cache, level, True)
    engine, _ = _builder.build(model_path(folder, rank), how, b"", lambda _: None)
    engine_path(folder, rank).write_bytes(engine)
    seconds, megabytes = time.perf_counter() - start, engine.nbytes / 1e6
    print(f"built rank {rank} of {folder.name} in {seconds:.0f} s: {megabytes:.0f} MB", flush=True)


def prepare(root: Path, chosen: list[Engines], level: int) -> None:
    with ProcessPoolExecutor(RANKS * len(chosen), multiprocessing.get_context("spawn")) as pool:
        models = {
            name: pool.submit(write, DECODERS[name], root / name)
            for name in {it.decoder for it in chosen}
        }
        splits = [
            pool.submit(
                shard, models[it.decoder].result(), to, RANKS, fuse_products=it.has_products
            )
            for it in chosen
            if not (to := root / str(it)).exists()
        ]
        for it in splits:
            it.result()
        builds = [
            pool.submit(build_rank, root / str(it), rank, it.batch, level)
            for it in chosen
            for rank in range(RANKS)
        ]
        for build in builds:
            build.result()


def milliseconds(call: Callable[[], object], count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def time_steps(session: Any, batch: int, cached: int) -> tuple[float, float]:
    """The median time of a step from Python, and of its graphs when they run back to back."""
    cache, times = session.cache(batch, LENGTH), []
    token, prompt = ({"input_ids": np.full((batch, it), 7)} for it in (1, cached - STEPS))
    for _ in range(3):
        cache.reset()
        session.run(prompt, cache=cache, last=True)
        times += milliseconds(lambda: session.run(token, cache=cache), STEPS)
    runner = session._runner
    (graphs,) = (it.graphs for store, it in runner._of_stores.items() if store() is cache._store)
    # A batch's self-test also leaves a graph of one token, with a shorter past.
    steps = (key for key in graphs if (TOKENS, (batch, 1)) in key)
    step = graphs[max(steps, key=lambda key: dict(key)[SLOTS])]
    replays = milliseconds(lambda: runner._streams.run(10 * step.launches, None), 7)
    return statistics.median(times), statistics.median(replays) / 10


def time_keep(session: Any) -> float:
    past = {
        name: np.zeros((1, it.shape[1], SHORT - STEPS, it.shape[3]), it.dtype)
        for name, it in session.inputs.items()
        if name.startswith("past")
    }
    lengths = iter(range(SHORT - STEPS, SHORT))

    def step() -> None:
        length = next(lengths)
        inputs = {
            "input_ids": np.array([[7]]),
            "position_ids": np.array([[length]]),
            "attention_mask": np.ones((1, length + 1), np.int64),
        }
        outputs = session.run(inputs | past, keep="present*")
        past.update({it: outputs[it.replace("past_key_values", "present")] for it in past})

    return statistics.median(milliseconds(step, STEPS))


def time_prompt(folder: Path, compression: str) -> float:
    """Through host memory, where a prompt's sums are bound by the link."""
    codec: dict[str, Any] = {"compression": compression, "allow_inexact": compression == "int8"}
    prompt = {"input_ids": np.random.default_rng(0).integers(1000, size=(1, PROMPT))}
    with ta.tensorrt.Session(folder, [0] * RANKS, timeout=10, transport="shm", **codec) as session:
        cache, times = session.cache(1, LENGTH), []
        for _ in range(7):
            cache.reset()
            times += milliseconds(lambda: session.run(prompt, cache=cache, last=True), 1)
    return statistics.median(times)


def report(folder: Path, batch: int) -> None:
    with ta.tensorrt.Session(folder, [0] * RANKS, timeout=10) as session:
        if not batch:
            return print(f"| {folder.name} | {SHORT} | {time_keep(session):.3f} | | |", flush=True)
        for cached in [SHORT, LONG] if batch == 1 else [SHORT]:
            step, graphs = time_steps(session, batch, cached)
            cells = f"{step:.3f} | {graphs:.3f} | {step - graphs:.3f}"
            print(f"| {folder.name} | {cached} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("engines", nargs="*", help=f"of {', '.join(ALL)}; else all")
    parser.add_argument("--level", type=int, default=0, help="the builder's (default: 0)")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has PyTorch")
    args = parser.parse_args()
    if unknown := set(args.engines) - set(ALL):
        parser.error(f"no such engines: {', '.join(unknown)}")
    chosen = [ALL[it] for it in args.engines or ALL]
    prepare(args.folder, chosen, args.level)
    print(
        "| Engines | Cached tokens | A step, ms | Its graphs alone | The rest |\n"
        + "|---" * 5
        + "|"
    )
    for it in chosen:
        report(args.folder / str(it), it.batch)
    for it in chosen:
        if it.decoder == "wide" and it.batch == 1:
            for compression in "off", "lossless", "int8":
                took = time_prompt(args.folder / str(it), compression)
                print(f"{it}, {PROMPT} tokens over shm, {compression}: {took:.2f} ms", flush=True)
    for name in dict.fromkeys(it.decoder for it in chosen):
        program = Path(__file__).with_name("token_time_torch.py")
        sizes = map(str, (SHORT, *DECODERS[name]))
        subprocess.run([args.torch, program, name, *sizes], check=True)


if __name__ == "__main__":
    main()
