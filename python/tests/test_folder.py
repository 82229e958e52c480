"""A folder of ranks is replaced whole, and its files never run with those of another split."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import ROOT, on_host, run_python
from support_folder import X, change_in_place, killed_at, mock_builder, outputs_of, save_mlp
from support_onnx import stock_export

import trt_allreduce as ta
from trt_allreduce._folder import identity, stamp
from trt_allreduce._folder.layout import Layout, reading
from trt_allreduce.onnx import build, evaluator, make_node, shard, verify
from trt_allreduce.onnx.graph import passes
from trt_allreduce.tensorrt._session import host


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for version in 1, 2:
        save_mlp(tmp_path / f"v{version}.onnx", version)


@pytest.fixture
def ours():
    shard("v1.onnx", "ours", 2)
    return Path("ours")


@pytest.fixture
def theirs():
    shard("v2.onnx", "theirs", 2)
    return Path("theirs")


@pytest.fixture
def trt(monkeypatch):
    """Its engine is the model's bytes, which hold the split's id as a real engine does."""
    module = mock_builder(monkeypatch)
    parse = module.OnnxParser().parse_from_file
    module.builder.build_serialized_network.side_effect = lambda *_: Path(
        parse.call_args.args[0]
    ).read_bytes()
    return module


def version_in(folder):
    with ta.tensorrt.Session(folder, "host", timeout=20, workspace_bytes=1 << 20) as session:
        found = session.run({"x": X})
    (version,) = [
        it for it in (1, 2) if all(np.array_equal(found[key], outputs_of(it)[key]) for key in found)
    ]
    return version


def assert_refused(folder, devices, message):
    with pytest.raises(ta.InvalidArgumentError, match=message):
        ta.tensorrt.Session(folder, devices)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def data_of(folder, rank):
    (path,) = folder.glob(f"rank{rank}.*.data")
    return path


def test_the_id_follows_the_weights_and_the_options_and_nothing_else(ours, theirs, tmp_path):
    external = save_mlp(tmp_path / "other/name.onnx", save_as_external_data=True)
    shard(external, "again", 2)
    assert contents("again") == contents(ours)
    shard("v1.onnx", "tagged", 2, first_tag=2)
    assert len({Layout.load(Path(it), "onnx").id for it in (ours, theirs, "tagged")}) == 3


def test_another_process_writes_the_same_split(tmp_path):
    """Each node of a job may shard the model for itself."""
    shard(stock_export("llama-dynamo", tmp_path), "here", 2)
    program = "from trt_allreduce.onnx import shard; shard('model.onnx', 'there', 2)"
    run_python(program, PYTHONHASHSEED=1)
    assert contents("here") == contents("there")


@pytest.mark.parametrize("pattern", ["rank1.*", "rank0.onnx", "layout.json"])
def test_files_of_another_split_are_refused(ours, theirs, trt, pattern):
    for path in theirs.glob(pattern):
        shutil.copy2(path, ours)
    assert_refused(ours, "host", "of another split")
    for command in lambda: verify("v1.onnx", ours), lambda: build(ours):
        with pytest.raises(ValueError, match="of another split"):
            command()


def test_no_loader_finds_another_splits_data_under_a_models_name(ours, theirs):
    before = onnx.load(ours / "rank1.onnx")
    shutil.copy(data_of(theirs, 1), ours)
    assert onnx.load(ours / "rank1.onnx") == before and version_in(ours) == 1


@pytest.mark.parametrize(("source", "rank"), [("ours", 0), ("theirs", 1)])
def test_a_data_file_under_anothers_name_is_refused(ours, theirs, source, rank):
    shutil.copy(data_of(Path(source), rank), data_of(ours, 1))
    assert_refused(ours, "host", "rank1.onnx.*data .* the weights of another rank or split")


def test_ranks_that_load_their_own_models_disagree_on_the_split(ours, theirs):
    def run(comm):
        model = onnx.load([ours, theirs][comm.rank] / f"rank{comm.rank}.onnx")
        with pytest.raises(ta.MismatchError, match="disagree on their split"):
            evaluator(model, comm).run(None, {"x": X})

    on_host(2, run)


@pytest.mark.parametrize("split", ["", "x" * 129, "a\0b"])
def test_a_node_refuses_an_id_that_the_plugin_would(split):
    with pytest.raises(ValueError, match="a split's id has 1 to 128 bytes"):
        make_node("AllReduce", ["x"], ["y"], split=split)


def test_a_missing_layout_is_an_error_only_where_it_is_needed(ours, trt, tmp_path):
    build(ours)
    (ours / "layout.json").unlink()
    assert_refused(ours, "host", "there is no ours/layout.json")
    for path in *ours.glob("*.onnx*"), *ours.glob("*.stamp"):
        path.unlink()
    assert_refused(ours, [0, 1], "there is no ours/layout.json")
    shard(save_mlp(tmp_path / "plain.onnx", with_hidden=False), "plain", 2)
    os.remove("plain/layout.json")
    assert version_in("plain") == 1


def test_a_killed_shard_leaves_one_split_and_the_next_clears_up():
    versions = []
    for step in itertools.count():
        shard("v1.onnx", "ranks", 4)
        Path("ranks/notes.txt").write_text("mine")
        assert len(os.listdir("ranks")) == 10
        if not killed_at(step, lambda: shard("v2.onnx", "ranks", 2)):
            break
        shutil.copytree("ranks", f"copy{step}")
        versions.append(version_in(f"copy{step}"))
    assert versions == sorted(versions) and set(versions) == {1, 2}
    assert len(os.listdir("ranks")) == 6 and Path("ranks/notes.txt").read_text() == "mine"


def test_ctrl_c_among_the_renames_leaves_the_new_split_in_place(ours, theirs, monkeypatch):
    calls, replace = itertools.count(), Path.replace

    def interrupted(path, target):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        shard("v2.onnx", ours, 2)
    assert contents(ours) == contents(theirs)


def test_writers_take_turns_and_a_reader_sees_one_split_or_is_told(ours, theirs):
    shard("v1.onnx", "ranks", 2)
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(shard, f"v{1 + it % 2}.onnx", "ranks", 2) for it in range(16)]
        while not all(it.done() for it in writers):
            try:
                Layout.load(Path("ranks"), "onnx")
            except ValueError as error:
                assert "was replaced while it was being read" in str(error)
    assert all(it.result().blocks for it in writers)
    assert contents("ranks") in (contents(ours), contents(theirs))


def test_a_session_is_told_that_its_ranks_were_replaced_as_it_opened(ours, monkeypatch):
    def load_after_a_shard(path):
        shard("v2.onnx", ours, 2)
        return passes.load(path)

    monkeypatch.setattr(host, "passes", SimpleNamespace(load=load_after_a_shard))
    assert_refused(ours, "host", "ours was replaced while it was being read")


def test_a_reader_is_told_that_the_ranks_were_replaced(ours):
    with reading(ours):
        shard("v1.onnx", ours, 2)
    with pytest.raises(ta.InvalidArgumentError, match="ours was replaced"), reading(ours):
        shard("v2.onnx", ours, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("layout.json", '{"format": 1, "columns": 2}', "another program's"),
        ("layout.json", "not JSON", "another program's"),
        ("rank1.onnx", "made by hand", "was not written by `shard`"),
    ],
)
def test_a_users_file_with_one_of_our_names_is_not_replaced(name, content, message):
    os.mkdir("mine")
    Path("mine", name).write_text(content)
    with pytest.raises(ValueError, match=message):
        shard("v1.onnx", "mine", 2)
    assert contents("mine") == {name: content.encode()}


def test_engines_outlive_only_a_shard_that_changes_nothing(ours, trt):
    build(ours)
    for name in "rank3.plan", "mine.plan":
        (ours / name).touch()
    shard("v1.onnx", ours, 2)
    assert Layout.load(ours, "plan").ranks == 2 and build(ours) == []
    shard("v2.onnx", ours, 2)
    assert [it.name for it in ours.glob("*.[ps]*")] == ["mine.plan"]


@pytest.mark.parametrize("pattern", ["rank1.plan", "*.plan", "rank?.[ps]*"])
def test_engines_of_another_split_are_refused(ours, theirs, trt, pattern):
    build(ours), build(theirs)
    for path in theirs.glob(pattern):
        shutil.copy2(path, ours)
    assert_refused(ours, [0, 1], "plan is of another split")
    assert build(ours) == ([1] if pattern == "rank1.plan" else [0, 1])
    assert Layout.load(ours, "plan").ranks == 2


def test_engines_open_alone_and_with_no_stamp_but_not_without_the_id(ours, trt):
    build(ours)
    layout = Layout.load(ours, "plan")
    shutil.copytree(ours, "alone", ignore=shutil.ignore_patterns("*.onnx*", "*.stamp"))
    assert Layout.load(Path("alone"), "plan") == layout
    (ours / "rank1.stamp").unlink()
    assert Layout.load(ours, "plan") == layout
    (ours / "rank1.plan").write_bytes(b"an engine of some earlier model")
    assert_refused(ours, [0, 1], "rank1.plan was not built from ours/rank1.onnx")


def test_opening_reads_no_weights_even_in_a_copy(ours, trt, monkeypatch):
    build(ours)
    shutil.copytree(ours, "copy")
    hashed = []
    monkeypatch.setattr(
        stamp, "file_digest", lambda it: hashed.append(str(it)) or identity.file_digest(it)
    )
    for folder in ours, Path("copy"):
        Layout.load(folder, "plan")
    assert hashed == ["copy/rank0.onnx", "copy/rank1.onnx"]


@pytest.mark.parametrize("pattern", ["rank1.*.data", "rank1.plan"])
def test_a_change_that_keeps_the_date_is_noticed(ours, trt, pattern):
    build(ours)
    change_in_place(*ours.glob(pattern))
    assert_refused(ours, [0, 1], "rank1.plan (was not built|is of another split)")
    assert build(ours) == [1]


def test_a_link_to_new_weights_is_noticed_in_a_folder_made_by_hand(trt, tmp_path):
    for version in 1, 2:
        save_mlp(tmp_path / f"{version}/m.onnx", version, save_as_external_data=True, location="w")
        os.utime(f"{version}/w", (0, 0))
    (folder := Path("ranks")).mkdir()
    shutil.copy("1/m.onnx", "ranks/rank0.onnx")
    (folder / "w").symlink_to("../1/w")
    assert build(folder) == [0]
    shutil.copytree(folder, "copy")
    assert Layout.load(Path("copy"), "plan").ranks == 1 and build("copy") == []
    (folder / "w").unlink()
    (folder / "w").symlink_to("../2/w")
    assert_refused(folder, [0], "since w has changed")
    assert build(folder) == [0] and Layout.load(folder, "plan").ranks == 1


def test_a_killed_build_leaves_no_engine_that_passes_for_anothers(trt, tmp_path):
    outcomes = set()
    for step in itertools.count():
        model = save_mlp(tmp_path / "ranks/rank0.onnx", 1)
        build("ranks")
        assert len(os.listdir("ranks")) == 4
        save_mlp(model, 2)
        if not killed_at(step, lambda: build("ranks")):
            break
        try:
            Layout.load(model.parent, "plan")
            assert Path("ranks/rank0.plan").read_bytes() == model.read_bytes()
            outcomes.add("new")
        except ValueError as error:
            assert "rank0.onnx has changed" in str(error)
            outcomes.add("refused")
    assert outcomes == {"new", "refused"}


def test_builds_that_start_together_build_each_engine_once(ours, trt):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(build, [ours] * 3)) == [[], [], [0, 1]]


def test_a_thread_opens_a_copy_after_the_main_thread_has_ended(ours, trt):
    build(ours)
    program = """import pathlib, sys, threading
