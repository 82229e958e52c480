"""Finds libtrt_allreduce.so and declares its C API. ctypes releases the GIL for every call."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from ctypes import (
    POINTER,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from .._errors import BY_STATUS, Error, UnavailableError
from .pip_tensorrt import load_pip_tensorrt

_PACKAGE = Path(__file__).parents[1]
DEVICE_CURRENT, DEVICE_HOST = -1, -2
NO_COLOR = -1
UNIQUE_ID_BYTES = 128
AUTO_STRATEGY, NCCL_STRATEGY = 0, 4
PATTERNS = {"all_gather": 0, "reduce_scatter": 1, "all_to_all": 2}
NORMS = {"rms_norm": 0, "layer_norm": 1}
ACTIVATIONS = {"identity": 0, "silu": 1, "gelu": 2, "gelu_tanh": 3}


class Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("timeout_seconds", c_double),
        ("workspace_bytes", c_size_t),
        ("tuning_table", c_char_p),
        ("allow_inexact", c_int),
        ("abort_setup", POINTER(c_int)),
        ("exact_only", c_int),
        ("max_blocks", c_size_t),
        ("transport", c_int),
        ("compression", c_char_p),
    )


class Norm(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("kind", c_int),
        ("dtype", c_int),
        ("weight_dtype", c_int),
        ("eps", c_float),
        ("weight_offset", c_float),
        ("fp8_output", c_int),
        ("out_scale", c_float),
        ("rows", c_size_t),
        ("hidden", c_size_t),
        ("input", c_void_p),
        ("residual", c_void_p),
        ("bias", c_void_p),
        ("weight", c_void_p),
        ("shift", c_void_p),
        ("normed", c_void_p),
        ("new_residual", c_void_p),
    )


class RowParallel(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("dtype", c_int),
        ("tokens", c_size_t),
        ("depth", c_size_t),
        ("width", c_size_t),
        ("input", c_void_p),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("residual", c_void_p),
        ("output", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_size_t),
    )


class ColumnParallel(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("dtype", c_int),
        ("norm", c_int),
        ("norm_dtype", c_int),
        ("activation", c_int),
        ("eps", c_float),
        ("weight_offset", c_float),
        ("tokens", c_size_t),
        ("depth", c_size_t),
        ("width", c_size_t),
        ("input", c_void_p),
        ("norm_weight", c_void_p),
        ("shift", c_void_p),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("gate", c_void_p),
        ("gate_bias", c_void_p),
        ("output", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_size_t),
    )


class PlanInfo(ctypes.Structure):
    _fields_ = (
        ("world_size", c_int),
        ("input_shards", c_int),
        ("output_shards", c_int),
        ("allows_in_place", c_int),
        ("granule_bytes", c_size_t),
    )


class Limits(ctypes.Structure):
    _fields_ = (
        ("node_ranks", c_size_t),
        ("world_size", c_size_t),
        ("field_bytes", c_size_t),
        ("hidden", c_size_t),
        ("plan_bytes", c_size_t),
    )


class Operation(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint64)
        for name in """rank graph waits to source bytes to_context source_context rows to_row_pitch
        source_row_pitch planes to_plane_pitch source_plane_pitch""".split()
    )


# What a function has made, and the handle that owns it.
_OWNED = POINTER(c_void_p), POINTER(c_void_p)
# A collective's last arguments: the type, the strategy, the tag and the stream.
_TRAILING = c_int, c_int, c_uint32, c_void_p
_ARGUMENTS: dict[str, list[Any]] = {
    "all_reduce": [*[c_void_p] * 3, c_size_t, *_TRAILING],
    "all_reduce_norm": [c_void_p, c_char_p, *_TRAILING[1:]],
    "bound_comm_id": [c_char_p, POINTER(c_uint64)],
    "comm_abort": [c_void_p],
    "comm_alloc": [c_void_p, c_size_t, POINTER(c_void_p)],
    "comm_bind": [c_void_p, c_char_p],
    "comm_call_counts": [c_void_p, POINTER(c_uint64), POINTER(c_uint64)],
    "comm_create": [POINTER(c_void_p), c_int, c_int, c_char_p, c_int, POINTER(Options)],
    "comm_create_from_env": [POINTER(c_void_p), c_int, POINTER(Options)],
    "comm_destroy": [c_void_p],
    "comm_id": [c_void_p],
    "comm_prepare_plan": [c_void_p, c_void_p],
    "comm_rank": [c_void_p],
    "comm_refuse": [c_void_p, c_char_p],
    "comm_split": [c_void_p, c_int, c_int, POINTER(c_void_p)],
    "comm_status": [c_void_p],
    "comm_synchronize": [c_void_p, c_void_p],
    "comm_transport": [c_void_p],
    "comm_unbind": [c_void_p],
    "comm_uses_nccl": [c_void_p],
    "comm_world_size": [c_void_p],
    "context_get": [c_int, POINTER(c_void_p), POINTER(c_int)],
    "context_pop": [],
    "context_push": [c_void_p],
    "context_synchronize": [c_void_p],
    "exchange": [c_void_p, c_int, c_void_p, c_void_p, c_size_t, c_size_t, *_TRAILING],
    "free": [c_void_p],
    "get_limits": [],
    "gpu_count": [POINTER(c_int)],
    "gpu_multiprocessors": [c_int, POINTER(c_int)],
    "gpu_name": [c_int, c_char_p],
    "gpu_of": [c_void_p, POINTER(c_int)],
    "last_error": [],
    "main": [c_int, POINTER(c_char_p)],
    "matmul_all_reduce": [c_void_p, c_char_p, *_TRAILING[1:]],
    "norm_matmul": [c_void_p, c_char_p, c_void_p],
    "owner_destroy": [c_void_p],
    "plan_describe": [c_void_p, POINTER(PlanInfo)],
    "plan_destroy": [c_void_p],
    "plan_parse": [POINTER(c_void_p), c_void_p, c_size_t],
    "product_scratch_bytes": [c_size_t] * 3,
    "run_plan": [*[c_void_p] * 4, c_size_t, c_int, c_uint32, c_void_p],
    "register_plugins": [],
    "runner_allocate": [c_void_p, c_int, c_size_t, *_OWNED],
    "runner_attach": [c_void_p, c_int, c_void_p],
    "runner_begin_capture": [c_void_p, c_int],
    "runner_create": [POINTER(c_void_p), POINTER(c_int), c_int, c_size_t, POINTER(c_void_p)],
    "runner_destroy": [c_void_p],
    "runner_end_capture": [c_void_p, c_int, *_OWNED],
    "runner_run": [c_void_p, c_void_p, c_size_t, POINTER(c_int)],
    "runner_stream": [c_void_p, c_int, POINTER(c_void_p)],
    "runner_wait": [c_void_p, POINTER(c_int)],
    "strategy_name": [c_int],
    "strategy_parse": [c_char_p, POINTER(c_int)],
    "stream_allocate": [c_void_p, c_void_p, c_size_t, *_OWNED],
    "stream_synchronize": [c_void_p, c_void_p],
    "transport_name": [c_int],
    "transport_parse": [c_char_p, POINTER(c_int)],
    "unique_id_create": [c_char_p],
    "unique_id_create_at": [c_char_p, c_char_p],
    "version": [],
}
_RESULTS: dict[str, Any] = {
    **dict.fromkeys(["last_error", "strategy_name", "transport_name", "version"], c_char_p),
    **dict.fromkeys(["comm_destroy", "owner_destroy", "plan_destroy", "runner_destroy"], None),
    "comm_id": c_uint64,
    "get_limits": POINTER(Limits),
    "product_scratch_bytes": c_size_t,
}


def library_path() -> str:
    """The shared library, for TensorRT's `load_library`, trtexec, Triton and linkers."""
    packaged = _PACKAGE / "lib" / "libtrt_allreduce.so"
    return os.path.abspath(os.environ.get("TRTAR_LIBRARY") or packaged)


