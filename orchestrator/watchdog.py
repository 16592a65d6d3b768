"""Decides when a job must be ended. It holds no actors, so each turn can be tested alone."""

import enum

from probe.orchestrator.coordinator import Status

# Longer than a rank needs to take back a stall that has just cleared.
DEADLOCK_HOLDS_FOR_S = 1.5
# After one rank has failed, the others get this long to show what they do about it.
GRACE_S = 4.0


class Reason(enum.Enum):
    FAILED = "a rank raised or died"
    HUNG = "ranks are deadlocked, or have waited until hang_timeout"
    ERROR = 'an error was found, and on_error is "stop"'
    ZOOMED = "the step to be examined is over"
    INTERRUPTED = "Ctrl-C"


class Watchdog:
    def __init__(self, num_ranks: int, *, stops_on_error: bool) -> None:
        self._num_ranks, self._stops_on_error = num_ranks, stops_on_error
        self._failed_at_s: float | None = None
        self._deadlocked_at_s: float | None = None

    def turn(self, now_s: float, status: Status | None, ended: set[int], failed: set[int]) -> Reason | None:
        """`status` is None while the coordinator has nothing to tell."""
        if failed:
            self._failed_at_s = now_s if self._failed_at_s is None else self._failed_at_s
            settled = ended.union(status.waiting_ranks if status else ())
            is_over = len(settled) == self._num_ranks or now_s - self._failed_at_s >= GRACE_S
            return Reason.FAILED if is_over else None
        if status is None:
            return None
        errors = [finding for finding in status.findings if finding.severity == "error"]
        if status.is_deadlocked:
            self._deadlocked_at_s = now_s if self._deadlocked_at_s is None else self._deadlocked_at_s
            return Reason.HUNG if now_s - self._deadlocked_at_s >= DEADLOCK_HOLDS_FOR_S else None
        self._deadlocked_at_s = None
        if status.has_timed_out:
            return Reason.HUNG
        return Reason.ERROR if errors and self._stops_on_error else None
