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
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from probe.storage.events import Event, Gap
from probe.storage.journal import frames
from probe.storage.journal.dictionary import Dictionary
from probe.storage.layout import RankFiles
from probe.storage.schema import FORMAT_VERSION

# A segment is held in memory whole while it is compacted to Parquet.
SEGMENT_BYTES = 4 << 20
MAX_ROWS_PER_FRAME = 200_000

# What later rows or the analysis depend on is kept through a failed write, up to this many entries.
MAX_KEPT_ENTRIES = 100_000
# A step may add any number of rows to these, so a failed write drops them.
_COLLECTIVE_TABLES = ("collectives", "completions")
_DISPENSABLE_TABLES = (*_COLLECTIVE_TABLES, "scalars", "monitors", "timings")


class _Frame(NamedTuple):
    """Rows that have left their lists, and are not known to be in the file yet."""

    content: bytes
    # Those that were queued, without the preamble and the definitions.
    entries: list[Any]
    num_records: int
    # By dictionary, the numbers that the frame defines.
    defined: dict[str, set[int]]


class _HeldCoverage(NamedTuple):
    """A step's row of the table `coverage`, which is true only once the step's records are in the journal."""

    # The step's rows lie after the first, and up to the second.
    previous_end: int
    end: int
    step: int
    signals: Sequence[str]
    awaited: list[Any]


class LateRecords(Protocol):
    """Records that a device is still computing."""

    def request(self) -> list[Any]:
        """Ask for the records so far, and return handles of them. Like `has_collected`, it never calls the device."""

    def has_collected(self, requested: list[Any], /) -> bool:
        """Whether all the records of an earlier `request` are in the journal."""

    def has_lost(self, requested: list[Any], /) -> bool:
        """Whether some of them will never come. Those count as collected, so that nothing waits for them."""

    def poll(self) -> None:
        """Start to copy what has been requested, and append what has arrived. A full launch queue blocks it."""


