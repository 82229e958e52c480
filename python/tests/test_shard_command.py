"""The commands `shard` and `verify`: their files, their messages, and that `verify` can fail."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import run_python
from support_onnx import stock_export
from support_shard import normal, save

from trt_allreduce.onnx import rewrite, shard, verify
from trt_allreduce.onnx.command import main
from trt_allreduce.onnx.sharding.folder import write_rank


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    shard(stock_export("gpt2-dynamo", folder), folder / "ranks", 2, fuse=False)
    return folder


@pytest.fixture
def folder(split, tmp_path, monkeypatch):
    shutil.copytree(split, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(capsys, line, status):
    assert main(line.split()) == status
    printed = capsys.readouterr()
    return printed.out + printed.err


def edit(change, *ranks):
    for path in (f"ranks/rank{rank}.onnx" for rank in ranks):
        model = onnx.load(path, load_external_data=False)
        change(model.graph)
        onnx.save(model, path)


def test_the_report_names_the_blocks_the_collectives_and_the_shares(folder, capsys):
    printed = command(capsys, "shard model.onnx --ranks 2 -o new/ranks --verbose", 0)
    assert printed.count("split the attention that ends in") == printed.count("split the MLP") == 2
    assert (
        "all-gather, tag 5" in printed and "fused tag 4 with its residual and LayerNorm" in printed
    )
    assert "a run has 4 all-reduces and 1 all-gather" in printed
    for rank in 0, 1:
        ours = [it for it in onnx.load(f"new/ranks/rank{rank}.onnx").graph.node if it.domain]
        fields = [
            [helper.get_node_attr_value(it, name) for name in ("rank", "world_size", "tag")]
            for it in ours
        ]
        assert fields == [[rank, 2, tag] for tag in range(1, 6)]
    assert "the ranks match the whole model within 0.0001" in command(
        capsys, "verify model.onnx new/ranks", 0
    )


def test_the_summary_is_short_and_accounts_for_every_byte(folder, capsys):
    printed = command(capsys, "shard model.onnx --ranks 4 -o out", 0)
    assert "that ends in" not in printed and "warning" not in printed
    assert len(printed.splitlines()) < 20
    report = shard("model.onnx", "out", 4, fuse=False)
    sizes = [
        sum(onnx.numpy_helper.to_array(it).nbytes for it in onnx.load(path).graph.initializer)
        for path in ("model.onnx", "out/rank0.onnx")
    ]
    assert report.weight_bytes[0] == sizes[1]
    assert f"{sizes[1] / sizes[0]:.1%} of the weights" in printed.splitlines()[0]
    whole = [it.bytes for it in report.whole_weights]
    assert whole == sorted(whole, reverse=True) and "an embedding" in report.whole_weights[0].reason
    # The rest is a quarter of all that is split, and the few constants that `shard` has added.
    assert 0 < sizes[1] - sum(whole) - (sizes[0] - sum(whole)) / 4 < 2000


def test_a_rank_that_keeps_most_of_the_model_gets_a_warning(folder, capsys):
    body = """a = MatMul(x, up) \n b = CumSum(a, one) \n c = MatMul(b, down) \n d = Softmax(c)
        e = MatMul(d, square) \n y = MatMul(e, square)"""
    arrays = dict(up=normal(8, 12), down=normal(12, 8), square=normal(8, 8), one=1)
    save(folder / "poor.onnx", "(float[3, 8] x) => (float[3, 8] y)", body, **arrays)
    printed = command(capsys, "shard poor.onnx --ranks 4 -o out", 0)
    assert "warning: a rank keeps 88% of the model's weights" in printed
    assert "768B (74.4%) in up and 1 more\n    the CumSum b stopped it: there is no rule" in printed


def test_swapped_ranks_fail(folder, capsys):
    for old, new in ("rank0", "spare"), ("rank1", "rank0"), ("spare", "rank1"):
        (folder / f"ranks/{old}.onnx").rename(f"ranks/{new}.onnx")
    assert "give each rank its own model" in command(capsys, "verify model.onnx ranks", 1)


@pytest.mark.parametrize(("ranks", "message"), [((0, 1), "do not match"), ((1,), "ranks disagree")])
@pytest.mark.parametrize("index", [0, -1])
def test_a_missing_all_reduce_fails(folder, capsys, ranks, message, index):
    def remove(graph):
        node = [it for it in graph.node if it.op_type == "AllReduce"][index]
        node.CopyFrom(helper.make_node("Identity", node.input, node.output))

    edit(remove, *ranks)
    assert message in command(capsys, "verify model.onnx ranks", 1)


def test_a_bias_that_each_rank_adds_fails(folder, capsys):
    def add_before_the_sum(graph):
        at = next(index for index, it in enumerate(graph.node) if it.op_type == "AllReduce")
        total, addition = graph.node[at : at + 2]
        assert addition.op_type == "Add"
        early = helper.make_node("Add", [total.input[0], addition.input[1]], total.output)
        total.input[:], total.output[:] = total.output[:], addition.output[:]
        addition.CopyFrom(total)
        total.CopyFrom(early)

    edit(add_before_the_sum, 0, 1)
    assert "do not match" in command(capsys, "verify model.onnx ranks", 1)


def test_the_users_inputs_and_shapes_are_taken(folder, capsys):
    np.savez("in.npz", input_ids=np.int32([[1, 2, 3]]), attention_mask=[[1, 1, 0]])
    command(capsys, "verify model.onnx ranks --inputs in.npz", 0)
    command(capsys, "verify model.onnx ranks --shapes 'input_ids':3x2", 0)
    assert "within 1e-12" in command(capsys, "verify model.onnx ranks --tolerance 1e-12", 1)
    np.savez("in.npz", input_ids=[[1]])
    assert "the inputs lack attention_mask" in command(
        capsys, "verify model.onnx ranks --inputs in.npz", 1
    )


def test_rewritten_ranks_need_no_layout(tmp_path):
    """As Polygraphy's sharder leaves them: with `DistCollective` nodes, and no other file."""
    model = stock_export("vit-dynamo", tmp_path)
    shard(model, tmp_path / "ours", 2, fuse=False)
    for rank in 0, 1:
        part = onnx.load(tmp_path / f"ours/rank{rank}.onnx")
        for node in (it for it in part.graph.node if it.domain):
            fields = dict(collective_operation="all_reduce", reduce_op="sum", nb_rank=2)
            node.CopyFrom(helper.make_node("DistCollective", node.input, node.output, **fields))
        onnx.save(part, tmp_path / "theirs.onnx")
        rewrite(tmp_path / "theirs.onnx", tmp_path / f"ranks/rank{rank}.onnx", rank=rank)
    assert verify(model, tmp_path / "ranks").passed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shard model.onnx --ranks 1 -o out", "cannot split over 1 ranks: use 2 to 64"),
        ("shard model.onnx --ranks 2 -o out --no-fuse --fuse-products", "while fusion is off"),
        ("shard cut.onnx --ranks 2 -o out", "cut.onnx is not a binary ONNX model, or is cut short"),
        ("shard absent.onnx --ranks 2 -o out", "No such file"),
        ("shard outside/model.onnx --ranks 2 -o out", "but outside/data has 100"),
        ("shard ranks/rank0.onnx --ranks 2 -o out", "split already"),
        ("shard here/rank1.onnx --ranks 2 -o here", "here/rank1.onnx is part of the input"),
        ("shard model.onnx --ranks 2 -o model.onnx", "model.onnx is a file: name a folder"),
        ("verify model.onnx here", "there is no here/rank0.onnx"),
        ("verify model.onnx ranks --inputs cut.onnx", "cut.onnx is not a file of numpy.savez"),
        (
            "verify model.onnx ranks --shapes ids:1x2",
            "no input ids: it has input_ids, attention_mask",
        ),
        ("verify model.onnx ranks --shapes input_ids:2", "input_ids cannot have the shape [2]"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(folder, capsys, line, message):
    (folder / "cut.onnx").write_bytes((folder / "model.onnx").read_bytes()[:5000])
    for name in "here", "outside":
        (folder / name).mkdir()
    shutil.copy("model.onnx", "here/rank1.onnx")
    stock_export("gpt2-dynamo", folder / "outside", save_as_external_data=True, location="data")
    (folder / "outside/data").write_bytes(bytes(100))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    (printed,) = command(capsys, line, 1).splitlines()
    assert message in printed and contents() == before


def test_a_failure_while_writing_leaves_the_earlier_ranks(folder, monkeypatch):
    def fill_the_disk(model, staged, rank, split):
        if rank == 1:
            raise OSError("No space left on device")
        write_rank(model, staged, rank, split)

    before = {path: path.read_bytes() for path in (folder / "ranks").iterdir()}
    monkeypatch.setattr("trt_allreduce.onnx.sharding.folder.write_rank", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        shard("model.onnx", "ranks", 4)
    assert {path: path.read_bytes() for path in (folder / "ranks").iterdir()} == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_layout_is_read_as_editors_save_it(folder, encoding):
    path = folder / "ranks/layout.json"
    path.write_bytes(
        json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n").encode(encoding)
    )
    assert verify("model.onnx", "ranks").passed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format": 2}', "upgrade"),
        ('{"format": 1, "ranks": 3, "splits": {}}', "no ranks/rank2.onnx"),
    ],
)
def test_a_bad_layout_is_named(folder, text, message):
    (folder / "ranks/layout.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        verify("model.onnx", "ranks")


def test_external_data_is_streamed_even_behind_a_link(tmp_path):
    """The model has eight weights of 32 MiB, in a sparse file."""
    size, graph = 32 << 20, onnx.GraphProto(name="large")
    with open(tmp_path / "blob", "wb") as blob:
        blob.truncate(8 * size)
    (tmp_path / "data").symlink_to(tmp_path / "blob")
    for index in range(8):
        weight = graph.initializer.add(
            name=f"w{index}", data_type=TensorProto.FLOAT, dims=[2048, 4096][:: (-1) ** index]
        )
        weight.data_location = TensorProto.EXTERNAL
        for key, value in dict(location="data", offset=index * size, length=size).items():
            weight.external_data.add(key=key, value=str(value))
        graph.node.append(helper.make_node("MatMul", [f"x{index}", weight.name], [f"x{index + 1}"]))
    for values, name in (graph.input, "x0"), (graph.output, "x8"):
        values.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", 2048]))
    onnx.save(helper.make_model(graph), tmp_path / "large.onnx")
    program = """
        import re, sys
        from trt_allreduce.onnx import shard
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        shard(sys.argv[1], sys.argv[3], 2)
        before = peak()
        print(shard(sys.argv[2], sys.argv[3], 2).weight_shares[0], peak() - before)"""
    (printed,) = run_python(
        program, stock_export("vit-dynamo", tmp_path), tmp_path / "large.onnx", tmp_path / "ranks"
    )
    share, growth = map(float, printed.split())
    assert share == 0.5 and growth < 2 * size


def test_an_unsorted_model_is_verified(folder):
    model = onnx.load("model.onnx")
    model.graph.node.reverse()
    onnx.save(model, "unsorted.onnx")
    assert verify("unsorted.onnx", "ranks").passed


@pytest.mark.parametrize("is_output", [False, True])
@pytest.mark.parametrize("line", ["shard bad.onnx --ranks 2 -o out", "rewrite bad.onnx out"])
def test_a_tensor_that_nothing_defines_is_named(folder, capsys, line, is_output):
    model = onnx.load("model.onnx")
    if is_output:
        model.graph.output.add(name="absent")
    else:
        model.graph.node[-1].input[0] = "absent"
    onnx.save(model, "bad.onnx")
    assert "nothing defines the tensor 'absent'" in command(capsys, line, 1)
    assert not (folder / "out").exists()


@pytest.mark.parametrize("line", ["shard bad.onnx --ranks 2 -o out", "verify bad.onnx ranks"])
def test_text_that_is_not_utf_8_is_shown(folder, capsys, line):
    (model := onnx.load("model.onnx")).graph.node[-1].name = "the last"
    (folder / "bad.onnx").write_bytes(
        model.SerializeToString().replace(b"the last", b"\xffhe last")
    )
    assert r"the text b'\xffhe last' is not UTF-8" in command(capsys, line, 1)


@pytest.mark.parametrize(
    ("op_type", "fields", "declare", "kind"),
    [
        ("SequenceConstruct", {}, helper.make_tensor_sequence_value_info, TensorProto.FLOAT),
        ("Cast", {"to": TensorProto.STRING}, helper.make_tensor_value_info, TensorProto.STRING),
    ],
)
def test_an_output_that_cannot_be_compared_is_named(folder, capsys, op_type, fields, declare, kind):
    graph = (model := onnx.load("model.onnx")).graph
    graph.node.append(helper.make_node(op_type, [graph.output[0].name], ["odd"], **fields))
    graph.output.append(declare("odd", kind, None))
    onnx.save(model, "odd.onnx")
    assert "cannot compare the output odd" in command(capsys, "verify odd.onnx ranks", 1)
