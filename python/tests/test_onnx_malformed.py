"""What `rewrite` says of a damaged model, a folder as its output, and a missing package."""

from pathlib import Path

import onnx
import pytest
from onnx import helper
from support import run_python
from support_rewrite import collective, function, model_of

from trt_allreduce.onnx import rewrite


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "missing"),
    [
        ("MatMul", ["x"], ["t"], "input B"),
        ("Add", ["", "x"], ["t"], "input A"),
        ("Concat", [], ["t"], "input inputs"),
        ("Relu", ["x"], [], "output Y"),
    ],
)
@pytest.mark.parametrize("in_a_function", [False, True])
def test_a_node_that_lacks_a_tensor_is_named(op_type, inputs, outputs, missing, in_a_function):
    body = helper.make_node(op_type, inputs, outputs, "bad"), collective()
    functions = [function("inner", *body)] if in_a_function else []
    onnx.save(model_of(*body[in_a_function:], functions=functions), "in.onnx")
    with pytest.raises(ValueError, match=f"malformed: the {op_type} bad lacks its {missing}"):
        rewrite("in.onnx", "out.onnx")


@pytest.mark.parametrize("text", [b"middle", b"first", b"Relu", b"shard", b"maker", b"note"])
def test_text_that_is_not_utf_8_is_shown(text):
    model = model_of(helper.make_node("Relu", ["x"], ["middle"], "first"), collective("middle"))
    model.producer_name = "maker"
    model.metadata_props.add(key="key", value="note")
    Path("in.onnx").write_bytes(model.SerializeToString().replace(text, b"\xff" + text[1:]))
    with pytest.raises(ValueError, match=rf"the text b'\\xff{text[1:].decode()}' is not UTF-8"):
        rewrite("in.onnx", "out.onnx")


@pytest.mark.parametrize("target", ["new/", "new/.", "new/.."])
def test_the_name_of_a_folder_does_not_become_a_files(tmp_path, target):
    onnx.save(model_of(collective()), "in.onnx")
    with pytest.raises(ValueError, match="is a folder: name a file to write"):
        rewrite("in.onnx", target)
    assert [it.name for it in tmp_path.iterdir()] == ["in.onnx"]


def test_the_command_names_a_missing_package_in_one_line():
    (line,) = run_python("""
import sys
from trt_allreduce._command import onnx_main
sys.modules["onnx_ir"] = None
try:
    onnx_main()
except SystemExit as end:
    print(end.code)
""")
    assert line.startswith("trt-allreduce-onnx: error: ") and "pip install" in line
