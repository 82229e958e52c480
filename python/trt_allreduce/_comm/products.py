"""A communicator's matrix products. A weight has a row for each output, as in `nn.Linear`."""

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
from .fused import prepare_column_parallel, prepare_row_parallel
from .rank import Call, Prepared, Rank, submitted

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
        code, tag = parse_strategy(strategy), unsigned(tag, "tag", 32)
        prepared = prepare_row_parallel(code, tag, self.device, *described)
        return self._with_memory(x, out, prepared, at, stream, owners)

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
        kind, default_eps = parse_norm(norm)
        prepared = prepare_column_parallel(
            kind,
            parse_activation(activation),
            default_eps if eps is None else parse_eps(eps),
            parse_weight_offset(weight_offset),
            self.device,
            *described,
        )
        return self._with_memory(x, out, prepared, at, stream, owners)

    def _with_memory(
        self, x: Any, out: Any, prepared: Prepared, at: list[int], stream: int, owners: object
    ) -> Call[Any]:
        """`at` ends with the output's address, and in both C structs the scratch memory is next."""
        if out is None:
            at[-1], out = new_output(x, prepared.shape, stream)
        nbytes = prepared.scratch_bytes
        address, scratch = new_scratch(x, nbytes, self._device, stream) if nbytes else (0, None)
        at.append(address)
        return out, prepared, at, stream, (owners, scratch)
