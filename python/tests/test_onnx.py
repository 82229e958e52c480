"""The rewriter and its command, with no GPU and no native library."""

import os
import shutil
import tracemalloc
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from trt_allreduce.onnx import files, make_node, rewrite
from trt_allreduce.onnx.command import main
from trt_allreduce.onnx.graphs import nodes

OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]


def collective(source="x", target="y", *, groups=(), **changes):
    """As Polygraphy's sharder writes it. A change to None drops the attribute."""
    attributes = dict(
        collective_operation="all_reduce", reduce_op="sum", nb_rank=2, group_size=0, root=-1
    )
    node = helper.make_node("DistCollective", [source], [target], **attributes | changes)
    node.attribute.append(helper.make_attribute("groups", groups, attr_type=AttributeProto.INTS))
    return node


def ours(source, target, tag):
    return helper.make_node(
        "AllReduce", [source], [target], plugin_namespace="trt_allreduce", tag=tag
    )


def call(function, source, target, **attributes):
    return helper.make_node(function, [source], [target], domain="local", **attributes)


def function(name, *body, opsets=OPSETS, **more):
    return helper.make_function("local", name, ["x"], ["y"], body, opsets, **more)


def value(name, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, ["tokens", 4])


def model_of(*body, kind=TensorProto.FLOAT, weights=(), functions=()):
    graph = helper.make_graph(body, "shard", [value("x", kind)], [value("y", kind)], weights)
    return helper.make_model(graph, opset_imports=OPSETS, functions=functions)


def fields(node):
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def tags(model):
    return [fields(node)["tag"] for node in nodes(model.graph) if node.op_type == "AllReduce"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rewritten(model, **options):
    onnx.save(model, "in.onnx")
    report = rewrite("in.onnx", "out.onnx", **options)
    return onnx.load("out.onnx"), report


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


class AllReduce(OpRun):
    """For a group whose ranks all hold the same."""

    op_domain = "trt_allreduce"

    def _run(self, x, world_size, **_):
        return (x * np.float32(world_size),)


def output_for_identity(path):
    onnx.checker.check_model(path)
    evaluator = ReferenceEvaluator(onnx.load(path), new_ops=[AllReduce])
    return evaluator.run(None, {"x": np.eye(4, dtype=np.float32)})[0]


@pytest.mark.parametrize("kind", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT])
def test_a_sum_becomes_the_plugins_node(kind):
    model = model_of(collective(name="mlp"), kind=kind)
    model, _ = rewritten(model, strategy="Two-Shot", group="moe", first_tag=7)
    onnx.checker.check_model(model)
    (node,) = model.graph.node
    assert (node.op_type, node.name, node.input, node.output) == ("AllReduce", "mlp", ["x"], ["y"])
    assert fields(node) == {
        "plugin_namespace": b"trt_allreduce",
        "plugin_version": b"1",
        "strategy": b"twoshot",
        "group": b"moe",
        "world_size": 2,
        "tag": 7,
    }


@pytest.mark.parametrize(
    ("attributes", "world_size"),
    [
        ({"nb_rank": 1}, None),
        ({"nb_rank": None, "group_size": None, "root": None}, None),
        ({"nb_rank": 1, "group_size": 4}, 4),
        ({"nb_rank": 3, "group_size": 3, "groups": [2, 0, 1]}, 3),
        ({"nb_rank": 16}, 16),
        ({"nb_rank": 65}, None),
    ],
)
def test_the_world_size_is_pinned_where_the_node_states_it(attributes, world_size):
    model, _ = rewritten(model_of(collective(**attributes)))
    assert tags(model) == [1]
    assert fields(model.graph.node[0]).get("world_size") == world_size


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"collective_operation": "broadcast"}, "is broadcast, not one of all_reduce"),
        ({"collective_operation": "all_gather", "nb_rank": 1}, "shape depends on it"),
        ({"collective_operation": "reduce_scatter", "reduce_op": "avg"}, "is avg, not sum"),
        ({"collective_operation": "reduce_scatter", "reduce_op": "max", "nb_rank": 1}, "nb_rank"),
        ({"reduce_op": "max"}, "is max, not sum"),
        ({"reduce_op": None}, "reduce_op is missing"),
        ({"reduce_op": 0}, "reduce_op is not of type STRING"),
        ({"scale": 0.5}, "'scale' is unknown"),
        ({"groups": [2, 2]}, "[2, 2], are not distinct ranks"),
        ({"groups": [2, 3], "group_size": 3}, "not the length of its groups"),
        ({"groups": range(1, 10)}, "its sub-group has 9 ranks"),
        ({"group_size": 2, "nb_rank": 4}, "disagree (2 and 4)"),
    ],
)
def test_any_other_node_is_left_with_its_reason(attributes, reason):
    before = model_of(collective(**attributes))
    after, report = rewritten(before)
    assert after == before
    (left,) = report.left_alone
    assert left.node == "y"
    assert reason in left.reason


