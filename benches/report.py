"""Turns measurements into the README's figures, docs/performance.md's tables and its plot."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

import layers
from jobs import EXCHANGES, FEW_TOKENS, LAYERS, MANY_TOKENS, RANKS, Job
from results import (
    PEERS,
    SETTINGS,
    Cells,
    Results,
    further_comparisons,
    is_ours,
    link_floor,
    main_comparisons,
    nccl_through_shm,
    over_best_peer,
    with_codec,
)

US = "**trt-allreduce**"
PRODUCER = "*The producer alone*"
RATIOS = ["Ratio of times", "Geometric mean", "Worst case", "Cases above 1"]


def size_name(size: int) -> str:
    return f"{size >> 20}M" if size >= 1 << 20 else f"{size >> 10}K"


def all_reduce_series(results: Results, setting: str) -> dict[str, Cells]:
    def producer(algorithm: str) -> Cells:
        return results.times(setting, ["ours"], [algorithm], key="producer_us")

    chained = setting == "chained"
    return {
        US: results.ours(setting),
        **{name: results.times(setting, [peer]) for peer, name in PEERS.items()},
        f"{US} ring": results.ours(setting, "ring"),
        PRODUCER: {} if chained else producer("auto"),
        f"{US}, registered": results.ours(setting, "registered"),
        "SGLang, registered": results.times(setting, ["sglang"], ["registered"]),
        "NCCL, symmetric": results.times(setting, ["nccl"], ["symmetric"]),
        f"{PRODUCER}, in place": {} if chained else producer("registered"),
    }


def norm_series(results: Results, setting: str) -> dict[str, Cells]:
    return {
        "**Fused**": results.ours(setting, "auto", "norm"),
        "All-reduce, then a norm kernel": results.ours(setting, "unfused", "norm"),
        "TensorRT-LLM, fused": results.times(setting, ["tensorrt-llm"], operation="norm"),
        "SGLang, fused": results.times(setting, ["sglang"], operation="norm"),
        "**Fused**, LayerNorm": results.ours(setting, "auto", "layer-norm"),
        "**Fused**, to FP8": results.ours(setting, "auto", "fp8-norm"),
        "TensorRT-LLM, fused, to FP8": results.times(
            setting, ["tensorrt-llm"], operation="fp8-norm"
        ),
    }


def wide_norm_series(results: Results) -> dict[str, Cells]:
    return {
        f"{name}, {words}": results.times(setting, [library], operation="wide-norm")
        for setting, words in SETTINGS.items()
        for library, name in [("ours", US), ("flashinfer", "FlashInfer")]
    }


def exchange_series(results: Results) -> dict[str, Cells]:
    return {
        name: results.times("chained", [library], [algorithm], exchange)
        for exchange in EXCHANGES
        for name, library, algorithm in [
            (f"**{exchange}**", "ours", "auto"),
            (f"**{exchange}**, registered", "ours", "registered"),
            (f"NCCL's {exchange}", "nccl", "default"),
            (f"NCCL's {exchange}, symmetric", "nccl", "symmetric"),
        ]
    }


def markdown(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def times_table(results: Results, shown: dict[str, Cells]) -> str:
    def text(time: float | None) -> str:
        return "" if time is None else f"{time:.{2 if time < 10 else 1 if time < 100 else 0}f}"

    sizes = sorted({size for cells in shown.values() for _, size in cells})
    rows = [
        [str(ranks), name, *(text(cells.get((ranks, size))) for size in sizes)]
        for ranks in RANKS
        for name, cells in shown.items()
        if any((ranks, size) in cells for size in sizes)
    ]
    return markdown(["Ranks", f"Microseconds on one {results.card}", *map(size_name, sizes)], rows)


def ratios_table(compared: dict[str, Cells]) -> str:
    def row(name: str, cells: Cells) -> list[str]:
        ranks, size = worst = max(cells, key=lambda cell: cells[cell])
        above = f"{sum(ratio > 1 for ratio in cells.values())} of {len(cells)}"
        worst_text = f"{cells[worst]:.2f} ({ranks} ranks, {size_name(size)})"
        return [name, f"{geometric_mean(cells.values()):.2f}", worst_text, above]

    rows = [row(name, cells) for name, cells in compared.items() if cells]
    return markdown(RATIOS, rows)


def left_out_table(results: Results) -> str:
    sizes: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for row in results.left_out:
        job = row.get("suite") or Job(*(row[field] for field in Job._fields))
        key = f"`{job}`", str(row["ranks"]), row.get("failed", "wrong")
        sizes[key] += [size_name(row["bytes"])] if "bytes" in row else []
    rows = [[job, ranks, ", ".join(names), why] for (job, ranks, why), names in sizes.items()]
    return markdown(["Left out", "Ranks", "Sizes", "Why"], rows) or "No run was left out."


def layer_tables(results: Results) -> dict[str, str]:
    grids = {"": (["", "-skinny"], FEW_TOKENS), " of prompts": ([""], MANY_TOKENS)}
    return {
        f"{layer}{words}": markdown(
            ["Ranks", size, *(f"{it} token{'s' * (it > 1)}" for it in tokens)],
            layers.times_rows(results, layer, kinds, tokens),
        )
        for words, (kinds, tokens) in grids.items()
        for layer, size in (("sum", "Depth"), ("mlp", "Inner size"))
    } | {"layer ratios": markdown(RATIOS, layers.ratios_rows(results))}


def tables(results: Results) -> dict[str, str]:
    """By the names of their places in docs/performance.md."""
    times = {
        **{setting: all_reduce_series(results, setting) for setting in SETTINGS},
        "plain norm": norm_series(results, "plain"),
        "chained norm": norm_series(results, "chained"),
        "wide norm": wide_norm_series(results),
        "exchanges": exchange_series(results),
        "shm": {
            US: results.ours("chained", "shm"),
            **{f"{US}, `{it}`": with_codec(results, it) for it in ("lossless", "int8")},
            "NCCL, from an earlier run": nccl_through_shm(results),
            "*The link's floor*": link_floor(results),
        },
    }
    return {
        **{name: times_table(results, series) for name, series in times.items()},
        **layer_tables(results),
        "left out": left_out_table(results),
        "further ratios": ratios_table(further_comparisons(results)),
        "ratios": ratios_table(main_comparisons(results)),
    }


def plot(results: Results, path: Path) -> None:
    from matplotlib import pyplot  # Late, since a GPU host that only measures may lack it.

    inner = LAYERS["mlp"][1][0]
    series = {
        "trt-allreduce": layers.best(results, "mlp", "", True, FEW_TOKENS),
        "the best other products and fused norm": layers.best(
            results, "mlp", "-skinny", False, FEW_TOKENS
        ),
        "cuBLAS and the best fused norm": layers.best(results, "mlp", "", False, FEW_TOKENS),
    }
    figure, axes = pyplot.subplots(
        1, len(RANKS), figsize=(10, 3.6), sharey=True, layout="constrained"
    )
    for axis, ranks in zip(axes, RANKS, strict=True):
        for place, (name, grid) in enumerate(series.items()):
            times = [grid.get((ranks, inner, it), 0) for it in FEW_TOKENS]
            bars = axis.bar(
                [it + (place - 1) * 0.3 for it in range(len(times))], times, 0.3, label=name
            )
            axis.bar_label(bars, fmt="%.0f", fontsize=8)
        axis.set_xticks(range(len(FEW_TOKENS)), list(map(str, FEW_TOKENS)))
        axis.set(title=f"{ranks} ranks", xlabel="tokens")
    axes[0].set(ylabel="microseconds")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(
        f"A gated MLP with its sum and its norm, of hidden size 4096 and inner size {inner}. "
        f"Lower is faster.\nAll ranks share one {results.card}, so no link is timed."
    )
    figure.savefig(path, dpi=110)


def headline(results: Results) -> str:
    """The README's sentences on speed, worded to stay true whatever the figures are."""

    def mean(ratios: Iterable[float]) -> str:
        return f"{geometric_mean(ratios):.2f}"

    mlp, skinny = (layers.ratios(results, "mlp", it, FEW_TOKENS) for it in ("", "-skinny"))
    inner = LAYERS["mlp"][1][0]
    smallest = mean(
        ratio for (_, size, tokens), ratio in mlp.items() if size == inner and tokens <= 8
    )
    alone, after = (mean(over_best_peer(results, it).values()) for it in ("plain", "product"))
    text = (
        f"Up to 32 tokens, a tensor-parallel MLP takes **{mean(mlp.values())}** of the time that "
        "cuBLAS and the best fused all-reduce need. At the size that one GPU in eight sees, and up "
        f"to 8 tokens, that is {smallest}. Against the best products of SGLang and FlashInfer it "
        f"takes {mean(skinny.values())}. Behind a plain kernel, the all-reduce alone takes {alone} "
        "of the time of the best of SGLang's, TensorRT-LLM's, vLLM's, FlashInfer's and NCCL's, and "
        f"up to 512 KiB behind cuBLAS it takes {after}. Those are geometric "
        f"means from `make bench`, on 2, 4 and 8 ranks that **all shared one {results.card}**, so "
        "they time no link."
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


def show(results: Results) -> None:
    for name, table in tables(results).items():
        if table:
            print(f"{name}:\n{table}\n")


def write_pages(results: Results, root: Path) -> None:
    if any(row.get("smoke") for row in results.rows):
        raise SystemExit("a smoke run's times are too rough to publish")
    if wrong := [row for row in results.left_out if is_ours(row) and "failed" not in row]:
        raise SystemExit(f"our own calls were wrong: {wrong}")
    compared = main_comparisons(results) | further_comparisons(results)
    missing = [name for name, it in (compared | layers.comparisons(results)).items() if not it]
    if missing:
        raise SystemExit(f"nothing was measured for: {'; '.join(missing)}")
    pages = {
        root / "docs/performance.md": tables(results),
        root / "README.md": {"speed": headline(results)},
    }
    # Both texts are made before either is written, so that a failure cannot leave them at odds.
    texts = {page: with_parts(page, parts) for page, parts in pages.items()}
    for page, text in texts.items():
        page.write_text(text)


def run(results: Results, root: Path) -> None:
    show(results)
    write_pages(results, root)
    plot(results, root / "docs/performance.png")
