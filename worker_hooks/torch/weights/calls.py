"""Chooses the calls of a model before which its weights are read. No transport tells of a sync, but each takes time."""

import math
import time
from typing import Literal

from probe.worker_hooks.torch.weights import budget

# A gap between two calls that is this many times the usual one is a pause.
PAUSE_FACTOR = 4
NUM_FIRST_CALLS = 32
PERIOD_S = 10.0
# A reading counts as taking at least this long.
MIN_COST_S = 0.001
# How often a model that has never changed is read before that gets rare, with and without a trainer in its process.
NUM_CHECKS_BESIDE_TRAINER = 4
NUM_CHECKS_ALONE = 256

Occasion = Literal["likely sync", "possible sync"]


class CallPattern:
    """Of one model that its process does not train."""

    def __init__(self, num_checks_before_backoff: int) -> None:
        self.num_calls = 0
        # Since the last check.
        self.was_loaded = False
        self.is_hinted = False
        # When the calls that followed the last check paused, by the wall clock.
        self.busy_until_ns = 0
        self._is_busy = False
        self._num_checks_before_backoff = num_checks_before_backoff
        self._has_changed = False
        self._num_occasions = 0
        self._cost_s = 0.0
        self._called_at_s = self._checked_at_s = -math.inf
        self._usual_gap_s = math.inf
        self._longest_gap_s = 0.0

    def occasion(self, now_s: float) -> Occasion | None:
        """Call it at each call of the model."""
        gap_s = now_s - self._called_at_s
        self._called_at_s = now_s
        self.num_calls += 1
        is_pause = gap_s > PAUSE_FACTOR * self._usual_gap_s
        if gap_s < self._usual_gap_s / PAUSE_FACTOR and self.num_calls <= NUM_FIRST_CALLS:
            self._usual_gap_s = gap_s
        elif gap_s < math.inf:
            self._usual_gap_s += (min(gap_s, PAUSE_FACTOR * self._usual_gap_s) - self._usual_gap_s) / 8
        if is_pause or self.is_hinted:
            self._is_busy = False
        elif self.num_calls > NUM_FIRST_CALLS and not self._has_earned_check(now_s, gap_s):
            return None
        is_long = is_pause and gap_s >= self._longest_gap_s / PAUSE_FACTOR
        if is_pause:
            self._longest_gap_s = max(gap_s, self._longest_gap_s * 0.9)
        is_likely = is_long or self.is_hinted or self.num_calls == 1
        self.is_hinted = False
        if not self.was_loaded and self._backs_off():
            return None
        return "likely sync" if is_likely else "possible sync"

    def note_return(self, time_ns: int) -> None:
        if self._is_busy:
            self.busy_until_ns = time_ns

    def note_load(self) -> None:
        self.was_loaded = self.is_hinted = True

    def note_check(self, cost_s: float) -> None:
        self._cost_s = max(cost_s, MIN_COST_S)
        self._checked_at_s = self._called_at_s
        self._called_at_s = time.monotonic()
        self._is_busy = True
        self.was_loaded = False
        self.busy_until_ns = 0

    def note_change(self) -> None:
        self._has_changed = True

    def _has_earned_check(self, now_s: float, gap_s: float) -> bool:
        earning_s = self._cost_s / budget.SHARE
        if gap_s < earning_s and now_s - self._checked_at_s < max(PERIOD_S, 4 * earning_s):
            return False
        self._checked_at_s = now_s
        return True

    def _backs_off(self) -> bool:
        """A teacher or a reference model never changes, so it is read half as often each time."""
        self._num_occasions += 1
        number = self._num_occasions
        return not self._has_changed and number > self._num_checks_before_backoff and number.bit_count() > 1