@pytest.mark.parametrize(
    ("operation", "plugin", "kind"),
    [
        ("all_gather", "AllGather", TensorProto.INT64),
        ("reduce_scatter", "ReduceScatter", TensorProto.FLOAT16),
        ("all_to_all", "AllToAll", TensorProto.INT8),
    ],
)
def test_an_exchange_becomes_its_plugins_node(operation, plugin, kind):
    reduce_op = "sum" if plugin == "ReduceScatter" else "none"
    given = model_of(collective(collective_operation=operation, reduce_op=reduce_op), kind=kind)
    (node,) = rewritten(given, strategy="ring")[0].graph.node
    assert node.op_type == plugin
    assert fields(node).items() >= {"strategy": b"auto", "world_size": 2, "tag": 1}.items()


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.STRING])
def test_an_exchange_of_no_plain_type_is_left(kind):
    _, report = rewritten(model_of(collective(collective_operation="all_gather"), kind=kind))
    (left,) = report.left_alone
    assert "not a fixed number of bytes" in left.reason


@pytest.mark.parametrize("operation", ["all_gather", "all_to_all", "reduce_scatter"])
@pytest.mark.parametrize("kind", [TensorProto.BOOL, TensorProto.UINT8])
def test_an_exchange_of_a_type_that_no_plugin_may_have_is_left(operation, kind):
    before = model_of(collective(collective_operation=operation, reduce_op="max"), kind=kind)
    after, report = rewritten(before)
    assert after == before
    (left,) = report.left_alone
    assert "TensorRT does not pass to a plugin" in left.reason


def test_a_node_with_two_inputs_is_left():
    node = collective()
    node.input.append("x")
    assert "2 inputs" in rewritten(model_of(node))[1].left_alone[0].reason


def test_types_are_inferred_through_collectives():
    cast = helper.make_node("Cast", ["a"], ["b"], to=TensorProto.INT32)
    body = [collective("x", "a"), cast, collective("b", "c"), collective("c", "d")]
    model, report = rewritten(model_of(*body, helper.make_node("Cast", ["d"], ["y"], to=1)))
    assert tags(model) == [1]
    assert ["int32" in left.reason for left in report.left_alone] == [True, True]
    assert not model.graph.value_info


def test_types_are_inferred_through_a_node_whose_shape_is_external_data():
    body = [
        helper.make_node("Reshape", ["x", "shape"], ["a"]),
        collective("a", "b", collective_operation="all_gather"),
        collective("b", "y", collective_operation="all_to_all"),
    ]
    shape = numpy_helper.from_array(np.array([-1, 4]), "shape")
    model = model_of(*body, kind=TensorProto.BOOL, weights=[shape])
    onnx.save(model, "in.onnx", save_as_external_data=True, size_threshold=0)
    left = rewrite("in.onnx", "out.onnx").left_alone
    assert ["is bool" in node.reason for node in left] == [True, True]


def test_nodes_out_of_order_are_sorted_before_types_and_tags_are_found():
    body = [
        collective("x", "a"),
        helper.make_node("Cast", ["a"], ["b"], to=TensorProto.INT32),
        collective("b", "c"),
        helper.make_node("Cast", ["c"], ["d"], to=TensorProto.FLOAT),
        collective("d", "y"),
    ]
    model, report = rewritten(model_of(*reversed(body)))
    assert (model, report) == rewritten(model_of(*body))
    assert [left.node for left in report.left_alone] == ["c"]


