"""Follows collective calls on a device, where the host goes on long before they have run.

A call starts once its communicator is free, and once its stream has got past all that it was told to wait for.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from probe.storage.events import DevicePosition
from probe.storage.journal.writer import Journal
from probe.worker_hooks.capture.timings import Clock, Moment

DEFAULT_STREAM = 0
MAX_CALLS_LISTED = 1024


@dataclass(eq=False)
class Enqueued:
    """A call that its device has not been seen to finish."""

    seq: int
    group: str
    communicator: Hashable
    # The `seq` of the first of the calls that were launched together.
    batch: int
    stream: int
    clock: Clock
    # A communicator's first call blocks the host until its peers' hosts have come, whatever their devices do.
    is_connecting: bool = False
    has_finished: Callable[[], bool] | None = None
    # The `seq` at which a stream was told to wait for it, and that stream.
    awaited_at: int | None = None
    awaited_by: int | None = None
    # The moment just before that wait, until the stream has got there.
    ahead: Moment | None = None


class DeviceQueue:
    """Only `poll` asks the device, so the other methods can't block."""

    def __init__(self, journal: Journal) -> None:
        # In the order of issue.
        self.calls: dict[int, Enqueued] = {}
        # How often the device has been seen to reach a wait, or to finish a call.
        self.num_events = 0
        self._journal = journal
        self._communicators: set[Hashable] = set()
        self._side_groups: set[str] = set()
        self._lock = threading.RLock()

    @property
    def is_awaited(self) -> bool:
        """Whether a stream has yet to get past a call."""
        return any(call.awaited_at is not None for call in list(self.calls.values()))

    def add(self, call: Enqueued) -> None:
        call.is_connecting = call.communicator not in self._communicators
        if call.stream != DEFAULT_STREAM:
            self._side_groups.add(call.group)
        self.calls[call.seq] = call

    def note_launched(self, call: Enqueued) -> None:
        call.is_connecting = False
        self._communicators.add(call.communicator)

    def note_awaited(self, calls: Iterable[Enqueued], stream: int, start: Moment | None) -> None:
        seq = self._journal.next_seq()
        for call in calls:
            if call.awaited_at is None or stream == DEFAULT_STREAM != call.awaited_by:
                call.ahead = start
                call.awaited_by = stream
                call.awaited_at = seq

    def finish(self, call: Enqueued, error: str | None = None) -> None:
        """Journal the call's completion, unless that has been done."""
        with self._lock:
            if self.calls.pop(call.seq, None) is not None:
                self._journal.row("completions", time_ns=time.time_ns(), call=call.seq, error=error)
                self.num_events += 1

    def poll(self) -> None:
        for call in list(self.calls.values()):
            if call.has_finished is not None and call.has_finished():
                self.finish(call)
            elif call.ahead is not None and call.ahead.has_passed():
                call.ahead = None
                self.num_events += 1

    def position(self, *, is_host_waiting: bool) -> DevicePosition | None:
        """Where the device stood at the last poll. None unless a stream waits for a call."""
        calls = [call for call in list(self.calls.values()) if not call.is_connecting]
        awaited = [call for call in calls if call.awaited_at is not None]
        if not awaited:
            return None
        earliest = min(awaited, key=lambda call: call.awaited_at or 0)
        first = [] if earliest.ahead is not None else _first_to_start(earliest, calls)
        queued = _queued_behind(first, calls) if first else calls
        return DevicePosition(
            waits_in=[call.seq for call in first],
            queued=[call.seq for call in queued[:MAX_CALLS_LISTED]],
            holds_default_stream=bool(first) and any(call.awaited_by == DEFAULT_STREAM for call in (*first, *queued)),
            side_groups=sorted(self._side_groups),
            is_host_waiting=is_host_waiting,
        )


def _first_to_start(awaited: Enqueued, calls: list[Enqueued]) -> list[Enqueued]:
    """The oldest batch of that call's communicator."""
    oldest = next(call for call in calls if call.communicator == awaited.communicator)
    return [call for call in calls if call.batch == oldest.batch]


def _queued_behind(first: list[Enqueued], calls: list[Enqueued]) -> list[Enqueued]:
    busy_communicators = set()
    # By stream, the `seq` from which it is held up.
    held_from: dict[int | None, int] = {}
    queued = []
    for call in calls:
        is_queued = call.communicator in busy_communicators or held_from.get(call.stream, call.seq) < call.seq
        if is_queued and call not in first:
            queued.append(call)
        if is_queued or call in first:
            busy_communicators.add(call.communicator)
            if call.awaited_at is not None:
                held_from[call.awaited_by] = min(call.awaited_at, held_from.get(call.awaited_by, call.awaited_at))
    return queued
