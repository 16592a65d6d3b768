"""Decides when a job must be ended. It holds no actors, so each turn can be tested alone."""

import enum

from probe.analysis.finding import is_fault
from probe.live.status import Status

# Longer than a rank needs to take back a stall that has just cleared.
DEADLOCK_HOLDS_FOR_S = 1.5
# After one rank has failed, the others get this long to show what they do about it.
GRACE_S = 4.0


class Reason(enum.Enum):
    """Why a job is ended before all its ranks have returned."""

    FAILED = "a rank raised or died"
    HUNG = "ranks are deadlocked, or have waited until hang_timeout"
    ERROR = 'an error was found, and on_error is "stop"'
    ZOOMED = "the step to be examined is over"
    INTERRUPTED = "Ctrl-C"


class Watchdog:
    """Is asked at each turn of the launcher's loop, and remembers since when a failure or a deadlock has held."""

    def __init__(self, num_ranks: int, *, stops_on_error: bool) -> None:
        self._num_ranks = num_ranks
        self._stops_on_error = stops_on_error
        self._failed_at_s: float | None = None
        self._deadlocked_at_s: float | None = None

    def turn(self, now_s: float, status: Status | None, ended: set[int], failed: set[int]) -> Reason | None:
        """`status` is None while the coordinator has nothing to tell."""
        if failed:
            waiting = status.waiting_ranks if status else []
            return self._after_failure(now_s, ended.union(waiting))
        if status is None:
            return None
        if status.is_deadlocked:
            return self._in_deadlock(now_s)
        self._deadlocked_at_s = None
        if status.has_timed_out:
            return Reason.HUNG
        if self._stops_on_error and any(map(is_fault, status.findings)):
            return Reason.ERROR
        return None

    def _after_failure(self, now_s: float, settled: set[int]) -> Reason | None:
        if self._failed_at_s is None:
            self._failed_at_s = now_s
        if len(settled) == self._num_ranks or now_s - self._failed_at_s >= GRACE_S:
            return Reason.FAILED
        return None

    def _in_deadlock(self, now_s: float) -> Reason | None:
        if self._deadlocked_at_s is None:
            self._deadlocked_at_s = now_s
        if now_s - self._deadlocked_at_s >= DEADLOCK_HOLDS_FOR_S:
            return Reason.HUNG
        return None
