"""What the harness times: every contender, in every launch mode that it has, by suite."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

RANKS = (2, 4, 8)
SIZES = tuple(8192 * 4**step for step in range(7))
# Our longer calls are sized for an even share of the GPU, which is more than a green context has.
PRODUCT_SIZES = SIZES[:4]
EXCHANGES = ("all-gather", "reduce-scatter", "all-to-all")
SUITES = ("plain", "product", "chained", "registered", "norm", "exchanges", "shm")

# A library, its algorithm, and the launch modes of that.
Entry = tuple[str, str, Iterable[int]]


class Job(NamedTuple):
    setting: str
    library: str
    operation: str
    algorithm: str
    mode: int

    def __str__(self) -> str:
        return ":".join(map(str, self))

    def bytes_for(self, size: int) -> int:
        """The wide norm has as many rows as the others, of 6144 elements and not 4096."""
        return size * 3 // 2 if self.operation == "wide-norm" else size


def any_buffer(ranks: int) -> Iterator[Entry]:
    yield from (("ours", name, [1]) for name in ("auto", "oneshot", "twoshot"))
    yield from (("sglang", name, [0, 1]) for name in ("oneshot", "twoshot"))
    yield from (("vllm", name, [0]) for name in ("oneshot", "twoshot"))
    yield "tensorrt-llm", "oneshot", [0, 1, 2]
    yield "tensorrt-llm", "twoshot", [0, 1]
    yield "flashinfer", "unstaged", [0, 1]
    # Upstream says that this kernel for 8 ranks triggers too soon to be right under PDL.
    yield "flashinfer", "staged", [0] if ranks == 8 else [0, 1]
    if ranks >= 4:
        yield "flashinfer", "ring", [0, 1]
    if ranks == 8:
        yield "flashinfer", "flat", [0, 1]
    yield "nccl", "default", [0]


def symmetric(ranks: int) -> Entry:
    """NCCL's own choice of grid, and those that give each block a multiprocessor of a Hopper."""
    return "nccl", "symmetric", [grid for grid in (0, 4, 8, 16, 32, 64) if grid * ranks <= 128]


def of_suite(suite: str, ranks: int) -> Iterator[Job]:
    def each(settings: list[str], operation: str, *entries: Entry) -> Iterator[Job]:
        for library, algorithm, modes in entries:
            for mode in modes:
                yield from (Job(name, library, operation, algorithm, mode) for name in settings)

    both = ["plain", "chained"]
    if suite in ("plain", "product", "chained"):
        yield from each([suite], "all-reduce", *any_buffer(ranks))
    if suite == "chained":
        yield Job(suite, "ours", "all-reduce", "ring", 1)
    if suite == "registered":
        ours, sglang = ("ours", "registered", [1]), ("sglang", "registered", [0, 1])
        yield from each(both, "all-reduce", ours, sglang, symmetric(ranks))
        yield Job("chained", "floor", "all-reduce", "copy", 0)
    if suite == "norm":
        peer = [entry for entry in any_buffer(ranks) if entry[0] == "tensorrt-llm"]
        yield from each(both, "norm", ("ours", "auto", [1]), ("ours", "unfused", [0, 1]), *peer)
        yield from each(["plain"], "layer-norm", ("ours", "auto", [1]))
        yield from each(["plain"], "fp8-norm", ("ours", "auto", [1]), *peer)
    if suite == "norm" and ranks == 2:
        yield from each(both, "wide-norm", ("ours", "auto", [1]), ("flashinfer", "ws2", [0, 1]))
    if suite == "shm":
        yield from each(["chained"], "all-reduce", ("ours", "shm", [1]), ("floor", "link", [0]))
    if suite == "exchanges":
        entries = ("ours", "auto", [1]), ("nccl", "default", [0]), symmetric(ranks)
        for exchange in EXCHANGES:
            yield from each(["chained"], exchange, *entries)


def of_suites(suites: Iterable[str], ranks: int) -> list[Job]:
    """A contender's jobs are adjacent, so that the harness sets it up once.

    Higher modes are likelier to stall, and come later. NCCL is last, since a process that follows
    a stall would have to set it up again.
    """
    jobs = (job for suite in suites for job in of_suite(suite, ranks))
    return sorted(jobs, key=lambda job: (job.library == "nccl", job[1:], job.setting))
