"""Where the ranks' time went in the steps that are being judged. A device's times come a few steps late."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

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


class _StepTimings:
    def __init__(self) -> None:
        self.by_rank: dict[int, Timing] = {}
        self.arrays: list[bytes] = []


class Timings:
    """By step and rank."""

    def __init__(self) -> None:
        self._by_step: dict[int, _StepTimings] = defaultdict(_StepTimings)
        self._first_step = 0

    def add(self, rank: int, row: Row) -> None:
        if row["step"] >= self._first_step:
            self._by_step[row["step"]].by_rank[rank] = Timing.of_row(row)

    def add_array(self, step: int, content: bytes) -> None:
        """Of float64. Each row has a rank and the fields of `Timing`."""
        if step >= self._first_step:
            self._by_step[step].arrays.append(content)

    def of_step(self, step: int) -> dict[int, Timing]:
        own = self._by_step.get(step) or _StepTimings()
        if own.arrays:
            rows = np.frombuffer(b"".join(own.arrays)).reshape(-1, 1 + len(Timing._fields))
            own.by_rank.update(zip(map(int, rows[:, 0].tolist()), map(Timing._make, rows[:, 1:].tolist()), strict=True))
            own.arrays = []
        return own.by_rank

    def note_judged(self, step: int) -> None:
        self._first_step = step - NUM_STEPS_KEPT
        for old in list(itertools.takewhile(lambda number: number < self._first_step, self._by_step)):
            del self._by_step[old]
