"""Runs the whole model in float32, and compares it block by block with the ranks' traces.

A checkpoint is matched with the whole model's tensor of the same name, or else of the same values,
so the two graphs need not line up. The whole model then goes on from the ranks' tensor. Each block
so has the same input on both sides, and rounding does not pile up.
"""

from collections.abc import Callable
from itertools import combinations, filterfalse
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.nodes import describe, label
from .difference import TOLERANCE, largest, sample
from .interpreter import Interpreter, Values
from .runtime import Array, widened
from .trace import Block, Checkpoint, RankTrace, block_name, is_number
from .verdict import BlockError

# A sample has few elements to take a typical magnitude from.
_SAMPLE_TOLERANCE = 1e-3
_BIAS = "Every row is off by the same, so a bias is probably added twice, or is missing"


class Match(NamedTuple):
    error: float
    # How many of the whole model's nodes had run.
    step: int
    cause: str


class Finding(NamedTuple):
    step: int
    text: str
    # Otherwise it only explains a failure that something else shows.
    is_fault: bool


class Comparison:
    def __init__(self, traces: list[RankTrace], tolerance: float) -> None:
        self._traces, self._tolerance = traces, tolerance
        self._sample_tolerance = max(tolerance, _SAMPLE_TOLERANCE)
        self._blocks = {it: block for block in traces[0].blocks for it in block.checkpoints}
        self._named = {it.name: it for it in self._blocks if it.name}
        self._matches: dict[Checkpoint, Match] = {}
        # The tensors that are right only in the sum over the ranks, and those that are not right.
        self._partial, self._wrong = set[str | None](), set[str | None]()
        self._findings: list[Finding] = []
        self._step, self._output_steps = 0, dict[str, int]()
        # By size and row length: the checkpoints, and a row for each one's sample.
        alike: dict[tuple[int, ...], list[Checkpoint]] = {}
        for it in self._blocks:
            alike.setdefault(_extents(it.shape), []).append(it)
        self._alike = {
            key: (own, np.stack([it.sample.ravel() for it in own])) for key, own in alike.items()
        }

    def run(
        self, whole: Interpreter, values: Values, problems: list[str], advance: Callable[[], object]
    ) -> None:
        for self._step, node in enumerate(whole.walk(values, problems)):
            for value in (it for it in node.outputs if it in values):
                self._output_steps[str(value.name)] = self._step
                if node not in whole.constants and is_number(values[value]):
                    values[value] = self._compare(node, str(value.name), widened(values[value]))
            advance()

    def block_errors(self) -> list[BlockError]:
        def error(block: Block) -> float | None:
            known = [self._matches[it].error for it in block.checkpoints if it in self._matches]
            return max(known, default=None)

        return [BlockError(it.name, it.tag, error(it)) for it in self._traces[0].blocks]

    def error_before(self, output: str) -> float:
        """The largest of the blocks that ran before it. The output itself no longer shows that."""
        step = self._output_steps.get(output, -1)
        return max((it.error for it in self._matches.values() if it.step <= step), default=0.0)

    def fault(self, has_failed: bool) -> str | None:
        """Names the first block that differs. `has_failed` says that something else was wrong."""
        findings = [
            Finding(it.step, self._differs(self._blocks[checkpoint], it.cause), True)
            for checkpoint, it in self._matches.items()
            if it.error > self._tolerance
        ] + self._findings
        if has_failed or any(it.is_fault for it in findings):
            return min(findings, key=lambda it: it.step).text if findings else self._unmatched()
        return None

    def _compare(self, node: ir.Node, name: str, array: Array) -> Array:
        """Gives the tensor that the whole model goes on with."""
        own, result = sample(array), array
        self._compare_samples(node, name, array.shape, own)
        named = self._named.get(name)
        candidates = self._nearest(own, array.shape)
        if named and named not in candidates and _extents(named.shape) == _extents(array.shape):
            candidates.append(named)
        for checkpoint in filterfalse(self._is_matched, candidates):
            found = checkpoint.load().reshape(array.shape)
            error = largest(found, array)
            if is_near := error <= self._tolerance:
                error = max(error, self._against_the_sum(checkpoint, found, array, error))
            if error <= self._tolerance:
                self._matches[checkpoint] = Match(error, self._step, "")
                result = found.astype(array.dtype, copy=False)
            elif is_near or checkpoint is named:
                self._matches[checkpoint] = Match(error, self._step, _cause(found, array))
        return result

    def _against_the_sum(self, later: Checkpoint, found: Array, own: Array, error: float) -> float:
        """Within a wide tolerance, a residual could hide the fault of an unmatched sum."""
        first, *_ = checkpoints = self._blocks[later].checkpoints
        if error <= TOLERANCE or later is first or any(map(self._is_matched, checkpoints)):
            return 0.0
        with np.errstate(all="ignore"):
            return float(np.nanmax(np.abs(found - own)) / np.abs(first.load()).max())

    def _is_matched(self, checkpoint: Checkpoint) -> bool:
        return checkpoint in self._matches and self._matches[checkpoint].error <= self._tolerance

    def _nearest(self, own: Array, shape: tuple[int, ...]) -> list[Checkpoint]:
        """By their samples. Matched ones count too, or a copy of one might pass for the next."""
        if _extents(shape) not in self._alike:
            return []
        (checkpoints, samples), own = self._alike[_extents(shape)], own.ravel()
        with np.errstate(all="ignore"):
            gaps = np.where(samples == own, 0, np.nan_to_num(np.abs(samples - own), nan=np.inf))
        distances = gaps.max(-1, initial=0)
        slack = 2 * self._sample_tolerance * np.abs(own[np.isfinite(own)]).max(initial=0)
        return [checkpoints[at] for at in np.flatnonzero(distances <= min(distances.min(), slack))]

    def _compare_samples(self, node: ir.Node, name: str, shape: object, own: Array) -> None:
        """With no collective to stop at, this is what shows where a sum is missing."""
        theirs = [it.samples[name] for it in self._traces if name in it.samples]
        samples = [found for extents, found in theirs if extents == shape]
        if len(samples) < len(self._traces) or any(it.is_fault for it in self._findings):
            return
        limit, is_unsummed = self._sample_tolerance, name in self._traces[0].unsummed
        if any(largest(it, samples[0]) > limit for it in samples[1:]):
            with np.errstate(all="ignore"):
                is_partial = largest(np.sum(samples, 0), own) <= limit
            (self._partial if is_partial else self._wrong).add(name)
            read = {it.name for it in node.inputs if it}
            is_spoilt = not is_partial and read & self._partial and not read & self._wrong
            if is_unsummed or is_spoilt:
                text = (
                    f"the first block that differs ends in {block_name(node)}. The ranks disagree "
                    f"on {name}, so a sum is probably missing, or a rank has a wrong bias"
                )
                self._findings.append(Finding(self._step, text, is_unsummed))
        elif not self._findings and largest(samples[0], own) > limit:
            cause = _cause(samples[0], own) or "The ranks are probably of another model"
            after = f", after {block_name(node)}" * (block_name(node) != label(node))
            text = f"the first difference is in {describe(node)}{after}. {cause}"
            self._findings.append(Finding(self._step, text, False))

    def _unmatched(self) -> str | None:
        """Where names say nothing, it is the block behind the last one that was matched."""
        rest = self._uncompared_before(len(self._traces[0].blocks))
        return self._differs(rest[0], "", "or a sum before it is missing") if rest else None

    def _differs(self, block: Block, cause: str, *more: str) -> str:
        index = self._traces[0].blocks.index(block)
        terms = {at: it.terms[index] for at, it in enumerate(self._traces) if it.terms[index:]}
        twins = [(a, b) for a, b in combinations(terms, 2) if terms[a] and terms[a] == terms[b]]
        if not cause and (zeros := [rank for rank, it in terms.items() if it == 0]):
            cause = f"Rank {zeros[0]} adds only zeros, so its weights are probably missing"
        elif not cause and twins:
            cause = "Ranks {} and {} add the same term, so one probably has the other's weights"
            cause = cause.format(*twins[0])
        usual = "A rank's weights are probably another rank's or another model's"
        # `shard` numbers its collectives in turn. One gap may be a sum within a node of the whole
        # model, such as that of a norm's squares, which has no tensor to be compared with.
        tags = {it.tag for it in self._traces[0].blocks}
        if max(tags) - min(tags) == len(tags):
            (gap,) = set(range(min(tags), max(tags))) - tags
            more = more or (f"or the sum of tag {gap} is missing",) * (gap < block.tag)
        cause = cause or ", ".join([usual, *more])
        within = "".join(f"{it.name}, " for it in self._uncompared_before(index))
        also = within and f" It includes {within}whose sums the whole model has no tensor for."
        place = f"ends in {block.name}, at tag {block.tag}"
        return f"the first block that differs {place}.{also} {cause}"

    def _uncompared_before(self, index: int) -> list[Block]:
        """The blocks since the last compared one. A fault in them first shows at `index`."""
        blocks, errors = self._traces[0].blocks, self.block_errors()
        compared = [at for at, it in enumerate(errors[:index]) if it.error is not None]
        return [it for it in blocks[max(compared, default=-1) + 1 : index] if it.checkpoints]


def _cause(found: Array, expected: Array) -> str:
    """What the difference itself shows, if anything."""
    if (np.isfinite(expected) & ~np.isfinite(found)).any():
        return "The ranks give NaN or infinity, so a weight is probably damaged"
    with np.errstate(all="ignore"):
        difference, spread = sample(found - expected), np.ptp(sample(expected), axis=0)
        varies = np.ptp(difference, axis=0).max(initial=0)
    is_bias = spread.any() and varies < 0.01 * np.abs(difference).max(initial=0)
    return _BIAS if is_bias else ""


def _extents(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A Reshape that keeps the rows makes no difference."""
    return int(np.prod(shape)), *shape[-1:]