from trt_allreduce._folder.layout import Layout
load = lambda: print(Layout.load(pathlib.Path(sys.argv[1]), "plan").ranks)
threading.Thread(target=lambda: (threading.main_thread().join(), load())).start()
"""
    assert run_python(program, shutil.copytree(ours, Path("copy")).absolute()) == ["2"]


def test_a_session_raises_our_error_for_a_copy_that_is_not_complete(ours):
    data_of(ours, 1).unlink()
    assert_refused(ours, "host", "there is no file .*ours/rank1.onnx")


def test_a_digest_covers_every_byte_of_every_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_READ_BYTES", 2)
    monkeypatch.setattr(identity, "_CHUNK_BYTES", 4)
    monkeypatch.setattr(identity, "_THREADS", 2)
    digests = set()
    for ones in range(12):
        (tmp_path / "file").write_bytes(b"1" * ones + b"0" * (11 - ones))
        digests.add(identity.file_digest(tmp_path / "file"))
    assert len(digests) == 12


def test_a_folder_of_an_earlier_release_opens_builds_and_is_replaced(theirs, trt):
    """Its models have no id, its stamps have another form, and its engines are stand-ins."""
    folder = Path(shutil.copytree(ROOT / "tests/release/ranks", "released"))
    assert [*json.loads((folder / "layout.json").read_bytes())["splits"]] == ["hidden"]
    assert version_in(folder) == 1 and verify("v1.onnx", folder).passed
    assert Layout.load(folder, "plan").ranks == 2
    assert [build(folder), build(folder)] == [[0, 1], []]
    shutil.copy(folder / "rank1.onnx", "old.onnx")
    shard("v2.onnx", folder, 2)
    (folder / "timing.cache").unlink()
    assert contents(folder) == contents(theirs)
    shutil.copy("old.onnx", folder / "rank1.onnx")
    assert_refused(folder, "host", r"rank1.onnx is of another split .*\(no id")
