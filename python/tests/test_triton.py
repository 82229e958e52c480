"""examples/triton in the real server, on the host device."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support import ROOT, private_network, run
from support_onnx import stock_export
from support_release import each_version

import trt_allreduce as ta
from trt_allreduce.onnx import shard


@pytest.fixture(scope="module", params=each_version("examples/triton/models"))
def seen(tmp_path_factory, request):
    folder, version = tmp_path_factory.mktemp("triton"), sysconfig.get_python_version()
    packages = ROOT / f".tools/triton/lib/python{version}/site-packages"
    if not (triton := packages / "pytriton/tritonserver").exists():
        pytest.skip("needs Triton")
    shutil.copytree(request.param, folder / "models")
    shard(stock_export("bert-optimum", folder), folder / "models/sharded/1/ranks", 2)
    # The backend ignores PYTHONPATH. It takes the Python on PATH, and adds the model's folder.
    (folder / "models/sharded/1/trt_allreduce").symlink_to(Path(ta.__file__).parent)
    config = folder / "models/sharded/config.pbtxt"
    text = config.read_text().replace('string_value: ""', 'string_value: "host"')
    # With this, Triton puts requests of different lengths in one batch, which the released
    # example cannot take.
    if request.param.is_relative_to(ROOT):
        text = text.replace("dims: [-1] }", "dims: [-1], allow_ragged_batch: true }")
    config.write_text(text)
    # The wheel has a stub for each version of Python, and the backend needs one beside it.
    backend = shutil.copytree(triton / "backends/python", folder / "backends/python")
    shutil.copy(triton / f"python_backend_stubs/{version}/triton_python_backend_stub", backend)
    printed = run(
        *private_network(),
        *(sys.executable, Path(__file__).with_name("triton_clients.py"), folder),
        *("env", f"PATH={ROOT}/.tools/triton/bin:{os.environ['PATH']}"),
        *(triton / "bin/tritonserver", f"--backend-directory={folder}/backends"),
        timeout=600,
        LD_LIBRARY_PATH=f"{packages}/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
        OPENBLAS_NUM_THREADS=1,
    )
    print(printed)
    return json.loads(printed)


def test_each_of_1000_requests_gets_its_own_answer_though_a_batch_has_two_lengths(seen):
    assert seen["right"] == 1000 and seen["largest batch"] > 1


def test_a_failure_reaches_only_its_own_request(seen):
    assert "out of data bounds, idx=5000" in seen["failure"]
    assert (seen["right after it"], seen["right beside failures"]) == (1, 35)


def test_memory_stays_flat(seen):
    """One group that was not freed would hold 64 MiB of workspaces."""
    assert seen["growth"] < 16 << 20
