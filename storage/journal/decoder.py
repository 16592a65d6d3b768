"""Turns the frames of one journal segment into Arrow tables."""

import os
from collections import defaultdict
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.storage.journal import derived_metrics, frames
from probe.storage.schema import FORMAT_VERSION, PHASES, SKETCH_SIZE, TABLES, Batch, with_encoded_text
from probe.utils.errors import DamagedFileError

MAX_COMMITS_KEPT = 64
_PHASE_NAMES = pa.array(PHASES).dictionary_encode()
_LAST_SEQ = np.iinfo(np.int64).max
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, OverflowError, pa.ArrowException)


class _Commits(NamedTuple):
    """The latest commits, in order: the last `seq` that each covers, and the step that it gives."""

    last_seqs: NDArray[np.int64]
    steps: NDArray[np.int64]

    def steps_of(self, seqs: Any) -> NDArray[np.int64]:
        return self.steps[np.searchsorted(self.last_seqs, seqs)]


class _DictionaryColumns(NamedTuple):
    """The definitions of one of the journal's dictionaries as Arrow arrays, in the order of their numbers."""

    numbers: NDArray[Any]
    arrays: dict[str, pa.Array]


class SegmentDecoder:
    """Decodes one segment, and can follow it as it grows. `damage` says why, if it had to stop early."""

    def __init__(self, *, derives_series: bool = True) -> None:
        self.damage: str | None = None
        # Where the next frame starts.
        self.offset = 0
        self.unread_bytes = 0
        # Whether the last frame read has the entry `end`.
        self._has_ended = False
        self._format_version = FORMAT_VERSION
        self._derives_series = derives_series
        self._series_every = 0
        # By dictionary and number, the values that it stands for.
        self._definitions: dict[str, dict[int, list[Any]]] = {
            name: {0: [None] * len(columns)} for name, columns in frames.DICTIONARIES.items()
        }
        self._dictionary_columns: dict[str, _DictionaryColumns] = {}
        # Rows that have been read, and wait for their commit.
        self._rows: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._calls: list[bytes] = []
        self._records: list[bytes] = []
        # Each commit's last `seq`, and its step.
        self._commits: list[tuple[int, int]] = []
        self._open_step = 0
        self._has_new_commit = False

    @property
    def lacks_end(self) -> bool:
        """Of a segment that its rank has finished, this means that frames are lost. Version 1 marks no end."""
        return self._format_version > 1 and not self._has_ended

    def read(self, file: BinaryIO, *, to_the_end: bool) -> Batch:
        """The rows committed since the last read. With `to_the_end`, also the rest, as part of the open step."""
        try:
            if self.damage is None:
                self._read_frames(file)
            if to_the_end:
                self._commit_ended_steps()
                self._commits.append((_LAST_SEQ, self._open_step))
            if self._commits and (self._has_new_commit or to_the_end):
                return self._take_committed()
            return {}
        except _MALFORMED as error:
            self.damage = f"its rows are malformed ({type(error).__name__})"
            return {}

    def _read_frames(self, file: BinaryIO) -> None:
        file.seek(self.offset)
        try:
            for frame in frames.read(file):
                self._add(frame)
        except DamagedFileError as error:
            self.damage = str(error)
        self.offset = file.tell()
        self.unread_bytes = file.seek(0, os.SEEK_END) - self.offset

    def _add(self, frame: frames.Frame) -> None:
        self._has_ended = False
        for kind, *fields in frame.entries:
            if kind == "row":
                self._rows[fields[0]].append(fields[1])
            elif kind == "commit":
                self._commit(*fields)
            elif kind == "series":
                self._series_every = int(fields[0])
            elif kind == "begin":
                self._open_step = fields[0]
                self._format_version = int(fields[1]) if len(fields) > 1 else 1
            elif kind == "end":
                self._has_ended = True
            else:
                self._definitions[kind][fields[0]] = fields[1:]
        self._calls.append(frame.calls)
        self._records.append(frame.records)

    def _commit(self, seq: int, step: int, next_step: int) -> None:
        self._open_step = next_step
        self._has_new_commit = True
        if self._commits:
            seq = max(seq, self._commits[-1][0])
        self._commits.append((seq, step))

    def _commit_ended_steps(self) -> None:
        """Their commits were still waiting for a device. What came after a step's end is no part of it."""
        for row in self._rows.get("steps", ()):
            if row["step"] >= self._open_step:
                self._commit(row["seq"], row["step"], row["step"] + 1)

    def _take_committed(self) -> Batch:
        commits = _Commits(*np.array(self._commits, dtype=np.int64).T)
        # A device's records may come after their commit, so the latest commits are kept.
        del self._commits[:-MAX_COMMITS_KEPT]
        self._has_new_commit = False
        batch = {}
        records = _take_packed(self._records, frames.RECORD_DTYPE, commits)
        if len(records):
            batch["records"] = _packed_table("records", records, self._record_columns(records), commits)
        calls = _take_packed(self._calls, frames.CALL_DTYPE, commits)
        if len(calls):
            batch["calls"] = _packed_table("calls", calls, self._call_columns(calls), commits)
        for table, pending in self._rows.items():
            rows = _take_rows(pending, commits)
            if table == "coverage":
                rows = _last_of_each_step(rows)
            if rows:
                batch[table] = pa.Table.from_pylist(rows, TABLES[table])
        if self._series_every and self._derives_series and "records" in batch:
            monitors = [derived_metrics.derive(batch["records"], self._series_every)]
            if "monitors" in batch:
                monitors.append(batch["monitors"])
            batch["monitors"] = pa.concat_tables(monitors)
        return batch

    def _look_up(self, table: str, dictionary: str, packed: NDArray[Any]) -> dict[str, pa.Array]:
        """The columns that the packed rows' numbers in `dictionary` stand for."""
        numbers, arrays = self._columns_of(table, dictionary)
        indices = np.ascontiguousarray(packed[dictionary])
        # Numbers serve as indices until some definitions have expired.
        if numbers[-1] != len(numbers) - 1:
            wanted = indices
            indices = np.searchsorted(numbers, wanted)
            if np.any(numbers[indices] != wanted):
                raise KeyError(dictionary)
        return {name: array.take(pa.array(indices)) for name, array in arrays.items()}

    def _columns_of(self, table: str, dictionary: str) -> _DictionaryColumns:
        definitions = self._definitions[dictionary]
        cached = self._dictionary_columns.get(dictionary)
        if cached is not None and len(cached.numbers) == len(definitions):
            return cached
        numbers = np.array(sorted(definitions))
        columns = zip(*(definitions[number] for number in numbers.tolist()), strict=True)
        schema = with_encoded_text(table)
        arrays = {}
        for name, values in zip(frames.DICTIONARIES[dictionary], columns, strict=True):
            arrays[name] = pa.array(values, schema.field(name).type)
        self._dictionary_columns[dictionary] = _DictionaryColumns(numbers, arrays)
        return self._dictionary_columns[dictionary]

    def _call_columns(self, packed: NDArray[Any]) -> dict[str, Any]:
        return {
            **self._look_up("calls", "site", packed),
            **self._look_up("calls", "arguments", packed),
            "parent": pa.array(packed["parent"], mask=packed["parent"] < 0),
            "forward_call": pa.array(packed["forward_call"], mask=packed["forward_call"] < 0),
            "stack": pa.array(packed["stack"].astype(np.int64), mask=packed["stack"] == 0),
        }

    def _record_columns(self, packed: NDArray[Any]) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for dictionary in ("site", "port", "layout"):
            columns |= self._look_up("records", dictionary, packed)
        unread = columns["unread"].is_valid().to_numpy(zero_copy_only=False)
        # A summary has no count of zeros and no sketch.
        is_partial = unread | (packed["flags"] & frames.FLAG_SUMMARY != 0)
        for name in ("min", "max", "mean", "norm"):
            columns[name] = pa.array(packed[name], mask=np.isnan(packed[name]))
        for name in ("num_nan", "num_neg_inf"):
            columns[name] = pa.array(packed[name], mask=unread)
        return columns | {
            "call": pa.array(packed["call"], mask=packed["call"] < 0),
            "num_inf": pa.array(packed["num_pos_inf"] + packed["num_neg_inf"], mask=unread),
            "hash": pa.array(packed["hash"], mask=unread | (packed["flags"] & frames.FLAG_NO_HASH != 0)),
            "num_zero": pa.array(packed["num_zero"], mask=is_partial),
            "sketch": _sketches(packed["sketch"], is_partial | np.isnan(packed["sketch"][:, 0])),
            "crc32": pa.array(packed["crc32"].astype(np.int64), mask=packed["flags"] & frames.FLAG_CRC32 == 0),
            "requires_grad": _requires_grad(packed["flags"], columns["kind"], columns["role"]),
            "storage": pa.array(packed["storage"], mask=packed["storage"] == 0),
        }


