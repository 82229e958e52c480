"""Reads measurements, and picks out the best times and the ratios between them."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from statistics import median

from jobs import CODECS, EXCHANGES, RANKS, SIZES
from measure import Row, is_good

# A time, or a ratio of times, for each rank count and size in bytes.
Cells = dict[tuple[int, int], float]

PEERS = {
    "sglang": "SGLang",
    "tensorrt-llm": "TensorRT-LLM",
    "vllm": "vLLM",
    "flashinfer": "FlashInfer",
    "nccl": "NCCL",
}
# Every other algorithm takes any tensor.
REGISTERED = ("registered", "symmetric")
SETTINGS = {"plain": "behind a plain kernel", "product": "behind cuBLAS", "chained": "chained"}
# The microseconds of NCCL 2.30.7's SHM transport by rank count, and the bytes a microsecond of the
# link that they were taken on. Its wheel cannot be made to use that transport on one GPU.
NCCL_SHM = {
    2: (9.7, 12.7, 23.5, 60.0, 150, 526, 2099),
    4: (23.7, 31.2, 53.8, 146, 371, 1344, 5439),
    8: (45.4, 59.7, 135, 308, 772, 2922, 11634),
}
NCCL_SHM_RATE = 49_200


def is_ours(row: Row) -> bool:
    """The rows of `trt-allreduce bench` name no library."""
    return bool(row.get("library", "ours") == "ours")


def producer_of(row: Row) -> tuple[str, bool, int, int]:
    """The registered all-reduces run in place, and so does their producer."""
    return row["setting"], row["algorithm"] in REGISTERED, row["ranks"], row["bytes"]


class Results:
    def __init__(self, paths: Iterable[Path]) -> None:
        rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        self.rows: list[Row] = [row for row in rows if is_good(row)]
        self.left_out: list[Row] = [row for row in rows if not is_good(row)]
        cards = {row["card"] for row in self.rows}
        if len(cards) != 1:
            raise SystemExit(f"the measurements must be of one card, and are of {sorted(cards)}")
        (self.card,) = cards

        # Each process times the producer anew. All contenders get the same time taken off.
        timed = [row for row in self.rows if row.get("producer_us")]
        samples = defaultdict(set)
        for row in timed:
            samples[producer_of(row)].add(row["producer_us"])
        for row in timed:
            producer = median(samples[producer_of(row)])
            row["time_us"] += row["producer_us"] - producer
            row["producer_us"] = producer

    def best(self, wanted: Callable[[Row], bool], key: str) -> Cells:
        cells: Cells = {}
        for row in filter(wanted, self.rows):
            cell, time = (row["ranks"], row["bytes"]), float(row[key])
            cells[cell] = min(time, cells.get(cell, time))
        return cells

    def times(
        self,
        setting: str,
        libraries: Collection[str],
        algorithms: Collection[str] = (),
        operation: str = "all-reduce",
        key: str = "time_us",
    ) -> Cells:
        """The best of those libraries and algorithms, or else of all that take any tensor."""

        def wanted(row: Row) -> bool:
            return (
                (row.get("setting"), row.get("operation")) == (setting, operation)
                and row.get("library") in libraries
                and (
                    row["algorithm"] in algorithms
                    if algorithms
                    else row["algorithm"] not in REGISTERED
                )
            )

        return self.best(wanted, key)

    def ours(self, setting: str, algorithm: str = "auto", operation: str = "all-reduce") -> Cells:
        return self.times(setting, ["ours"], [algorithm], operation)

    def bench(self, suite: str, dtype: str = "float16") -> Cells:
        fields = {"suite": suite, "dtype": dtype, "in_place": False}
        return self.best(lambda row: fields.items() <= row.items(), "median_us")


def ratios(ours: Cells, theirs: Cells, smallest: int = 0) -> Cells:
    """Of the cells that both have. In a smoke run, noise can make an added time negative."""
    return {
        cell: time / theirs[cell]
        for cell, time in ours.items()
        if cell[1] >= smallest and min(time, theirs.get(cell, 0)) > 0
    }


def over_best_peer(results: Results, setting: str) -> Cells:
    return ratios(results.ours(setting), results.times(setting, PEERS))


def over_tensorrt_llm(results: Results, setting: str, operation: str = "all-reduce") -> Cells:
    peer = results.times(setting, ["tensorrt-llm"], operation=operation)
    return ratios(results.ours(setting, operation=operation), peer)


def over_registered_peer(results: Results, setting: str) -> Cells:
    peer = results.times(setting, PEERS, REGISTERED)
    return ratios(results.ours(setting, "registered"), peer, 2 << 20)


def over_nccl(results: Results, exchange: str, algorithm: str = "auto") -> Cells:
    peer = results.times("chained", ["nccl"], ["default", "symmetric"], exchange)
    return ratios(results.ours("chained", algorithm, exchange), peer)


def link_floor(results: Results) -> Cells:
    return results.times("chained", ["floor"], ["link"])


def nccl_through_shm(results: Results) -> Cells:
    """The stored times. On a faster link, the floor's share of each is scaled down."""

    def scaled(ranks: int, size: int, floor: float) -> float:
        gain = max(0, 2 * (ranks - 1) * size / NCCL_SHM_RATE - floor)
        return NCCL_SHM[ranks][SIZES.index(size)] - gain

    return {cell: scaled(*cell, floor) for cell, floor in link_floor(results).items()}


