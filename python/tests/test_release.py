"""A program written for release 0.3.0 (commit 5fa40a9), which every later commit must still run.

Add to this file when a release is made, and never edit what it holds. It shares no helper with the
other tests, so that it runs against the release itself.
"""

import importlib
import inspect
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trt_allreduce as ta

_SETTINGS = "*, name=, workspace_bytes=, allow_inexact=, tuning_table="
_CALL = "strategy=, stream=, *, tag=, count=, dtype="
_AXIS = "axis=, group=, tag=, plan="

# A parameter with a default ends in "=".
SIGNATURES = {
    "trt_allreduce": {
        "CallCounts": "total, direct",
        "Communicator": f"world_size, uid, rank, device=, timeout=, {_SETTINGS}",
        "Communicator.from_env": f"device=, timeout=, {_SETTINGS}",
        "Communicator.abort": "self",
        "Communicator.all_gather": f"self, x, out, {_CALL}",
        "Communicator.all_reduce": f"self, x, out=, {_CALL}",
        "Communicator.all_reduce_rms_norm": "self, x, residual, weight, bias=, "
        "*, eps=, out=, residual_out=, strategy=, stream=, tag=",
        "Communicator.all_to_all": f"self, x, out=, {_CALL}",
        "Communicator.allocate": "self, nbytes",
        "Communicator.bind": "self, group=",
        "Communicator.call_counts": "self",
        "Communicator.check": "self",
        "Communicator.close": "self",
        "Communicator.empty": "self, shape, dtype",
        "Communicator.prepare_plan": "self, plan",
        "Communicator.reduce_scatter": f"self, x, out, {_CALL}",
        "Communicator.run_plan": "self, plan, x, out=, stream=, *, tag=, count=, dtype=",
        "Communicator.synchronize": "self, stream=",
        "Memory": "address, nbytes, device",
        "Plan": "text",
        "Plan.load": "path",
        "include_path": "",
        "library_path": "",
        "unique_id": "address=",
        "version": "",
    },
    "trt_allreduce.tensorrt": {
        "add_all_gather": f"network, tensor, strategy=, *, world_size, {_AXIS}",
        "add_all_reduce": "network, tensor, strategy=, *, group=, world_size=, tag=, plan=",
        "add_all_reduce_rms_norm": "network, tensor, residual, weight, bias=, "
        "*, eps=, strategy=, group=, world_size=, tag=",
        "add_all_to_all": f"network, tensor, strategy=, *, world_size=, {_AXIS}",
        "add_reduce_scatter": f"network, tensor, strategy=, *, world_size, {_AXIS}",
        "create_all_reduce": "strategy=, *, group=, world_size=, tag=, plan=",
        "create_context": "engine, comm, group=, *, memory=",
        "load_plugin": "",
    },
    "trt_allreduce.onnx": {
        "LeftAlone": "node, reason",
        "Report": "rewritten=, left_alone=, fused=",
        "Rewritten": "node, tag",
        "make_node": "plugin, inputs, outputs, name=, "
        "*, strategy=, group=, world_size=, tag=, axis=, eps=, plan=",
        "make_opsetid": "",
        "rewrite": "source, target, *, strategy=, group=, first_tag=, fuse=",
    },
}
ERRORS = [
    "AbortedError",
    "Error",
    "InvalidArgumentError",
    "MismatchError",
    "PeerFailedError",
    "PeerTimeoutError",
    "UnavailableError",
]


def released_module(name):
    if name.endswith("onnx"):
        pytest.importorskip("onnx")
    return importlib.import_module(name)


@pytest.mark.parametrize("module", SIGNATURES)
def test_every_name_is_still_exported(module):
    names = {name.partition(".")[0] for name in SIGNATURES[module]}
    if module == "trt_allreduce":
        names |= {*ERRORS, "tensorrt"}
    assert names <= set(released_module(module).__all__)


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in SIGNATURES for name in SIGNATURES[module]]
)
def test_every_signature_still_takes_the_released_calls(module, name):
    function = released_module(module)
    for part in name.split("."):
        function = getattr(function, part)
    today = dict(inspect.signature(function).parameters)
    positional, _, keywords = (
        part.replace(",", " ").split() for part in SIGNATURES[module][name].partition("*")
    )

    released = [word.rstrip("=") for word in positional]
    either_way = [it.name for it in today.values() if it.kind is it.POSITIONAL_OR_KEYWORD]
    assert either_way[: len(released)] == released
    for word in positional + keywords:
        parameter = today.pop(word.rstrip("="))
        assert word in positional or parameter.kind is parameter.KEYWORD_ONLY
        assert not word.endswith("=") or parameter.default is not parameter.empty
    assert [new.name for new in today.values() if new.default is new.empty] == []


def test_the_errors_keep_their_bases():
    assert all(issubclass(getattr(ta, name), ta.Error) for name in ERRORS)
    assert issubclass(ta.Error, RuntimeError)
    assert issubclass(ta.InvalidArgumentError, ValueError)


