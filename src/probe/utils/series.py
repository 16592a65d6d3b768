"""Finds repetition in a series of hashes, in bounded memory."""

from typing import NamedTuple

# Past this many, half of the values are forgotten, and only such as the other half are followed from then on.
MAX_REMEMBERED = 2048
MIN_REPEATS = 5
MIN_RUNS = 4
_MIXER = 0x9E3779B97F4A7C15


class Cycle(NamedTuple):
    """From `first_step` on, each value is the one of `num_steps` steps before."""

    first_step: int
    num_steps: int


class _Seen(NamedTuple):
    position: int
    step: int


class CycleFinder:
    """A cycle counts for as long as it goes on. After one has ended, the loop is taken to reuse values on purpose."""

    def __init__(self, min_period: int) -> None:
        self._min_period = min_period
        self._last_seen: dict[int, _Seen] = {}
        # A value is followed if it has so many zero bits.
        self._num_bits = 0
        self._position = 0
        self._previous: tuple[int, int] | None = None
        # Of the run of repeats that is under way.
        self._distance = 0
        self._num_repeats = 0
        self._start = Cycle(0, 0)
        self._is_reusing = False

    @property
    def cycle(self) -> Cycle | None:
        return self._start if self._num_repeats >= MIN_REPEATS and not self._is_reusing else None

    def forget(self) -> None:
        """A cycle that was found stands."""
        if self.cycle is None:
            self._last_seen.clear()
            self._num_bits = self._num_repeats = 0

    def add(self, value: int, step: int) -> None:
        previous = self._previous
        self._previous = (value, step)
        if previous is not None and previous[0] == value and step - previous[1] < self._min_period:
            return
        self._position += 1
        if not self._is_followed(value):
            return
        seen = self._last_seen.get(value)
        self._last_seen[value] = _Seen(self._position, step)
        if seen is None or step - seen.step < self._min_period:
            self._is_reusing |= self.cycle is not None
            self._num_repeats = 0
        elif self._num_repeats and self._position - seen.position == self._distance:
            self._num_repeats += 1
        else:
            self._distance = self._position - seen.position
            self._num_repeats = 1
            self._start = Cycle(step, step - seen.step)
        while len(self._last_seen) > MAX_REMEMBERED:
            self._num_bits += 1
            self._last_seen = {known: seen for known, seen in self._last_seen.items() if self._is_followed(known)}

    def _is_followed(self, value: int) -> bool:
        return not (value * _MIXER >> 64) & ((1 << self._num_bits) - 1)


class Duplicates(NamedTuple):
    """From `first_step` on, each value has come `length` times in a row."""

    first_step: int
    length: int


class DuplicateFinder:
    """Its finding stands once a few runs in a row have had one length."""

    def __init__(self) -> None:
        self.found: Duplicates | None = None
        self._value: int | None = None
        self._length = 0
        self._second_step = 0
        self._runs: list[Duplicates] = []

    def add(self, value: int, step: int) -> None:
        if self.found is not None:
            return
        if value == self._value:
            self._length += 1
            if self._length == 2:
                self._second_step = step
            return
        self._runs = [run for run in self._runs if run.length == self._length]
        if self._length > 1:
            self._runs.append(Duplicates(self._second_step, self._length))
        if len(self._runs) >= MIN_RUNS:
            self.found = self._runs[0]
        self._value = value
        self._length = 1
