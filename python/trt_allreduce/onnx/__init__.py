"""Makes the plugins' ONNX nodes, and rewrites a model to use them. Needs only `onnx`."""

from importlib.util import find_spec

if not find_spec("onnx"):
    raise ModuleNotFoundError("rewriting a model needs the package onnx: pip install onnx")

from .plugin_node import make_node, make_opsetid
from .report import LeftAlone, NotFused, Report, Rewritten
from .rewriter import rewrite

__all__ = ["LeftAlone", "NotFused", "Report", "Rewritten", "make_node", "make_opsetid", "rewrite"]
