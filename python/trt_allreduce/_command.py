"""The commands: `trt-allreduce`, which lives in the library, and `trt-allreduce-onnx`."""

import os
import signal
import sys
from ctypes import c_char_p

from ._native.library import library


def main() -> int:
    # Python's handler would not run until the command returned. The command installs its own.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = [os.fsencode(word) for word in (os.path.abspath(sys.argv[0]), *sys.argv[1:])]
    argv = (c_char_p * (len(arguments) + 1))(*arguments)
    return int(library().trtar_main(len(arguments), argv))


def onnx_main() -> int:
    """The command's own package cannot be imported without the optional ones that it needs."""
    try:
        from .onnx.command import main as run
    except ImportError as error:
        sys.exit(f"trt-allreduce-onnx: error: {error}")
    return run()
