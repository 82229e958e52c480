"""A `Session` amid signals, threads and forks, and on a machine whose driver is broken."""

import ctypes.util
import sys
from pathlib import Path

import onnx
import pytest
from support import fake_driver, run, run_python

SUM = """<ir_version: 8, opset_import: ["": 17, "trt_allreduce": 1]>
sum (float[n] x) => (float[n] y) { y = trt_allreduce.AllReduce(x) }"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for rank in 0, 1:
        onnx.save(onnx.parser.parse_model(SUM), folder / f"rank{rank}.onnx")
    return folder


@pytest.mark.parametrize("how", ["threads", "handler", "interrupt"])
def test_any_two_methods_may_run_at_once(folder, how):
    program = Path(__file__).with_name("method_pairs.py")
    assert run(sys.executable, program, "session", how, folder) == "16 pairs\n"


# The ranks' first call stays in the library until `resume` is set.
PAUSED = """
import faulthandler, os, signal, sys, threading, trt_allreduce as ta
from trt_allreduce._native.library import library
faulthandler.dump_traceback_later(30, exit=True)
session = ta.tensorrt.Session(sys.argv[1], "host", workspace_bytes=1 << 20)
entered, resume, enqueue = threading.Event(), threading.Event(), library().trtar_all_reduce
library().trtar_all_reduce = lambda *it: (entered.set(), resume.wait(), enqueue(*it))[-1]
def run():
    try:
        print(session.run({"x": [1]})["y"], flush=True)
    except ta.InvalidArgumentError as error:
        print(str(error).partition(",")[0], flush=True)
"""


def test_a_signal_handler_closes_the_session_once_its_call_has_ended(folder):
    program = f"""{PAUSED}
signal.signal(signal.SIGTERM, lambda *_: (session.close(), resume.set()))
threading.Thread(target=lambda: (entered.wait(), os.kill(os.getpid(), signal.SIGTERM))).start()
run()
print(session._group)
run()
"""
    assert run_python(program, folder) == ["[2.]", "None", "the session is closed"]


def test_a_thread_runs_the_session_after_the_main_thread_has_ended(folder):
    program = f"""{PAUSED}
resume.set()
threading.Thread(target=lambda: (threading.main_thread().join(), run())).start()
"""
    assert run_python(program, folder) == ["[2.]"]


def test_the_ranks_threads_end_with_their_group(folder):
    program = f"""{PAUSED}
import _thread, time
assert _thread._count() >= 2
session.close()
while _thread._count():
    time.sleep(0.01)
"""
    run_python(program, folder)


def test_a_child_that_is_forked_during_a_call_is_refused_and_leaves_it_alone(folder):
    program = f"""{PAUSED}
threading.Thread(target=run).start()
entered.wait()
if os.fork() == 0:
    signal.alarm(20)
    with session:
        run()
        session.abort()
    os._exit(0)
print(os.wait()[1], flush=True)
resume.set()
"""
    assert run_python(program, folder) == ["this session was made before a fork", "0", "[2.]"]


def test_a_call_ends_in_the_child_of_a_signal_handler_that_forks(folder):
    program = f"""{PAUSED}
def fork(*_):
    if os.fork():
        print(os.wait()[1], flush=True)
        resume.set()
    else:
        signal.alarm(20)
signal.signal(signal.SIGUSR1, fork)
threading.Thread(target=lambda: (entered.wait(), os.kill(os.getpid(), signal.SIGUSR1))).start()
run()
os._exit(0)
"""
    assert run_python(program, folder) == ["this call began before a fork", "0", "[2.]"]


DEFAULT_DEVICES = """
import pathlib, sys, trt_allreduce as ta
from trt_allreduce._native import driver
driver._PCI_DEVICES, driver._KERNEL_MODULE = (pathlib.Path(sys.argv[2], it) for it in ("pci", "nv"))
try:
    print(*ta.tensorrt.Session(sys.argv[1], workspace_bytes=1 << 20).devices)
except ta.UnavailableError as error:
    print(error)
print(*ta.tensorrt.Session(sys.argv[1], "host", workspace_bytes=1 << 20).devices)
"""
NO_DEVICE, WRONG_MODULE = 100, 803
BRIDGE, CONTROLLER_3D = "0x060400", "0x030200"


@pytest.mark.parametrize(
    ("status", "pci_class", "has_module", "cause"),
    [
        ("absent", CONTROLLER_3D, False, None),
        ("truncated", BRIDGE, False, "file too short"),
        (WRONG_MODULE, BRIDGE, True, "cuInit failed: a flaw"),
        (NO_DEVICE, BRIDGE, False, None),
        (NO_DEVICE, CONTROLLER_3D, False, "kernel module is not loaded"),
        # With the module, it is CUDA_VISIBLE_DEVICES or a container that hides the GPU.
        (NO_DEVICE, CONTROLLER_3D, True, None),
    ],
)
def test_the_default_is_the_host_only_without_a_driver_or_a_gpu(
    folder, tmp_path, status, pci_class, has_module, cause
):
    (tmp_path / "pci/0").mkdir(parents=True)
    (tmp_path / "pci/0/vendor").write_text("0x10de\n")
    (tmp_path / "pci/0/class").write_text(f"{pci_class}\n")
    if has_module:
        (tmp_path / "nv").mkdir()
    if status == "truncated":
        (tmp_path / "libcuda.so.1").touch()
    elif status != "absent":
        fake_driver(tmp_path)
    elif ctypes.util.find_library("cuda"):
        pytest.skip("needs a machine with no CUDA driver")
    default, named = run_python(
        DEFAULT_DEVICES, folder, tmp_path, LD_LIBRARY_PATH=tmp_path, FAKE_INIT=status
    )
    assert named == "host host"
    assert cause in default and 'pass devices="host"' in default if cause else default == named
