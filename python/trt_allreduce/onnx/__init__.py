"""Turns a model's `DistCollective` all-reduce nodes into this plugin's. Needs only `onnx`."""

from importlib.util import find_spec

if not find_spec("onnx"):
    raise ModuleNotFoundError("rewriting a model needs the package onnx: pip install onnx")

from .rewriter import LeftAlone, Report, Rewritten, rewrite

__all__ = ["LeftAlone", "Report", "Rewritten", "rewrite"]
