"""Updates that the training loop throws away over a non-finite gradient, with no loss scaler that would explain it."""

from collections.abc import Callable, Iterator

from probe.analysis.finding import Finding, revised
from probe.analysis.state.rank_step import RankStep
from probe.utils import formatting

MAX_STEPS_LISTED = 100


def is_dropped(step: RankStep) -> bool:
    """Of a step with unapplied non-finite gradients. A loop that works in float16 may scale its loss by itself."""
    return step.ended_by == "discard" and step.loss_scale is None and not step.summary.has_float16


class DroppedUpdates:
    """All of them are one warning, which tells of the first."""

    def __init__(self) -> None:
        self._first: Finding | None = None
        self._steps: list[int] = []
        self._num_dropped = 0
        self._num_applied = 0

    def add(self, step: int, describe: Callable[[], Finding]) -> None:
        self._first = self._first or describe()
        self._num_dropped += 1
        if len(self._steps) < MAX_STEPS_LISTED:
            self._steps.append(step)

    def note_applied(self) -> None:
        self._num_applied += 1

    def findings(self) -> Iterator[Finding]:
        if self._first is None:
            return
        updates = formatting.count(self._num_dropped + self._num_applied, "update")
        line = f"the loop dropped {self._num_dropped:,} of {updates} for a non-finite gradient, with no loss scaler"
        line += f": {formatting.steps(self._steps)}"
        if self._num_dropped > len(self._steps):
            line += ", and later ones"
        evidence = self._first.evidence | {"num_dropped": self._num_dropped, "dropped_steps": list(self._steps)}
        details = [*self._first.details, line]
        yield revised(self._first, severity="warning", details=details, evidence=evidence, seqs=None)
