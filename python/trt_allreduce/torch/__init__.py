"""Importing this registers `torch.ops.trt_allreduce` and a backend for torch.distributed."""

from . import _exporting
from ._backend import BACKEND, ProcessGroup
from ._groups import communicator_of

_exporting.register()

__all__ = ["BACKEND", "ProcessGroup", "communicator_of"]
