"""Runs the tests on the fake driver in a process of their own, since a process has one driver."""

import sys
from pathlib import Path

import pytest
from support import fake_driver, run


@pytest.mark.parametrize("subject", ["session", "cache"])
def test_a_session_on_a_fake_driver(tmp_path, subject):
    tests = Path(__file__).with_name(f"{subject}_on_fake_driver.py")
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests
    printed = run(*command, LD_LIBRARY_PATH=fake_driver(tmp_path), timeout=600)
    assert " passed" in printed and "skipped" not in printed
