"""A rewritten model in real TensorRT: parsed, built, serialised, loaded and run on two ranks."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from trt_allreduce.onnx import rewrite

RANKS, LAYERS, TOKENS, HIDDEN = 2, 3, 16, 64
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --bind-to none"
    " --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
).split()


def skip(need, why):
    assert need not in os.environ.get("TRTAR_REQUIRE", ""), why
    pytest.skip(why)


def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def run(*command):
    # SIGTERM, unlike the SIGKILL of subprocess's timeout, lets ranks drain their GPU.
    limited = ["timeout", "120", *map(str, command)]
    ended = subprocess.run(limited, capture_output=True, text=True, errors="replace", check=False)
    assert ended.returncode == 0, f"{command[0]}: {ended.stdout}{ended.stderr}"


@pytest.fixture
def engine_program(tmp_path):
    """The start of a command line of onnx_engine.cpp."""
    if not has_gpu():
        skip("gpu", "needs a GPU")
    headers, library = map(os.environ.get, ["TENSORRT_INCLUDE_DIR", "TRTAR_PLUGIN_LIBRARY"])
    if not (headers and library):
        skip("tensorrt", "needs TensorRT: set TENSORRT_INCLUDE_DIR and TRTAR_PLUGIN_LIBRARY")
    if missing := [tool for tool in ("nvcc", "mpirun") if not shutil.which(tool)]:
        skip("gpu", f"needs {' and '.join(missing)}")
    source, program = Path(__file__).with_name("onnx_engine.cpp"), tmp_path / "onnx_engine"
    run("nvcc", "-std=c++17", "-isystem", headers, source, "-ldl", "-o", program)
    return [program, library]


def save_shard(path, weights):
    """x, then for each layer a product with this rank's weights and an all-reduce, then y."""
    nodes, tensors = [], ["x", *(f"sum{layer}" for layer in range(LAYERS - 1)), "y"]
    for layer in range(LAYERS):
        product = helper.make_node("MatMul", [tensors[layer], f"w{layer}"], [f"part{layer}"])
        collective = helper.make_node(
            "DistCollective",
            product.output,
            [tensors[layer + 1]],
            collective_operation="all_reduce",
            reduce_op="sum",
            nb_rank=RANKS,
            group_size=0,
            root=-1,
        )
        nodes += [product, collective]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [TOKENS, HIDDEN]) for n in "xy")
    initializers = [numpy_helper.from_array(w, f"w{layer}") for layer, w in enumerate(weights)]
    graph = helper.make_graph(nodes, "shard", [x], [y], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights")


@pytest.mark.gpu
def test_a_rewritten_model_gives_the_right_output_in_tensorrt(engine_program, tmp_path):
    # Every sum of these is an integer below 2^24, so exact in any order.
    random = np.random.default_rng(0)
    x = random.integers(-1, 2, (TOKENS, HIDDEN)).astype(np.float32)
    weights = random.integers(-1, 2, (RANKS, LAYERS, HIDDEN, HIDDEN)).astype(np.float32)
    x.tofile(tmp_path / "x")

    def build(rank):
        shard, model = tmp_path / f"shard{rank}/model.onnx", tmp_path / f"out/{rank}.onnx"
        save_shard(shard, weights[rank])
        assert [node.tag for node in rewrite(shard, model, rank=rank).rewritten] == [1, 2, 3]
        shutil.rmtree(shard.parent)
        run(*engine_program, "build", model, tmp_path / f"plan{rank}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(build, range(RANKS)))
    launch = []
    for rank in range(RANKS):
        paths = [tmp_path / name for name in (f"plan{rank}", "x", f"y{rank}")]
        launch += [":", "-n", 1, *engine_program, "run", *paths]
    run(Path(__file__).parents[2] / "tests/loopback-only", *MPIRUN, *launch[1:])

    expected = np.linalg.multi_dot([x, *weights.sum(axis=0, dtype=np.float64)])
    for rank in range(RANKS):
        y = np.fromfile(tmp_path / f"y{rank}", np.float32).reshape(expected.shape)
        print(f"rank {rank}: {np.count_nonzero(y != expected)} of {y.size} wrong")
        np.testing.assert_array_equal(y, expected)
