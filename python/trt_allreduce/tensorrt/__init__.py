"""The plugins in TensorRT's Python API: load them, add their layers, give them a communicator."""

from ._layers import (
    add_all_gather,
    add_all_reduce,
    add_all_reduce_layer_norm,
    add_all_reduce_rms_norm,
    add_all_to_all,
    add_matmul_all_reduce,
    add_norm_matmul,
    add_reduce_scatter,
    create_all_reduce,
    load_plugin,
)
from ._runtime import create_context
from ._session.cache import Cache
from ._session.session import Session
from ._session.tensors import Resident, TensorSpec

__all__ = [
    "Cache",
    "Resident",
    "Session",
    "TensorSpec",
    "add_all_gather",
    "add_all_reduce",
    "add_all_reduce_layer_norm",
    "add_all_reduce_rms_norm",
    "add_all_to_all",
    "add_matmul_all_reduce",
    "add_norm_matmul",
    "add_reduce_scatter",
    "create_all_reduce",
    "create_context",
    "load_plugin",
]