class Journal:
    """The writer of one rank's journal.

    Any thread may append packed rows to `calls` and `records`. Rows wait in memory until `open` says where they go, and
    reach the operating system at each `flush`. A write that fails never raises: it is noted as a `Gap` event.

    An exception such as `KeyboardInterrupt` may come out of any call. The files stay whole, and no row is lost.
    """

    def __init__(self, step: int = 0) -> None:
        self.next_seq = itertools.count().__next__
        self.calls: list[bytes] = []
        self.records: list[bytes] = []
        self._entries: list[Any] = []
        self.sites = Dictionary("site")
        self.ports = Dictionary("port")
        self.layouts = Dictionary("layout")
        self.arguments = Dictionary("arguments")
        self.files: RankFiles | None = None
        self.is_provisional = False
        self.late: LateRecords | None = None
        self.segment = 0
        self.write_error: str | None = None
        self.uncommitted_bytes = 0
        self.has_ended_step = False
        # It is closed, and its last segment has the entry `end`.
        self.is_ended = False
        self._num_rows_taken = 0
        # The step that is open now, and the one that was open when this segment began.
        self._open_step = step
        self._segment_step = step
        # Each segment starts with these entries, so that it can be decoded alone.
        self._settings: list[Any] = []
        # By dictionary, the numbers that this segment has defined.
        self._defined = _nothing_defined()
        self._frame: _Frame | None = None
        self._descriptor: int | None = None
        self._size = 0
        # What has been lost since the last write that succeeded.
        self._gap: Gap | None = None
        self._gap_seq = 0
        self._closed = False
        self._wants_new_segment = False
        # Commits that wait for late records, each with what it waits for.
        self._held_commits: deque[tuple[Any, list[Any]]] = deque()
        self._held_coverage: deque[_HeldCoverage] = deque()
        self._last_covered_seq = -1
        # A failed write has dropped records from before this one.
        self._lost_until_seq = -1
        # Reentrant, since a signal handler or a finaliser may record while its thread is writing.
        self._lock = threading.RLock()
        self._writing = False

    @property
    def num_rows(self) -> int:
        """The number of calls and records so far."""
        return self._num_rows_taken + len(self.calls) + len(self.records)

    def open(self, files: RankFiles, *, is_provisional: bool = False) -> None:
        """Say where to write. Provisional files get a single segment, which the next call moves."""
        with self._lock:
            if self.files is not None and self._descriptor is not None:
                path = files.segment(self.segment)
                path.parent.mkdir(parents=True, exist_ok=True)
                self.files.segment(self.segment).replace(path)
            self.files = files
            self.is_provisional = is_provisional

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
            awaited = self.late.request() if self.late else []
            self._held_commits.append((("commit", seq, step, next_step), awaited))
            self._release_commits(is_urgent)
            self._release_coverage()
        self._open_step = next_step
        self.uncommitted_bytes = 0

    def _release_commits(self, is_urgent: bool) -> None:
        while self._held_commits:
            if self.late and not is_urgent and not self.late.has_collected(self._held_commits[0][1]):
                return
            # In this order an interruption repeats a commit, which is harmless, and never drops one.
            self._entries.append(self._held_commits[0][0])
            self._held_commits.popleft()

    def add_coverage(self, seq: int, step: int, signals: Sequence[str]) -> None:
        """Add the row of the table `coverage` for the step that ends at `seq`.

        The process may die while a device holds the step's records. Until they come, a row without signals stands in.
        """
        with self._lock:
            awaited = self.late.request() if self.late else []
            if awaited:
                self.row("coverage", seq, step=step, signals=[])
            self._held_coverage.append(_HeldCoverage(self._last_covered_seq, seq, step, signals, awaited))
            self._last_covered_seq = seq
            self._release_coverage()

    def _release_coverage(self) -> None:
        while self._held_coverage:
            held = self._held_coverage[0]
            if self.late and not self.late.has_collected(held.awaited):
                return
            is_whole = held.previous_end >= self._lost_until_seq
            if self.late and self.late.has_lost(held.awaited):
                is_whole = False
            self.row("coverage", held.end, step=held.step, signals=held.signals if is_whole else [])
            self._held_coverage.popleft()

    def end_step(self, seq: int, step: int, **columns: Any) -> None:
        """Add the step's row of the table `steps`, and commit the rows up to `seq`."""
        # This row names its step, since its `seq` may lie before a commit that has been made meanwhile.
        self.row("steps", seq, step=step, **columns)
        self.commit(seq, step, step + 1)
        self.has_ended_step = True

    def flush(self, *, may_roll: bool = False) -> None:
        """Hand all rows to the operating system. Right after a commit, `may_roll` lets a full segment end."""
        with self._lock:
            if self._closed:
                self._drop_rows()
            if self.files is None or self._closed or self._writing:
                return
            num_bytes = self._size + len(self.records) * frames.RECORD_DTYPE.itemsize
            if may_roll and num_bytes >= SEGMENT_BYTES and not self.is_provisional:
                self._wants_new_segment = True
            try:
                self._writing = True
                # In this order, no commit is written before the coverage that was due with it.
                self._release_commits(is_urgent=False)
                self._release_coverage()
                if self._frame is not None:
                    self._write(self._frame)
                while self._write_frame():
                    if max(len(self.records), len(self.calls)) < MAX_ROWS_PER_FRAME:
                        break
                is_waiting = self._entries or self._held_commits or self._held_coverage
                if self._wants_new_segment and self._size and not is_waiting and self._write_end():
                    self._end_segment()
                for dictionary in (self.ports, self.layouts, self.arguments):
                    dictionary.expire()
            finally:
                self._writing = False

    def close(self) -> None:
        """Commit and write all that is left. Later rows are ignored."""
        with self._lock:
            self.commit(self.next_seq(), self._open_step, self._open_step, is_urgent=True)
            self.flush()
            can_write = not (self._closed or self._writing)
            self._closed = True
            if can_write:
                self.is_ended = self._descriptor is None or self._write_end()
            if self._descriptor is not None:
                self._end_segment()

    def _write_end(self) -> bool:
        """Without this mark, a file that has lost its last frames would look whole. Returns whether it was written."""
        # If the write fails, the segment goes on, so the entry is not kept for the next frame.
        self._frame = self._encode([("end",)], [], [])._replace(entries=[])
        return self._write(self._frame)

    def _write_frame(self) -> bool:
        """Returns whether a frame was written."""
        # Rows are taken before entries, so whatever a row refers to is in its frame or an earlier one.
        records = self.records[:MAX_ROWS_PER_FRAME]
        calls = self.calls[:MAX_ROWS_PER_FRAME]
        entries = self._entries[:]
        if not (records or calls or entries):
            return False
        frame = self._encode(entries, calls, records)
        num_records, num_calls, num_entries = len(records), len(calls), len(entries)
        # Python raises from outside only at calls and loops, so the rows are always either in a list or in the frame.
        self._frame = frame
        del self.records[:num_records], self.calls[:num_calls], self._entries[:num_entries]
        self._num_rows_taken += num_records + num_calls
        return self._write(frame)

    def _encode(self, entries: list[Any], calls: list[bytes], records: list[bytes]) -> _Frame:
        preamble = []
        if not self._size:
            preamble = [("begin", self._segment_step, FORMAT_VERSION), *self._settings]
        if self._gap:
            row = {"seq": self._gap_seq, "time_ns": time.time_ns(), "kind": Gap.kind, "data": self._gap.to_json()}
            preamble.append(("row", "events", row))
        packed_calls = b"".join(calls)
        packed_records = b"".join(records)
        used = _numbers_in(packed_calls, packed_records)
        defined = {}
        for dictionary in (self.sites, self.ports, self.layouts, self.arguments):
            if new := used[dictionary.name] - self._defined[dictionary.name]:
                defined[dictionary.name] = new
                preamble += dictionary.definitions(new)
        content = frames.encode(preamble + entries, packed_calls, packed_records)
        return _Frame(content, entries, len(records), defined)

    def _write(self, frame: _Frame) -> bool:
        """After an interruption, the same bytes go to the same place again: a reader may have seen them."""
        try:
            self._append(frame.content)
        except OSError as error:
            self._frame = None
            self._handle_failed_write(error, frame.entries, frame.num_records)
            return False
        for name, numbers in frame.defined.items():
            self._defined[name] |= numbers
        num_bytes = len(frame.content)
        self._frame = None
        self._gap = None
        self._size += num_bytes
        self.uncommitted_bytes += num_bytes
        return True

    def _drop_rows(self) -> None:
        """Hooks may go on after the journal has given up, and their rows must not fill the memory."""
        del self.records[:], self.calls[:], self._entries[:]
        self._held_commits.clear()
        self._held_coverage.clear()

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
        if num_records:
            self._withdraw_coverage(kept)
        num_lost = self._gap.num_records + num_records
        self._gap = dataclasses.replace(self._gap, num_records=num_lost, lost_collectives=lost_collectives)
        if len(kept) > MAX_KEPT_ENTRIES:
            self._closed = True
        else:
            self._entries[:0] = kept

    def _withdraw_coverage(self, unwritten: list[Any]) -> None:
        """Records are lost, and may belong to any step whose row of `coverage` is not in the file yet."""
        self._lost_until_seq = self.next_seq()
        for entry in (*unwritten, *self._entries):
            if entry[:2] == ("row", "coverage"):
                entry[2]["signals"] = []

    def _end_segment(self) -> None:
        descriptor = self._descriptor
        assert descriptor is not None
        self._defined = _nothing_defined()
        self._descriptor = None
        self._size = 0
        self._segment_step = self._open_step
        self.segment += 1
        self._wants_new_segment = False
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _nothing_defined() -> dict[str, set[int]]:
    """Number 0 needs no definition."""
    return {name: {0} for name in frames.DICTIONARIES}


def _numbers_in(packed_calls: bytes, packed_records: bytes) -> dict[str, set[int]]:
    """By dictionary, the numbers that these rows refer to."""
    calls = np.frombuffer(packed_calls, frames.CALL_DTYPE)
    records = np.frombuffer(packed_records, frames.RECORD_DTYPE)
    return {
        "site": {*calls["site"].tolist(), *records["site"].tolist()},
        "port": set(records["port"].tolist()),
        "layout": set(records["layout"].tolist()),
        "arguments": set(calls["arguments"].tolist()),
    }
