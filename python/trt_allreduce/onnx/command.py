"""The command `trt-allreduce-onnx`."""

import argparse
import sys
from collections.abc import Sequence

from . import plugin_node
from .rewriter import rewrite


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    try:
        plugin_node.strategy_named(given.strategy)
        plugin_node.checked_group(given.group)
        plugin_node.checked_tag(given.first_tag)
        if given.rank is not None:
            plugin_node.checked_rank(given.rank)
    except ValueError as error:
        parser.error(str(error))
    try:
        report = rewrite(
            given.input,
            given.output,
            strategy=given.strategy,
            group=given.group,
            first_tag=given.first_tag,
            fuse=not given.no_fuse,
            rank=given.rank,
        )
    except (OSError, ValueError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    for rewritten in report.rewritten:
        print(f"rewrote {rewritten.node}: tag {rewritten.tag}")
    for tag in report.fused:
        print(f"fused tag {tag} with its residual and {report.epilogues[tag]}")
    for unfused in report.not_fused:
        print(f"did not fuse tag {unfused.tag}: {unfused.reason}")
    for left in report.left_alone:
        print(f"left {left.node}: {left.reason}")
    print(f"{given.output}: {len(report.rewritten)} rewritten, {len(report.left_alone)} left alone")
    for warning in report.warnings:
        print(f"{parser.prog}: warning: {warning}", file=sys.stderr)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trt-allreduce-onnx",
        description="Rewrite an ONNX model's DistCollective nodes into plugin "
        "nodes. Run it on each rank's file, with that rank's --rank and otherwise "
        "the same options.",
    )
    add = parser.add_argument
    add("input", help="the model, which is never changed")
    add("output", help="the model to write; in another folder, external data goes to OUTPUT.data")
    add("--rank", type=int, metavar="N", help="the rank whose weights these are; others then fail")
    add("--strategy", default="auto", help=f"{', '.join(plugin_node.STRATEGIES)} (default: auto)")
    add("--group", default="tp", help="the name that the communicator is bound to (default: tp)")
    add("--first-tag", type=int, default=1, metavar="N", help="where tags start (default: 1)")
    add("--no-fuse", action="store_true", help="leave each residual and norm as it is")
    return parser
