"""Tells a real gap between a trainer's and a rollout engine's log-probabilities from rounding."""

import statistics
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field

from probe.storage.weights.entries import LogProbs

# Of the mean gap. docs/rl.md has the gaps that rounding gave.
MAX_ROUNDING = 0.15
# Below that, a gap counts if it is this many times the job's usual one, and more than float32 could give.
LEAP_FACTOR = 5
MIN_LEAP = 0.002
NUM_USUAL = 16
MIN_USUAL = 3
MAX_ONSETS = 32


@dataclass
class Gap:
    """The first of some calls in a row whose gap is too large."""

    log: str
    entry: LogProbs
    usual: float | None
    num_calls: int = 1


@dataclass
class _Site:
    """One line of one process."""

    usual: deque[float] = field(default_factory=lambda: deque(maxlen=NUM_USUAL))
    open_gap: Gap | None = None


class LogProbHistory:
    """Of all calls of `probe.log_probs` in a run."""

    def __init__(self) -> None:
        self.gaps: list[Gap] = []
        self.first_nonfinite: Gap | None = None
        self.times_ns = array("q")
        self.num_tokens = 0
        self.largest_mean_gap = 0.0
        self._sites: dict[tuple[str, str | None], _Site] = defaultdict(_Site)

    def add(self, log: str, entry: LogProbs) -> None:
        if entry.num_nonfinite and self.first_nonfinite is None:
            self.first_nonfinite = Gap(log, entry, None)
        if not entry.num_tokens:
            return
        self.times_ns.append(entry.time_ns)
        self.num_tokens += entry.num_tokens
        self.largest_mean_gap = max(self.largest_mean_gap, entry.mean_gap)
        site = self._sites[log, entry.source]
        usual = statistics.median(site.usual) if site.usual else None
        if entry.mean_gap <= _limit(usual, len(site.usual)):
            site.usual.append(entry.mean_gap)
            site.open_gap = None
        elif site.open_gap is not None:
            site.open_gap.num_calls += 1
        else:
            site.open_gap = Gap(log, entry, usual)
            if len(self.gaps) < MAX_ONSETS:
                self.gaps.append(site.open_gap)


def _limit(usual: float | None, num_calls: int) -> float:
    """A few calls say little about a gap that is rounding in 16 bits, but one shows that there is none."""
    if usual is None or (num_calls < MIN_USUAL and LEAP_FACTOR * usual > MIN_LEAP):
        return MAX_ROUNDING
    return min(MAX_ROUNDING, max(MIN_LEAP, LEAP_FACTOR * usual))
