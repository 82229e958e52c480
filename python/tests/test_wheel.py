"""What the installed wheel holds."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

from support import ROOT, run

import trt_allreduce as ta

COMMAND = Path(sys.executable).with_name("trt-allreduce")


def test_it_is_typed_serves_any_python_and_has_the_header():
    wheel = importlib.metadata.distribution("trt-allreduce")
    assert wheel.version == ta.version()
    assert "Tag: py3-none-linux" in wheel.read_text("WHEEL")
    assert Path(ta.__file__).with_name("py.typed").exists()
    header = "trt_allreduce.h"
    assert Path(ta.include_path(), header).read_text() == (ROOT / "include" / header).read_text()


def test_the_command_starts_its_ranks():
    arguments = "chain --device host --ranks 2 --layers 4 -r 256,256,2 --strategy oneshot --json"
    rows = [json.loads(line) for line in run(COMMAND, *arguments.split()).splitlines()]
    assert {(row["ranks"], row["wrong"]) for row in rows} == {(2, 0)}


def test_the_command_exits_2_for_bad_usage():
    ended = subprocess.run([COMMAND, "chain", "--no-such-flag"], capture_output=True, text=True)
    assert ended.returncode == 2
    assert "--no-such-flag" in ended.stderr