def on_two_ranks(body):
    uid = ta.unique_id()
    settings = dict(name="tp", workspace_bytes=8 << 20, allow_inexact=False, tuning_table="")

    def rank_main(rank):
        with ta.Communicator(2, uid, rank, "host", 20.0, **settings) as comm:
            return body(comm)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank_main, range(2)))


def floats(*values):
    return np.array(values, np.float32)


def test_the_collectives():
    def body(comm):
        x, results = floats(1, 2, 3, 4) * 10**comm.rank, []
        for strategy in "auto", "oneshot", "twoshot", "ring":
            assert comm.all_reduce(x.copy(), strategy=strategy).tolist() == [11, 22, 33, 44]
        out = np.empty_like(x)
        comm.all_reduce(x.ctypes.data, out.ctypes.data, count=4, dtype="float32", tag=7)
        results.append(out)
        results.append(comm.all_gather(x[:2], np.empty(4, np.float32)))
        results.append(comm.reduce_scatter(x, np.empty(2, np.float32)))
        results.append(comm.all_to_all(x.copy()))
        results += comm.all_reduce_rms_norm(
            floats(1, -1), floats(1, -1), floats(3, 5), floats(1, -1), eps=0.0
        )
        comm.synchronize()
        comm.check()
        return [result.tolist() for result in results]

    assert on_two_ranks(body) == [
        [[11, 22, 33, 44], [1, 2, 10, 20], [11, 22], [1, 2, 10, 20], [3, -5], [4, -4]],
        [[11, 22, 33, 44], [1, 2, 10, 20], [33, 44], [3, 4, 30, 40], [3, -5], [4, -4]],
    ]


@pytest.mark.parametrize(
    ("shard", "whole"),
    [
        ((), (2,)),
        ((6,), (12,)),
        ((6,), (2, 6)),
        ((6,), (4, 3)),
        ((6,), (2, 2, 3)),
        ((2, 3), (12,)),
        ((2, 3), (4, 3)),
        ((2, 3), (2, 2, 3)),
        ((1, 6), (2, 6)),
        ((1, 6), (1, 12)),
        ((1, 6), (1, 2, 6)),
        ((6, 1), (12,)),
        ((6, 1), (12, 1)),
        ((6, 1), (2, 6)),
        ((6, 1), (2, 6, 1)),
        ((2, 1), (2, 2, 1)),
        ((1, 2, 3), (1, 4, 3)),
        ((1, 2, 3), (2, 2, 3)),
    ],
    ids=str,
)
def test_shards_that_lie_end_to_end(shard, whole):
    ramp = np.arange(np.prod(whole), dtype=np.float32)
    parts = [part.reshape(shard) for part in np.split(ramp, 2)]

    def body(comm):
        gathered = comm.all_gather(parts[comm.rank], np.empty(whole, np.float32))
        return gathered, comm.reduce_scatter(gathered, np.empty(shard, np.float32))

    for part, (gathered, scattered) in zip(parts, on_two_ranks(body), strict=True):
        np.testing.assert_array_equal(gathered.ravel(), ramp)
        np.testing.assert_array_equal(scattered, 2 * part)


def test_registered_memory_and_the_attributes():
    def body(comm):
        assert (comm.world_size, comm.device, comm.uses_nccl) == (2, "host", False)
        comm.bind("tp")
        memory, x = comm.allocate(64), comm.empty((2, 512), "float32")
        assert isinstance(memory, ta.Memory)
        assert (memory.address > 0, memory.nbytes, memory.device) == (True, 64, "host")
        x[:] = comm.rank + 1
        assert (comm.all_reduce(x, strategy="twoshot") == 3).all()
        return comm.call_counts()

    assert on_two_ranks(body) == [ta.CallCounts(total=1, direct=1)] * 2


def test_failures_raise_their_own_errors():
    def body(comm):
        with pytest.raises(ta.MismatchError):
            comm.all_reduce(floats(1), tag=comm.rank)

    on_two_ranks(body)
    comm = ta.Communicator(1, ta.unique_id(), 0, "host")
    comm.abort()
    with pytest.raises(ta.AbortedError):
        comm.check()
    comm.close()
    with pytest.raises(ta.InvalidArgumentError):
        comm.check()


def test_a_launchers_variables(monkeypatch):
    launched = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    with ta.Communicator.from_env("host", 20) as comm:
        assert (comm.rank, comm.world_size) == (0, 1)


def test_the_files_and_the_version():
    assert Path(ta.library_path()).is_file()
    assert Path(ta.include_path(), "trt_allreduce.h").is_file()
    assert tuple(map(int, ta.version().split(".")[:2])) >= (0, 3)
    assert len(ta.unique_id("127.0.0.1:29517")) == 128


