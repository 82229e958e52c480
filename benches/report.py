"""Turns measurements into the README's figures, docs/performance.md's tables and its plot."""

import json
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

from measure import EXCHANGES, RANKS, SIZES, Row

# A time, or a ratio of times, for each rank count and size in bytes.
Cells = dict[tuple[int, int], float]

PEERS = {"sglang": "SGLang", "tensorrt-llm": "TensorRT-LLM", "vllm": "vLLM"}
# The algorithms that take any tensor, unlike those that need registered memory.
ANY_BUFFER = ("oneshot", "twoshot")


def size_name(size: int) -> str:
    return f"{size >> 20}M" if size >= 1 << 20 else f"{size >> 10}K"


class Results:
    def __init__(self, path: Path) -> None:
        self.rows: list[Row] = [json.loads(line) for line in path.read_text().splitlines()]
        if wrong := [row for row in self.rows if row["wrong"] != 0]:
            raise SystemExit(f"wrong sums: {wrong}")
        (self.card,) = {row["card"] for row in self.rows}

    def best(self, wanted: Callable[[Row], bool]) -> Cells:
        cells: Cells = {}
        for row in filter(wanted, self.rows):
            cell, time = (row["ranks"], row["bytes"]), float(row.get("median_us") or row["time_us"])
            cells[cell] = min(time, cells.get(cell, time))
        return cells

    def kernels(self, libraries: Iterable[str], *algorithms: str) -> Cells:
        names = set(libraries)
        return self.best(lambda row: row.get("library") in names and row["algorithm"] in algorithms)

    def bench(self, suite: str, strategy: str = "auto", dtype: str = "float16") -> Cells:
        fields = {"suite": suite, "strategy": strategy, "dtype": dtype, "in_place": False}
        return self.best(lambda row: fields.items() <= row.items())


def series(results: Results) -> dict[str, Cells]:
    return {
        "**trt-allreduce**": results.kernels(["ours"], "auto"),
        **{name: results.kernels([peer], *ANY_BUFFER) for peer, name in PEERS.items()},
        "**trt-allreduce**, registered": results.kernels(["ours"], "registered"),
        "SGLang, registered": results.kernels(["sglang"], "registered"),
        "**trt-allreduce** ring†": results.bench("nccl", "ring"),
        "NCCL†": results.bench("nccl", "nccl"),
    }


def norm_series(results: Results) -> dict[str, Cells]:
    return {
        "**Fused**": results.kernels(["ours+norm"], "auto"),
        "All-reduce, then a norm kernel": results.kernels(["ours+norm"], "unfused"),
        "TensorRT-LLM, fused": results.kernels(["tensorrt-llm+norm"], *ANY_BUFFER),
    }


def exchange_series(results: Results) -> dict[str, Cells]:
    return {
        name: results.bench(exchange, strategy)
        for exchange in EXCHANGES
        for name, strategy in [(f"**{exchange}**†", "auto"), (f"NCCL's {exchange}†", "nccl")]
    }


