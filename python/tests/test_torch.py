"""`trt_allreduce.torch` on two ranks. torch_rank.py has the checks, so PyTorch starts once."""

import json
import re
from pathlib import Path

import onnx
import pytest
from support import private_network, python_with_torch, run

from trt_allreduce.onnx import verify

PROGRAM = Path(__file__).with_name("torch_rank.py")
CHECKS = re.findall(r"(?m)^@listed\ndef (\w+)", PROGRAM.read_text())


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def folder(request, tmp_path_factory):
    """Where the ranks have left their outcomes and their models."""
    folder, device = tmp_path_factory.mktemp("torch"), request.param
    python, variables = python_with_torch(folder)
    # Inductor's C++ for a CPU takes minutes to compile, and has nothing to do with our operators.
    variables |= {"COMPILER": "inductor" if device == "cuda" else "aot_eager"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    ranks = 'for rank in 0 1; do "$0" "$1" "$2" "$3" $rank & done; wait'
    printed = run(
        *private_network(),
        "sh",
        "-c",
        ranks,
        python,
        PROGRAM,
        device,
        folder,
        timeout=600,
        with_errors=True,
        **variables,
    )
    assert len(list(folder.glob("outcomes*.json"))) == 2, printed
    return folder


@pytest.mark.parametrize("check", CHECKS)
def test_on_both_ranks(folder, check):
    for rank in 0, 1:
        outcome = json.loads((folder / f"outcomes{rank}.json").read_text())[check]
        assert outcome == "passed", outcome


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_the_exported_ranks_have_our_nodes_and_verify(folder, exporter):
    ours = [it for it in onnx.load(folder / exporter / "rank1.onnx").graph.node if it.domain]
    assert [it.op_type for it in ours] == ["AllReduceLayerNorm", "AllReduce", "AllGather"]
    for name, wanted in dict(plugin_namespace=b"trt_allreduce", rank=1, world_size=2).items():
        assert [onnx.helper.get_node_attr_value(it, name) for it in ours] == [wanted] * 3
    assert [onnx.helper.get_node_attr_value(it, "tag") for it in ours] == [1, 2, 3]
    assert onnx.helper.get_node_attr_value(ours[0], "eps") == pytest.approx(1e-5)
    assert verify(folder / "whole.onnx", folder / exporter).passed
