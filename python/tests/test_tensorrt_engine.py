"""Every plugin in a real engine, through TensorRT's Python API and our helpers."""

import sys
from pathlib import Path

import pytest
from support import mpirun


@pytest.mark.gpu
def test_every_plugin_runs_and_bad_layers_are_refused_with_their_shapes(with_builder):
    program = sys.executable, Path(__file__).with_name("helpers_rank.py")
    printed = mpirun(3, *program, with_errors=True)
    assert printed.count("is right") == 3
    assert "the weight is float32 [7], but must be one row of the input" in printed
    assert "but got float32, float32, float16" in printed
    assert "24] does not divide among 5 ranks" in printed
