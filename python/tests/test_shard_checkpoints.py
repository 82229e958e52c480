"""`shard` and `verify` on real weights. docs/status.md says how to fill `TRTAR_EXPORTS`."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support import run_python

from trt_allreduce.onnx import shard, verify


@pytest.mark.checkpoint
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["minilm", "gpt2", "smollm2"])
def test_a_real_model_is_split_evenly_and_matches_the_whole(tmp_path, name, ranks):
    model = Path(os.environ.get("TRTAR_EXPORTS", ""), f"{name}.onnx")
    if not model.exists():
        pytest.skip(f"needs {name}.onnx in TRTAR_EXPORTS")
    report = shard(model, tmp_path, ranks)
    verdict = verify(model, tmp_path, tolerance=1e-4)
    print(max(it.error for it in verdict.errors), report.block_shares)
    assert verdict.passed and not report.left_whole
    assert max(report.block_shares) <= 1.1 / ranks


@pytest.mark.checkpoint
def test_flux_1_is_split_in_little_memory(tmp_path):
    """The ranks take 24 GB of disk."""
    if not (model := Path(os.environ.get("TRTAR_EXPORTS", ""), "flux_1.onnx")).exists():
        pytest.skip("needs what exports/families/flux_1.py writes, in TRTAR_EXPORTS")
    program = """
        import re, sys
        from trt_allreduce.onnx.command import main
        main(["shard", sys.argv[1], "--ranks=4", "-o", sys.argv[2]])
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    *report, peak_kib = run_python(program, model, tmp_path / "ranks", timeout=3600)
    shutil.rmtree(tmp_path / "ranks")
    print(*report, f"{peak_kib} KiB", sep="\n")
    shares = [float(it) for it in re.findall(r"([\d.]+)% of the weights", "\n".join(report))]
    assert len(shares) == 4 and max(shares) <= 30 and int(peak_kib) * 1024 < 2e9
