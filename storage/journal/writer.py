"""Appends a rank's rows to files that outlive its process.

Rows carry no step. A commit gives one to all earlier rows that have none, so a step's end can be placed in the past.
"""

import contextlib
import dataclasses
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Hashable
from typing import Any, Protocol

from probe.storage.events import Event, Gap
from probe.storage.journal import frames
from probe.storage.layout import RankFiles

# A segment is held in memory whole while it is compacted to Parquet.
SEGMENT_BYTES = 4 << 20
MAX_VOLATILE_VALUES = 20_000
MAX_ROWS_PER_FRAME = 200_000

# What later rows or the analysis depend on is kept through a failed write, up to this many entries.
MAX_KEPT_ENTRIES = 100_000
# A step may add any number of rows to these, so a failed write drops them.
_COLLECTIVE_TABLES = ("collectives", "completions")
_DISPENSABLE_TABLES = (*_COLLECTIVE_TABLES, "scalars", "monitors")


class Dictionary(dict[Any, int]):
    """Numbers the values that packed rows refer to, and journals each on first use."""

    def __init__(self, name: str, entries: list[Any], *, volatile: bool = False) -> None:
        self._name = name
        self._entries = entries
        self._volatile = volatile
        self._numbers = itertools.count(1)
        self._definitions: list[Any] = []
        # Other keys for the same numbers, which expire with them.
        self.aliases: dict[bytes, int] = {}

    def __missing__(self, values: tuple[Hashable, ...]) -> int:
        number = next(self._numbers)
        definition = (self._name, number, *values)
        self._definitions.append(definition)
        self._entries.append(definition)
        self[values] = number
        return number

    def carry_over(self) -> list[Any]:
        """The definitions that a new segment starts with. Shapes and arguments may never repeat, so those expire."""
        carried = list(self._definitions)
        if self._volatile and len(carried) > MAX_VOLATILE_VALUES:
            self.clear()
            self.aliases.clear()
            del self._definitions[: len(carried)]
        return carried


class LateRecords(Protocol):
    """Records that a device is still computing."""

    def start_copy(self) -> list[Any]:
        """Start to copy the records so far to the host. Returns handles of the copies."""

    def collect(self) -> None:
        """Append the records that have arrived to the journal, without waiting for others."""

    def has_collected(self, sent: list[Any], /) -> bool:
        """Whether all the records of an earlier `start_copy` are in the journal."""