def _requires_grad(flags: NDArray[np.uint8], kinds: pa.Array, roles: pa.Array) -> pa.Array:
    is_unknown = flags & (frames.FLAG_REQUIRES_GRAD | frames.FLAG_REQUIRES_NO_GRAD) == 0
    # An operator's output is read below autograd, which sets that only afterwards.
    is_unknown |= _equals(kinds, "op") & _equals(roles, "output")
    return pa.array(flags & frames.FLAG_REQUIRES_GRAD != 0, mask=is_unknown)


def _equals(texts: pa.DictionaryArray, text: str) -> NDArray[np.bool_]:
    return texts.indices.fill_null(-2).to_numpy() == texts.dictionary.index(text).as_py()


def _take_packed(pending: list[bytes], dtype: np.dtype[Any], commits: _Commits) -> NDArray[Any]:
    """Remove the committed rows from `pending`, and return them in the order of `seq`."""
    packed = np.frombuffer(b"".join(pending), dtype)
    pending.clear()
    if np.any(packed["seq"][1:] < packed["seq"][:-1]):
        packed = packed[np.argsort(packed["seq"], kind="stable")]
    num_committed = np.searchsorted(packed["seq"], commits.last_seqs[-1], side="right")
    pending.append(packed[num_committed:].tobytes())
    return packed[:num_committed]


