"""A communicator's calls with one input and one output."""

from typing import Any, TypeVar

from .._errors import InvalidArgumentError
from .._native.arguments import parse_strategy, signed, unsigned
from .._native.library import check, library
from .calls import check_sum, prepare_exchange, prepare_sum, read_pair, shards_of
from .plan import Plan, require_plan
from .rank import Call, Prepared, Rank, submitted

Array = TypeVar("Array")


class Collectives(Rank):
    @submitted
    def all_reduce(
        self,
        x: Array,
        out: Array | None = None,
        strategy: str = "auto",
        stream: Any = None,
        *,
        tag: int = 0,
        count: int | None = None,
        dtype: Any = None,
    ) -> Call[Array]:
        """Sums every rank's `x` into `out`, or else in place, and returns the array written.

        On a GPU this only enqueues a kernel, on `stream` or else on the current stream of the
        array's library, and can be captured in a graph. On the host device it waits.

        With `count` and `dtype`, `x` and `out` are addresses.
        """
        stream = self._parse_stream(stream)
        at, described, stream, owners = read_pair(x, out, count, dtype, (1, 1), stream)
        code, tag = parse_strategy(strategy), unsigned(tag, "tag", 32)
        prepared = prepare_sum(code, tag, self.device, *described)
        return x if out is None else out, prepared, at, stream, owners

    @submitted
    def all_gather(
        self,
        x: Array,
        out: Array,
        strategy: str = "auto",
        stream: Any = None,
        *,
        tag: int = 0,
        count: int | None = None,
        dtype: Any = None,
        axis: int | None = None,
    ) -> Call[Array]:
        """Joins every rank's `x` in `out`, in rank order. They may be of any type.

        `axis` is the axis of `out` along which they are concatenated or stacked. Without it, they
        lie end to end, and shapes that imply an inner axis are refused.
        """
        return self._exchange("all_gather", x, out, strategy, stream, tag, count, dtype, axis)

    @submitted
    def reduce_scatter(
        self,
        x: Array,
        out: Array,
        strategy: str = "auto",
        stream: Any = None,
        *,
        tag: int = 0,
        count: int | None = None,
        dtype: Any = None,
        axis: int | None = None,
    ) -> Call[Array]:
        """Splits every rank's `x` along `axis`, or the first, and sums part `rank` into `out`."""
        return self._exchange("reduce_scatter", x, out, strategy, stream, tag, count, dtype, axis)

    @submitted
    def all_to_all(
        self,
        x: Array,
        out: Array | None = None,
        strategy: str = "auto",
        stream: Any = None,
        *,
        tag: int = 0,
        count: int | None = None,
        dtype: Any = None,
        axis: int | None = None,
    ) -> Call[Array]:
        """Sends part `r` of `x` to rank `r`, and stores what that sends as part `r` of `out`.

        Both arrays are split along `axis`, or else the first. They may be of any type.
        """
        return self._exchange("all_to_all", x, out, strategy, stream, tag, count, dtype, axis)

    def _exchange(
        self,
        pattern: str,
        x: Array,
        out: Array | None,
        strategy: str,
        stream: Any,
        tag: int,
        count: int | None,
        dtype: Any,
        axis: int | None,
    ) -> Call[Array]:
        shards, stream = shards_of(pattern, self.world_size), self._parse_stream(stream)
        at, described, stream, owners = read_pair(x, out, count, dtype, shards, stream)
        if axis is not None:
            if count is not None:
                raise InvalidArgumentError("`axis` needs arrays, since an address has no shape")
            axis = signed(axis, "axis", 32)
        settings = axis, parse_strategy(strategy), unsigned(tag, "tag", 32)
        prepared = prepare_exchange(pattern, self.world_size, *settings, self.device, *described)
        return x if out is None else out, prepared, at, stream, owners

    def prepare_plan(self, plan: Plan) -> None:
        """Uploads an execution plan. Its first call does so too, but then cannot be captured."""
        check(library().trtar_comm_prepare_plan(self._handle, require_plan(plan).handle))

    @submitted
    def run_plan(
        self,
        plan: Plan,
        x: Array,
        out: Array | None = None,
        stream: Any = None,
        *,
        tag: int = 0,
        count: int | None = None,
        dtype: Any = None,
    ) -> Call[Array]:
        """Runs an execution plan's collective from `x` into `out`, or else in place."""
        handle, stream = require_plan(plan).handle, self._parse_stream(stream)
        at, described, stream, owners = read_pair(x, out, count, dtype, plan.shards, stream)
        sizes = check_sum("run_plan", plan.shards, self.device, *described)
        arguments = handle, at[0], at[-1], *sizes, unsigned(tag, "tag", 32), stream
        # This one is not cached, which would keep the execution plan alive.
        prepared = Prepared(lambda comm, *_: library().trtar_run_plan(comm, *arguments))
        return x if out is None else out, prepared, at, stream, owners
