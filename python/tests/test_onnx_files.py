"""The rewriter's files, their external data, and its command."""

import os
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support_folder import killed_at
from support_rewrite import (
    collective,
    fields,
    model_of,
    output_for_identity,
)

from trt_allreduce.onnx import rewrite
from trt_allreduce.onnx.command import main
from trt_allreduce.onnx.files import protos


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_shard(path, scale=1, **how):
    """Two products and all-reduces, with one weight an initializer and one a Constant."""
    first, second = np.arange(32, dtype=np.float32).reshape(2, 4, 4) * scale
    model = model_of(
        helper.make_node("MatMul", ["x", "first"], ["a"]),
        collective("a", "b"),
        helper.make_node("Constant", [], ["second"], value=numpy_helper.from_array(second, "k")),
        helper.make_node("MatMul", ["b", "second"], ["c"]),
        collective("c", "y"),
        weights=[numpy_helper.from_array(first, "first")],
    )
    path.parent.mkdir(exist_ok=True)
    how = dict(location="weights", size_threshold=0, convert_attribute=True) | how
    onnx.save(model, path, save_as_external_data=True, **how)
    return (2 * first) @ (2 * second)


def test_a_data_file_given_as_the_model_is_refused_unread(capsys):
    with open("model.onnx.data", "wb") as sparse:
        sparse.truncate(6 * 10**9)
    tracemalloc.start()
    try:
        status = main(["rewrite", "model.onnx.data", "out.onnx"])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        os.remove("model.onnx.data")
    assert status == 1
    assert "an ONNX model is smaller than 2 GiB" in capsys.readouterr().err
    assert peak_bytes < 2**20


def test_a_pipe_is_read_up_to_the_same_limit(monkeypatch):
    content = model_of(collective()).SerializeToString()

    def rewrite_from_pipe():
        reader, writer = os.pipe()
        with open(reader, "rb"):
            with open(writer, "wb") as pipe:
                pipe.write(content)
            return rewrite(f"/dev/fd/{reader}", "out.onnx")

    monkeypatch.setattr(protos, "MAX_MODEL_BYTES", len(content))
    assert len(rewrite_from_pipe().rewritten) == 1
    monkeypatch.setattr(protos, "MAX_MODEL_BYTES", len(content) - 1)
    with pytest.raises(ValueError, match="too large"):
        rewrite_from_pipe()


def test_beside_its_input_a_model_shares_the_data(tmp_path):
    expected = save_shard(tmp_path / "in.onnx")
    before = contents(tmp_path)
    rewrite("in.onnx", tmp_path / "out.onnx")
    np.testing.assert_array_equal(output_for_identity("out.onnx"), expected)
    os.remove("out.onnx")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("one_file", [True, False])
def test_ranks_whose_data_files_share_a_name_can_share_a_folder(tmp_path, one_file):
    expected = {}
    for rank in 1, 2:
        source = tmp_path / f"rank{rank}/model.onnx"
        expected[rank] = save_shard(source, rank, all_tensors_to_one_file=one_file)
        before = contents(source.parent)
        rewrite(source, f"new/folder/{rank}.onnx")
        assert contents(source.parent) == before
        shutil.rmtree(source.parent)
    for rank, y in expected.items():
        np.testing.assert_array_equal(output_for_identity(f"new/folder/{rank}.onnx"), y)


def test_an_output_keeps_its_own_data_until_it_is_replaced(tmp_path):
    """The writer is killed before each of its renames in turn."""
    old, new = (save_shard(tmp_path / f"v{it}/model.onnx", it) for it in (1, 2))
    for step in range(3):
        rewrite("v1/model.onnx", "out/rank0.onnx")
        assert len(os.listdir("out")) == 2
        was_killed = killed_at(step, lambda: rewrite("v2/model.onnx", "out/rank0.onnx"))
        assert was_killed == (step < 2)
        found = output_for_identity("out/rank0.onnx")
        np.testing.assert_array_equal(found, old if was_killed else new)


def test_data_that_an_earlier_output_left_is_kept_while_it_is_an_input(tmp_path):
    expected = save_shard(tmp_path / "in/model.onnx")
    rewrite("in/model.onnx", "out/a.onnx")
    rewrite("out/a.onnx", "out/b.onnx")
    rewrite("out/b.onnx", "out/a.onnx")
    np.testing.assert_array_equal(output_for_identity("out/a.onnx"), expected)


def external_model(**entries):
    weight = TensorProto(name="w", data_type=TensorProto.UINT8, data_location=TensorProto.EXTERNAL)
    weight.dims.append(4)
    for key, entry in entries.items():
        weight.external_data.add(key=key, value=str(entry))
    return model_of(collective(), weights=[weight]).SerializeToString()


def sparse_model():
    model = model_of(collective())
    model.graph.sparse_initializer.add(dims=[4])
    return model.SerializeToString()