def _take_rows(pending: list[dict[str, Any]], commits: _Commits) -> list[dict[str, Any]]:
    """Like `_take_packed`, for a small table. Each row gets its step, unless it names one."""
    last_seq = commits.last_seqs[-1]
    committed = [row for row in pending if row["seq"] <= last_seq]
    pending[:] = [row for row in pending if row["seq"] > last_seq]
    if committed:
        committed.sort(key=itemgetter("seq"))
        steps = commits.steps_of([row["seq"] for row in committed])
        for row, step in zip(committed, steps.tolist(), strict=True):
            row.setdefault("step", step)
    return committed


def _last_of_each_step(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return list({row["step"]: row for row in rows}.values())


def _packed_table(table: str, packed: NDArray[Any], columns: dict[str, Any], commits: _Commits) -> pa.Table:
    """Adds the columns that records and calls have in common."""
    columns["seq"] = packed["seq"]
    columns["step"] = commits.steps_of(packed["seq"])
    columns["microbatch"] = packed["microbatch"].astype(np.int32)
    columns["phase"] = _PHASE_NAMES.take(pa.array(packed["phase"]))
    return pa.table({name: columns[name] for name in TABLES[table].names})


def _sketches(values: NDArray[np.float64], absent: NDArray[np.bool_]) -> pa.Array:
    if absent.any():
        values = values[~absent]
    # A double's range with 21 significant bits: the four low bytes are zero, and compress to nothing.
    bits = values.view(np.uint64)
    rounded = (bits + np.uint64(1 << 31)) & np.uint64(0xFFFFFFFF00000000)
    overflowed = np.isinf(rounded.view(np.float64))
    rounded[overflowed] -= np.uint64(1 << 32)
    offsets = np.concatenate(([0], np.cumsum(~absent) * SKETCH_SIZE)).astype(np.int32)
    sketch_type = TABLES["records"].field("sketch").type
    return pa.ListArray.from_arrays(offsets, rounded.view(np.float64).ravel(), sketch_type, mask=pa.array(absent))