def shm_over_nccl(results: Results) -> Cells:
    return ratios(results.ours("chained", "shm"), nccl_through_shm(results))


def with_codec(results: Results, compression: str, data: str = "activations") -> Cells:
    return results.bench(f"{compression} on {data}", "bfloat16")


def main_comparisons(results: Results) -> dict[str, Cells]:
    return {
        **{
            f"`auto` over the best other library, {words}": over_best_peer(results, setting)
            for setting, words in SETTINGS.items()
        },
        "Registered over the best registered, from 2M, behind a plain kernel": (
            over_registered_peer(results, "plain")
        ),
        "Fused norm over TensorRT-LLM's, behind a plain kernel": (
            over_tensorrt_llm(results, "plain", "norm")
        ),
        **{
            f"{name.capitalize()} over NCCL's best, chained": over_nccl(results, name)
            for name in EXCHANGES
        },
        "`shm` over NCCL's SHM transport, chained": shm_over_nccl(results),
        "`shm` over the link's floor, from 8M, chained": ratios(
            results.ours("chained", "shm"), link_floor(results), 8 << 20
        ),
    }


def further_comparisons(results: Results) -> dict[str, Cells]:
    def wide_norm(setting: str) -> Cells:
        """FlashInfer uses that kernel from 513 rows, which are just over 6 MiB."""
        peer = results.times(setting, ["flashinfer"], operation="wide-norm")
        return ratios(results.ours(setting, operation="wide-norm"), peer, 6 << 20)

    halves, large = results.bench("types"), results.bench("large")
    # The times of 4 and 8 ranks, under the keys of the 3 and 6 that they are compared with.
    rounded_up = {
        (ranks * 3 // 4, size): time for (ranks, size), time in halves.items() if ranks in (4, 8)
    }
    eightfold = {
        (ranks, 1 << 30): 8 * large[ranks, 128 << 20]
        for ranks in RANKS
        if (ranks, 128 << 20) in large
    }
    return {
        "`auto` over TensorRT-LLM, behind a plain kernel": over_tensorrt_llm(results, "plain"),
        "`auto` over our best exact strategy, behind a plain kernel": ratios(
            results.ours("plain"), results.times("plain", ["ours"], ["oneshot", "twoshot"])
        ),
        "Fused norm over our all-reduce and a norm kernel, behind a plain kernel": ratios(
            results.ours("plain", "auto", "norm"), results.ours("plain", "unfused", "norm")
        ),
        "LayerNorm over RMSNorm, behind a plain kernel": ratios(
            results.ours("plain", "auto", "layer-norm"), results.ours("plain", "auto", "norm")
        ),
        "Fused FP8 over TensorRT-LLM's, behind a plain kernel": (
            over_tensorrt_llm(results, "plain", "fp8-norm")
        ),
        "Wide norm over FlashInfer's, from 12M, behind a plain kernel": wide_norm("plain"),
        "Wide norm over FlashInfer's, from 12M, chained": wide_norm("chained"),
        "Fused norm over TensorRT-LLM's, chained": over_tensorrt_llm(results, "chained", "norm"),
        "Registered over the best registered, from 2M, chained": (
            over_registered_peer(results, "chained")
        ),
        "Registered over the copy floor, at 32M, chained": ratios(
            results.ours("chained", "registered"),
            results.times("chained", ["floor"], ["copy"]),
            32 << 20,
        ),
        **{
            f"Registered {name} over NCCL's best, chained": over_nccl(results, name, "registered")
            for name in EXCHANGES
        },
        **{
            f"`shm` under `{it}` over NCCL's SHM transport, on activations†": ratios(
                with_codec(results, it), nccl_through_shm(results)
            )
            for it in CODECS["activations"]
        },
        "`shm` under `lossless` over `off`, on random bits†": ratios(
            with_codec(results, "lossless", "random bits"),
            with_codec(results, "off", "random bits"),
        ),
        "`ring` over NCCL's default, chained": ratios(
            results.ours("chained", "ring"), results.times("chained", ["nccl"])
        ),
        "bfloat16 over float16†": ratios(results.bench("types", "bfloat16"), halves),
        "float32 over float16†": ratios(results.bench("types", "float32"), halves),
        "3 and 6 ranks over 4 and 8†": ratios(halves, rounded_up),
        "Time per byte at 1 GiB over 128 MiB†": ratios(large, eightfold),
    }
