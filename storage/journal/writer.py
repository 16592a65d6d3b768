"""Appends a rank's rows to files that outlive its process.

Rows carry no step. A commit gives one to all earlier rows that have none, so a step's end can be placed in the past.
"""

import contextlib
import itertools
import json
import os
import threading
import time
from collections import deque
from collections.abc import Hashable
from typing import Any, Protocol

from probe.storage.events import Event
from probe.storage.journal import frames
from probe.storage.layout import RankFiles

# One segment becomes one Parquet file per table, and is held in memory whole while it does.
SEGMENT_BYTES = 4 << 20
MAX_VOLATILE_VALUES = 20_000
MAX_ROWS_PER_FRAME = 200_000

# What later rows or the analysis depend on is kept through a failed write, up to this many entries.
MAX_KEPT_ENTRIES = 100_000
_DISPENSABLE_TABLES = ("collectives", "completions")


class Dictionary(dict[Any, int]):
    """Numbers the values that packed rows refer to, and journals each on first use."""

    def __init__(self, name: str, entries: list[Any], *, volatile: bool = False) -> None:
        self._name, self._entries, self._volatile = name, entries, volatile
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

    def send_off(self) -> list[Any]: ...

    def collect(self) -> None: ...

    def has_collected(self, sent: list[Any], /) -> bool: ...


class Journal:
    """Any thread may append to `calls` and `records`. Rows wait in memory until `open` says where they go."""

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
        self._segment_step = self._open_step = step
        self._carried: list[Any] = []
        self._settings: list[Any] = []
        self._descriptor: int | None = None
        self._size = 0
        self._gap: dict[str, Any] | None = None
        self._closed = self._wants_roll = False
        # Commits that wait for late records, each with what it waits for.
        self._held: deque[tuple[Any, list[Any]]] = deque()
        # Reentrant, since a signal handler or a finaliser may record while its thread is writing.
        self._lock = threading.RLock()
        self._writing = False

    @property
    def num_rows(self) -> int:
        """Calls and records so far."""
        return self._num_rows_taken + len(self.calls) + len(self.records)

    def open(self, files: RankFiles) -> None:
        self.files = files

    def derive_series(self, every: int) -> None:
        """Have whoever decodes this journal derive the monitors' series at every n-th step."""
        self._settings = [("series", every)]
        self._entries += self._settings

    def row(self, table: str, seq: int | None = None, /, **columns: Any) -> int:
        columns["seq"] = seq = self.next_seq() if seq is None else seq
        self._entries.append(("row", table, columns))
        return seq

    def event(self, event: Event, seq: int | None = None) -> int:
        return self.row("events", seq, time_ns=time.time_ns(), kind=event.kind, data=event.to_json())

    def commit(self, seq: int, step: int, next_step: int, *, is_urgent: bool = False) -> None:
        """Give `step` to the rows up to `seq`. Later ones count as `next_step` unless another commit follows.

        An urgent commit does not wait for a device, which may be stuck.
        """
        with self._lock:
            self._held.append((("commit", seq, step, next_step), self.late.send_off() if self.late else []))
            self._release(is_urgent)
        self._open_step = next_step
        self.uncommitted_bytes = 0

    def _release(self, is_urgent: bool) -> None:
        if self.late:
            self.late.collect()
        while self._held and (is_urgent or not self.late or self.late.has_collected(self._held[0][1])):
            self._entries.append(self._held.popleft()[0])

    def end_step(self, seq: int, step: int, **columns: Any) -> None:
        # This row names its step, since its `seq` may lie before a commit that has been made meanwhile.
        self.row("steps", seq, step=step, **columns)
        self.commit(seq, step, step + 1)
        self.has_ended_step = True

    def flush(self, *, may_roll: bool = False) -> None:
        """Hand all rows to the operating system. Pass `may_roll` right after a commit."""
        with self._lock:
            if self.files is None or self._closed or self._writing:
                return
            self._writing = True
            self._wants_roll |= (
                may_roll and self._size + len(self.records) * frames.RECORD_DTYPE.itemsize >= SEGMENT_BYTES
            )
            try:
                self._release(False)
                while self._write_frame() and max(len(self.records), len(self.calls)) >= MAX_ROWS_PER_FRAME:
                    pass
                if self._wants_roll and self._size and not self._entries and not self._held:
                    self._roll()
            finally:
                self._writing = False

    def close(self) -> None:
        with self._lock:
            self.commit(self.next_seq(), self._open_step, self._open_step, is_urgent=True)
            self.flush()
            self._closed = True
            if self._descriptor is not None:
                self._roll()

    def _write_frame(self) -> bool:
        # Rows are taken before entries, so whatever a row refers to is in its frame or an earlier one.
        records, calls = _take(self.records, MAX_ROWS_PER_FRAME), _take(self.calls, MAX_ROWS_PER_FRAME)
        entries = _take(self._entries, len(self._entries))
        self._num_rows_taken += len(records) + len(calls)
        if not (records or calls or entries):
            return False
        preamble = [] if self._size else [("begin", self._segment_step), *self._settings, *self._carried]
        if self._gap:
            gap = {"seq": self._gap.get("seq", 0), "time_ns": time.time_ns(), "kind": "gap"}
            preamble.append(("row", "events", gap | {"data": json.dumps(self._gap)}))
        frame = frames.encode(preamble + entries, b"".join(calls), b"".join(records))
        try:
            self._append(frame)
        except OSError as error:
            self._note_gap(error, entries, len(records))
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

    def _note_gap(self, error: OSError, entries: list[Any], num_records: int) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
        self.write_error = f"the journal could not be written: {error.strerror or error}"
        self._gap = self._gap or {"seq": self.next_seq(), "reason": self.write_error, "num_records": 0}
        self._gap["num_records"] += num_records
        kept = [entry for entry in entries if entry[0] != "row" or entry[1] not in _DISPENSABLE_TABLES]
        if len(kept) < len(entries):
            self._gap["lost_collectives"] = True
        if len(kept) > MAX_KEPT_ENTRIES:
            self._closed = True
        else:
            self._entries[:0] = kept

    def _roll(self) -> None:
        assert self._descriptor is not None
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        dictionaries = (self.sites, self.ports, self.layouts, self.arguments)
        self._carried = [definition for dictionary in dictionaries for definition in dictionary.carry_over()]
        self._descriptor, self._size, self._segment_step = None, 0, self._open_step
        self.segment += 1
        self._wants_roll = False


def _take(rows: list[Any], limit: int) -> list[Any]:
    """Remove and return the first rows, while other threads may be appending."""
    taken = rows[:limit]
    del rows[: len(taken)]
    return taken
