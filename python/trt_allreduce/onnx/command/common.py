"""The options and the lines of output that subcommands share."""

import argparse
from collections.abc import Callable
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
    for tag in report.fused:
        print(f"fused tag {tag} with its residual and {report.epilogues[tag]}")
    for unfused in report.not_fused:
        print(f"did not fuse tag {unfused.tag}: {unfused.reason}")


def shapes_option(parser: Any) -> Callable[..., Any]:
    return partial(parser.add_argument, type=checked(inputs.parse), metavar="NAME:1x128,...")
