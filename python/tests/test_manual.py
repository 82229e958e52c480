"""The README and the pages under docs/: their links, their quoted code and their figures."""

import json
import re
import shutil
import textwrap

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_repository_lead_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert list(filter(is_broken, links)) == []


def test_the_readme_quotes_the_engine_example():
    (quoted,) = re.findall(r"(?ms)^```cpp\n(.*?)^```$", (ROOT / "README.md").read_text())
    assert textwrap.indent(quoted, "  ") in (ROOT / "examples/engine/run_engine.cpp").read_text()


def made_up_results(measure):
    """A row for all that `make bench` measures. Ours take 1 us, and every rival a round figure."""
    rivals = {"sglang": 2, "tensorrt-llm": 4, "vllm": 8, "tensorrt-llm+norm": 5}
    nccl = dict(zip([*measure.EXCHANGES, "nccl"], [2, 5, 10, 20], strict=True))
    for ranks in (*measure.RANKS, 3, 6):
        for size in (*measure.SIZES, 128 << 20, 1 << 30):
            cell = {"card": "Made-up GPU", "ranks": ranks, "bytes": size, "wrong": 0}
            ours = cell | {"strategy": "auto", "dtype": "float16", "in_place": False, "time_us": 1}
            if size not in measure.SIZES:
                yield ours | {"suite": "large"}
                continue
            for dtype in "float16", "bfloat16", "float32":
                yield ours | {"suite": "types", "dtype": dtype}
            if ranks not in measure.RANKS:
                continue
            for suite, time in nccl.items():
                yield ours | {"suite": suite, "strategy": "ring" if suite == "nccl" else "auto"}
                yield ours | {"suite": suite, "strategy": "nccl", "time_us": time}
            for name in (*measure.CONTENDERS, *measure.NORM_CONTENDERS):
                library, algorithm, _ = name.split(":")
                # In one case, SGLang is twice as fast as we are.
                wins = (library, ranks, size) == ("sglang", 2, 32 << 20)
                time = 0.5 if wins else rivals.get(library, 1)
                yield cell | {"library": library, "algorithm": algorithm, "time_us": time}


def test_the_report_rewrites_the_figures_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    import measure
    import report

    (tmp_path / "docs").mkdir()
    pages = "README.md", "docs/performance.md"
    for page in pages:
        shutil.copy(ROOT / page, tmp_path / page)
    path = tmp_path / "bench.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in made_up_results(measure)))
    report.write_pages(report.Results(path), tmp_path)

    readme, performance = ((tmp_path / page).read_text() for page in pages)
    for figure in [
        "takes 0.25 of the time of TensorRT-LLM's kernels, and 0.53 of",
        "fastest in 20 of 21 cases",
        "up to 2.00 times",
        "norm takes 0.20 of",
        "0.10 to 0.50 of NCCL's",
        "one Made-up GPU",
    ]:
        assert figure in " ".join(readme.split())
    assert "over the best other library | 0.53 | 2.00 (2 ranks, 32M) | 1 of 21 |" in performance
    generated = re.compile(r"<!-- [a-z ]+ -->\n.*?<!-- end -->", re.DOTALL)
    for page, text in zip(pages, [readme, performance], strict=True):
        assert generated.sub("", text) == generated.sub("", (ROOT / page).read_text())

    (tmp_path / "README.md").write_text("no markers")
    with pytest.raises(SystemExit, match="<!-- speed -->"):
        report.write_pages(report.Results(path), tmp_path)
