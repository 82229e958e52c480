"""Splits an ONNX model over ranks, or rewrites one that is split, to use the plugins."""

from importlib.util import find_spec

if not all(map(find_spec, ["onnx", "onnx_ir", "tqdm"])):
    raise ModuleNotFoundError("ONNX models need more packages: pip install 'trt-allreduce[onnx]'")

from .building.build import build
from .graph.plugins import make_node, make_opsetid
from .report import FusedProduct, LeftAlone, NotFused, Report, Rewritten
from .rewriting.rewrite import rewrite
from .sharding.report import ShardReport, SplitBlock, WholeProduct, WholeWeights
from .sharding.shard import shard
from .verifying.evaluation import evaluator
from .verifying.verdict import BlockError, OutputError, Verdict
from .verifying.verify import verify

__all__ = [
    "FusedProduct",
    "BlockError",
    "LeftAlone",
    "NotFused",
    "OutputError",
    "Report",
    "Rewritten",
    "ShardReport",
    "SplitBlock",
    "Verdict",
    "WholeProduct",
    "WholeWeights",
    "build",
    "evaluator",
    "make_node",
    "make_opsetid",
    "rewrite",
    "shard",
    "verify",
]
