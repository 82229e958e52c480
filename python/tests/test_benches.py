"""The scripts of `make bench`, on made-up measurements: going on after failures, and the report."""

import itertools
import json
import re
import shutil
import sys

import pytest
from support import ROOT

sys.path.insert(0, str(ROOT / "benches"))
import jobs
import measure
import report
from results import Results

PAGES = "README.md", "docs/performance.md"
# Ours take 1 us. These are the others' times behind a plain kernel, and all else takes 10.
RIVALS = {
    ("sglang", "all-reduce"): 2,
    ("tensorrt-llm", "all-reduce"): 4,
    ("tensorrt-llm", "norm"): 5,
    ("nccl", "all-gather"): 2,
    ("nccl", "reduce-scatter"): 4,
}
SLOWER = {"plain": 1, "product": 2, "chained": 5}


def made_up_time(job, ranks, size):
    if job.library == "ours":
        return 1
    # In one case, FlashInfer is twice as fast as we are.
    if (job.setting, job.algorithm, ranks, size) == ("plain", "unstaged", 2, 32 << 20):
        return 0.5
    time = RIVALS.get((job.library, job.operation), 10) * SLOWER[job.setting]
    # At one of its grids, NCCL's symmetric kernel is ten times as fast as at the others.
    return time / 10 if (job.algorithm, job.mode) == ("symmetric", 16) else time


def made_up_rows():
    """A row for all that `make bench` measures."""
    common = {"card": "Made-up GPU", "wrong": 0}
    for ranks in jobs.RANKS:
        for job in jobs.of_suites(jobs.SUITES, ranks):
            for size in jobs.PRODUCT_SIZES if job.setting == "product" else jobs.SIZES:
                yield (common | job._asdict()) | {
                    "ranks": ranks,
                    "bytes": job.bytes_for(size),
                    "time_us": made_up_time(job, ranks, size),
                    "producer_us": 0 if job.setting == "chained" else 3,
                }
        for job in jobs.of_layers(ranks, with_peers=True):
            # Ours take 10 us, the best on cuBLAS 20, and the best on a peer's products 12.5.
            other = (20 if job.library in ("sglang", "ours") else 30) / 1.6 ** ("skinny" in job[0])
            for tokens in (*jobs.FEW_TOKENS, *jobs.MANY_TOKENS):
                time = 10 if job.algorithm == "products" else other
                cell = {"ranks": ranks, "bytes": tokens * jobs.TOKEN_BYTES, "time_us": time}
                yield common | job._asdict() | cell
        for data, compressions in jobs.CODECS.items():
            for name, size in itertools.product(compressions, jobs.SIZES[4:]):
                cell = {"suite": f"{name} on {data}", "ranks": ranks, "bytes": size}
                time = {"lossless": 3, "int8": 2}.get(name, 4)
                yield common | cell | {"in_place": False, "dtype": "bfloat16", "median_us": time}
    for ranks in (*jobs.RANKS, 3, 6):
        for size in (*jobs.SIZES, 128 << 20, 1 << 30):
            suite = "types" if size in jobs.SIZES else "large"
            cell = {"suite": suite, "ranks": ranks, "bytes": size, "in_place": False}
            for dtype in "float16", "bfloat16", "float32":
                yield common | cell | {"dtype": dtype, "median_us": 1}


def results_of(folder, rows):
    path = folder / "bench.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Results([path])


def pages_from(folder, rows):
    (folder / "docs").mkdir(exist_ok=True)
    for page in PAGES:
        shutil.copy(ROOT / page, folder / page)
    report.write_pages(results_of(folder, rows), folder)
    return [(folder / page).read_text() for page in PAGES]


