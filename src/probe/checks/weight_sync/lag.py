"""Follows how many updates a copy is behind its trainer, and tells a missed sync from a lag that is meant."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

MAX_RESTORES = 16
MIN_FRESH_ROUNDS = 2
# A copy that has fallen behind so often, in so many of its rounds, is not meant to be up to date.
MIN_EPISODES_OF_HABIT = 3
SHARE_OF_HABIT = 0.4
# A copy that lags by design has stalled once it is this many times as far behind as ever, for this many rounds.
STALL_FACTOR = 3
MIN_STALLED_ROUNDS = 4
MIN_SYNCS_OF_HABIT = 3
# A copy that goes back to so many different versions plays an opponent from a pool.
MIN_POOL_SIZE = 3


class Round(NamedTuple):
    """A copy is used, and it or its trainer has changed since the last time."""

    time_ns: int
    # The copy's process's own step.
    own_step: int | None
    # None if it holds no version that was logged.
    version: int | None
    trainer_version: int
    trainer_step: int
    is_flawed: bool

    @property
    def lag(self) -> int:
        return 0 if self.version is None else max(0, self.trainer_version - self.version)


@dataclass
class Lapse:
    """Rounds in a row in which the copy was behind."""

    cause: Literal["skipped", "restored", "stalled", "behind peers", "loads without effect"]
    first: Round
    last: Round
    num_rounds: int = 1
    is_over: bool = False
    # The version that it had before it went back.
    former_version: int | None = None


class Lag:
    """Of one copy. Its verdict may change, since a lag that comes again and again is meant."""

    def __init__(self) -> None:
        self.num_syncs = 0
        self.num_rounds = 0
        self.num_fresh_rounds = 0
        self.largest = 0
        self.num_overlaps = 0
        # An episode is a run of rounds in which it is behind.
        self._episode: Lapse | None = None
        self._first_episode: Lapse | None = None
        self._first_with_missed_sync: Lapse | None = None
        self.num_episodes = 0
        # The fewest updates that a sync has brought.
        self._shortest_sync: int | None = None
        self._num_fresh_at_first = 0
        self._restores: list[Lapse] = []
        self._past_stall: Lapse | None = None
        self._last: Round | None = None
        # Since the last sync: the rounds past the usual lag, and those that followed a load.
        self._overdue: Lapse | None = None
        self._num_vain_loads = 0
        self._usual = 0

    @property
    def is_asynchronous(self) -> bool:
        """Whether the trainer updates while the copy computes."""
        return self.num_overlaps >= max(1, self.num_rounds / 8)

    @property
    def is_always_fresh(self) -> bool:
        return self.num_fresh_rounds > MIN_FRESH_ROUNDS and not self.num_episodes and not self.is_asynchronous

    def add(self, round_: Round, *, has_changed: bool, was_loaded: bool) -> None:
        """It takes only rounds with a version."""
        last, self._last = self._last, round_
        assert round_.version is not None
        has_missed_sync = False
        if last is not None and last.version is not None:
            num_updates = round_.version - last.version if has_changed else 0
            # After a whole sync it is behind only if the trainer has gone on without waiting for it.
            has_missed_sync = num_updates < (self._shortest_sync or 1)
            if num_updates:
                self._after_change(last, round_, num_updates)
        if not round_.trainer_version:
            return
        self.num_rounds += 1
        self.largest = max(self.largest, round_.lag)
        self._num_vain_loads += was_loaded and not has_changed and last is not None and round_.lag > last.lag
        self._follow_episodes(round_, has_missed_sync)
        if round_.lag > self._usual and not has_changed:
            self._overdue = _extended(self._overdue, "stalled", round_)

    def lapses(self, *, is_beside_trainer: bool, num_fresh_peer_rounds: list[int]) -> list[Lapse]:
        """A copy beside its trainer may be a target network. Peers are workers that run the same code."""
        if len({restore.first.version for restore in self._restores}) >= MIN_POOL_SIZE:
            return []
        lapses = list(self._restores[:1])
        others = self._unexpected(is_beside_trainer, num_fresh_peer_rounds)
        return lapses + [lapse for lapse in others if all(lapse.first is not own.first for own in self._restores)]

    def _unexpected(self, is_beside_trainer: bool, num_fresh_peer_rounds: list[int]) -> list[Lapse]:
        first = self._first_episode
        if first is None:
            return []
        if self._is_on_policy(is_beside_trainer):
            return [self._first_with_missed_sync] if self._first_with_missed_sync else []
        if is_beside_trainer:
            return []
        peers = [count for count in num_fresh_peer_rounds if 2 * count >= self.num_rounds]
        # With no sync at all and a single peer, it may be the reference model.
        if len(peers) >= (1 if self.num_syncs else 2) and not self.is_asynchronous:
            return [replace(first, cause="behind peers")]
        if not self.num_syncs and self._num_vain_loads >= MIN_FRESH_ROUNDS:
            return [replace(first, cause="loads without effect")]
        stall = self._past_stall or self._stall()
        return [stall] if stall else []

    def _is_on_policy(self, is_beside_trainer: bool) -> bool:
        share_behind = 1 - self.num_fresh_rounds / self.num_rounds
        is_habit = self.num_episodes >= MIN_EPISODES_OF_HABIT and share_behind >= SHARE_OF_HABIT
        if is_habit or self.is_asynchronous or self.num_syncs < MIN_FRESH_ROUNDS:
            return False
        if is_beside_trainer:
            return self._num_fresh_at_first > MIN_FRESH_ROUNDS and self.num_episodes < MIN_EPISODES_OF_HABIT
        is_mostly_fresh = self.num_fresh_rounds >= MIN_FRESH_ROUNDS and 3 * self.num_fresh_rounds >= 2 * self.num_rounds
        return self._num_fresh_at_first >= MIN_FRESH_ROUNDS or is_mostly_fresh

    def _stall(self) -> Lapse | None:
        overdue = self._overdue
        if overdue is None or not self.num_syncs or overdue.num_rounds < MIN_STALLED_ROUNDS:
            return None
        return overdue if overdue.last.lag > STALL_FACTOR * max(1, self._usual) else None

    def _after_change(self, last: Round, round_: Round, num_updates: int) -> None:
        is_forward = num_updates > 0
        if (stall := self._stall()) and self.num_syncs >= MIN_SYNCS_OF_HABIT:
            stall.is_over = True
            self._past_stall = self._past_stall or stall
        elif is_forward:
            self._usual = max(self._usual, last.lag, round_.lag)
        self._overdue = None
        if is_forward:
            self.num_syncs += 1
            self._shortest_sync = min(num_updates, self._shortest_sync or num_updates)
        elif len(self._restores) < MAX_RESTORES:
            self._restores.append(Lapse("restored", round_, round_, former_version=last.version))

    def _follow_episodes(self, round_: Round, has_missed_sync: bool) -> None:
        if round_.lag:
            self.num_episodes += self._episode is None
            self._episode = _extended(self._episode, "skipped", round_)
            self._first_episode = self._first_episode or self._episode
            if has_missed_sync and self._first_with_missed_sync is None:
                self._first_with_missed_sync = self._episode
            return
        self.num_fresh_rounds += 1
        self._num_fresh_at_first += self._first_episode is None
        if self._episode is not None:
            self._episode.is_over = True
            self._episode = None


def _extended(lapse: Lapse | None, cause: Literal["skipped", "stalled"], round_: Round) -> Lapse:
    if lapse is None:
        return Lapse(cause, round_, round_)
    lapse.last = round_
    lapse.num_rounds += 1
    return lapse
