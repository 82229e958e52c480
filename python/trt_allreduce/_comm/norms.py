"""A communicator's sums that end in a norm."""

from typing import Any, TypeVar

from .._arrays.readers import read_all
from .._native.arguments import (
    LAYER_NORM_EPS,
    RMS_NORM_EPS,
    parse_eps,
    parse_out_scale,
    parse_strategy,
    parse_weight_offset,
    unsigned,
)
from .fused import prepare_norm
from .rank import Call, Rank, submitted

Array = TypeVar("Array")


class Norms(Rank):
    @submitted
    def all_reduce_rms_norm(
        self,
        x: Array,
        residual: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        eps: float = RMS_NORM_EPS,
        weight_offset: float = 0.0,
        out_scale: float | None = None,
        out: Array | None = None,
        residual_out: Array | None = None,
        strategy: str = "auto",
        stream: Any = None,
        tag: int = 0,
    ) -> Call[tuple[Array, Array]]:
        """Adds every rank's `x`, `bias` and `residual`, and norms that over the last axis.

        Returns the normed array and the new residual, which overwrite `x` and `residual` unless
        `out` and `residual_out` are given. `residual` and `bias` must be the same on every rank.

        `weight_offset` is added to the weight, which may be float32 whatever the type of `x`. With
        `out_scale`, the normed values are divided by it and stored in `out` as FP8 (E4M3).
        """
        arrays = x, residual, bias, weight, None, out, residual_out
        return self._norm("rms_norm", arrays, eps, weight_offset, out_scale, strategy, stream, tag)

    @submitted
    def all_reduce_layer_norm(
        self,
        x: Array,
        residual: Array,
        weight: Array,
        shift: Array,
        bias: Array | None = None,
        *,
        eps: float = LAYER_NORM_EPS,
        weight_offset: float = 0.0,
        out_scale: float | None = None,
        out: Array | None = None,
        residual_out: Array | None = None,
        strategy: str = "auto",
        stream: Any = None,
        tag: int = 0,
    ) -> Call[tuple[Array, Array]]:
        """As `all_reduce_rms_norm`, with LayerNorm. `shift` is added after the weight."""
        arrays, kind = (x, residual, bias, weight, shift, out, residual_out), "layer_norm"
        return self._norm(kind, arrays, eps, weight_offset, out_scale, strategy, stream, tag)

    def _norm(
        self,
        kind: str,
        arrays: tuple[Any, ...],
        eps: float,
        weight_offset: float,
        out_scale: float | None,
        strategy: str,
        stream: Any,
        tag: int,
    ) -> Call[tuple[Any, Any]]:
        """`arrays` are in the order of the C struct."""
        at, described, stream, owners = read_all(arrays, self._parse_stream(stream))
        prepared = prepare_norm(
            kind,
            parse_eps(eps),
            parse_weight_offset(weight_offset),
            None if out_scale is None else parse_out_scale(out_scale),
            parse_strategy(strategy),
            unsigned(tag, "tag", 32),
            self.device,
            *described,
        )
        x, residual, _, _, _, out, residual_out = arrays
        if out is None:
            out, at[-2] = x, at[0]
        if residual_out is None:
            residual_out, at[-1] = residual, at[1]
        return (out, residual_out), prepared, at, stream, owners
