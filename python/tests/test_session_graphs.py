"""Runs session_on_fake_driver.py in a process of its own, since a process has one CUDA driver."""

import sys
from pathlib import Path

from support import fake_driver, run


def test_a_session_on_a_fake_driver(tmp_path):
    tests = Path(__file__).with_name("session_on_fake_driver.py")
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests
    printed = run(*command, LD_LIBRARY_PATH=fake_driver(tmp_path), timeout=600)
    assert " passed" in printed and "skipped" not in printed
