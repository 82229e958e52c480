"""Checks plain arguments for the C API. ctypes alone would silently truncate or coerce bad ones."""

import functools
import numbers
import operator
import os
import re
from ctypes import c_int
from typing import Any, NamedTuple

import numpy

from .._errors import InvalidArgumentError
from .library import ACTIVATIONS, NORMS, check, library


class DType(NamedTuple):
    name: str
    code: int
    size: int
    # The C API counts a type that it cannot sum in bytes, so an element is then `size` units.
    units: int = 1


FLOAT16, BFLOAT16, FLOAT32 = DType("float16", 0, 2), DType("bfloat16", 1, 2), DType("float32", 2, 4)

_BYTES = 15
FP8 = DType("float8_e4m3fn", _BYTES, 1)

_DTYPES = {
    **dict.fromkeys(("float16", "half", "fp16"), FLOAT16),
    **dict.fromkeys(("bfloat16", "bf16"), BFLOAT16),
    **dict.fromkeys(("float32", "float", "fp32"), FLOAT32),
    FP8.name: FP8,
}
RMS_NORM_EPS, LAYER_NORM_EPS = 1e-6, 1e-5
# A product's norms, with the code and the default epsilon of each.
_NORMS = {"rms": (NORMS["rms_norm"], RMS_NORM_EPS), "layer": (NORMS["layer_norm"], LAYER_NORM_EPS)}
_ACTIVATIONS: dict[str | None, int] = {None: ACTIVATIONS["identity"]} | {
    name: code for name, code in ACTIVATIONS.items() if name != "identity"
}
# Python's own types come first, since asking an abstract class is slow.
_REAL, _INTEGRAL = (float, numbers.Real), (int, numbers.Integral)
_FLOAT32_LEAST, _FLOAT32_MAX = 2.0**-149, float.fromhex("0x1.fffffep127")


@functools.cache
def element_type(dtype: Any) -> DType:
    """From a name, or a type of NumPy, CuPy or PyTorch. A type with no sum is copied as bytes."""
    name = _name_of(dtype)
    if known := _DTYPES.get(name.removeprefix("torch.").lower()):
        return known
    size = _size_of(dtype, name)
    return DType(name, _BYTES, size, size)


def _name_of(dtype: Any) -> str:
    # Python's own `float` is 64 bits wide, though the name "float" means 32.
    if dtype is float:
        return "float64"
    # `str` of a NumPy type imports a module, which fails in a `__del__` at interpreter exit.
    if isinstance(dtype, numpy.dtype) and dtype.isnative and dtype.type.__name__ in _DTYPES:
        return dtype.type.__name__
    return str(getattr(dtype, "__name__", dtype))


def _size_of(dtype: Any, name: str) -> int:
    try:
        plain = numpy.dtype(dtype)
    except TypeError:
        bits = re.fullmatch(r"[a-z]+(\d+)", name)
        size = getattr(dtype, "itemsize", int(bits[1]) // 8 if bits else 0)
    else:
        size = 0 if plain.hasobject else plain.itemsize
    if not size:
        raise InvalidArgumentError(
            f"cannot sum the type {name}, nor copy it: it is not plain bytes"
        )
    return int(size)


def require_summable(dtype: DType) -> DType:
    if dtype.code == _BYTES:
        raise InvalidArgumentError(
            f"cannot sum the type {dtype.name}: use float16, bfloat16 or float32"
        )
    return dtype


def parse_strategy(strategy: str) -> int:
    return _code_of("trtar_strategy_parse", "strategy", str(strategy))


def strategy_named(strategy: str) -> str:
    """Its one spelling among the several that the library takes."""
    return str(library().trtar_strategy_name(parse_strategy(strategy)).decode())


def parse_transport(transport: str) -> int:
    return _code_of("trtar_transport_parse", "transport", str(transport))


@functools.cache
def _code_of(parser: str, kind: str, name: str) -> int:
    check(getattr(library(), parser)(c_string(name, kind), code := c_int()))
    return code.value


def parse_stream(stream: Any) -> int:
    """From a `cudaStream_t`, or a stream of PyTorch, CuPy or the CUDA stream protocol."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    return unsigned(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)), "stream", 64)


def parse_norm(norm: Any) -> tuple[int, float]:
    """Its code, and its default epsilon."""
    if not isinstance(norm, str) or norm not in _NORMS:
        raise InvalidArgumentError(f'`norm` is {norm!r}: use "rms" or "layer"')
    return _NORMS[norm]


def parse_activation(activation: Any) -> int:
    try:
        return _ACTIVATIONS[activation]
    except (KeyError, TypeError):
        known = ", ".join(map(repr, _ACTIVATIONS))
        raise InvalidArgumentError(f"`activation` is {activation!r}: use {known}") from None


def parse_eps(eps: Any) -> float:
    if not isinstance(eps, _REAL) or not 0 <= float(eps) <= _FLOAT32_MAX:
        raise InvalidArgumentError(f"`eps` is {eps!r}: use a finite float32 that is not negative")
    return float(eps)


def parse_weight_offset(offset: Any) -> float:
    if not abs(number := real(offset, "weight_offset")) <= _FLOAT32_MAX:
        raise InvalidArgumentError(f"`weight_offset` is {offset!r}: use a finite float32")
    return number


def parse_out_scale(scale: Any) -> float:
    if not _FLOAT32_LEAST <= (number := real(scale, "out_scale")) <= _FLOAT32_MAX:
        raise InvalidArgumentError(f"`out_scale` is {scale!r}: use a finite float32 above zero")
    return number


def parse_flag(value: Any, name: str) -> bool:
    """`bool(value)` would take the string "false" for True."""
    if not isinstance(value, numbers.Integral | numpy.bool_) or value not in (0, 1):
        raise InvalidArgumentError(f"`{name}` is {value!r}: use True or False")
    return bool(value)


def parse_path(value: Any, name: str) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise _wrong_type(value, name, "a path")
    return os.fsdecode(value)


def real(value: Any, name: str) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise _wrong_type(value, name, "a number")
    return float(value)


def signed(value: Any, name: str, bits: int) -> int:
    if not isinstance(value, _INTEGRAL) or int(value) >> bits - 1 not in (0, -1):
        raise InvalidArgumentError(f"`{name}` is {value!r}: use an int of {bits} bits")
    return int(value)


def unsigned(value: Any, name: str, bits: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise _wrong_type(value, name, "an int") from None
    if number >> bits:
        raise InvalidArgumentError(f"`{name}` is {number}: use 0 to 2^{bits} - 1")
    return number


def c_string(text: str, name: str) -> bytes:
    if not isinstance(text, str) or "\0" in text:
        raise InvalidArgumentError(f"`{name}` is {text!r}: use a str with no zero byte")
    return text.encode(errors="surrogateescape")


def _wrong_type(value: Any, name: str, wanted: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"`{name}` is a {type(value).__name__}, not {wanted}")