def test_data_beyond_two_gigabytes_is_carried(tmp_path, monkeypatch):
    # The copy need never reach the disk.
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (tmp_path / "in.onnx").write_bytes(external_model(location="weights", offset=2**31))
    with open("weights", "wb") as sparse:
        sparse.seek(2**31)
        sparse.write(b"last")
    try:
        rewrite("in.onnx", "other/out.onnx")
        assert onnx.load("other/out.onnx").graph.initializer[0].raw_data == b"last"
    finally:
        shutil.rmtree("other")


@pytest.mark.parametrize(
    "output", ["in/model.onnx", "in/weights", "in/new/../model.onnx", "link", "twin", "in"]
)
def test_no_output_replaces_a_part_of_the_input(tmp_path, output):
    save_shard(tmp_path / "in/model.onnx")
    os.symlink("in/model.onnx", "link")
    os.link("in/model.onnx", "twin")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="is a folder" if output == "in" else "part of the input"):
        rewrite("in/model.onnx", output)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "no graph"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a binary ONNX model"),
        (model_of(collective()).SerializeToString()[:60], "cut short"),
        (sparse_model(), "has sparse initializers"),
        (model_of(collective(), collective()).SerializeToString(), "'y' is redeclared"),
        (external_model(location="weights", length=3), "has 3 bytes, but its shape needs 4"),
        (external_model(location="absent"), "there is no file absent"),
        (external_model(location="../weights"), "outside the model's folder"),
        (external_model(location="weights", offset=2, length=4), "ends at byte 6"),
        (external_model(location="weights", offset=-1), "offset must be non-negative"),
        (external_model(location="weights").replace(b"weights", b"weight\xff"), "is missing"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_file_is_named_and_nothing_is_written(tmp_path, capsys, content, message):
    (tmp_path / "weights").write_bytes(b"four")
    if content is not None:
        (tmp_path / "in.onnx").write_bytes(content)
    before = contents(tmp_path)
    assert main(["rewrite", "in.onnx", "other/out.onnx"]) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("usage", "message"),
    [
        ("a", "required: output"),
        ("a b --strategy tree", 'unknown strategy "tree"'),
        ("a b --group=", "a group's name has 1 to"),
        ("a b --first-tag -1", "the tag -1 is out of range"),
        ("a b --first-tag x", "invalid int value"),
        ("a b --rank 64", "the rank 64 is out of range"),
    ],
)
def test_bad_usage_is_named_and_exits_with_2(capsys, usage, message):
    with pytest.raises(SystemExit) as ended:
        main(["rewrite", *usage.split()])
    assert ended.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("usage", ["in.onnx out.onnx", "--rank 0 in.onnx out.onnx", "shrad a", ""])
def test_a_call_with_no_subcommand_is_shown_them_all(capsys, usage):
    onnx.save(model_of(collective()), "in.onnx")
    with pytest.raises(SystemExit) as ended:
        main(usage.split())
    assert ended.value.code == 2 and not os.path.exists("out.onnx")
    assert "{shard,verify,build,rewrite}" in capsys.readouterr().err


def test_the_command_lists_every_node(capsys):
    body = [collective("x", "a", name="mlp"), collective("a", "y", name="peak", reduce_op="max")]
    onnx.save(model_of(*body), "in.onnx")
    assert main(["rewrite", "in.onnx", "out.onnx", "--strategy", "nccl", "--first-tag", "100"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "rewrote mlp: tag 100",
        "did not fuse tag 100: a is read by DistCollective, not Add",
        "left peak: its reduce_op is max, not sum",
        "out.onnx: 1 rewritten, 1 left alone",
    ]
    assert fields(onnx.load("out.onnx").graph.node[0])["strategy"] == b"nccl"


def test_a_weight_whose_data_is_copied_keeps_its_metadata(tmp_path):
    save_shard(source := tmp_path / "in/model.onnx")
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].doc_string = "a weight"
    model.graph.initializer[0].metadata_props.add(key="origin", value="layer 0")
    model.graph.node[2].attribute[0].doc_string = "an attribute"
    onnx.save(model, source)
    rewrite(source, "out.onnx")
    graph = onnx.load("out.onnx").graph
    assert graph.initializer[0].doc_string == "a weight"
    assert [it.value for it in graph.initializer[0].metadata_props] == ["layer 0"]
    assert graph.node[2].attribute[0].doc_string == "an attribute"


@pytest.mark.parametrize("text", [dict(value_string="é"), dict(value_strings=["é", "語"])])
def test_a_constant_keeps_text_beyond_ascii(text):
    words = helper.make_node("Constant", [], ["words"], **text)
    onnx.save(model_of(words, collective("x", "y")), "in.onnx")
    assert len(rewrite("in.onnx", "out.onnx").rewritten) == 1
    (kept,) = onnx.load("out.onnx").graph.node[0].attribute
    assert [onnx.numpy_helper.to_array(kept.t).tolist()] == [*text.values()]