def swap_plan():
    def gpu(rank):
        other, scratch = {"type": "i", "index": 1 - rank}, {"type": "s", "index": 0}
        steps = [
            {"name": name, "src_buff": [source | {"size": 1}], "dst_buff": [target | {"size": 1}]}
            for name, source, target in [
                ("ppkt", other, {"buffer_id": 0, "index": 0}),
                ("upkt", scratch, other),
            ]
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

    return {"collective": "alltoall", "inplace": True, "gpus": [gpu(0), gpu(1)]}


def test_an_execution_plan(tmp_path):
    (tmp_path / "swap.json").write_text(json.dumps(swap_plan()))
    plan = ta.Plan.load(tmp_path / "swap.json")
    described = plan.world_size, plan.shards, plan.allows_in_place, plan.granule_bytes
    assert described == (2, (2, 2), True, 16)
    assert plan.handle.value
    assert json.loads(ta.Plan(plan.json).json) == swap_plan()

    def body(comm):
        comm.prepare_plan(plan)
        return comm.run_plan(plan, np.full((2, 4), comm.rank, np.float32)).tolist()

    assert on_two_ranks(body) == [[[0] * 4, [1] * 4]] * 2


# The lean runtime has no networks and no engines, so these two keep what they are given.
TENSORRT_PROGRAM = """
import sys, trt_allreduce as ta, tensorrt_lean_bindings as trt
class Network:
    num_layers = 0
    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        return plugin
class Engine:
    def create_execution_context(self):
        return "context"
helpers, network = ta.tensorrt, Network()
print(helpers.load_plugin().name)
for plugin in [
    helpers.create_all_reduce("oneshot", group="g", world_size=2, tag=1),
    helpers.add_all_reduce(network, "x"),
    helpers.add_all_reduce_rms_norm(network, "x", "residual", "weight", "bias", eps=1e-5),
    helpers.add_all_gather(network, "x", world_size=2, axis=-1),
    helpers.add_reduce_scatter(network, "x", world_size=2),
    helpers.add_all_to_all(network, "x", plan=ta.Plan(sys.argv[1])),
]:
    print(plugin.get_capability_interface(trt.PluginCapabilityType.BUILD).num_outputs)
print(helpers.create_context(Engine(), ta.Communicator(1, ta.unique_id(), 0, "host")))
"""


def test_the_tensorrt_helpers():
    tools = Path(__file__).parents[2] / ".tools"
    folders = [tools / "tensorrt-11", tools / "tensorrt-11-bindings"]
    if not all(folder.exists() for folder in folders):
        pytest.skip("needs the lean runtime 11 and its bindings")
    printed = subprocess.check_output(
        [sys.executable, "-c", TENSORRT_PROGRAM, json.dumps(swap_plan())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, folders), *sys.path])},
        text=True,
    )
    assert printed.split() == ["AllReduce", "1", "1", "2", "1", "1", "1", "context"]


def fields_of(node):
    get = importlib.import_module("onnx.helper").get_attribute_value
    return {attribute.name: get(attribute) for attribute in node.attribute}


def test_an_onnx_node():
    nodes = released_module("trt_allreduce.onnx")
    node = nodes.make_node("AllGather", ["x"], ["y"], "join", world_size=2, tag=3, axis=-1)
    assert (node.op_type, node.domain, node.name) == ("AllGather", "trt_allreduce", "join")
    assert fields_of(node) == {
        "plugin_namespace": b"trt_allreduce",
        "plugin_version": b"1",
        "strategy": b"auto",
        "group": b"tp",
        "world_size": 2,
        "tag": 3,
        "axis": -1,
    }
    assert (nodes.make_opsetid().domain, nodes.make_opsetid().version) == ("trt_allreduce", 1)


@pytest.fixture
def model_file(tmp_path):
    """A model with an all-reduce that the plugin takes, and one that it does not."""
    onnx = pytest.importorskip("onnx")
    make = onnx.helper
    fields = dict(collective_operation="all_reduce", nb_rank=2, group_size=2, root=-1)
    nodes = [
        make.make_node("DistCollective", ["x"], ["y"], "sum", reduce_op="sum", **fields),
        make.make_node("DistCollective", ["y"], ["z"], "max", reduce_op="max", **fields),
    ]
    x, y, z = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [8]) for name in "xyz")
    graph = make.make_graph(nodes, "model", [x], [z], value_info=[y])
    onnx.save(make.make_model(graph), tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def test_the_onnx_rewriter(model_file):
    rewriter = released_module("trt_allreduce.onnx")
    report = rewriter.rewrite(model_file, model_file.with_name("out.onnx"))
    assert isinstance(report, rewriter.Report)
    assert (report.rewritten, report.fused) == ([rewriter.Rewritten("sum", 1)], [])
    assert report.left_alone == [rewriter.LeftAlone("max", report.left_alone[0].reason)]


def test_the_onnx_command_and_its_flags(model_file):
    output = model_file.with_name("out.onnx")
    flags = "--strategy twoshot --group mlp --first-tag 5 --no-fuse".split()
    command = Path(sys.executable).with_name("trt-allreduce-onnx")
    subprocess.run([command, model_file, output, *flags], check=True)
    fields = fields_of(importlib.import_module("onnx").load(output).graph.node[0])
    assert (fields["strategy"], fields["group"], fields["tag"]) == (b"twoshot", b"mlp", 5)