def markdown(heading: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def times_table(results: Results, shown: dict[str, Cells]) -> str:
    def text(time: float | None) -> str:
        return "" if time is None else f"{time:.{2 if time < 10 else 1 if time < 100 else 0}f}"

    rows = (
        [str(ranks), name, *(text(cells.get((ranks, size))) for size in SIZES)]
        for ranks in RANKS
        for name, cells in shown.items()
    )
    return markdown(["Ranks", f"Microseconds on one {results.card}", *map(size_name, SIZES)], rows)


def ratios(ours: Cells, theirs: Cells, smallest: int = 0) -> Cells:
    return {cell: time / theirs[cell] for cell, time in ours.items() if cell[1] >= smallest}


def comparisons(results: Results) -> dict[str, Cells]:
    auto, registered = results.kernels(["ours"], "auto"), results.kernels(["ours"], "registered")
    halves, large = results.bench("types"), results.bench("large")
    # The times of 4 and 8 ranks, under the keys of the 3 and 6 that they are compared with.
    rounded_up = {
        (ranks * 3 // 4, size): time for (ranks, size), time in halves.items() if ranks in (4, 8)
    }
    return {
        "`auto` over the best other library": ratios(auto, results.kernels(PEERS, *ANY_BUFFER)),
        "`auto` over TensorRT-LLM": ratios(auto, results.kernels(["tensorrt-llm"], *ANY_BUFFER)),
        "Registered over SGLang's, from 2M": ratios(
            registered, results.kernels(["sglang"], "registered"), 2 << 20
        ),
        "Registered over the copy floor, at 32M": ratios(
            registered, results.kernels(["floor"], "copy"), 32 << 20
        ),
        "`ring` over NCCL†": ratios(results.bench("nccl", "ring"), results.bench("nccl", "nccl")),
        "`auto` over our best exact strategy": ratios(auto, results.kernels(["ours"], *ANY_BUFFER)),
        "bfloat16 over float16†": ratios(results.bench("types", dtype="bfloat16"), halves),
        "float32 over float16†": ratios(results.bench("types", dtype="float32"), halves),
        "3 and 6 ranks over 4 and 8†": {
            cell: halves[cell] / time for cell, time in rounded_up.items()
        },
        "Time per byte at 1 GiB over 128 MiB†": {
            (ranks, 1 << 30): large[ranks, 1 << 30] / 8 / large[ranks, 128 << 20] for ranks in RANKS
        },
    }


def other_comparisons(results: Results) -> dict[str, Cells]:
    fused, unfused, peer = norm_series(results).values()
    return {
        "Fused over TensorRT-LLM's": ratios(fused, peer),
        "Fused over our all-reduce and a norm kernel": ratios(fused, unfused),
        **{
            f"{name.capitalize()} over NCCL's†": ratios(
                results.bench(name), results.bench(name, "nccl")
            )
            for name in EXCHANGES
        },
    }


def ratios_table(compared: dict[str, Cells]) -> str:
    def row(name: str, cells: Cells) -> list[str]:
        ranks, size = worst = max(cells, key=lambda cell: cells[cell])
        above = f"{sum(ratio > 1 for ratio in cells.values())} of {len(cells)}"
        worst_text = f"{cells[worst]:.2f} ({ranks} ranks, {size_name(size)})"
        return [name, f"{geometric_mean(cells.values()):.2f}", worst_text, above]

    rows = (row(name, cells) for name, cells in compared.items() if cells)
    return markdown(["Ratio of times", "Geometric mean", "Worst case", "Cases above 1"], rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib import pyplot  # Imported late, since a GPU host that only measures may lack it.

    ours = results.kernels(["ours"], "auto")
    figure, axes = pyplot.subplots(
        1, len(RANKS), figsize=(10, 3.2), sharey=True, layout="constrained"
    )
    for axis, ranks in zip(axes, RANKS, strict=True):
        axis.axhline(1, color="black", linewidth=2, label="trt-allreduce")
        for peer, name in PEERS.items():
            cells = ratios(results.kernels([peer], *ANY_BUFFER), ours)
            axis.plot(
                [size_name(size) for size in SIZES],
                [cells[ranks, size] for size in SIZES],
                "o-",
                label=name,
            )
        axis.set(title=f"{ranks} ranks", xlabel="bytes of float16")
        axis.grid(alpha=0.3)
    axes[0].set(ylabel="time over trt-allreduce's", ylim=(0, None))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"All ranks share one {results.card}, so no link is timed. Lower is faster.")
    figure.savefig(path, dpi=110)


def headline(results: Results) -> str:
    """The README's paragraph on speed, worded so that it stays true whatever the figures are."""
    compared = comparisons(results) | other_comparisons(results)

    def mean(name: str) -> float:
        return geometric_mean(compared[name].values())

    tensorrt_llm, best = (
        mean("`auto` over TensorRT-LLM"),
        mean("`auto` over the best other library"),
    )
    cases = compared["`auto` over the best other library"].values()
    registered = max(compared["Registered over SGLang's, from 2M"].values())
    norm = mean("Fused over TensorRT-LLM's")
    exchanges = [mean(f"{name.capitalize()} over NCCL's†") for name in EXCHANGES]
    text = (
        f"From 8 KiB to 32 MiB on 2, 4 and 8 ranks, the all-reduce takes {tensorrt_llm:.2f} of the "
        f"time of TensorRT-LLM's kernels, and {best:.2f} of the best of SGLang's, TensorRT-LLM's "
        "and vLLM's (geometric means). "
        f"It is the fastest in {sum(ratio < 1 for ratio in cases)} of {len(cases)} cases. "
        f"On registered memory, from 2 MiB, it takes up to {registered:.2f} times as long as "
        f"SGLang's. The fused norm takes {norm:.2f} of the time of TensorRT-LLM's, and the other "
        f"collectives {min(exchanges):.2f} to {max(exchanges):.2f} of NCCL's. "
        f"**All ranks shared one {results.card}**, so no link was timed."
    )
    return textwrap.fill(text, width=100, break_on_hyphens=False)


def with_parts(page: Path, parts: dict[str, str]) -> str:
    """The page's text, with each part between `<!-- its name -->` and the next `<!-- end -->`."""
    text = page.read_text()
    for name, part in parts.items():
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        _, end, after = rest.partition("<!-- end -->")
        if not end:
            raise SystemExit(f"{page} lacks <!-- {name} -->, or the <!-- end --> after it")
        text = f"{before}{start}{part}\n{end}{after}"
    return text


def write_pages(results: Results, root: Path) -> None:
    tables = {
        "times": times_table(results, series(results)),
        "ratios": ratios_table(comparisons(results)),
        "norm": times_table(results, norm_series(results)),
        "exchanges": times_table(results, exchange_series(results)),
        "other ratios": ratios_table(other_comparisons(results)),
    }
    print(*tables.values(), sep="\n\n")
    pages = {root / "docs/performance.md": tables, root / "README.md": {"speed": headline(results)}}
    # Both texts are made before either is written, so that a failure cannot leave them at odds.
    texts = {page: with_parts(page, parts) for page, parts in pages.items()}
    for page, text in texts.items():
        page.write_text(text)


def run(path: Path, root: Path) -> None:
    results = Results(path)
    write_pages(results, root)
    plot(results, root / "docs/performance.png")
