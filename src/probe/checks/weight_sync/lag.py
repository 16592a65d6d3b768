"""Follows how many updates a copy is behind its trainer, and tells a missed sync from a lag that is meant."""

from dataclasses import replace

from probe.checks.weight_sync.episodes import Episodes, Sync
from probe.checks.weight_sync.rounds import Lapse, Round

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


class Lag:
    """Of one copy. Its verdict may change, since a lag that comes again and again is meant."""

    def __init__(self) -> None:
        self.num_syncs = 0
        self.num_rounds = 0
        self.num_fresh_rounds = 0
        self.largest = 0
        self.num_overlaps = 0
        self.episodes = Episodes()
        self._num_fresh_at_first = 0
        self._restores: list[Lapse] = []
        self._past_stall: Lapse | None = None
        self._last: Round | None = None
        self._call_at_change = 0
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
        return self.num_fresh_rounds > MIN_FRESH_ROUNDS and not self.episodes.count and not self.is_asynchronous

    def add(self, round_: Round, call: int, *, has_changed: bool, was_loaded: bool, is_overlap: bool) -> None:
        """It takes only rounds with a version. `call` is the number of the copy's earlier calls."""
        last, self._last = self._last, round_
        assert round_.version is not None
        sync = None
        if last is None:
            self._call_at_change = call
        elif last.version is not None and has_changed and round_.version != last.version:
            is_forward = round_.version > last.version
            if is_forward:
                sync = Sync(round_.version - last.version, call - self._call_at_change)
            self._call_at_change = call
            self._after_change(last, round_, is_forward=is_forward)
        if not round_.trainer_version:
            return
        self.num_rounds += 1
        self.largest = max(self.largest, round_.lag)
        self._num_vain_loads += was_loaded and not has_changed and last is not None and round_.lag > last.lag
        self.episodes.add(round_, sync, 0 if is_overlap else call + 1 - self._call_at_change)
        if not round_.lag:
            self.num_fresh_rounds += 1
            self._num_fresh_at_first += self.episodes.first is None
        if round_.lag > self._usual and not has_changed:
            if self._overdue is None:
                self._overdue = Lapse("stalled", round_, round_)
            else:
                self._overdue.extend(round_)

    def lapses(self, *, is_beside_trainer: bool, num_fresh_peer_rounds: list[int]) -> list[Lapse]:
        """A copy beside its trainer may be a target network. Peers are workers that run the same code."""
        if len({restore.first.version for restore in self._restores}) >= MIN_POOL_SIZE:
            return []
        lapses = list(self._restores[:1])
        others = self._unexpected(is_beside_trainer, num_fresh_peer_rounds)
        return lapses + [lapse for lapse in others if all(lapse.first is not own.first for own in self._restores)]

    def _unexpected(self, is_beside_trainer: bool, num_fresh_peer_rounds: list[int]) -> list[Lapse]:
        first = self.episodes.first
        if first is None:
            return []
        if self._is_on_policy(is_beside_trainer):
            missed = self.episodes.first_with_missed_sync
            return [missed] if missed else []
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
        is_habit = self.episodes.count >= MIN_EPISODES_OF_HABIT and share_behind >= SHARE_OF_HABIT
        if is_habit or self.is_asynchronous or self.num_syncs < MIN_FRESH_ROUNDS:
            return False
        if is_beside_trainer:
            return self._num_fresh_at_first > MIN_FRESH_ROUNDS and self.episodes.count < MIN_EPISODES_OF_HABIT
        is_mostly_fresh = self.num_fresh_rounds >= MIN_FRESH_ROUNDS and 3 * self.num_fresh_rounds >= 2 * self.num_rounds
        return self._num_fresh_at_first >= MIN_FRESH_ROUNDS or is_mostly_fresh

    def _stall(self) -> Lapse | None:
        overdue = self._overdue
        if overdue is None or not self.num_syncs or overdue.num_rounds < MIN_STALLED_ROUNDS:
            return None
        return overdue if overdue.last.lag > STALL_FACTOR * max(1, self._usual) else None

    def _after_change(self, last: Round, round_: Round, *, is_forward: bool) -> None:
        if (stall := self._stall()) and self.num_syncs >= MIN_SYNCS_OF_HABIT:
            stall.is_over = True
            self._past_stall = self._past_stall or stall
        elif is_forward:
            self._usual = max(self._usual, last.lag, round_.lag)
        self._overdue = None
        self.num_syncs += is_forward
        if not is_forward and len(self._restores) < MAX_RESTORES:
            self._restores.append(Lapse("restored", round_, round_, former_version=last.version))
