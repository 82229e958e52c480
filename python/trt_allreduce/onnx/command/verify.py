"""The subcommand `verify`."""

import argparse
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..verifying.verify import verify
from .common import FOLDER, shapes_option


def add_options(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    add("model", help="the whole model")
    add("folder", help=FOLDER)
    source.add_argument("--inputs", metavar="FILE", help="an array for each input, by numpy.savez")
    shapes_option(source)("--shapes", help="shapes for the made-up inputs")
    add("--tolerance", type=float, help="the largest error, over an output's largest value")


def run(inputs: str | None, **options: Any) -> bool:
    verdict = verify(inputs=None if inputs is None else _read_arrays(inputs), **options)
    for it in verdict.errors:
        outcome = "ok" if it.error <= verdict.tolerance else "FAILED"
        print(f"{outcome:6} {it.error:.1e}  {it.output}")
    match = "match" if verdict.passed else "do not match"
    summary = f"the ranks {match} the whole model within {verdict.tolerance:g}"
    print(f"FAILED: {verdict.failure}" if verdict.failure else summary)
    return not verdict.passed


def _read_arrays(path: str) -> dict[str, Any]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (BadZipFile, EOFError, TypeError, ValueError):
        raise ValueError(f"{path} is not a file of numpy.savez") from None