def include_path() -> str:
    """The folder of `trt_allreduce.h`."""
    return str(_PACKAGE / "include")


def version() -> str:
    """The library's version."""
    return str(library().trtar_version().decode())


@functools.cache
def library() -> ctypes.CDLL:
    """Opening it loads a TensorRT, so this waits for the first use: the program may choose one."""
    load_pip_tensorrt()
    try:
        opened = ctypes.CDLL(library_path())
    except OSError as cause:
        raise UnavailableError(f"{cause}: install the wheel, or set TRTAR_LIBRARY") from None
    for name, arguments in _ARGUMENTS.items():
        function = getattr(opened, f"trtar_{name}")
        function.argtypes, function.restype = arguments, _RESULTS.get(name, c_int)
    return opened


def limits() -> Limits:
    found: Limits = library().trtar_get_limits().contents
    return found


def packer(kind: Any, *leading: Any) -> Callable[..., bytes]:
    """Packs a call's struct, quicker than ctypes. `leading` are the fields after its size."""
    layout = struct.Struct("".join(field._type_ for _, field in kind._fields_))
    return functools.partial(layout.pack, ctypes.sizeof(kind), *leading)


def check(status: int) -> None:
    """Raises for a failed call. The message is thread-local, so call this on the same thread."""
    if status:
        raise BY_STATUS.get(status, Error)(library().trtar_last_error().decode(errors="replace"))