def test_subgraphs_and_functions_are_sorted_too():
    def negate_twice(source, target):
        inner = f"half_{target}"
        return [helper.make_node("Neg", [a], [b]) for a, b in [(inner, target), (source, inner)]]

    branches = {
        name: helper.make_graph(negate_twice("a", name), name, [], [value(name)])
        for name in ("then_branch", "else_branch")
    }
    body = [helper.make_node("If", ["condition"], ["b"], **branches), call("Same", "b", "y")]
    condition = numpy_helper.from_array(np.array(True), "condition")
    same = function("Same", *negate_twice("x", "y"))
    rewritten(model_of(*body, collective("x", "a"), weights=[condition], functions=[same]))
    np.testing.assert_array_equal(output_for_identity("out.onnx"), 2 * np.eye(4))


def test_a_graph_in_order_keeps_its_order():
    body = [collective("x", "c"), collective("c", "b"), collective("x", "a"), collective("b", "y")]
    model, _ = rewritten(model_of(*body))
    assert [node.output[0] for node in model.graph.node] == ["c", "b", "a", "y"]


def test_a_name_inside_a_subgraph_is_not_taken_for_the_outer_one():
    inner = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Neg", ["y"], ["out"])]
    branch = helper.make_graph(inner, "branch", [], [value("out")])
    choice = helper.make_node("If", ["condition"], ["a"], then_branch=branch, else_branch=branch)
    condition = numpy_helper.from_array(np.array(True), "condition")
    model, _ = rewritten(model_of(choice, collective("a", "y"), weights=[condition]))
    assert [node.op_type for node in model.graph.node] == ["If", "AllReduce"]


def test_a_cycle_is_refused():
    with pytest.raises(ValueError, match="the node [ay] depends on its own output"):
        rewritten(model_of(collective("y", "a"), collective("a", "y")))


@pytest.mark.parametrize(
    ("node", "warns"),
    [
        (helper.make_node("Neg", ["x"], ["y"]), True),
        (collective(), False),
        (collective(reduce_op="max"), False),
        (ours("x", "y", 1), False),
    ],
)
def test_only_a_model_with_no_collective_gets_a_warning(capsys, node, warns):
    onnx.save(model_of(node), "in.onnx")
    assert main(["in.onnx", "out.onnx"]) == 0
    assert ("warning: in.onnx has no collective" in capsys.readouterr().err) == warns


def test_the_rank_is_set_on_every_node_of_the_group_and_nothing_else_changes():
    other = make_node("AllReduce", ["b"], ["y"], group="experts", tag=9)
    plain, _ = rewritten(model_of(collective("x", "a"), ours("a", "b", 5), other))
    assert main(["in.onnx", "out.onnx", "--rank", "0"]) == 0
    marked = onnx.load("out.onnx")
    assert [fields(node).get("rank") for node in marked.graph.node] == [0, 0, None]
    assert rewritten(marked, rank=0)[0] == marked
    for node in marked.graph.node[:2]:
        del node.attribute[-1]
    assert marked == plain


def test_a_rank_that_no_node_takes_gets_a_warning():
    _, report = rewritten(model_of(ours("x", "y", 1)), rank=1, group="experts")
    assert report.warnings == ["the rank was not set: no plugin node is of the group 'experts'"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (collective(nb_rank=2), "the rank 2 is out of range: use 0 to 1"),
        (make_node("AllReduce", ["x"], ["y"], rank=1), "y is already for rank 1, not 2"),
    ],
)
def test_a_rank_that_the_model_contradicts_is_refused(node, message):
    with pytest.raises(ValueError, match=message):
        rewritten(model_of(node), rank=2)
    assert not os.path.exists("out.onnx")


@pytest.mark.parametrize(("rank", "world_size"), [(None, 2), (0, 1), (63, None), (np.int64(3), 4)])
def test_make_node_writes_a_rank_only_if_given(rank, world_size):
    node = make_node("AllReduce", ["x"], ["y"], rank=rank, world_size=world_size)
    assert fields(node).get("rank") == rank


@pytest.mark.parametrize(
    ("rank", "world_size", "message"),
    [(-1, None, "0 to 63"), (64, None, "0 to 63"), (2, 2, "0 to 1"), (0.5, None, "use an int")],
)
def test_make_node_refuses_a_rank_outside_the_group(rank, world_size, message):
    with pytest.raises(ValueError, match=message):
        make_node("AllReduce", ["x"], ["y"], rank=rank, world_size=world_size)


def test_an_unknown_type_is_left_to_the_builder():
    foreign = helper.make_node("Attention", ["x"], ["a"], domain="never.imported")
    assert tags(rewritten(model_of(foreign, collective("a", "y")))[0]) == [1]


