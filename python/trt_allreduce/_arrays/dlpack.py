"""Reads a DLPack capsule without consuming it, so its own destructor releases the array."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

from .._errors import InvalidArgumentError
from .._native.arguments import FP8
from .._native.device import HOST
from .._native.driver import LEGACY_STREAM
from .view import Reading, is_row_major

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FLOAT8_E4M3FN = 10
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_dlpack(array: Any, stream: int) -> Reading:
    """DLPack has the array's library make `stream` wait for its pending work on the array."""
    device_type, index = array.__dlpack_device__()
    if device_type in _CUDA_DEVICES:
        device, consumer = f"cuda:{index}", stream or LEGACY_STREAM
    else:
        device = HOST if device_type in _HOST_DEVICES else f"DLPack device type {device_type}"
        consumer = None
    capsule = _export(array, consumer)
    tensor, writable = _open(capsule)
    kind = _KINDS.get(tensor.kind, f"DLPack kind {tensor.kind} of ")
    name = FP8.name if tensor.kind == _FLOAT8_E4M3FN else f"{kind}{tensor.bits}"
    lanes = "" if tensor.lanes == 1 else f"x{tensor.lanes}"
    shape = tensor.shape[: tensor.ndim]
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    metadata = tuple(shape), name + lanes, device, is_row_major(shape, strides, 1), writable
    return tensor.data + tensor.byte_offset, metadata, capsule


def _export(array: Any, stream: int | None) -> object:
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            return array.__dlpack__(stream=stream)
    except BufferError as cause:
        raise InvalidArgumentError(f"the array refuses DLPack: {cause}") from cause


def _open(capsule: object) -> tuple[_Tensor, bool]:
    """The tensor, and whether a write to it is allowed and reaches the array."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        # Before DLPack 1.0 there is no read-only flag, and the array may be immutable, like JAX's.
        return _Tensor.from_address(address), False
    versioned = _Versioned.from_address(address)
    if name != b"dltensor_versioned" or versioned.major != 1:
        raise InvalidArgumentError("the array's DLPack capsule is of an unknown version")
    return versioned.tensor, not versioned.flags & (_READ_ONLY | _IS_COPIED)
