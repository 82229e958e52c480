"""The subcommand `build`."""

import argparse
from functools import partial
from typing import Any

from ..building.build import build
from .common import FOLDER, shapes_option


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The flags are trtexec's, and a * in an input's name stands for any text."
    add, shapes = parser.add_argument, shapes_option(parser)
    add("folder", help=FOLDER)
    shapes("--minShapes", dest="min_shapes", help="the least shapes (default: the optimum)")
    shapes("--optShapes", "--shapes", dest="opt_shapes", help="the optimum (default: the largest)")
    shapes("--maxShapes", dest="max_shapes", help="the largest shapes (default: the optimum)")
    add("--cache", metavar="BATCHxLENGTH", help="for a decoder: the largest of `Session.cache`")
    add("--builderOptimizationLevel", dest="level", type=int, default=3, help="0 to 5 (default: 3)")
    add("--noTF32", dest="tf32", action="store_false", help="multiply float32 with all of its bits")
    add("--timingCacheFile", dest="timing_cache", help="default: timing.cache in the folder")


def run(folder: str, **options: Any) -> None:
    built = build(folder, progress=partial(print, flush=True), **options)
    print(f"{folder}: {len(built)} built")
