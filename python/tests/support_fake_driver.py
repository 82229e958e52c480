"""The fixtures of session_on_fake_driver.py and cache_on_fake_driver.py.

PYTEST_DONT_REWRITE, since the first imports this file before pytest takes it for a plugin.
"""

import contextlib
import gc
import itertools
from types import SimpleNamespace

import pytest
from support_engines import Counters

import trt_allreduce as ta
from trt_allreduce._comm.group import Group
from trt_allreduce.tensorrt._session import allocators, gpu, rank, session

GROUPS = []


@pytest.fixture
def driver():
    gc.collect()
    GROUPS.clear()
    counters = Counters()
    counters.breaks_capture = counters.failing_context = 0
    return counters


@pytest.fixture
def serve(driver, monkeypatch, tmp_path):
    """Makes a session of two engines, or of one for both ranks."""

    def serve(*engines, gpus=(0, 1), **settings):
        loaded = itertools.cycle(engines)
        runtime = SimpleNamespace(deserialize_cuda_engine=lambda _: next(loaded))
        trt.Runtime = lambda _: runtime
        return sessions.enter_context(ta.tensorrt.Session(tmp_path, gpus, **settings))

    def group(*_, **settings):
        GROUPS.append(settings)
        return Group(["host"] * 2, workspace_bytes=1 << 20, timeout=60)

    trt = SimpleNamespace(
        TensorIOMode=SimpleNamespace(INPUT="input"),
        TensorLocation=SimpleNamespace(HOST="host"),
        IGpuAllocator=object,
        IOutputAllocator=object,
    )
    for module, name, fake in [
        (allocators, "bindings", lambda: trt),
        (rank, "bindings", lambda: trt),
        (rank, "logger", lambda: None),
        (gpu, "creator_of", lambda _: None),
        (gpu, "create_context", lambda engine, comm, _, memory: engine.context(engine, comm)),
        (session, "Group", group),
    ]:
        monkeypatch.setattr(module, name, fake)
    for number in 0, 1:
        (tmp_path / f"rank{number}.plan").touch()
    with contextlib.ExitStack() as sessions:
        yield serve