def test_tags_pass_over_those_in_use_and_a_second_rewrite_changes_nothing():
    body = [collective("x", "a"), collective("a", "b"), ours("b", "c", 1), ours("c", "y", 3)]
    once, _ = rewritten(model_of(*body))
    assert tags(once) == [2, 4, 1, 3]
    assert rewritten(once)[0] == once


def test_tags_do_not_depend_on_names_or_on_nodes_left_alone():
    first = model_of(collective("x", "a", name="z0"), collective("a", "y", name="a0"))
    extra = collective("p", "q", reduce_op="max")
    second = model_of(collective("x", "p", name="a1"), extra, collective("q", "y", name="z1"))
    assert tags(rewritten(first)[0]) == tags(rewritten(second)[0]) == [1, 2]


def test_tags_never_outgrow_the_parsers_int32():
    with pytest.raises(ValueError, match="2147483648 is out of range"):
        rewritten(model_of(collective("x", "a"), collective("a", "y")), first_tag=2**31 - 1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("kind", "count"), [(TensorProto.FLOAT, 2), (TensorProto.INT64, 0)])
def test_subgraphs_are_rewritten_by_the_types_of_the_outer_scope(kind, count, order):
    choice = helper.make_node("If", ["condition"], ["y"])
    for name in ["else_branch", "then_branch"][::order]:
        branch = helper.make_graph([collective("x", name)], name, [], [value(name, kind)])
        choice.attribute.append(helper.make_attribute(name, branch))
    condition = numpy_helper.from_array(np.array(True), "condition")
    model, report = rewritten(model_of(choice, kind=kind, weights=[condition]))
    assert [node.node for node in report.rewritten] == ["else_branch", "then_branch"][:count]
    assert (tags(model), len(report.left_alone)) == ([1, 2][:count], 2 - count)


def test_each_call_of_a_function_gets_its_own_tag():
    functions = [
        function("Block", call("Sum", "x", "a"), call("Negate", "a", "y")),
        function("Sum", collective()),
        function("Negate", helper.make_node("Neg", ["x"], ["y"])),
    ]
    calls = [call("Block", "x", "a"), call("Block", "a", "b"), call("Block", "b", "y")]
    model, report = rewritten(model_of(*calls, functions=functions))
    assert (tags(model), report.left_alone) == ([1, 2, 3], [])
    assert [kept.name for kept in model.functions] == ["Negate"]
    np.testing.assert_array_equal(output_for_identity("out.onnx"), -8 * np.eye(4))


def test_attributes_come_from_the_caller_or_the_functions_default():
    node = collective(reduce_op=None)
    node.attribute.add(name="reduce_op", ref_attr_name="op", type=AttributeProto.STRING)
    reduce = function("Reduce", node, attribute_protos=[helper.make_attribute("op", "sum")])
    inner = call("Reduce", "x", "y")
    inner.attribute.add(name="op", ref_attr_name="how", type=AttributeProto.STRING)
    outer = function("Outer", inner, attributes=["how"])
    calls = [call("Outer", "x", "a", how="max"), call("Outer", "a", "y")]
    model, report = rewritten(model_of(*calls, functions=[reduce, outer]))
    assert tags(model) == [1]
    assert [left.reason for left in report.left_alone] == ["its reduce_op is max, not sum"]


def test_a_function_of_another_opset_is_refused():
    old = function("Old", collective(), opsets=[helper.make_opsetid("", 13)])
    with pytest.raises(ValueError, match="cannot inline the local functions Old"):
        rewritten(model_of(call("Old", "x", "y"), functions=[old]))


def test_a_recursive_function_is_refused():
    endless = function("Endless", collective("x", "a"), call("Endless", "a", "y"))
    with pytest.raises(ValueError, match="Endless calls itself"):
        rewritten(model_of(call("Endless", "x", "y"), functions=[endless]))


def nested_calls(levels, calls, *innermost):
    """A model of functions that each call the one before, once or twice."""
    functions = [function("F0", *innermost)]
    for level in range(1, levels):
        path = ["x", "a", "y"] if calls == 2 else ["x", "y"]
        body = [call(f"F{level - 1}", *ends) for ends in pairwise(path)]
        functions.append(function(f"F{level}", *body))
    return model_of(call(functions[-1].name, "x", "y"), functions=functions)