def test_the_report_rewrites_the_figures_and_nothing_else(tmp_path):
    readme, performance = pages_from(tmp_path, made_up_rows())
    for figure in [
        "MLP takes **0.50** of the time",
        "FlashInfer it takes 0.80",
        "alone takes 0.53 of the time",
        "one Made-up GPU",
    ]:
        assert figure in " ".join(readme.split())
    for line in [
        "other library, behind a plain kernel | 0.53 | 2.00 (2 ranks, 32M) | 1 of 21 |",
        "other library, behind cuBLAS | 0.25 | 0.25 (2 ranks, 8K) | 0 of 12 |",
        "other library, chained | 0.10 |",
        "`auto` over TensorRT-LLM, behind a plain kernel | 0.25 |",
        "best registered, from 2M, behind a plain kernel | 1.00 |",
        "Fused norm over TensorRT-LLM's, behind a plain kernel | 0.20 |",
        "All-gather over NCCL's best, chained | 1.00 |",
        "All-to-all over NCCL's best, chained | 0.20 |",
        "| 4 | *The producer alone* | 3.00 | 3.00 | 3.00 | 3.00 |\n",
        "| MLP over the best product and collective, to 32 tokens | 0.80 |",
        "| 8 | 14336 | **10.0** / 20.0 / 12.5 |",
        "| 2 | **trt-allreduce**, `int8` |  |  |  |  | 2.00 | 2.00 | 2.00 |",
        "`lossless` over `off`, on random bits† | 0.75 |",
        "No run was left out.",
    ]:
        assert line in performance
    generated = re.compile(r"<!-- [a-z ]+ -->\n.*?<!-- end -->", re.DOTALL)
    for page, text in zip(PAGES, [readme, performance], strict=True):
        assert generated.sub("", text) == generated.sub("", (ROOT / page).read_text())

    (tmp_path / "README.md").write_text("no markers")
    with pytest.raises(SystemExit, match="<!-- speed -->"):
        report.write_pages(results_of(tmp_path, made_up_rows()), tmp_path)


def test_a_wrong_peer_is_listed_and_does_not_count(tmp_path):
    rows = [row | {"wrong": int(row.get("time_us") == 0.5)} for row in made_up_rows()]
    readme, performance = pages_from(tmp_path, rows)
    assert "alone takes 0.50 of the time" in " ".join(readme.split())
    assert "| `plain:flashinfer:all-reduce:unstaged:1` | 2 | 32M | wrong |" in performance


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda row: row | {"wrong": int(row.get("algorithm") == "ring")}, "our own calls"),
        (lambda row: row | {"smoke": True}, "smoke"),
        (
            lambda row: row | {"suite": "types"} if row.get("suite") == "large" else row,
            "nothing was measured for: Time per byte",
        ),
    ],
)
def test_unfit_measurements_are_not_published(tmp_path, change, complaint):
    with pytest.raises(SystemExit, match=complaint):
        pages_from(tmp_path, map(change, made_up_rows()))


def test_a_part_can_be_shown(tmp_path, capsys):
    report.show(results_of(tmp_path, (row for row in made_up_rows() if row["ranks"] == 3)))
    report.show(results_of(tmp_path, (r for r in made_up_rows() if r.get("setting") == "product")))
    assert re.findall(r"(?m)^\| `auto` over.*?\|", capsys.readouterr().out) == [
        "| `auto` over the best other library, behind cuBLAS |"
    ]


def test_every_library_has_the_same_producer_taken_off(tmp_path):
    ours, *_ = (
        row for row in made_up_rows() if row.get("algorithm") == "auto" and row.get("producer_us")
    )
    same_pair = ours | {"library": "sglang", "time_us": 0.5, "producer_us": 3.5}
    results = results_of(tmp_path, [ours, same_pair])
    assert results.ours("plain") == results.times("plain", ["sglang"]) == {(2, 8192): 0.75}


# Speaks as the harness does. One library stalls at a size, and another always fails.
HARNESS = """
import json, sys
skip, _, sizes, *jobs = sys.argv[1:]
cells = [(job, size) for job in jobs for size in sizes.split(",")]
for job, size in cells[int(skip.removeprefix("--skip=")):]:
    print("#", job, size)
    if "stalls" in job and size == "2": sys.exit(3)
    if "fails" in job: sys.exit(2)
    print(json.dumps({"library": job.split(":")[1], "bytes": int(size)}))
print("# done")
"""


def test_a_failure_loses_only_its_own_cell(tmp_path):
    (tmp_path / "side_by_side").write_text(f"#!{sys.executable}{HARNESS}")
    (tmp_path / "side_by_side").chmod(0o755)
    names = [("stalls", 0), ("fails", 0), ("fails", 1), ("fails", 2), ("works", 0)]
    todo = [jobs.Job("plain", name, "all-reduce", "oneshot", mode) for name, mode in names]
    for sizes in [1, 2], [2, 1]:
        rows = measure.harness(tmp_path, 2, todo, sizes, smoke=False)
        assert [(row["library"], row["bytes"], row.get("failed")) for row in rows] == [
            *(("stalls", size, "stalled" if size == 2 else None) for size in sizes),
            *zip(["fails"] * 6, sizes * 3, ["failed"] * 3 + ["not run"] * 3, strict=True),
            *(("works", size, None) for size in sizes),
        ]
