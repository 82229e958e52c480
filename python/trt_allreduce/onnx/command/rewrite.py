"""The subcommand `rewrite`."""

import argparse
import sys
from typing import Any

from ..graph import plugins
from ..rewriting.rewrite import rewrite
from .common import PROGRAM, checked, node_options, print_fusion


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Run it on each rank's file, with that --rank and otherwise the same options."
    add, rank = parser.add_argument, checked(plugins.checked_rank, int)
    add("input", help="the model, which is never changed")
    add("output", help="the model to write; in another folder, external data is copied beside it")
    add("--rank", type=rank, metavar="N", help="the rank whose weights these are; others then fail")
    node_options(parser)


def run(input: str, output: str, **options: Any) -> None:
    report = rewrite(input, output, **options)
    for rewritten in report.rewritten:
        print(f"rewrote {rewritten.node}: tag {rewritten.tag}")
    print_fusion(report)
    for left in report.left_alone:
        print(f"left {left.node}: {left.reason}")
    print(f"{output}: {len(report.rewritten)} rewritten, {len(report.left_alone)} left alone")
    for warning in report.warnings:
        print(f"{PROGRAM}: warning: {warning}", file=sys.stderr)
