"""The options and the lines of output that subcommands share."""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..._native.arguments import strategy_named
from ..graph import inputs, plugins
from ..report import Report

PROGRAM = "trt-allreduce-onnx"
FOLDER = "the folder of rank0.onnx and so on"


def checked(check: Callable[[Any], Any], convert: type = str) -> Callable[[str], Any]:
    """argparse would replace a ValueError's message by one of its own."""

    def parse(text: str) -> Any:
        value = convert(text)
        try:
            return check(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    parse.__name__ = convert.__name__
    return parse


def node_options(parser: argparse.ArgumentParser) -> None:
    add, strategy = parser.add_argument, checked(strategy_named)
    group, tag = checked(plugins.checked_group), checked(plugins.checked_tag, int)
    add("--strategy", type=strategy, default="auto", help="auto, oneshot, twoshot, ring or nccl")
    add("--group", type=group, default="tp", help="the communicator's bound name (default: tp)")
    add("--first-tag", type=tag, default=1, metavar="N", help="where tags start (default: 1)")
    add("--no-fuse", dest="fuse", action="store_false", help="leave each norm as it is")


def print_fusion(report: Report) -> None:
    counts = Counter(it.plugin for it in report.products)
    for plugin, partner in ("NormMatMul", "norm"), ("MatMulAllReduce", "sum"):
        if count := counts[plugin]:
            own = f"products with their {partner}s" if count > 1 else f"product with its {partner}"
            print(f"fused {count} {own}, in {plugin}")
    epilogues = ((tag, report.epilogues[tag]) for tag in report.fused)
    print_alike(f"fused tag {tag} with its residual and {norm}" for tag, norm in epilogues)
    print_alike(f"did not fuse tag {it.tag}: {it.reason}" for it in report.not_fused)
    for prefix, left in ("", report.products_left), ("the residual of ", report.residuals_left):
        lines = [f"did not fuse {prefix}{it.node}: {it.reason}" for it in left]
        print_alike(lines, [it.reason for it in left], most=1)


def print_alike(lines: Iterable[str], kinds: Iterable[str] = (), most: int = 4) -> None:
    """Of more than `most` lines of one kind, prints the first and counts the rest.

    By default, lines are of one kind if they differ only in numbers, as those of two layers do.
    """
    lines, alike = list(lines), defaultdict(list)
    for line, kind in zip(lines, kinds or (re.sub(r"\d+", "", it) for it in lines), strict=True):
        alike[kind].append(line)
    for first, *others in alike.values():
        is_long = len(others) >= most
        print(f"{first} (and {len(others)} more)" if is_long else "\n".join([first, *others]))


def shapes_option(parser: Any) -> Callable[..., Any]:
    return partial(parser.add_argument, type=checked(inputs.parse), metavar="NAME:1x128,...")
