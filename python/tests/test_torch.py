"""`trt_allreduce.torch` on several ranks, whose programs hold the checks: PyTorch loads slowly."""

import json
import re
import shutil
from pathlib import Path

import onnx
import pytest
from support import private_network, python_with_torch, run
from support_folder import save_mlp

from trt_allreduce.onnx import shard, verify

PROGRAM = Path(__file__).with_name("torch_rank.py")
SOURCE = "".join(it.read_text() for it in sorted(PROGRAM.parent.glob("torch_rank_*.py")))
CHECKS = re.findall(r"(?m)^@listed\ndef (\w+)", SOURCE)
LAYOUT = '{"format": 1, "ranks": 2, "splits": {}}'


def run_ranks(program, device, ranks, folder):
    """Every rank's outcomes, which it leaves in the folder."""
    python, variables = python_with_torch(folder)
    # Inductor's C++ for a CPU takes minutes to compile, and has nothing to do with our operators.
    variables |= {"COMPILER": "inductor" if device == "cuda" else "aot_eager"}
    # PyTorch's caches do not notice a change in an operator.
    variables |= {"TORCHINDUCTOR_CACHE_DIR": folder / "cache"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    start = f'for rank in $(seq 0 {ranks - 1}); do "$0" "$@" $rank {ranks} & done; wait'
    command = *private_network(), "sh", "-c", start, python, program, device, folder
    printed = run(*command, timeout=600, with_errors=True, **variables)
    outcomes = [json.loads(it.read_text()) for it in sorted(folder.glob("outcomes*.json"))]
    assert len(outcomes) == ranks, printed
    return outcomes


@pytest.mark.parametrize(
    ("device", "ranks"),
    # NCCL refuses two ranks on one GPU.
    [("cpu", 3), pytest.param("cuda", 1, marks=pytest.mark.gpu)],
    ids=["gloo", "nccl"],
)
def test_the_backend_does_as_pytorchs_own(device, ranks, tmp_path):
    for outcomes in run_ranks(PROGRAM.with_name("torch_contract.py"), device, ranks, tmp_path):
        failures = [f"{name}: {it}" for name, it in outcomes.items() if it != "passed"]
        assert outcomes and not failures, "\n".join(failures)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def folder(request, tmp_path_factory):
    """Where the ranks have left their outcomes and their models."""
    run_ranks(PROGRAM, request.param, 2, folder := tmp_path_factory.mktemp("torch"))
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


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_the_exported_products_have_our_nodes_and_verify(folder, exporter):
    ranks = folder / f"products-{exporter}"
    ours = [it for it in onnx.load(ranks / "rank1.onnx").graph.node if it.domain]
    assert [it.op_type for it in ours] == ["NormMatMul", "MatMulAllReduce"] * 2
    assert [onnx.helper.get_node_attr_value(it, "tag") for it in ours[1::2]] == [1, 65537]
    assert verify(folder / "products.onnx", ranks).passed


def test_exported_ranks_take_a_layout_that_was_written_by_hand(folder, tmp_path):
    ranks = shutil.copytree(folder / "dynamo", tmp_path / "ranks")
    (ranks / "layout.json").write_text(LAYOUT)
    assert verify(folder / "whole.onnx", ranks).passed


@pytest.mark.parametrize("has_layout", [False, True])
def test_shard_does_not_replace_exported_ranks(folder, has_layout, tmp_path):
    ranks = shutil.copytree(folder / "dynamo", tmp_path / "ranks")
    if has_layout:
        (ranks / "layout.json").write_text(LAYOUT)
    with pytest.raises(ValueError, match="rank0.onnx was not written by `shard`"):
        shard(save_mlp(tmp_path / "other.onnx"), ranks, 2)
    assert verify(folder / "whole.onnx", ranks).passed


@pytest.mark.parametrize("has_layout", [False, True])
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_ranks_that_two_jobs_exported_do_not_run_together(folder, exporter, has_layout, tmp_path):
    mixed = shutil.copytree(folder / exporter, tmp_path / "mixed")
    if has_layout:
        (mixed / "layout.json").write_text(LAYOUT)
    shutil.copy(folder / "later1.onnx", mixed / "rank1.onnx")
    with pytest.raises(ValueError, match="rank1.onnx is of another split"):
        verify(folder / "whole.onnx", mixed)
