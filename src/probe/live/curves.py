"""The few numbers of each step that TensorBoard and Prometheus show beside the findings."""

from collections import deque
from typing import NamedTuple

from probe.analysis.check import Check
from probe.analysis.ingest import magnitudes
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep

MAX_POINTS_HELD = 100_000


class Point(NamedTuple):
    """One value of one curve. A logged scalar's tag is `scalars/NAME`."""

    step: int
    tag: str
    value: float


class Curves(Check):
    """Each is that of the first rank that has it. The loss is looked for on the first and the last only."""

    def __init__(self) -> None:
        self._points: deque[Point] = deque(maxlen=MAX_POINTS_HELD)

    def update(self, step: GlobalStep) -> None:
        steps = list(step.by_rank.values())
        values = _magnitudes(steps[0])
        if "loss" not in values and len(steps) > 1:
            values = _magnitudes(steps[-1]) | values
        for own in reversed(steps):
            values |= {f"scalars/{row['name']}": row["value"] for row in own.scalars if row["value"] is not None}
        self._points.extend(Point(step.number, tag, value) for tag, value in values.items())

    def take(self) -> list[Point]:
        """Those since the last call."""
        points = list(self._points)
        self._points.clear()
        return points


def _magnitudes(step: RankStep) -> dict[str, float]:
    peaks = None
    for chunk in step.chunks:
        peaks = magnitudes.merge_peaks(peaks, magnitudes.peaks_of(chunk.records))
    if peaks is None:
        return {}
    found = magnitudes.magnitudes_of(peaks)
    values = {"loss": found.loss, "gradient_norm": found.gradient_norm}
    return {tag: float(value) for tag, value in values.items() if value is not None}
