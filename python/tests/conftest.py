"""Fixtures for the GPU tests, and the accounting of skipped tests that the Rust tests share."""

import ctypes
import functools
import gc
import importlib.util
import os
import signal
import subprocess

import pytest
from support import need_program

# The user's own settings must not reach the tests.
os.environ["TRTAR_TUNING"] = ""
for variable in (
    "TRTAR_TIMEOUT",
    "TRTAR_WORKSPACE_MIB",
    "TRTAR_ALLOW_INEXACT",
    "TRTAR_COMPRESSION",
    "TRTAR_MAX_BLOCKS",
    "TRTAR_TRANSPORT",
    "TRTAR_GPUS",
    "TRTAR_GROUP_SIZE",
):
    os.environ.pop(variable, None)

# The graphs of models are many small objects, and frequent collections cost their tests 7%.
gc.set_threshold(50_000, 20, 20)

# A shell's background jobs ignore Ctrl-C, and so would the programs that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests on a GPU watch its memory and fill its multiprocessors, so they run one at a time."""
    return 0 if has_gpu() else 2


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip("needs a GPU"))


@pytest.fixture(scope="session")
def with_builder():
    if not all(map(importlib.util.find_spec, ["tensorrt", "cuda"])):
        pytest.skip("needs the packages tensorrt and cuda-bindings")


@pytest.fixture(scope="module")
def mps(tmp_path_factory):
    """Variables for a private MPS daemon. Without MPS, ranks on one GPU are time-sliced."""
    need_program("nvidia-cuda-mps-control")
    folder = str(tmp_path_factory.mktemp("mps"))
    variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
    control = dict(env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["nvidia-cuda-mps-control", "-d"], **control)
    yield variables
    subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", **control)


def account_for_skip(report):
    """`TRTAR_REQUIRE` lists the needs whose absence is a failure."""
    if not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if "gpu" in report.keywords or "GPU" in reason:
        need = "gpu"
    else:
        need = "checkpoint" if "checkpoint" in report.keywords else "tools"
    if need in os.environ.get("TRTAR_REQUIRE", ""):
        report.outcome, report.longrepr = "failed", f"cannot run: {reason}"
    elif log := os.environ.get("TRTAR_SKIP_LOG"):
        with open(log, "a") as skipped:
            print(f"SKIPPED {report.nodeid}: {reason}", file=skipped)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return account_for_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    report.keywords = collector.keywords
    return account_for_skip(report)
