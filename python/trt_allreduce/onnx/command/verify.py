"""The subcommand `verify`."""

import argparse
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..verifying.verdict import Verdict
from ..verifying.verify import verify
from .common import FOLDER, shapes_option


def add_options(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    add("model", help="the whole model")
    add("folder", help=FOLDER)
    source.add_argument("--inputs", metavar="FILE", help="an array for each input, by numpy.savez")
    shapes_option(source)("--shapes", help="shapes for the made-up inputs")
    add("--tolerance", type=float, help="the largest relative error that passes")
    add("--engines", action="store_true", help="run the built engines on the GPUs")
    add("--devices", metavar="0,1,...", help="with --engines, each rank's GPU")


def run(inputs: str | None, **options: Any) -> bool:
    verdict = verify(inputs=None if inputs is None else _read_arrays(inputs), **options)
    if verdict.shapes:
        print(f"inputs: {_shapes(verdict)}")
    for it in verdict.errors:
        outcome = "ok" if it.error <= it.tolerance else "FAILED"
        limit = f" of {it.tolerance:.1e}" if options["engines"] else ""
        print(f"{outcome:6} {it.error:.1e}{limit}  {it.output}")
    if verdict.failure:
        print(f"FAILED: {verdict.failure}")
    elif verdict.blocks:
        compared = sum(it.error is not None for it in verdict.blocks)
        print(f"compared the result of {compared} of the {len(verdict.blocks)} collectives")
    if verdict.errors and not verdict.unchecked:
        print(_summary(verdict, "engines" if options["engines"] else "ranks"))
    return not verdict.passed


def _shapes(verdict: Verdict, most: int = 4) -> str:
    """As `--shapes` takes them."""
    own = [f"{name}:{'x'.join(map(str, it)) or 'scalar'}" for name, it in verdict.shapes.items()]
    return ",".join(own[:most]) + f" and {len(own) - most} more" * (len(own) > most)


def _summary(verdict: Verdict, subject: str) -> str:
    match = "match" if verdict.passed else "do not match"
    return f"the {subject} {match} the whole model within {verdict.tolerance:.2g}"


def _read_arrays(path: str) -> dict[str, Any]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (BadZipFile, EOFError, TypeError, ValueError):
        raise ValueError(f"{path} is not a file of numpy.savez") from None