@pytest.mark.parametrize("innermost", [collective(), helper.make_node("Neg", ["x"], ["y"])])
def test_functions_that_expand_to_too_many_nodes_are_refused(innermost):
    with pytest.raises(ValueError, match="1,610,612,735 nodes, beyond the limit of 1,000,000"):
        rewritten(nested_calls(30, 2, innermost))


def test_functions_that_expand_to_too_many_bytes_are_refused():
    mebibyte = numpy_helper.from_array(np.zeros(2**20, np.int8))
    constant = helper.make_node("Constant", [], ["unused"], value=mebibyte)
    with pytest.raises(ValueError, match="bytes, beyond the limit of 2 GiB"):
        rewritten(nested_calls(13, 2, constant, collective()))


def test_functions_may_nest_a_hundred_deep_and_no_deeper():
    assert tags(rewritten(nested_calls(100, 1, collective()))[0]) == [1]
    with pytest.raises(ValueError, match="nest deeper than the limit of 100"):
        rewritten(nested_calls(101, 1, collective()))


def test_a_data_file_given_as_the_model_is_refused_unread(capsys):
    with open("model.onnx.data", "wb") as sparse:
        sparse.truncate(6 * 10**9)
    tracemalloc.start()
    try:
        status = main(["model.onnx.data", "out.onnx"])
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

    monkeypatch.setattr(files, "MAX_MODEL_BYTES", len(content))
    assert len(rewrite_from_pipe().rewritten) == 1
    monkeypatch.setattr(files, "MAX_MODEL_BYTES", len(content) - 1)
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


def external_model(**entries):
    weight = TensorProto(name="w", data_type=TensorProto.UINT8, data_location=TensorProto.EXTERNAL)
    for key, entry in entries.items():
        weight.external_data.add(key=key, value=str(entry))
    return model_of(collective(), weights=[weight]).SerializeToString()


def test_data_beyond_two_gigabytes_is_carried(tmp_path):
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
    "output", ["in/model.onnx", "in/weights", "in/new/../model.onnx", "link", "twin", "via", "in"]
)
def test_no_output_replaces_a_part_of_the_input(tmp_path, output):
    save_shard(tmp_path / "in/model.onnx")
    os.symlink("in/model.onnx", "link")
    os.link("in/model.onnx", "twin")
    os.symlink("in/weights", "via.data")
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
        (external_model(location="absent"), "there is no file absent"),
        (external_model(location="../weights"), "outside the model's folder"),
        (external_model(location="weights", offset=2, length=4), "ends at byte 6"),
        (external_model(location="weights", offset=-1), "malformed offset"),
        (external_model(location="weights").replace(b"weights", b"weight\xff"), "is missing"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_file_is_named_and_nothing_is_written(tmp_path, capsys, content, message):
    (tmp_path / "weights").write_bytes(b"four")
    if content is not None:
        (tmp_path / "in.onnx").write_bytes(content)
    before = contents(tmp_path)
    assert main(["in.onnx", "other/out.onnx"]) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("usage", "message"),
    [
        ("a", "required: output"),
        ("a b --strategy tree", "unknown strategy 'tree'"),
        ("a b --group=", "a group's name has 1 to"),
        ("a b --first-tag -1", "the tag -1 is out of range"),
        ("a b --first-tag x", "invalid int value"),
        ("a b --rank 64", "the rank 64 is out of range"),
    ],
)
def test_bad_usage_is_named_and_exits_with_2(capsys, usage, message):
    with pytest.raises(SystemExit) as ended:
        main(usage.split())
    assert ended.value.code == 2
    assert message in capsys.readouterr().err


def test_the_command_lists_every_node(capsys):
    body = [collective("x", "a", name="mlp"), collective("a", "y", name="peak", reduce_op="max")]
    onnx.save(model_of(*body), "in.onnx")
    assert main(["in.onnx", "out.onnx", "--strategy", "nccl", "--first-tag", "100"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "rewrote mlp: tag 100",
        "did not fuse tag 100: a is read by DistCollective, not Add",
        "left peak: its reduce_op is max, not sum",
        "out.onnx: 1 rewritten, 1 left alone",
    ]
    assert fields(onnx.load("out.onnx").graph.node[0])["strategy"] == b"nccl"
