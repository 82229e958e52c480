"""Runs every contender, and saves a line of JSON for each measurement."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

RANKS = (2, 4, 8)
SIZES = tuple(8192 * 4**step for step in range(7))
STALLED = 3
SHORTER = "-b 8K -e 32M -f 4 -n 40 -G 3"
NCCL = Path(__file__).parent.parent / ".tools/peers/nvidia/nccl/lib"

# Every algorithm in every launch mode that it has. The likeliest to stall comes last.
CONTENDERS = (
    "floor:copy:0",
    *(f"ours:{name}:1" for name in ("auto", "oneshot", "twoshot", "registered")),
    *(f"vllm:{name}:0" for name in ("oneshot", "twoshot")),
    *(f"tensorrt-llm:oneshot:{mode}" for mode in range(3)),
    *(f"tensorrt-llm:twoshot:{mode}" for mode in range(2)),
    *(
        f"sglang:{name}:{mode}"
        for name in ("registered", "oneshot", "twoshot")
        for mode in range(2)
    ),
)
NORM_CONTENDERS = (
    "ours+norm:auto:1",
    *(f"ours+norm:unfused:{mode}" for mode in range(2)),
    *(f"tensorrt-llm+norm:oneshot:{mode}" for mode in range(3)),
    *(f"tensorrt-llm+norm:twoshot:{mode}" for mode in range(2)),
)
EXCHANGES = ("all-gather", "reduce-scatter", "all-to-all")


def rows_of(command: list[str], ranks: int) -> tuple[list[Row], int]:
    print(" ".join(command), file=sys.stderr)
    libraries = [Path(command[0]).parent, NCCL, *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    env = os.environ | {
        "LD_LIBRARY_PATH": ":".join(str(folder) for folder in libraries if folder),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "TRTAR_TUNING": "/nonexistent",
        # What NCCL needs to put several ranks on one GPU, all resident.
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_MAX_CTAS": "16" if ranks > 4 else "32",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=env, timeout=900)
    lines = [line for line in ended.stdout.splitlines() if line.startswith("{")]
    return [json.loads(line) for line in lines], ended.returncode


def kernels(programs: Path, ranks: int) -> Iterator[Row]:
    """A peer that stalls loses that one size, and goes on in a fresh process."""
    work = [([*NORM_CONTENDERS, *CONTENDERS], list(SIZES))]
    while work:
        names, sizes = work.pop()
        harness = [str(programs / "side_by_side"), str(ranks), ",".join(map(str, sizes))]
        rows, status = rows_of(harness + names, ranks)
        yield from rows
        if status == STALLED:
            name, size = divmod(len(rows), len(sizes))
            print(f"{names[name]} stalled at {sizes[size]} bytes", file=sys.stderr)
            rest = [(names[name + 1 :], sizes), ([names[name]], sizes[size + 1 :])]
            work += [(names, sizes) for names, sizes in rest if names and sizes]
        elif status != 0:
            sys.exit("the harness failed")


def bench(programs: Path, ranks: int, suite: str, args: str) -> Iterator[Row]:
    """Through `trt-allreduce bench`, whose rules serve both sides of these comparisons."""
    collective = suite if suite in EXCHANGES else "all-reduce"
    command = (
        f"bench {collective} --json --device cuda --in-process --timeout 15 --ranks {ranks} {args}"
    )
    rows, status = rows_of([str(programs / "trt-allreduce"), *command.split()], ranks)
    if status != 0:
        sys.exit("bench failed")
    yield from (row | {"suite": suite} for row in rows)


def thrice(types: str) -> str:
    """A cell varies between passes by as much as the types may differ. The best pass counts."""
    return ",".join([types] * 3)


def everything(programs: Path) -> Iterator[Row]:
    grid = "-b 8K -e 32M -f 4 -n 100 -G 5"
    for ranks in RANKS:
        yield from (row | {"suite": "kernels"} for row in kernels(programs, ranks))
        yield from bench(programs, ranks, "types", f"{grid} -d {thrice('half,bfloat16,float')}")
        yield from bench(programs, ranks, "large", "-b 128M -e 1G -f 8 -n 2 -w 1 -G 3 -d half")
    for ranks in (3, 6):
        yield from bench(programs, ranks, "types", f"{grid} -d {thrice('half')}")
    for ranks in RANKS:
        yield from bench(programs, ranks, "nccl", f"{grid} -d half --strategy ring,nccl")
        for exchange in EXCHANGES:
            yield from bench(programs, ranks, exchange, f"{SHORTER} -d half --strategy auto,nccl")


def run(programs: Path, results: Path) -> None:
    with results.open("w", buffering=1) as file:
        for row in everything(programs):
            file.write(json.dumps(row) + "\n")
