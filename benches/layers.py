"""The layers' times: our products, beside other libraries' with the best collective behind them."""

from statistics import geometric_mean

from jobs import FEW_TOKENS, LAYERS, MANY_TOKENS, RANKS, TOKEN_BYTES
from results import Results

# A time, or a ratio of times, by the ranks, the depth or inner size, and the tokens.
Grid = dict[tuple[int, int, int], float]

NAMES = {"sum": "Product and sum", "mlp": "MLP"}


def best(results: Results, layer: str, kind: str, fused: bool, tokens: tuple[int, ...]) -> Grid:
    """`kind` is what follows the size in the setting's name."""
    grid: Grid = {}
    for size in LAYERS[layer][1]:
        setting = f"{layer}-{size}{kind}"
        cells = results.best(
            lambda row, setting=setting: (  # type: ignore[misc]
                row.get("setting") == setting and (row["algorithm"] == "products") == fused
            ),
            "time_us",
        )
        grid |= {(ranks, size, it // TOKEN_BYTES): time for (ranks, it), time in cells.items()}
    return {cell: time for cell, time in sorted(grid.items()) if cell[2] in tokens}


def ratios(results: Results, layer: str, kind: str, tokens: tuple[int, ...]) -> Grid:
    ours, theirs = (best(results, layer, kind, fused, tokens) for fused in (True, False))
    return {cell: time / theirs[cell] for cell, time in ours.items() if theirs.get(cell, 0) > 0}


def comparisons(results: Results) -> dict[str, Grid]:
    against = {
        "over cuBLAS and the best collective, to 32 tokens": ("", FEW_TOKENS),
        "over the best product and collective, to 32 tokens": ("-skinny", FEW_TOKENS),
        "over cuBLAS and our collective, from 64 tokens": ("", MANY_TOKENS),
    }
    return {
        f"{name} {words}": ratios(results, layer, *how)
        for words, how in against.items()
        for layer, name in NAMES.items()
    }


def ratios_rows(results: Results) -> list[list[str]]:
    def row(name: str, grid: Grid) -> list[str]:
        ranks, size, tokens = worst = max(grid, key=lambda cell: grid[cell])
        worst_text = (
            f"{grid[worst]:.2f} ({ranks} ranks, {size}, {tokens} token{'s' * (tokens > 1)})"
        )
        above = f"{sum(ratio > 1 for ratio in grid.values())} of {len(grid)}"
        return [name, f"{geometric_mean(grid.values()):.2f}", worst_text, above]

    return [row(name, grid) for name, grid in comparisons(results).items() if grid]


def times_rows(
    results: Results, layer: str, kinds: list[str], tokens: tuple[int, ...]
) -> list[list[str]]:
    """A cell has our time, and then the best other for each kind."""
    grids = [best(results, layer, "", True, tokens)]
    grids += [best(results, layer, kind, False, tokens) for kind in kinds]

    def text(cell: tuple[int, int, int]) -> str:
        ours, *theirs = (
            f"{it[cell]:.{int(it[cell] < 100)}f}" if cell in it else "" for it in grids
        )
        return " / ".join([f"**{ours}**", *theirs]) if ours else ""

    rows = [
        [str(ranks), str(size), *(text((ranks, size, it)) for it in tokens)]
        for ranks in RANKS
        for size in LAYERS[layer][1]
    ]
    return [row for row in rows if any(row[2:])]
