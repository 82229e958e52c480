"""What `verify` passes, what it fails and how it says why. test_verify_faults.py has the sweep."""

import json
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from support import ROOT, run_python, terms
from support_onnx import stock_export
from support_shard import normal, save
from support_verify import converted, damaged

from trt_allreduce.onnx import shard, verify
from trt_allreduce.onnx.command import main
from trt_allreduce.onnx.verifying import checksums, made_up

WIDTH = 16


def decoder(path, layers=2, seed=0, last="y = Identity(logits)", inner="Relu(a#)", **changed):
    """An embedding, MLPs with a norm, a bias and a residual, and a head that is left whole."""
    layer = f"""n# = LayerNormalization(h#, ones) \n a# = MatMul(n#, up#) \n b# = {inner}
        p# = MatMul(b#, down#) \n s# = Add(p#, bias#) \n h@ = Add(h#, s#)"""
    body = "\n".join(layer.replace("#", str(at)).replace("@", str(at + 1)) for at in range(layers))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "custom": 1]>
        whole (int64[batch, length] ids) => (float[batch, length, {WIDTH}] y) {{
            h0 = Gather(table, ids) \n {body} \n logits = MatMul(h{layers}, head) \n {last} }}""")
    shapes = {"table": (100, WIDTH), "head": (WIDTH, WIDTH)}
    for at in range(layers):
        shapes |= {f"up{at}": (WIDTH, 32), f"down{at}": (32, WIDTH), f"bias{at}": (WIDTH,)}
    arrays = {name: terms([seed, at], it, "f") / 4 for at, (name, it) in enumerate(shapes.items())}
    arrays |= {"ones": np.ones(WIDTH, "f")} | changed
    model.graph.initializer.extend(numpy_helper.from_array(it, n) for n, it in arrays.items())
    onnx.save(model, path)
    return path


def weight_of(path, name):
    found = next(it for it in onnx.load(path).graph.initializer if it.name == name)
    return numpy_helper.to_array(found).copy()


def made_anonymous(folder):
    """As an exporter's ranks are: with no id, and with names that are not the whole model's."""
    (folder / "layout.json").unlink()
    for path in folder.glob("rank?.onnx"):
        model = ir.external_data.load_to_model(ir.load(path))
        for index, node in enumerate(model.graph):
            node.attributes.pop("split", None)
            for at, value in enumerate(it for it in node.outputs if not it.is_graph_output()):
                value.name = f"h{index + 100 * at + 1}"
        model.graph.inputs[0].name = "ids"
        ir.save(model, path)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf, 1e30])
@pytest.mark.parametrize("count", [1, WIDTH - 2])
def test_masked_logits_hide_nothing(tmp_path, mask, count):
    """Only the head differs, and only in the columns that are not masked."""
    masked = {"last": "y = Add(logits, mask)", "mask": np.where(np.arange(WIDTH) < count, mask, 0)}
    masked["mask"] = masked["mask"].astype("f")
    model = decoder(tmp_path / "model.onnx", **masked)
    shard(model, tmp_path / "ranks", 2)
    made_anonymous(tmp_path / "ranks")
    assert verify(model, tmp_path / "ranks").passed
    head = weight_of(model, "head")
    head[:, count:] *= 1.01
    verdict = verify(decoder(tmp_path / "other.onnx", head=head, **masked), tmp_path / "ranks")
    assert not verdict.passed and "the output y differs, though no block" in verdict.failure


def test_a_huge_channel_of_the_residual_hides_no_block(tmp_path):
    bias = np.zeros(WIDTH, "f")
    bias[3] = 1e6
    model = decoder(tmp_path / "model.onnx", bias0=bias)
    shard(model, tmp_path / "ranks", 2)
    assert verify(model, tmp_path / "ranks").passed
    damaged(tmp_path / "ranks", tmp_path / "damaged", 2, "zeroed")
    assert "ends in p1," in verify(model, tmp_path / "damaged").failure


def test_half_of_one_of_24_layers_in_bfloat16_is_missed(tmp_path):
    model = converted(decoder(tmp_path / "model.onnx", 24), "bfloat16")
    shard(model, tmp_path / "ranks", 2)
    right = verify(model, tmp_path / "ranks")
    assert right.passed and 0 < max(it.error for it in right.blocks) < 1e-5
    damaged(tmp_path / "ranks", tmp_path / "damaged", right.blocks[-2].tag, "zeroed")
    verdict = verify(model, tmp_path / "damaged")
    assert not verdict.passed and "ends in p22," in verdict.failure


def test_flux_in_bfloat16_fails_without_its_sums(tmp_path):
    if not (source := ROOT.parent / "shared/onnx/flux.onnx").exists():
        source = stock_export("pixart-torchscript", tmp_path)
    model = converted(shutil.copy(source, tmp_path / "whole.onnx"), "bfloat16")
    shard(model, tmp_path / "ranks", 2, fuse=False)
    assert (right := verify(model, tmp_path / "ranks")).passed
    for path in (tmp_path / "ranks").glob("rank?.onnx"):
        rank = onnx.load(path, load_external_data=False)
        for node in (it for it in rank.graph.node if it.op_type == "AllReduce"):
            node.CopyFrom(
                helper.make_node("Identity", node.input, node.output, doc_string=str(node))
            )
        onnx.save(rank, path)
    failure = verify(model, tmp_path / "ranks").failure
    assert any(f"ends in {it.block}." in failure for it in right.blocks), failure
    assert "a sum is probably missing" in failure


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no sum", "a sum is probably missing"),
        ("zeroed", "Rank 1 adds only zeros"),
        ("swapped", "another rank's or another model's"),
        ("bias twice", "a bias is probably added twice"),
    ],
)
def test_the_command_names_the_block_and_the_cause(tmp_path, capsys, fault, cause):
    shard(model := decoder(tmp_path / "model.onnx"), tmp_path / "ranks", 2, fuse=False)
    damaged(
        tmp_path / "ranks",
        tmp_path / "damaged",
        verify(model, tmp_path / "ranks").blocks[-1].tag,
        fault,
    )
    assert main(["verify", str(model), str(tmp_path / "damaged")]) == 1
    printed = capsys.readouterr().out
    assert " p1" in printed and cause in printed and "do not match" in printed


@pytest.mark.parametrize("fuse", [False, True])
def test_blocks_are_matched_by_their_values_where_names_mean_nothing(tmp_path, fuse):
    shard(model := decoder(tmp_path / "model.onnx", 3), tmp_path / "ranks", 2, fuse=fuse)
    tag = verify(model, tmp_path / "ranks").blocks[-2].tag
    damaged(tmp_path / "ranks", tmp_path / "damaged", tag, "swapped")
    made_anonymous(tmp_path / "ranks"), made_anonymous(tmp_path / "damaged")
    right, wrong = (verify(model, tmp_path / it) for it in ("ranks", "damaged"))
    assert right.passed and None not in [it.error for it in right.blocks]
    assert not wrong.passed and f"at tag {tag}." in wrong.failure


@pytest.mark.parametrize("variant", ["float16", "bfloat16"])
def test_another_export_may_round_its_weights_otherwise(tmp_path, variant):
    """The blocks add about 1% to the residual, so that one tensor might pass for the next."""
    quiet = {f"down{at}": terms(at, (32, WIDTH), "f") / 2000 for at in range(6)}
    quiet |= {f"bias{at}": terms(at, WIDTH, "f") / 2000 for at in range(6)}
    model = converted(decoder(tmp_path / "model.onnx", 6, **quiet), variant)
    nudged = {name: it * np.float32(1 + 2e-4) for name, it in quiet.items()}
    shard(converted(decoder(tmp_path / "other.onnx", 6, **nudged), variant), tmp_path / "ranks", 2)
    damaged(tmp_path / "ranks", tmp_path / "damaged", 4, "zeroed")
    made_anonymous(tmp_path / "ranks"), made_anonymous(tmp_path / "damaged")
    right = verify(model, tmp_path / "ranks")
    assert right.passed and 1e-4 < right.errors[0].error, right
    assert not verify(model, tmp_path / "damaged").passed


def test_a_fused_gelu_need_not_round_its_constants(tmp_path):
    model = converted(stock_export("gpt2-dynamo", tmp_path), "bfloat16")
    shard(model, tmp_path / "ranks", 2, fuse_products=True)
    right = verify(model, tmp_path / "ranks")
    assert right.passed and 1e-4 < right.errors[0].error < right.tolerance / 2
    damaged(tmp_path / "ranks", tmp_path / "damaged", right.blocks[1].tag, "bias twice")
    assert "a bias is probably added twice" in verify(model, tmp_path / "damaged").failure


def test_a_third_of_a_mean_may_be_rounded(tmp_path):
    model = converted(stock_export("deepseek_v3-dynamo", tmp_path), "bfloat16")
    shard(model, tmp_path / "ranks", 3)
    assert (verdict := verify(model, tmp_path / "ranks")).passed, verdict


def test_bfloat16_inputs_are_read_from_a_file(tmp_path):
    shard(model := converted(stock_export("vit-dynamo", tmp_path), "bfloat16"), tmp_path, 2)
    np.savez(tmp_path / "in.npz", pixel_values=terms(0, (1, 3, 8, 8), ml_dtypes.bfloat16))
    assert main(["verify", str(model), str(tmp_path), "--inputs", str(tmp_path / "in.npz")]) == 0


@pytest.mark.parametrize(("name", "is_split"), [("bert-dynamo", False), ("gemma-optimum", True)])
def test_a_row_that_no_input_reads_is_compared_too(tmp_path, name, is_split):
    shard(path := stock_export(name, tmp_path), tmp_path / "ranks", 2)
    model = ir.load(path)
    table = next(it for it in model.graph.initializers.values() if it.shape[:1] == (101,))
    assert (table.name not in ir.load(tmp_path / "ranks/rank1.onnx").graph.initializers) == is_split
    assert verify(path, tmp_path / "ranks", shapes="input_ids:1x2").passed
    rows = table.const_value.numpy().copy()
    rows[-2, 5] += 1
    table.const_value = ir.tensor(rows, name=table.name)
    ir.save(model, tmp_path / "other.onnx")
    verdict = verify(tmp_path / "other.onnx", tmp_path / "ranks", shapes="input_ids:1x2")
    assert not verdict.passed and f"is not the whole model's {table.name}" in verdict.failure


@pytest.mark.parametrize("name", ["up0", "down1", "bias1", "head"])
def test_a_weight_is_compared_where_no_tensor_shows_it(tmp_path, name):
    """Two elements change places, so any plain sum stays. The tolerance passes every tensor."""
    shard(model := decoder(tmp_path / "model.onnx"), tmp_path / "ranks", 3)
    assert verify(model, tmp_path / "ranks", tolerance=1e9).passed
    flat = (weight := weight_of(model, name)).reshape(-1)
    flat[[-1, -2]] = flat[[-2, -1]]
    other = decoder(tmp_path / "other.onnx", **{name: weight})
    rank = 2 if name in ("up0", "down1") else 0
    failure = verify(other, tmp_path / "ranks", tolerance=1e9).failure
    assert failure.startswith(f"rank {rank}'s weight is not the whole model's {name},")


def holding(array, name="w"):
    weight = ir.val(name, const_value=ir.tensor(array))
    return ir.Graph([], [], nodes=[], initializers=[weight])


@pytest.mark.parametrize("dtype", ["f8", "f2", ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_part_has_some_of_the_weights_slices_in_their_order(dtype, axis):
    whole = np.random.default_rng(0).integers(-7, 8, (4, 5, 6)).astype("f").astype(dtype)
    kept = [0, 2, 3], [0, 3, 2], [1], [1, 1]
    ranks = [holding(whole.take(it, axis), "trt_allreduce/7/w") for it in kept]
    found = checksums.differences(holding(whole), ranks)
    assert [it[:6] for it in found] == ["rank 1", "rank 3"]


@pytest.mark.parametrize("shape", [(2048, 2048), (1, 2048, 2048)])
def test_a_checksum_makes_no_copy_of_the_weight(shape):
    graph = holding(weight := np.ones(shape, np.float16))
    tracemalloc.start()
    try:
        assert not list(checksums.differences(graph, [graph]))
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("variant", ["fp8", "int8"])
def test_a_wrong_scale_of_an_activation_fails(tmp_path, variant):
    """Both scales are too wide to clip anything."""
    model = converted(decoder(tmp_path / "model.onnx"), variant)
    shard(model, tmp_path / "ranks", 2)
    assert verify(model, tmp_path / "ranks").passed
    other = ir.load(model)
    scale = next(it for it in other.graph if it.op_type == "QuantizeLinear").inputs[1]
    scale.const_value = ir.tensor(np.asarray(2 * scale.const_value.numpy()), name=scale.name)
    ir.save(other, tmp_path / "other.onnx")
    assert (
        "in the QuantizeLinear a0/" in verify(tmp_path / "other.onnx", tmp_path / "ranks").failure
    )


def test_an_operator_that_nothing_runs_is_named_and_is_no_pass(tmp_path, capsys):
    model = onnx.load(path := decoder(tmp_path / "model.onnx", last="y = custom.Magic(logits)"))
    model.graph.output.append(helper.make_tensor_value_info("h2", 1, None))
    onnx.save(model, path)
    shard(path, tmp_path / "ranks", 2)
    verdict = verify(path, tmp_path / "ranks")
    assert not verdict.passed and verdict.unchecked == ["y"]
    assert [it.output for it in verdict.errors] == ["h2"]
    assert main(["verify", str(path), str(tmp_path / "ranks")]) == 1
    printed = capsys.readouterr().out
    assert "nothing can run the Magic y" in printed and "not checked: y" in printed
    assert "match" not in printed


def test_parts_that_do_not_cover_an_output_fail(tmp_path):
    model = onnx.load(path := decoder(tmp_path / "model.onnx"))
    model.graph.output.append(helper.make_tensor_value_info("b0", 1, ["batch", "length", 32]))
    onnx.save(model, path)
    shard(path, tmp_path, 2)
    layout = json.loads((tmp_path / "layout.json").read_text())
    layout["splits"]["b0"]["indices"][1].pop()
    (tmp_path / "layout.json").write_text(json.dumps(layout))
    assert "parts of b0 do not make up" in verify(path, tmp_path).failure


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": float("inf")}, "use a finite number"),
        ({"devices": "0,1"}, "add --engines"),
        ({"engines": True}, "there is no .*rank0.plan"),
        ({"inputs": {"ids": [[1.5]]}}, "ids has values of float64 that are no int64"),
        ({"inputs": {"ids": [["1"]]}}, "ids has values of <U1"),
        ({"inputs": {"ids": [[100]]}}, "the Gather h0 fails: .*100"),
        ({"inputs": {"ids": [[1]]}, "shapes": "ids:1x1"}, "give either them or the inputs"),
        ({"shapes": "ids:2x0"}, "outputs are empty, so there is nothing to compare"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, options, message):
    shard(model := decoder(tmp_path / "model.onnx"), tmp_path, 2)
    with pytest.raises(ValueError, match=message):
        verify(model, tmp_path, **options)
    with pytest.raises(ValueError, match="it is a rank: give the whole model"):
        verify(tmp_path / "rank0.onnx", tmp_path)


def test_a_node_that_fails_gives_its_reason(tmp_path):
    body = "a = MatMul(x, up) \n y = MatMul(a, down)"
    signature, arrays = "(float[n, k] x) => (float[n, 8] y)", {"up": (8, 12), "down": (12, 8)}
    model = save(
        tmp_path / "m.onnx", signature, body, **{n: normal(*it) for n, it in arrays.items()}
    )
    shard(model, tmp_path, 2)
    with pytest.raises(ValueError, match="the MatMul a fails: MatMul dimension mismatch"):
        verify(model, tmp_path, shapes="x:2x3")


def test_more_ranks_than_can_be_run_are_refused(tmp_path):
    shard(model := decoder(tmp_path / "model.onnx", 1), tmp_path, 9)
    with pytest.raises(ValueError, match="has 9 ranks, and at most 8 can be run"):
        verify(model, tmp_path)


@pytest.mark.parametrize(
    ("side", "kind", "message"),
    [
        ("input", onnx.TensorProto.INT32, "rank 0's input ids is INT64, and not INT32"),
        ("output", onnx.TensorProto.FLOAT16, "rank 0's output y is FLOAT, and not FLOAT16"),
    ],
)
def test_an_input_or_an_output_of_another_type_fails(tmp_path, side, kind, message):
    shard(path := decoder(tmp_path / "model.onnx"), tmp_path, 2)
    getattr((model := onnx.load(path)).graph, side)[0].type.tensor_type.elem_type = kind
    onnx.save(model, path)
    assert verify(path, tmp_path).failure == message


def test_the_command_prints_the_shapes_that_it_took(tmp_path, capsys):
    shard(model := stock_export("llama-optimum", tmp_path), tmp_path, 2)
    assert main(["verify", str(model), str(tmp_path), "--shapes", "past*:1x2x4x12"]) == 0
    assert capsys.readouterr().out.splitlines()[0] == (
        "inputs: input_ids:1x7,attention_mask:1x11,position_ids:1x7,"
        "past_key_values.0.key:1x2x4x12 and 3 more"
    )


def test_shapes_beyond_the_memory_get_one_message(tmp_path, capsys):
    shard(model := decoder(tmp_path / "model.onnx"), tmp_path, 2)
    assert main(["verify", str(model), str(tmp_path), "--shapes", f"ids:{2**28}x{2**28}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "error: out of memory" in line


def test_each_collective_is_compared_where_products_share_a_gather(tmp_path):
    shard(model := stock_export("flux-dynamo", tmp_path), tmp_path, 2)
    assert None not in [it.error for it in verify(model, tmp_path).blocks]


def test_made_up_inputs_are_ones_that_a_decoder_could_get(tmp_path):
    inputs = next(made_up.attempts(ir.load(stock_export("llama-optimum", tmp_path)).graph, {}))
    assert inputs["past_key_values.0.key"].shape == (2, 2, 3, 12)
    assert inputs["position_ids"].tolist() == [list(range(3, 10))] * 2
    assert inputs["attention_mask"].tolist() == [[1] * 10, [1] * 9 + [0]]
    assert (inputs["input_ids"].min(), inputs["input_ids"].max()) == (0, 100)


def test_the_memory_is_that_of_a_few_weights(tmp_path):
    """The model has 32 weights of 8 MiB in float16, each behind a Transpose that comes first."""
    size, count, graph = 8 << 20, 32, onnx.GraphProto(name="large")
    (tmp_path / "data").write_bytes((terms(0, size // 2, "f") / 45).astype(np.float16).tobytes())
    for index in range(count):
        weight = graph.initializer.add(name=f"w{index}", data_type=10, dims=[2048, 2048])
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="data")
        graph.node.insert(0, helper.make_node("Transpose", [weight.name], [f"t{index}"]))
        graph.node.append(helper.make_node("MatMul", [f"x{index}", f"t{index}"], [f"x{index + 1}"]))
    for values, name in (graph.input, "x0"), (graph.output, f"x{count}"):
        values.append(helper.make_tensor_value_info(name, 10, ["tokens", 2048]))
    (tmp_path / "rank0.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    shard(small := decoder(tmp_path / "small.onnx"), tmp_path / "small", 2)
    program = """
        import re, sys
        from trt_allreduce.onnx import verify
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        verify(*sys.argv[1:3])
        before = peak()
        assert verify(*sys.argv[3:]).passed
        print(peak() - before)"""
    (printed,) = run_python(program, small, tmp_path / "small", tmp_path / "rank0.onnx", tmp_path)
    assert int(printed) < size * count / 2
