"""Tells why a copy that is mostly up to date was behind.

A trainer that does not wait for a rollout may update before it has ended. Then the copy is behind, and nothing is
wrong: it gets every version, and makes its usual number of calls with each.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from probe.checks.weight_sync.rounds import Lapse, Round

MAX_KEPT = 8
# After so many, it is known what a sync of this job is like.
NUM_FIRST_SYNCS = 3


class Sync(NamedTuple):
    num_updates: int
    # Those that the copy had made with the version that it replaces.
    num_calls: int


_NO_SYNC = Sync(0, 0)


@dataclass
class _Episode:
    """Rounds in a row in which the copy was behind, and the syncs up to its end."""

    lapse: Lapse
    longest_sync: Sync = _NO_SYNC
    has_short_sync: bool = False
    # The most calls that it had made with one version, in a round that came with no sync.
    num_calls: int = 0


class Episodes:
    """The times at which one copy fell behind."""

    def __init__(self) -> None:
        self.count = 0
        self.first: Lapse | None = None
        self._current: _Episode | None = None
        self._kept: list[_Episode] = []
        self._syncs_by_num_updates: Counter[int] = Counter()
        # That the copy has made with a version.
        self._fewest_calls = math.inf

    @property
    def first_with_missed_sync(self) -> Lapse | None:
        return next((episode.lapse for episode in self._kept if self._has_missed_sync(episode)), None)

    def add(self, round_: Round, sync: Sync | None, num_calls: int) -> None:
        """`sync` has come just before the round. `num_calls` are those that have been made with its version."""
        episode = self._extend(round_) if round_.lag else self._current
        if episode is not None and sync is not None:
            episode.longest_sync = max(episode.longest_sync, sync)
            is_short = sync.num_updates < min(self._syncs_by_num_updates, default=0)
            episode.has_short_sync |= is_short and round_.lag > 0
        elif episode is not None:
            episode.num_calls = max(episode.num_calls, num_calls)
        if sync is not None:
            self._syncs_by_num_updates[sync.num_updates] += 1
            self._fewest_calls = min(self._fewest_calls, sync.num_calls)
        if episode is not None and not round_.lag:
            self._end(episode)

    def _extend(self, round_: Round) -> _Episode:
        if self._current is not None:
            self._current.lapse.extend(round_)
            return self._current
        self._current = _Episode(Lapse("skipped", round_, round_))
        self.count += 1
        self.first = self.first or self._current.lapse
        if len(self._kept) < MAX_KEPT:
            self._kept.append(self._current)
        return self._current

    def _end(self, episode: _Episode) -> None:
        self._current = None
        episode.lapse.is_over = True
        knows_usual = self._syncs_by_num_updates.total() > NUM_FIRST_SYNCS
        if knows_usual and self._kept[-1] is episode and not self._has_missed_sync(episode):
            self._kept.pop()

    def _has_missed_sync(self, episode: _Episode) -> bool:
        counts = self._syncs_by_num_updates
        usual_num_updates = max(sorted(counts), key=counts.__getitem__, default=0)
        longest = episode.longest_sync
        has_left_out_version = longest.num_updates > usual_num_updates and longest.num_calls > self._fewest_calls
        has_kept_version = not episode.lapse.is_over and episode.num_calls > self._fewest_calls
        return has_left_out_version or has_kept_version or episode.has_short_sync
