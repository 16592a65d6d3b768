"""Measures where a step's time goes, on the device's clock if there is one, and writes the table `timings`."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from probe.storage.journal.writer import Journal
from probe.worker_hooks import kernels
from probe.worker_hooks.capture.cheap_tier import numel
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.capture.step_clock import StepClock

# A step with more of them, such as one with an evaluation in it, is not timed.
MAX_SPANS = 20_000
MAX_STEPS_PENDING = 64


class Moment(Protocol):
    """A point in a stream, or on the host."""

    def has_passed(self) -> bool: ...

    def seconds_since(self, earlier: Any, /) -> float:
        """Both are of one clock, and have passed."""


class Clock(Protocol):
    """The host, or a device."""

    def now(self) -> Moment | None:
        """After all that the current stream has been given. None while the device must be left alone."""

    def stream(self) -> int:
        """The current one."""


class _HostMoment(float):
    def has_passed(self) -> bool:
        return True

    def seconds_since(self, earlier: float, /) -> float:
        return self - earlier


class HostClock:
    def now(self) -> Moment:
        return _HostMoment(time.perf_counter())

    def stream(self) -> int:
        return 0


HOST = HostClock()


class _Span(NamedTuple):
    start: Moment
    end: Moment

    @property
    def seconds(self) -> float:
        return self.end.seconds_since(self.start)


@dataclass
class _Step:
    number: int
    # The process's total, until the step ends.
    gc_s: float | None
    input_numel: int = 0
    waits: list[_Span] = field(default_factory=list)
    gaps: list[_Span] = field(default_factory=list)
    waits_in_gaps: list[_Span] = field(default_factory=list)


class StepTimer:
    """A gap lasts from a step's start, or a backward pass's end, to the next call of a model.

    It does nothing until the rank has made a collective call, since only peers give its times a meaning.
    """

    def __init__(self, journal: Journal, steps: StepClock) -> None:
        self._journal = journal
        self._steps = steps
        self._clock: Clock | None = None
        self._step: _Step | None = None
        self._gap_start: Moment | None = None
        self._num_waits_before_gap = 0
        self._pending: deque[_Step] = deque(maxlen=MAX_STEPS_PENDING)
        self._lock = threading.Lock()

    def use(self, clock: Clock) -> None:
        """A collective has been issued there. A device's clock stays, once it has been given."""
        if self._clock is None or (self._clock is HOST and clock is not HOST):
            self._clock = clock
            self._gap_start = None

    def begin_step(self) -> None:
        if self._clock is None or not self._journal.has_ended_step:
            return
        ended = self._step
        gc_s = kernels.gc_seconds()
        if ended is not None and ended.number < self._steps.step:
            ended.gc_s = None if gc_s is None or ended.gc_s is None else gc_s - ended.gc_s
            self._pending.append(ended)
        self._step = _Step(self._steps.step, gc_s)
        self.begin_gap()

    def begin_gap(self) -> None:
        if self._step is not None and self._clock is not None:
            self._gap_start = self._clock.now()
            self._num_waits_before_gap = len(self._step.waits)

    def end_gap(self) -> None:
        step = self._step
        start, self._gap_start = self._gap_start, None
        if step is None or start is None or self._clock is None:
            return
        if end := self._clock.now():
            step.waits_in_gaps += step.waits[self._num_waits_before_gap :]
            self._add(step.gaps, _Span(start, end))

    def add_inputs(self, found: SlotTensors) -> None:
        if self._step is not None:
            self._step.input_numel += sum(numel(tensor) for _, tensor in found)

    def add_wait(self, start: Moment, end: Moment) -> None:
        if self._step is not None:
            self._add(self._step.waits, _Span(start, end))

    def poll(self) -> None:
        """Journal the steps that their device has got through."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            while self._pending and _has_passed(self._pending[0]):
                self._write(self._pending.popleft())
        finally:
            self._lock.release()

    def _add(self, spans: list[_Span], span: _Span) -> None:
        spans.append(span)
        if len(spans) > MAX_SPANS:
            self._step = None

    def _write(self, step: _Step) -> None:
        self._journal.row(
            "timings",
            step=step.number,
            waited_s=_total(step.waits),
            between_passes_s=max(0.0, _total(step.gaps) - _total(step.waits_in_gaps)),
            gc_s=step.gc_s,
            input_numel=step.input_numel or None,
        )


def _has_passed(step: _Step) -> bool:
    return all(span.end.has_passed() for span in reversed(step.gaps + step.waits))


def _total(spans: list[_Span]) -> float:
    return sum((span.seconds for span in spans), 0.0)
