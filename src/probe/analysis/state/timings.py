"""Where the ranks' time went in the steps that are being judged. A device's times come a few steps late."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from probe.analysis.ingest.rank_updates import Row

NUM_STEPS_KEPT = 8


class Timing(NamedTuple):
    """A row of the table `timings`, with 0 for what is not known."""

    waited_s: float
    gc_s: float
    between_passes_s: float
    input_numel: float

    @classmethod
    def of_row(cls, row: Row) -> "Timing":
        return cls(*(row[name] or 0 for name in cls._fields))


class Timings:
    """By step and rank."""

    def __init__(self) -> None:
        self._by_step: dict[int, dict[int, Timing]] = {}
        self._first_step = 0

    def add(self, step: int, by_rank: Iterable[tuple[int, Timing]]) -> None:
        if step >= self._first_step:
            self._by_step.setdefault(step, {}).update(by_rank)

    def of_step(self, step: int) -> dict[int, Timing]:
        return self._by_step.get(step, {})

    def note_judged(self, step: int) -> None:
        self._first_step = step - NUM_STEPS_KEPT
        for old in list(itertools.takewhile(lambda number: number < self._first_step, self._by_step)):
            del self._by_step[old]
