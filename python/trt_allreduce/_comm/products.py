"""A communicator's matrix products. A weight has a row for each output, as in `nn.Linear`."""

from ctypes import sizeof
from typing import Any, TypeVar

from .._arrays.allocation import new_output, new_scratch
from .._arrays.readers import read_all
from .._native.arguments import (
    parse_activation,
    parse_eps,
    parse_norm,
    parse_strategy,
    parse_weight_offset,
    unsigned,
)
from .._native.library import ColumnParallel, RowParallel
from .fused import Product, check_column_parallel, check_row_parallel
from .rank import Call, Rank, submitted

Array = TypeVar("Array")


class Products(Rank):
    @submitted
    def matmul_all_reduce(
        self,
        x: Array,
        weight: Array,
        *,
        bias: Array | None = None,
        residual: Array | None = None,
        out: Array | None = None,
        strategy: str = "auto",
        tag: int = 0,
        stream: Any = None,
    ) -> Call[Array]:
        """The sum of every rank's `x @ weight.T`, plus `bias` and `residual`.

        `x` is [..., depth] and `weight` [width, depth]. The result, [..., width], is a new array
        unless `out` is given, which may be `residual`. `bias` and `residual` must be the same on
        every rank.
        """
        arrays = x, weight, bias, residual, out
        at, described, stream, owners = read_all(arrays, self._parse_stream(stream))
        product = check_row_parallel(self.device, *described)
        code, tag = parse_strategy(strategy), unsigned(tag, "tag", 32)
        result = self._allocate(product, x, out, at, owners, stream)
        struct = RowParallel(sizeof(RowParallel), product.dtype.code, *product.extents, *at)
        return result, "trtar_matmul_all_reduce", (struct, code, tag, stream), None, owners

    @submitted
    def norm_matmul(
        self,
        x: Array,
        norm_weight: Array,
        weight: Array,
        *,
        gate: Array | None = None,
        activation: str | None = None,
        bias: Array | None = None,
        gate_bias: Array | None = None,
        norm: str = "rms",
        shift: Array | None = None,
        eps: float | None = None,
        weight_offset: float = 0.0,
        out: Array | None = None,
        stream: Any = None,
    ) -> Call[Array]:
        """Norms `x` over its last axis to `n`, and gives `activation(n @ weight.T + bias)`.

        With `gate` it gives `activation(n @ gate.T + gate_bias) * (n @ weight.T + bias)`. The
        result is a new array unless `out` is given. No peer takes part.

        `norm` is "rms" or "layer", which needs `shift`. `eps` is by default 1e-6 and 1e-5 for them.
        `activation` is None, "silu", "gelu" or "gelu_tanh".
        """
        arrays = x, norm_weight, shift, weight, bias, gate, gate_bias, out
        at, described, stream, owners = read_all(arrays, self._parse_stream(stream))
        product = check_column_parallel(self.device, *described)
        kind, default_eps = parse_norm(norm)
        settings = (
            product.dtype.code,
            kind,
            product.norm_dtype.code,
            parse_activation(activation),
            default_eps if eps is None else parse_eps(eps),
            parse_weight_offset(weight_offset),
        )
        result = self._allocate(product, x, out, at, owners, stream)
        struct = ColumnParallel(sizeof(ColumnParallel), *settings, *product.extents, *at)
        return result, "trtar_norm_matmul", (struct, stream), None, owners

    def _allocate(
        self, product: Product, x: Any, out: Any, at: list[int], owners: list[object], stream: int
    ) -> Any:
        """Gives the output. Ends `at` as both C structs end: output, scratch and scratch_bytes."""
        if out is None:
            at[-1], out = new_output(x, product.shape, stream)
        address = 0
        if nbytes := product.scratch_bytes:
            address, scratch = new_scratch(x, nbytes, self._device, stream)
            owners.append(scratch)
        at += address, nbytes
        return out
