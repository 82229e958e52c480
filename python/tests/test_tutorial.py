"""Follows docs/tutorial.md, with the code that stands on the page.

A `python` block is saved under the name on its first line, and a `sh` block is run. The lines of a
`text` block must be among those that the `sh` block before it printed, with "..." for any text.
A comment above a `sh` block may say "not tested", "needs a GPU" or "fails".
"""

import os
import re
import subprocess
import sys

import pytest
from support import OPEN_MPI, ROOT, need_module, need_program, private_network

BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def follow_tutorial(folder, with_gpu):
    """Returns how many expected lines it found."""
    need_program("mpirun")
    need_module("onnx")
    # `python` and `trt-allreduce` must be those of the environment under test.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = os.environ | OPEN_MPI | {"PATH": path, "REPOSITORY": str(ROOT)}
    # Each block has a shell of its own, which hands its exported variables on through a file.
    (folder / "exported").touch()
    printed, found = None, 0
    for note, language, code in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if language == "python":
            (folder / code.splitlines()[0].removeprefix("# ")).write_text(code)
        elif language == "text":
            for line in code.splitlines() if printed is not None else []:
                assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed
                found += 1
        elif "not tested" in note or ("needs a GPU" in note and not with_gpu):
            printed = None
        else:
            assert language == "sh"
            script = f". ./exported\n{code}export -p >exported"
            # SIGTERM, unlike the SIGKILL of subprocess's timeout, lets mpirun end its ranks.
            ended = subprocess.run(
                [*private_network(), "timeout", "300", "sh", "-ec", script],
                cwd=folder,
                env=variables,
                capture_output=True,
                text=True,
                errors="replace",
            )
            printed = ended.stdout + ended.stderr
            print(f"$ {code}{printed}")
            assert ended.returncode == (1 if "fails" in note else 0), code + printed
    return found


def test_the_tutorial_without_its_gpu_steps(tmp_path):
    assert follow_tutorial(tmp_path, with_gpu=False) == 13


@pytest.mark.gpu
def test_the_whole_tutorial(tmp_path, with_builder):
    need_program("nvcc")
    if not os.environ.get("TENSORRT"):
        pytest.skip("needs TensorRT: set TENSORRT to the folder of its include and lib")
    assert follow_tutorial(tmp_path, with_gpu=True) == 17
