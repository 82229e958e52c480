"""Puts the shared library and its header in the wheel."""

import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "libtrt_allreduce.so"


class NativeFiles(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = os.environ.get("TRTAR_LIBRARY") or build_library(Path(self.root))
        build_data["force_include"] |= {
            os.path.abspath(library): f"trt_allreduce/lib/{LIBRARY}",
            "include/trt_allreduce.h": "trt_allreduce/include/trt_allreduce.h",
        }
        # ctypes needs no particular interpreter.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
        build_data["pure_python"] = False


def build_library(root: Path) -> Path:
    if not shutil.which("cargo"):
        raise RuntimeError("building trt-allreduce needs Rust 1.90 or later: cargo is not on PATH")
    # Not `make`'s folder: a build remembers its nvcc, and pip deletes ours.
    target = root / os.environ.get("CARGO_TARGET_DIR", "target") / "wheel"
    subprocess.run(
        ["cargo", "build", "--release", "--locked", "--lib", "--target-dir", target],
        cwd=root,
        env=os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), *nvcc_folders()])},
        check=True,
    )
    return target / "release" / LIBRARY


def nvcc_folders() -> list[str]:
    """An installed toolkit comes before that of the build requirements."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    required = [os.path.dirname(file.locate()) for file in files if file.name == "nvcc"]
    return ["/usr/local/cuda/bin", *required]
