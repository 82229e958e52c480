"""Follows docs/tutorial.md, with the code that stands on the page.

A `python` block is saved under the name on its first line, and a `sh` block is run. The lines of a
`text` block must be among those that the `sh` block before it printed, with "..." for any text.
A comment above a `sh` block may say "not tested", "needs a GPU" or "fails".
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import OPEN_MPI, ROOT, need_program, private_network, run
from support_release import each_version

BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMPILER = re.compile(r"(^|-)(g?cc|[cg]\+\+|c89|c99|clang|nvcc|cargo|rust)")
# What the released page shows, and what `shard` prints in its place since its report has changed.
REWORDED = {"split the MLP that ends in y: all-reduce, tag 1": "split: 1 MLP"} | {
    f"rank {rank} holds 50.0% of the blocks' weights, and 50.0% of all": (
        f"rank {rank} holds 32.8kB, 50.0% of the weights"
    )
    for rank in (0, 1)
}


def follow_tutorial(page, folder, path, with_gpu):
    """Returns how many expected lines it found."""
    need_program("mpirun")
    variables = os.environ | OPEN_MPI | {"PATH": path, "REPOSITORY": str(page.parents[1])}
    # Each block has a shell of its own, which hands its exported variables on through a file.
    (folder / "exported").touch()
    printed, found = None, 0
    for note, language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            (folder / code.splitlines()[0].removeprefix("# ")).write_text(code)
        elif language == "text":
            for line in code.splitlines() if printed is not None else []:
                line = REWORDED.get(line, line)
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


@pytest.fixture(scope="module")
def path_with_only_the_wheel(tmp_path_factory):
    """A fresh environment that holds the wheel, and then all other programs but compilers."""
    if not (wheel := os.environ.get("TRTAR_WHEEL")):
        pytest.skip("needs the wheel that scripts/test-wheel makes")
    venv, programs = tmp_path_factory.mktemp("venv"), tmp_path_factory.mktemp("programs")
    for folder in map(Path, os.get_exec_path()):
        for program in folder.glob("*"):
            if not COMPILER.search(program.name) and not os.path.lexists(programs / program.name):
                (programs / program.name).symlink_to(program)
    path = f"{venv / 'bin'}:{programs}"
    assert not any(shutil.which(it, path=path) for it in ("cc", "g++", "nvcc", "cargo", "rustc"))
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    run(*pip, "install", "--no-compile", f"{wheel}[onnx]", timeout=600, PATH=path)
    return path


@pytest.mark.parametrize("page", each_version("docs/tutorial.md"))
def test_the_wheel_runs_the_steps_that_need_no_gpu(page, tmp_path, path_with_only_the_wheel):
    expected = follow_tutorial(page, tmp_path, path_with_only_the_wheel, with_gpu=False)
    assert expected == 13


@pytest.mark.gpu
def test_the_whole_tutorial(tmp_path, with_builder):
    need_program("nvcc")
    if not os.environ.get("TENSORRT"):
        pytest.skip("needs TensorRT: set TENSORRT to the folder of its include and lib")
    # `python` and `trt-allreduce` must be those of the environment under test.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    assert follow_tutorial(ROOT / "docs/tutorial.md", tmp_path, path, with_gpu=True) == 17
