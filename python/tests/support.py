"""What several test files share."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trt_allreduce as ta

ROOT = Path(__file__).parents[2]

# What lets a plain `mpirun` run as root, on few cores, and with no interface but loopback.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def on_host(world_size, body, timeout=20):
    """Every rank's `body(comm)`, with a thread for each."""
    uid = ta.unique_id()

    def rank_main(rank):
        with ta.Communicator(world_size, uid, rank, "host", timeout) as comm:
            return body(comm)

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(rank_main, range(world_size)))


def host_group(world_size, timeout=20, each=None, uid=None):
    """Every rank's communicator, for a test that drives and closes them itself.

    `each` lists every rank's own settings.
    """
    uid = uid or ta.unique_id()

    def join(rank):
        settings = each[rank] if each else {}
        return ta.Communicator(world_size, uid, rank, "host", timeout, **settings)

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(join, range(world_size)))


def sum_of_ones(*comms, **options):
    """What each of these ranks gets from one all-reduce of ones."""

    def reduce(comm):
        return float(comm.all_reduce(np.ones(1, np.float32), **options)[0])

    with ThreadPoolExecutor(len(comms)) as pool:
        return list(pool.map(reduce, comms))


def terms(rank, shape, dtype):
    return np.random.default_rng(rank).standard_normal(shape, np.float32).astype(dtype)


def exact_sum(world_size, shape, dtype):
    """The float32 sum of all ranks' terms in rank order, rounded once."""
    first, *rest = (terms(rank, shape, dtype).astype(np.float32) for rank in range(world_size))
    return sum(rest, first).astype(dtype)


def swap_plan():
    """An MSCCL++ execution plan, as JSON: an all-to-all in place on two ranks, by LL packets."""

    def gpu(rank):
        other, kept = (
            {"type": kind, "index": i, "size": 1} for kind, i in [("i", 1 - rank), ("s", 0)]
        )
        steps = [
            {
                "name": "ppkt",
                "src_buff": [other],
                "dst_buff": [{"buffer_id": 0, "index": 0, "size": 1}],
            },
            {"name": "upkt", "src_buff": [kept], "dst_buff": [other]},
        ]
        remote = {"access_channel_type": "memory", "remote_buffer_ids": [0]}
        return {
            "id": rank,
            "input_chunks": 2,
            "output_chunks": 2,
            "scratch_chunks": 1,
            "remote_buffers": [{"rank": 1 - rank, "type": "s"}],
            "threadblocks": [{"id": 0, "ops": steps, "remote_buffer_refs": [remote]}],
        }

    return json.dumps({"collective": "alltoall", "inplace": True, "gpus": [gpu(0), gpu(1)]})


def run(*command, timeout=120, with_errors=False, **variables):
    """What a program printed, if it succeeded."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    ended = subprocess.run(
        list(map(str, command)), env=environment, timeout=timeout, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr * with_errors


def run_python(program, *arguments, **how):
    """The lines that a program printed, if it succeeded. It may import this module."""
    path = os.pathsep.join([str(Path(__file__).parent), *how.pop("path", ()), *sys.path])
    command = sys.executable, "-c", textwrap.dedent(program), *arguments
    return run(*command, PYTHONPATH=path, **how).splitlines()


def fake_driver(folder):
    """Builds fake_driver.c into the folder, for a program's `LD_LIBRARY_PATH`."""
    need_program("cc")
    source, library = Path(__file__).with_name("fake_driver.c"), folder / "libcuda.so.1"
    run("cc", "-shared", "-fPIC", "-pthread", source, "-o", library)
    (folder / "libcuda.so").symlink_to(library)
    return folder


def lean_tensorrt(major):
    """The folders that hold pip's lean runtime and its bindings, for a program's `sys.path`."""
    folders = [ROOT / f".tools/tensorrt-{major}{part}" for part in ("", "-bindings")]
    if not all(folder.exists() for folder in folders):
        pytest.skip(f"needs the lean runtime {major} and its bindings")
    return list(map(str, folders))


def python_with_torch(folder):
    """A Python that has PyTorch, and the variables with which it imports our package."""
    python = ROOT / ".tools/torch/bin/python"
    if not python.exists():
        need_module("torch")
        return sys.executable, {}
    (folder / "site").mkdir()
    (folder / "site/trt_allreduce").symlink_to(Path(ta.__file__).parent)
    return python, {"PYTHONPATH": folder / "site"}


@functools.cache
def private_network():
    """The start of a command line whose rest sees no network but loopback."""
    return [str(Path(__file__).parents[2] / "tests/loopback-only")]


def mpirun(ranks, *command, **how):
    need_program("mpirun")
    flags = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca pml ob1"
    return run(*private_network(), "mpirun", *flags.split(), "-n", ranks, *command, **how)


def need_program(name):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")


def need_module(name):
    """Unlike `importorskip`, this does not import the module, which could start MPI or CUDA."""
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
