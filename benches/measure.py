"""Runs every contender, and saves a line of JSON for each measurement or failure."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jobs
from jobs import Job

Row = dict[str, Any]

# The last three go through `trt-allreduce bench`.
SUITES = (*jobs.SUITES, "layers", "prompts", "types", "large", "codecs")
STALLED = 3
# A failure costs seconds for a new process, so an algorithm that keeps failing is given up.
FAILURES_ALLOWED = 3
TOOLS = Path(__file__).parent.parent / ".tools"
LIBRARIES = (TOOLS / "peers/nvidia/nccl/lib", TOOLS / "cublas/nvidia/cu13/lib")


def lines_of(command: list[str], **settings: str) -> tuple[list[str], int]:
    folders = [Path(command[0]).parent, *LIBRARIES, os.environ.get("LD_LIBRARY_PATH")]
    env = os.environ | {
        "LD_LIBRARY_PATH": ":".join(str(folder) for folder in folders if folder),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "TRTAR_TUNING": "/nonexistent",
        **settings,
    }
    start = time.monotonic()
    # Both programs have deadlines of their own.
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=env)
    shown = " ".join(command)[:150]
    print(f"{time.monotonic() - start:5.1f} s, status {ended.returncode}: {shown}", file=sys.stderr)
    return ended.stdout.splitlines(), ended.returncode


def rows_in(lines: list[str]) -> list[Row]:
    return [json.loads(line) for line in lines if line.startswith("{")]


def harness(
    programs: Path, ranks: int, todo: list[Job], sizes: Sequence[int], smoke: bool, **settings: str
) -> Iterator[Row]:
    """A job that fails or stalls loses that one size, and the rest go on in a fresh process."""

    def lost(job: Job, why: str, lost_sizes: Sequence[int]) -> Iterator[Row]:
        for size in lost_sizes:
            yield job._asdict() | {"ranks": ranks, "bytes": job.bytes_for(size), "failed": why}

    failures: Counter[tuple[str, str, str]] = Counter()
    skip = 0
    while todo:
        flags = [f"--skip={skip}", *(["--smoke"] if smoke else [])]
        grid = [str(ranks), ",".join(map(str, sizes))]
        command = [str(programs / "side_by_side"), *flags, *grid, *map(str, todo)]
        lines, status = lines_of(command, **settings)
        yield from rows_in(lines)
        begun = [line.split()[1:] for line in lines if line.startswith("# ")]
        if not begun:
            for job in todo:
                yield from lost(job, "not run", sizes[skip:])
                skip = 0
        if not begun or begun[-1] == ["done"]:
            return

        name, size = begun[-1]
        job, *todo = todo[[str(job) for job in todo].index(name) :]
        yield from lost(job, "stalled" if status == STALLED else "failed", [int(size)])
        skip = sizes.index(int(size)) + 1
        algorithm = job[1:4]
        failures[algorithm] += 1
        if failures[algorithm] < (1 if smoke else FAILURES_ALLOWED):
            todo, skip = ([job, *todo], skip) if skip < len(sizes) else (todo, 0)
            continue
        yield from lost(job, "not run", sizes[skip:])
        for other in todo:
            if other[1:4] == algorithm:
                yield from lost(other, "not run", sizes)
        todo, skip = [other for other in todo if other[1:4] != algorithm], 0


def bench(programs: Path, ranks: int, suite: str, args: str, **settings: str) -> Iterator[Row]:
    words = f"bench all-reduce --json --device cuda --in-process --timeout 5 --ranks {ranks} {args}"
    lines, status = lines_of([str(programs / "trt-allreduce"), *shlex.split(words)], **settings)
    yield from (row | {"suite": suite} for row in rows_in(lines))
    if status != 0:
        yield {"suite": suite, "ranks": ranks, "failed": "failed"}


def types(programs: Path, ranks: int, names: str) -> Iterator[Row]:
    """A cell varies between passes by as much as the types may differ. The best of three counts."""
    thrice = ",".join([names] * 3)
    return bench(programs, ranks, "types", f"-b 8K -e 32M -f 4 -n 100 -G 3 -d {thrice}")


def codecs(programs: Path, ranks: int) -> Iterator[Row]:
    for name, compressions in jobs.CODECS.items():
        data = shlex.quote(str(jobs.codec_input(programs, name, ranks)))
        for it in compressions:
            args = f"-b 2M -e 32M -f 4 -n 8 -w 1 -G 3 -d bfloat16 --transport shm --data {data}"
            inexact = str(int(it == "int8"))
            settings = {"TRTAR_COMPRESSION": it, "TRTAR_ALLOW_INEXACT": inexact}
            yield from bench(programs, ranks, f"{it} on {name}", args, **settings)


def layers(programs: Path, suites: Sequence[str], ranks: int, smoke: bool) -> Iterator[Row]:
    def timed(tokens: Sequence[int], with_peers: bool, **settings: str) -> Iterator[Row]:
        sizes = [it * jobs.TOKEN_BYTES for it in tokens[: 1 if smoke else None]]
        return harness(programs, ranks, jobs.of_layers(ranks, with_peers), sizes, smoke, **settings)

    if "layers" in suites:
        yield from timed(jobs.FEW_TOKENS, with_peers=True)
    if "prompts" in suites:
        yield from timed(jobs.MANY_TOKENS[:1], with_peers=False)
        # A long sum is sized for an even share of the GPU, which is more than a green context has.
        yield from timed(jobs.MANY_TOKENS[1:], False, TRTAR_MAX_BLOCKS=str(128 // ranks))


def everything(
    programs: Path, suites: Sequence[str], all_ranks: Sequence[int], smoke: bool
) -> Iterator[Row]:
    for ranks in all_ranks:
        todo = jobs.of_suites(suites, ranks)
        # Behind a product the ranks are in green contexts, which takes a process of its own.
        for green, sizes in (False, jobs.SIZES), (True, jobs.PRODUCT_SIZES):
            part = [job for job in todo if (job.setting == "product") == green]
            shown = [sizes[0], sizes[-1]] if smoke else sizes
            yield from harness(programs, ranks, part, shown, smoke)
        yield from layers(programs, suites, ranks, smoke)
    for ranks in () if smoke else all_ranks:
        if "types" in suites:
            yield from types(programs, ranks, "half,bfloat16,float")
        if "types" in suites and ranks >= 4:
            yield from types(programs, ranks * 3 // 4, "half")
        if "large" in suites:
            yield from bench(programs, ranks, "large", "-b 128M -e 1G -f 8 -n 2 -w 1 -G 3 -d half")
        if "codecs" in suites:
            yield from codecs(programs, ranks)


def is_good(row: Row) -> bool:
    return "failed" not in row and row["wrong"] == 0


def run(
    programs: Path, results: Path, suites: Sequence[str], ranks: Sequence[int], smoke: bool
) -> None:
    good = bad = 0
    with results.open("w", buffering=1) as file:
        for row in everything(programs, suites, ranks, smoke):
            file.write(json.dumps(row | ({"smoke": True} if smoke else {})) + "\n")
            good, bad = good + is_good(row), bad + (not is_good(row))
            if not is_good(row) and row.get("failed") != "not run":
                print(f"  {row}"[:230], file=sys.stderr)
    print(f"{good} measurements are right, and {bad} are wrong or missing", file=sys.stderr)
    if not good:
        sys.exit(1)
