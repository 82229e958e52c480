"""A decoder's keys and values, which stay on the ranks' devices, and the steps that fill them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import add, index
from typing import Any, NoReturn

import numpy

from ..._errors import Error, InvalidArgumentError
from ..._native.handle import ProcessLocal
from .._cache_inputs import NEW_TOKENS, PICKS, POSITIONS, SLOTS, TOKENS, longest, rows_of
from . import tensors
from .request import Request, Step, Store

_MASK = "attention_mask"
# A step attends to this many tokens, or to the next power of two. Fewer would save no time.
_LEAST_TOTAL = 128
# As a share of the largest output. Rounding stays far below it, and a wrong past far above.
_SELF_TEST_TOLERANCE = 0.05


class Cache(ProcessLocal):
    """From `Session.cache`. Its memory is freed with this object."""

    def __init__(
        self,
        store: Store,
        batch: int,
        length: int,
        vocabulary: int,
        exclusively: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.batch, self.length = batch, length
        self._store, self._vocabulary, self._exclusively = store, vocabulary, exclusively
        self._lengths = [0] * batch
        # How many rows each earlier token lies before its sequence's next.
        self._offsets = numpy.arange(-longest(length), 0, dtype=numpy.int32) * batch

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many tokens each sequence has."""
        return tuple(self._lengths)

    def reset(self, sequence: int | None = None) -> None:
        """Empties one sequence, or all."""
        number = _below(self.batch, sequence)
        if sequence is not None and number is None:
            raise InvalidArgumentError(
                f"there is no sequence {sequence!r}: the cache has 0 to {self.batch - 1}"
            )

        def reset() -> None:
            self._lengths = [it * (number not in (None, s)) for s, it in enumerate(self._lengths)]

        self._exclusively(reset)

    def __copy__(self, memo: object = None) -> NoReturn:
        # Transformers' users copy a cache to branch from a prompt. Both would be this one.
        raise TypeError("cannot copy a cache: make another, and run the prompt in it too")

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<a cache that holds {self._lengths} of {self.length} tokens a sequence>"

    def _append(
        self, inputs: Mapping[str, Any], last: bool, run: Callable[[Request], dict[str, Any]]
    ) -> dict[str, Any]:
        """Steps write only behind the tokens that the cache has, and those count only once all the
        steps have succeeded. So no failure changes the cache."""
        tokens, columns, width = self._tokens_of(inputs)
        like = given[0] if isinstance(given := inputs[TOKENS], list | tuple) else given
        ends = list(map(add, self._lengths, map(len, tokens)))
        if max(ends) > self.length:
            s = ends.index(max(ends))
            raise InvalidArgumentError(
                f"the cache is full: sequence {s} has {self._lengths[s]} of its {self.length} "
                f"tokens, and got {len(tokens[s])} more. Reset it, or make a longer cache"
            )
        outputs: dict[str, Any] = {}
        done, most = 0, max(map(len, tokens))
        while done < most:
            lengths = [
                had + done if len(new) > done else 0
                for had, new in zip(self._lengths, tokens, strict=True)
            ]
            new, past = self._shape_for(max(*lengths, 1), most - done)
            chunk = [it[done : done + new] for it in tokens]
            # A single step's outputs are the call's, unless there is padding to take out.
            is_all = all(chunk) and most <= new if last else columns is None and most == new
            found = run(self._request(chunk, lengths, new, past, last, like if is_all else None))
            if is_all:
                self._lengths = ends
                return found
            for name, it in found.items():
                if name not in outputs:
                    shape = self.batch, 1 if last else width, it.shape[2]
                    outputs[name] = numpy.zeros(shape, it.dtype)
                for s, count in enumerate(map(len, chunk)):
                    at = columns[s][done : done + count] if columns else range(done, done + count)
                    if count:
                        outputs[name][s, [0] if last else at] = it[s, :count]
            done += new
        outputs = {name: tensors.from_numpy(it, like) for name, it in outputs.items()}
        self._lengths = ends
        return outputs

    def _self_test(self, run: Callable[[Request], dict[str, Any]]) -> None:
        """A sequence must have the same outputs at any place in the batch. A faulty engine can get
        just the first right, which a user's test with one sequence would not show."""

        def outputs(shift: int) -> list[Any]:
            """Of a prompt, a single token and a second prompt, as far as the cache has room."""
            self._lengths = [0] * self.batch
            found: list[Any] = []
            texts = numpy.roll(numpy.arange(5 * self.batch).reshape(-1, 5), shift, 0)
            for part in numpy.split(texts[:, : self.length] % self._vocabulary, [2, 3], 1):
                if part.size:
                    found += self._append({TOKENS: part}, True, run).values()
            self._lengths = [0] * self.batch
            return [numpy.roll(it, -shift, 0).astype(numpy.float32) for it in found]

        for first, second in zip(outputs(0), outputs(1), strict=True):
            if abs(first - second).max() > _SELF_TEST_TOLERANCE * abs(first).max():
                raise Error(
                    "the engines give a sequence other outputs at another place in the batch, so "
                    "TensorRT has built them wrongly: use a batch of 1, or build them at another "
                    "level or with another version"
                )

    def _shape_for(self, had: int, waiting: int) -> tuple[int, int]:
        """The extents of a step's new tokens and of its past. Together they never exceed the
        cache's length, which may be all that the model has positions for."""
        limit, new = len(self._offsets), 1
        for it in NEW_TOKENS:
            if new >= waiting or had + it > limit:
                break
            new = it
        return new, min(limit, max(_LEAST_TOTAL, 1 << (had + new - 1).bit_length())) - new

    def _request(
        self, chunk: list[list[int]], lengths: list[int], new: int, past: int, last: bool, like: Any
    ) -> Request:
        batch, counts, table = self.batch, list(map(len, chunk)), []
        # One array for all the inputs, since making one takes longer than filling it.
        for s, own in enumerate(chunk):
            had, count, first = lengths[s], counts[s], s * new
            padding = [0] * (new - count)
            picks = [first + (count or 1) - 1] if last else range(first, first + new)
            positions = range(had, had + count)
            table.append([*own, *padding, *positions, *padding, *picks, rows_of(batch, had) + s])
        columns = numpy.array(table, numpy.int32)
        inputs = {
            TOKENS: columns[:, :new],
            PICKS: columns[:, 2 * new : -1],
            SLOTS: columns[:, -1:] + self._offsets[-past:],
        }
        if POSITIONS in self._store.inputs:
            inputs[POSITIONS] = columns[:, new : 2 * new]
        return Request(
            inputs, {}, (), like, Step(self._store, rows_of(batch, past), lengths, counts)
        )

    def _tokens_of(
        self, inputs: Mapping[str, Any]
    ) -> tuple[list[list[int]], list[list[int]] | None, int]:
        """Each sequence's new tokens, their columns if there is padding, and the columns' count."""
        if TOKENS not in inputs or len(inputs) > 1 + (_MASK in inputs):
            raise InvalidArgumentError(
                f"with a cache, the model takes {TOKENS} and perhaps {_MASK}, but got "
                f"{', '.join(map(str, inputs))}. The cache supplies the rest"
            )
        tokens, columns = self._rows_in(TOKENS, inputs[TOKENS]), None
        counts = list(map(len, tokens))
        if inputs.get(_MASK) is not None:
            mask = self._rows_in(_MASK, inputs[_MASK])
            if list(map(len, mask)) != counts or not all(
                it in (0, 1) for own in mask for it in own
            ):
                raise InvalidArgumentError(
                    f"with a cache, {_MASK} has a 1 or a 0 for each of {TOKENS}, and nothing for "
                    "the tokens that the cache holds"
                )
            if not all(map(all, mask)):
                columns = [[at for at, it in enumerate(own) if it] for own in mask]
                tokens = [[own[at] for at in ats] for own, ats in zip(tokens, columns, strict=True)]
        if columns is None and min(counts) < max(counts):
            columns = [list(range(it)) for it in counts]
        for own in tokens:
            for at, it in enumerate(own):
                # A GPU would look up zeros for such a token, and report nothing.
                if (token := _below(self._vocabulary, it)) is None:
                    raise InvalidArgumentError(
                        f"{TOKENS} has {it!r}, but a token is an integer from 0 to "
                        f"{self._vocabulary - 1}"
                    )
                own[at] = token
        if not any(tokens):
            raise InvalidArgumentError(f"{TOKENS} has no tokens")
        return tokens, columns, max(counts)

    def _rows_in(self, name: str, given: Any) -> list[list[Any]]:
        """From an array of any library, or from a list of rows whose lengths may differ."""
        try:
            if hasattr(given, "tolist"):
                rows = given.tolist()
            else:
                rows = [it.tolist() if hasattr(it, "tolist") else it for it in given]
            lists = [[*it] for it in rows]
        except TypeError:
            lists = []
        if len(lists) != self.batch:
            raise InvalidArgumentError(
                f"{name} must have a row for each sequence of the cache, as in the shape "
                f"({self.batch}, tokens). A sequence with no new tokens has an empty or masked row"
            )
        return lists


def _below(limit: int, given: Any) -> int | None:
    """An integer of any library as an int, if it is from 0 to below the limit."""
    try:
        number = index(given)
    except TypeError:
        return None
    return number if 0 <= number < limit and not isinstance(given, bool) else None
