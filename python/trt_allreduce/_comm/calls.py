"""Checks the input and the output of a collective, and prepares its call.

That is cached by the arrays' metadata and the parsed settings, which a model repeats at every step.
None for `out` means in place.
"""

import functools
import math
from typing import Any

import numpy

from .._arrays.readers import read_all
from .._arrays.view import Form, Metadata
from .._errors import InvalidArgumentError
from .._native.arguments import element_type, require_summable, unsigned
from .._native.library import NCCL_STRATEGY, PATTERNS, library
from .rank import Prepared
from .shapes import Shards, lie_end_to_end, shards_along

cached = functools.lru_cache(1024)
_ADDRESS = int, numpy.integer


def read_pair(
    x: Any, out: Any, count: int | None, dtype: Any, shards: Shards, stream: int | None
) -> tuple[list[int], list[Metadata | None], int, object]:
    """As `read_all`. With `count` and `dtype`, `x` and `out` are addresses."""
    given = (x,) if out is None or (out is x and count is None) else (x, out)
    if count is None and dtype is None:
        return read_all(given, stream)
    if count is None or dtype is None or not all(isinstance(it, _ADDRESS) for it in given):
        raise InvalidArgumentError("`count` and `dtype` go together, and with addresses only")
    count = unsigned(count, "count", 64 - element_type(dtype).size.bit_length())
    addresses = [unsigned(it, name, 64) for it, name in zip(given, ("x", "out"), strict=False)]
    described: list[Metadata | None] = [((it * count,), dtype, None, True, True) for it in shards]
    return addresses, described[: len(given)], stream or 0, None


@cached
def check_sum(
    collective: str, shards: Shards, device: str, x: Metadata, out: Metadata | None = None
) -> tuple[int, int]:
    """The elements in a shard, and the code of their type."""
    source, target = _forms(x, out, device, summed=True)
    _require_end_to_end(collective, source, target, shards)
    return source.count // shards[0], source.dtype.code


@cached
def prepare_sum(
    strategy: int, tag: int, device: str, x: Metadata, out: Metadata | None = None
) -> Prepared:
    count, dtype = check_sum("all_reduce", (1, 1), device, x, out)
    return Prepared(
        lambda comm, at, stream: library().trtar_all_reduce(
            comm, at[0], at[-1], count, dtype, strategy, tag, stream
        ),
        strategy == NCCL_STRATEGY,
    )


def shards_of(pattern: str, ranks: int) -> Shards:
    return 1 if pattern == "all_gather" else ranks, 1 if pattern == "reduce_scatter" else ranks


@cached
def prepare_exchange(
    pattern: str,
    ranks: int,
    axis: int | None,
    strategy: int,
    tag: int,
    device: str,
    x: Metadata,
    out: Metadata | None = None,
) -> Prepared:
    shards = shards_of(pattern, ranks)
    source, target = _forms(x, out, device, summed=pattern == "reduce_scatter")
    if axis is None:
        _require_end_to_end(pattern, source, target, shards)
    rows = 1 if axis is None else _rows_before(axis, pattern, source, target, ranks)
    count = source.count // shards[0] // max(rows, 1) * source.dtype.units
    code, dtype = PATTERNS[pattern], source.dtype.code
    return Prepared(
        lambda comm, at, stream: library().trtar_exchange(
            comm, code, at[0], at[-1], rows, count, dtype, strategy, tag, stream
        ),
        strategy == NCCL_STRATEGY,
    )


def _forms(x: Metadata, out: Metadata | None, device: str, summed: bool) -> tuple[Form, Form]:
    source = Form(x)
    if summed:
        require_summable(source.dtype)
    source.require("x", device, written=out is None)
    if out is None:
        return source, source
    (target := Form(out)).require("out", device, written=True)
    return source, target


def _require_end_to_end(collective: str, source: Form, target: Form, shards: Shards) -> None:
    count = source.count // shards[0]
    sizes_fit = (source.count, target.count) == (shards[0] * count, shards[1] * count)
    fits, rule, remedy = sizes_fit and target.dtype == source.dtype, "", ""
    if shards != (1, 1):
        rule = f"{collective} takes {shards[0]} equal shards to {shards[1]}, on the first axis: "
        if fits and not lie_end_to_end(source.shape, target.shape, shards):
            fits, remedy = False, ". For another axis, pass `axis`" * (collective in PATTERNS)
    if not fits:
        raise InvalidArgumentError(rule + _both_contents(source, target) + remedy)


def _rows_before(axis: int, pattern: str, source: Form, target: Form, ranks: int) -> int:
    """The product of the extents before `axis`, which indexes the array that holds all shards."""
    whole, other = (target, source) if pattern == "all_gather" else (source, target)
    if not -len(whole.shape) <= axis < len(whole.shape):
        name, shape = "out" if pattern == "all_gather" else "x", whole.shape
        raise InvalidArgumentError(f"`axis` is {axis}, but `{name}` has the shape {shape}")
    axis %= len(whole.shape)
    shapes = shards_along(whole.shape, axis, ranks)
    if pattern == "all_to_all":
        fits = bool(shapes) and other.shape == whole.shape
        rule = f"needs one shape for `x` and `out`, whose axis {axis} divides among {ranks} ranks"
    else:
        fits = other.shape in shapes
        verb = "joins" if pattern == "all_gather" else "splits"
        rule = f"{verb} {ranks} equal shards on axis {axis}"
    if not fits or source.dtype != target.dtype:
        raise InvalidArgumentError(f"{pattern} {rule}: {_both_contents(source, target)}")
    return math.prod(whole.shape[:axis])


def _both_contents(source: Form, target: Form) -> str:
    of_out = "" if target is source else f", but `out` holds {target}"
    return f"`x` holds {source}{of_out}"
