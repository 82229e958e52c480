"""The subcommand `shard`."""

import argparse
from typing import Any

from ..sharding.shard import shard
from .common import node_options, print_fusion


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="the whole model, which is never changed")
    add("--ranks", type=int, required=True, metavar="N", help="how many GPUs it will run on")
    add("-o", "--output", required=True, metavar="DIR", help="the folder for rank0.onnx and so on")
    node_options(parser)
    add("--fuse-products", action="store_true", help="also fuse the products beside each sum")


def run(model: str, output: str, **options: Any) -> None:
    report = shard(model, output, **options)
    for block in report.blocks:
        collective = "all-gather" if block.kind == "output head" else "all-reduce"
        print(f"split the {block.kind} that ends in {block.node}: {collective}, tag {block.tag}")
    print_fusion(report.fusion)
    for whole in report.left_whole:
        print(f"left {whole.node} whole: {whole.reason}")
    if report.split_tensors:
        print(f"these inputs and outputs stay split: {', '.join(report.split_tensors)}")
    shares = zip(report.block_shares, report.weight_shares, strict=True)
    for rank, (of_blocks, of_all) in enumerate(shares):
        print(f"rank {rank} holds {of_blocks:.1%} of the blocks' weights, and {of_all:.1%} of all")
    print(
        f"{output}: {len(report.blocks)} blocks split, {len(report.fusion.fused)} norms "
        f"fused, {len(report.left_whole)} products left whole"
    )
