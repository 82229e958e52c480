"""What the harness times: every contender, in every launch mode that it has, by suite."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

RANKS = (2, 4, 8)
SIZES = tuple(8192 * 4**step for step in range(7))
# Our longer calls are sized for an even share of the GPU, which is more than a green context has.
PRODUCT_SIZES = SIZES[:4]
EXCHANGES = ("all-gather", "reduce-scatter", "all-to-all")
SUITES = ("plain", "product", "chained", "registered", "norm", "exchanges", "shm")
# Each layer, the collective that ends it, and its depths or inner sizes over all ranks.
LAYERS = {"sum": ("all-reduce", (1024, 4096, 14336)), "mlp": ("norm", (2048, 4096, 8192))}
TOKEN_BYTES = 8192
FEW_TOKENS = (1, 8, 16, 32)
MANY_TOKENS = (64, 128, 512, 2048, 8192)
# The settings of `compression` that are timed on each input.
CODECS = {"activations": ("off", "auto", "lossless", "int8"), "random bits": ("off", "lossless")}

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


def codec_input(folder: Path, name: str, ranks: int) -> Path:
    return folder / f"{name.replace(' ', '-')}-{ranks}.f32"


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


def fused_norms(ranks: int) -> Iterator[Entry]:
    return (entry for entry in any_buffer(ranks) if entry[0] in ("sglang", "tensorrt-llm"))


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
        forms = ("ours", "auto", [1]), ("ours", "unfused", [0, 1])
        yield from each(both, "norm", *forms, *fused_norms(ranks))
        yield from each(["plain"], "layer-norm", ("ours", "auto", [1]))
        yield from each(["plain"], "fp8-norm", ("ours", "auto", [1]), *peer)
    if suite == "norm" and ranks == 2:
        yield from each(both, "wide-norm", ("ours", "auto", [1]), ("flashinfer", "ws2", [0, 1]))
    if suite == "shm":
        yield from each(["chained"], "all-reduce", ("ours", "shm", [1]), ("floor", "link", [0]))
    if suite == "exchanges":
        own = ("ours", "auto", [1]), ("ours", "registered", [1])
        entries = *own, ("nccl", "default", [0]), symmetric(ranks)
        for exchange in EXCHANGES:
            yield from each(["chained"], exchange, *entries)


def of_layers(ranks: int, with_peers: bool) -> list[Job]:
    """Each layer on our products, and on cuBLAS's or the peers' before each collective."""
    jobs = []
    for layer, (operation, sizes) in LAYERS.items():
        peers = [it for it in any_buffer(ranks) if it[0] != "ours"]
        peers = list(fused_norms(ranks)) if operation == "norm" else peers
        entries: list[Entry] = [("ours", "products", [1]), ("ours", "auto", [1])]
        for library, algorithm, modes in entries + (peers if with_peers else []):
            # The harness has these two in float16 alone. Behind cuBLAS neither is ever the best.
            has_bfloat16 = with_peers and library not in ("vllm", "nccl")
            for kind in ("", "-skinny")[: 1 + has_bfloat16]:
                names = [f"{layer}-{size}{kind}" for size in sizes]
                jobs += [Job(it, library, operation, algorithm, m) for m in modes for it in names]
    return in_order(jobs)


def of_suites(suites: Iterable[str], ranks: int) -> list[Job]:
    return in_order(job for suite in suites for job in of_suite(suite, ranks))


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """A contender's jobs are adjacent, so that the harness sets it up once.

    Higher modes are likelier to stall, and come later. NCCL is last, since a process that follows
    a stall would have to set it up again.
    """
    return sorted(jobs, key=lambda it: (it.library == "nccl", it[1:], "skinny" in it[0], it[0]))
