"""Journals the signs of silent errors, and reads tensors for them without waiting for a device."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from probe.storage import events
from probe.storage.journal.writer import Journal
from probe.worker_hooks.kernels.statistics import Statistics, StatsFuture, is_finite
from probe.worker_hooks.writer import Writer

MAX_REPORTS_PER_SIGN = 16
MAX_NAMES = 200
MAX_WAITING = 256


class Reading:
    """A tensor's statistics as of one moment. On a device they arrive later."""

    __slots__ = ("_packed", "meta")

    def __init__(self, writer: Writer, tensor: Any) -> None:
        self.meta, self._packed = writer.read(tensor)

    @property
    def has_arrived(self) -> bool:
        return not isinstance(self._packed, StatsFuture) or self._packed.result is not None

    @property
    def statistics(self) -> Statistics | None:
        """None unless they have arrived, and the tensor could be read and is finite."""
        packed = self._packed.result if isinstance(self._packed, StatsFuture) else self._packed
        if packed is None or self.meta.unread or not is_finite(packed):
            return None
        return Statistics.unpack(packed)

    def is_like(self, other: "Reading") -> bool:
        """Whether the two can be compared. A cast or a shard can't."""
        return (self.meta.dtype, self.meta.shape) == (other.meta.dtype, other.meta.shape)


def cosine(first: Sequence[float], second: Sequence[float]) -> float:
    """Of two sketches, which estimates that of their tensors. It is 0 if either is all zeros."""
    norms = math.hypot(*first) * math.hypot(*second)
    if not norms:
        return 0.0
    return sum(a * b for a, b in zip(first, second, strict=True)) / norms


class Observations:
    """Each sign is journalled once for each place, until it is withdrawn."""

    def __init__(self, journal: Journal, writer: Writer) -> None:
        self._journal = journal
        self._writer = writer
        self._standing: dict[tuple[str, str], int] = {}
        self._num_reports: Counter[str] = Counter()
        self._waiting: list[tuple[list[Reading], Callable[[], None]]] = []

    def read(self, tensor: Any) -> Reading:
        return Reading(self._writer, tensor)

    def when_read(self, readings: Iterable[Reading | None], judge: Callable[[], None]) -> None:
        """Call `judge` once all have arrived, after those that were given before. It must hold no tensor."""
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(([reading for reading in readings if reading is not None], judge))

    def poll(self) -> None:
        while self._waiting and all(reading.has_arrived for reading in self._waiting[0][0]):
            _, judge = self._waiting.pop(0)
            judge()

    def report(
        self,
        sign: events.Sign,
        where: str,
        step: int,
        *,
        names: Sequence[str] = (),
        source: str | None = None,
        **values: float | str,
    ) -> None:
        """`step` is the first in which the sign showed."""
        if (sign, where) in self._standing or self._num_reports[sign] >= MAX_REPORTS_PER_SIGN:
            return
        self._standing[sign, where] = step
        self._num_reports[sign] += 1
        self._journal.event(events.Observation(sign, where, step, tuple(names[:MAX_NAMES]), source, values))

    def withdraw(self, sign: events.Sign, where: str) -> None:
        """What was reported has turned out to be a passing phase."""
        step = self._standing.pop((sign, where), None)
        if step is not None:
            self._journal.event(events.Observation(sign, where, step, is_withdrawn=True))
