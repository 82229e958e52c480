"""The subcommand `shard`."""

import argparse
import sys
from collections import Counter
from typing import Any

from tqdm import tqdm

from ..sharding.report import ShardReport
from ..sharding.shard import shard
from .common import PROGRAM, node_options, print_fusion


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="the whole model, which is never changed")
    add("--ranks", type=int, required=True, metavar="N", help="how many GPUs it will run on")
    add("-o", "--output", required=True, metavar="DIR", help="the folder for rank0.onnx and so on")
    node_options(parser)
    add("--fuse-products", action="store_true", help="also fuse the products beside each sum")
    add("-v", "--verbose", action="store_true", help="list every block and every whole product")


def run(model: str, output: str, verbose: bool, **options: Any) -> None:
    report = shard(model, output, **options)
    if verbose:
        _print_details(report)
    for rank, size in enumerate(report.weight_bytes):
        print(f"rank {rank} holds {_size(size)}, {report.weight_shares[rank]:.1%} of the weights")
    kinds = Counter(block.kind for block in report.blocks)
    print(f"split: {', '.join(_counted(count, kind) for kind, count in kinds.items())}")
    sums = _counted(report.all_reduces, "all-reduce")
    print(f"a run has {sums} and {_counted(report.all_gathers, 'all-gather')}")
    print_fusion(report.fusion)
    if names := report.split_tensors:
        print(f"inputs and outputs that stay split: {len(names)}, such as {names[0]}")
    if report.whole_weights:
        print("whole on every rank:")
    total = report.weight_bytes[0] / report.weight_shares[0]
    for whole in report.whole_weights:
        first, *others = whole.tensors
        names = [first, f"{len(others)} more"] if others else [first]
        print(f"  {_size(whole.bytes)} ({whole.bytes / total:.1%}) in {' and '.join(names)}")
        print(f"    {whole.reason}")
    for warning in report.warnings:
        print(f"{PROGRAM}: warning: {warning}", file=sys.stderr)


def _print_details(report: ShardReport) -> None:
    for block in report.blocks:
        collective = "all-gather" if block.kind in ("output head", "modulation") else "all-reduce"
        print(f"split the {block.kind} that ends in {block.node}: {collective}, tag {block.tag}")
    for whole in report.left_whole:
        print(f"left {whole.node} whole: {whole.reason}")
    for name in report.split_tensors:
        print(f"{name} stays split")


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