class Journal:
    """The writer of one rank's journal.

    Any thread may append packed rows to `calls` and `records`. Rows wait in memory until `open` says where they go, and
    reach the operating system at each `flush`. A write that fails never raises: it is noted as a `Gap` event.
    """

    def __init__(self, step: int = 0) -> None:
        self.next_seq = itertools.count().__next__
        self.calls: list[bytes] = []
        self.records: list[bytes] = []
        self._entries: list[Any] = []
        self.sites = Dictionary("site", self._entries)
        self.ports = Dictionary("port", self._entries)
        self.layouts = Dictionary("layout", self._entries, volatile=True)
        self.arguments = Dictionary("arguments", self._entries, volatile=True)
        self.files: RankFiles | None = None
        self.late: LateRecords | None = None
        self.segment = 0
        self.write_error: str | None = None
        self.uncommitted_bytes = 0
        self.has_ended_step = False
        self._num_rows_taken = 0
        # The step that is open now, and the one that was open when this segment began.
        self._open_step = step
        self._segment_step = step
        # Each segment starts with these entries, so that it can be decoded alone.
        self._carried_definitions: list[Any] = []
        self._settings: list[Any] = []
        self._descriptor: int | None = None
        self._size = 0
        # What has been lost since the last write that succeeded.
        self._gap: Gap | None = None
        self._gap_seq = 0
        self._closed = False
        self._wants_new_segment = False
        # Commits that wait for late records, each with what it waits for.
        self._held_commits: deque[tuple[Any, list[Any]]] = deque()
        # Reentrant, since a signal handler or a finaliser may record while its thread is writing.
        self._lock = threading.RLock()
        self._writing = False

    @property
    def num_rows(self) -> int:
        """The number of calls and records so far."""
        return self._num_rows_taken + len(self.calls) + len(self.records)

    def open(self, files: RankFiles) -> None:
        """Say where to write, once the rank is known."""
        self.files = files

    def derive_series(self, every: int) -> None:
        """Have whoever decodes this journal derive the monitors' series at every n-th step."""
        self._settings = [("series", every)]
        self._entries += self._settings

    def row(self, table: str, seq: int | None = None, /, **columns: Any) -> int:
        """Add a row to one of the small tables. Returns its `seq`, which is a new one unless given."""
        if seq is None:
            seq = self.next_seq()
        columns["seq"] = seq
        self._entries.append(("row", table, columns))
        return seq

    def event(self, event: Event, seq: int | None = None) -> int:
        """Add a row to the table `events`. Returns its `seq`."""
        return self.row("events", seq, time_ns=time.time_ns(), kind=event.kind, data=event.to_json())

    def commit(self, seq: int, step: int, next_step: int, *, is_urgent: bool = False) -> None:
        """Give `step` to the rows up to `seq`. Later ones count as `next_step` unless another commit follows.

        An urgent commit does not wait for a device, which may be stuck.
        """
        with self._lock:
            awaited = self.late.start_copy() if self.late else []
            self._held_commits.append((("commit", seq, step, next_step), awaited))
            self._release_commits(is_urgent)
        self._open_step = next_step
        self.uncommitted_bytes = 0

    def _release_commits(self, is_urgent: bool) -> None:
        if self.late:
            self.late.collect()
        while self._held_commits:
            if self.late and not is_urgent and not self.late.has_collected(self._held_commits[0][1]):
                return
            commit, _ = self._held_commits.popleft()
            self._entries.append(commit)

    def end_step(self, seq: int, step: int, **columns: Any) -> None:
        """Add the step's row of the table `steps`, and commit the rows up to `seq`."""
        # This row names its step, since its `seq` may lie before a commit that has been made meanwhile.
        self.row("steps", seq, step=step, **columns)
        self.commit(seq, step, step + 1)
        self.has_ended_step = True

    def flush(self, *, may_roll: bool = False) -> None:
        """Hand all rows to the operating system. Right after a commit, `may_roll` lets a full segment end."""
        with self._lock:
            if self.files is None or self._closed or self._writing:
                return
            self._writing = True
            if may_roll and self._size + len(self.records) * frames.RECORD_DTYPE.itemsize >= SEGMENT_BYTES:
                self._wants_new_segment = True
            try:
                self._release_commits(is_urgent=False)
                while self._write_frame():
                    if max(len(self.records), len(self.calls)) < MAX_ROWS_PER_FRAME:
                        break
                if self._wants_new_segment and self._size and not self._entries and not self._held_commits:
                    self._end_segment()
            finally:
                self._writing = False

    def close(self) -> None:
        """Commit and write all that is left. Later rows are ignored."""
        with self._lock:
            self.commit(self.next_seq(), self._open_step, self._open_step, is_urgent=True)
            self.flush()
            self._closed = True
            if self._descriptor is not None:
                self._end_segment()

    def _write_frame(self) -> bool:
        """Returns whether a frame was written."""
        # Rows are taken before entries, so whatever a row refers to is in its frame or an earlier one.
        records = _take(self.records, MAX_ROWS_PER_FRAME)
        calls = _take(self.calls, MAX_ROWS_PER_FRAME)
        entries = _take(self._entries, len(self._entries))
        self._num_rows_taken += len(records) + len(calls)
        if not (records or calls or entries):
            return False
        preamble = []
        if not self._size:
            preamble = [("begin", self._segment_step), *self._settings, *self._carried_definitions]
        if self._gap:
            row = {"seq": self._gap_seq, "time_ns": time.time_ns(), "kind": Gap.kind, "data": self._gap.to_json()}
            preamble.append(("row", "events", row))
        frame = frames.encode(preamble + entries, b"".join(calls), b"".join(records))
        try:
            self._append(frame)
        except OSError as error:
            self._handle_failed_write(error, entries, len(records))
            return False
        self._gap = None
        self._size += len(frame)
        self.uncommitted_bytes += len(frame)
        return True

    def _append(self, frame: bytes) -> None:
        assert self.files is not None
        if self._descriptor is None:
            path = self.files.segment(self.segment)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        written = 0
        while written < len(frame):
            written += os.pwrite(self._descriptor, memoryview(frame)[written:], self._size + written)

    def _handle_failed_write(self, error: OSError, entries: list[Any], num_records: int) -> None:
        """Undo the partial frame, note what is lost, and keep for the next frame what can't be done without."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
        self.write_error = f"the journal could not be written: {error.strerror or error}"
        if self._gap is None:
            self._gap = Gap(reason=self.write_error)
            self._gap_seq = self.next_seq()
        lost_collectives = self._gap.lost_collectives
        kept = []
        for entry in entries:
            if entry[0] != "row" or entry[1] not in _DISPENSABLE_TABLES:
                kept.append(entry)
            elif entry[1] in _COLLECTIVE_TABLES:
                lost_collectives = True
        num_lost = self._gap.num_records + num_records
        self._gap = dataclasses.replace(self._gap, num_records=num_lost, lost_collectives=lost_collectives)
        if len(kept) > MAX_KEPT_ENTRIES:
            self._closed = True
        else:
            self._entries[:0] = kept

    def _end_segment(self) -> None:
        assert self._descriptor is not None
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        self._carried_definitions = []
        for dictionary in (self.sites, self.ports, self.layouts, self.arguments):
            self._carried_definitions += dictionary.carry_over()
        self._descriptor = None
        self._size = 0
        self._segment_step = self._open_step
        self.segment += 1
        self._wants_new_segment = False


def _take(rows: list[Any], limit: int) -> list[Any]:
    """Remove and return the first rows, while other threads may be appending."""
    taken = rows[:limit]
    del rows[: len(taken)]
    return taken
