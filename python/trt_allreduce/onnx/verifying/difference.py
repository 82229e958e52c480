"""How far one tensor is from another."""

import numpy as np

from .runtime import Array

# Splitting a product changes the order of its sum. In float32, that leaves a few millionths.
TOLERANCE = 1e-4
# A mask is -10,000 or beyond, and is the same in any run. Sums this large differ a little.
_MASK_MAGNITUDE = 1e3
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 4, 16


def largest(found: Array, expected: Array) -> float:
    """The error of the worst element. Integers must be equal."""
    if found.shape != expected.shape:
        return np.inf
    if expected.dtype.kind in "biu":
        return 0.0 if np.array_equal(found, expected) else np.inf
    return float(_errors(found, expected).max(initial=0))


def of_most_rows(found: Array, expected: Array) -> float:
    """The upper quartile of the rows' root mean square errors, or the share of wrong integers.

    A model may amplify the rounding of a single token thirtyfold, and a near tie may send one to
    another expert. Such a row says little about the rest. One NaN or infinity still counts.
    """
    if found.shape != expected.shape or not expected.size:
        return largest(found, expected)
    if expected.dtype.kind in "biu":
        return float(np.mean(found != expected))
    rows = np.sqrt(np.square(_errors(found, expected), dtype=float).mean(-1))
    return float(np.quantile(rows, 0.75)) if np.isfinite(rows).all() else np.inf


def sample(array: Array) -> Array:
    """The same few columns of a few rows, in float32."""
    rows = _rows(array)
    counts = zip(rows.shape, (_SAMPLE_ROWS, _SAMPLE_COLUMNS), strict=True)
    down, across = (slice(None, None, -(-extent // most) or 1) for extent, most in counts)
    return rows[down, across].astype(np.float32)


def _errors(found: Array, expected: Array) -> Array:
    """Each difference, over the expected magnitude plus a typical one.

    A sum may be near zero by chance, and its rounding error is then that of its neighbours. The
    typical magnitude is a median, so that a few huge values hide nothing.
    """
    dtype = np.float64 if expected.dtype.itemsize > 4 else np.float32
    found, expected = (_rows(it).astype(dtype, copy=False) for it in (found, expected))
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    if same.all():
        return np.zeros(same.shape, dtype)
    size = np.abs(expected)
    counts = (size > 0) & np.isfinite(size) & ~(same & (size >= _MASK_MAGNITUDE))
    by_row = _medians(size, counts)
    # A row may be small by chance too.
    typical = np.maximum(by_row, _medians(by_row.T, by_row.T > 0))
    # Huge values in a row come from huge terms, which cancel in its other elements and leave their
    # rounding there. The cap keeps that allowance from hiding a fault.
    rounding = np.where(counts, size, 0).max(-1, keepdims=True) / 1024
    typical = np.clip(rounding, typical, 8 * typical)
    with np.errstate(all="ignore"):
        errors = np.abs(found - expected) / (size + typical)
    return np.where(same, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


def _medians(values: Array, counts: Array) -> Array:
    """Each row's, of the elements that count, or zero if none does."""
    ordered = np.sort(np.where(counts, values, np.inf))
    middle = np.take_along_axis(ordered, counts.sum(-1, keepdims=True) // 2, -1)
    return np.nan_to_num(middle, posinf=0)


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1] if array.ndim and array.size else 1)
