"""The command `trt-allreduce-onnx`. Each option is stored under its function's keyword."""

import argparse
import sys
from collections.abc import Sequence

from ..._errors import Error
from . import build, rewrite, shard, verify
from .common import PROGRAM


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(PROGRAM, description="Run an ONNX model on several GPUs.")
    commands = parser.add_subparsers(required=True)
    for name, module, summary in (
        ("shard", shard, "split a model's attention, MLPs and output head"),
        ("verify", verify, "compare the ranks, or their engines, with the whole model"),
        ("build", build, "build each rank's TensorRT engine"),
        ("rewrite", rewrite, "replace one rank's DistCollective nodes"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        module.add_options(command)
    try:
        options = vars(parser.parse_args(arguments))
        return int(options.pop("run")(**options) or 0)
    except (Error, OSError, ValueError, ImportError) as error:
        print(f"{PROGRAM}: error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"{PROGRAM}: error: out of memory. {error}".strip(), file=sys.stderr)
        return 1
