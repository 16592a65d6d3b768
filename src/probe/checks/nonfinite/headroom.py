"""Warns while a float16 activation is still finite, but climbing toward the end of its range."""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.ingest.step_summary import FLOAT16_MAX, LARGE_FLOAT16, large_float16_mask
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record
from probe.utils import formatting

WARN_FROM = FLOAT16_MAX / 2
MIN_GROWTH = 2
# Masks are filled with values near the lowest float16, on purpose.
MASK_FROM = -0.9 * FLOAT16_MAX


class HeadroomEvidence(TypedDict):
    """Of the kind `headroom`."""

    largest: float


class _Baseline(NamedTuple):
    """When an activation was first seen to be large, and the most that it can have been until then."""

    step: int
    size: float


class Headroom(Check):
    """Finds the kind `headroom`, once."""

    def __init__(self) -> None:
        self._baselines: dict[tuple[str, str | None], _Baseline] = {}
        self._first_step: int | None = None
        self._has_warned = False

    def update(self, step: GlobalStep) -> Iterator[Finding]:
        for own in step.by_rank.values():
            if not self._has_warned and own.summary.has_float16 and (finding := self._judge(own)):
                self._has_warned = True
                yield finding

    def _judge(self, step: RankStep) -> Finding | None:
        if self._first_step is None:
            self._first_step = step.number
        if not step.summary.has_large_float16:
            return None
        for record in _large_outputs(step):
            if record.kind == "collective":
                continue
            size = _largest_magnitude(record)
            was_small_before = step.number > self._first_step
            first = _Baseline(step.number, LARGE_FLOAT16 if was_small_before else size)
            baseline = self._baselines.setdefault((record.name, record.module), first)
            if size >= max(WARN_FROM, MIN_GROWTH * baseline.size) and not record.num_bad:
                return _describe(record, step, baseline)
        return None


def _large_outputs(step: RankStep) -> Iterator[Record]:
    for chunk in step.chunks:
        if chunk.has_large_float16:
            yield from step.where(chunk, large_float16_mask(chunk.records))


def _largest_magnitude(record: Record) -> float:
    lowest = record.min or 0
    if lowest <= MASK_FROM:
        lowest = 0
    return max(record.max or 0, -lowest)


def _describe(record: Record, step: RankStep, baseline: _Baseline) -> Finding:
    size = _largest_magnitude(record)
    source = step.rank.source_of(step.call(record.call))
    where = formatting.place(record.name, record.module, formatting.line(source))
    when = "before" if baseline.size == LARGE_FLOAT16 else "at"
    return Finding.create(
        "headroom",
        "warning",
        f"float16 is running out at step {step.number}, on rank {record.rank} in {where}",
        details=[
            f"its output reaches {size:,.0f} of at most {FLOAT16_MAX:,.0f}; "
            f"it was at most {baseline.size:,.0f} {when} step {baseline.step}"
        ],
        advice="compute this part in bfloat16 or float32, or find what makes it grow",
        step=step.number,
        ranks=[record.rank],
        where=where,
        source=source,
        evidence=HeadroomEvidence(largest=size),
    )
