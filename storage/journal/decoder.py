"""Turns the frames of one journal segment into Arrow tables."""

from collections import defaultdict
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.storage.journal import derived_metrics, frames
from probe.storage.schema import PHASES, SKETCH_SIZE, TABLES, Batch, with_encoded_text
from probe.utils.errors import DamagedFileError

MAX_COMMITS_KEPT = 64
_PHASE_NAMES = pa.array(PHASES).dictionary_encode()
_LAST_SEQ = np.iinfo(np.int64).max
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, OverflowError, pa.ArrowException)


class SegmentDecoder:
    """Follows a segment as it grows. `damage` says why, if it had to stop early."""

    def __init__(self, *, derives_series: bool = True) -> None:
        self._derives = derives_series
        self._series_every = 0
        self._columns: dict[str, tuple[int, NDArray[Any], dict[str, pa.Array]]] = {}
        self.damage: str | None = None
        self.unread_bytes = 0
        self._offset = 0
        self._values: dict[str, dict[int, list[Any]]] = {
            name: {0: [None] * len(columns)} for name, columns in frames.DICTIONARIES.items()
        }
        self._rows: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._calls: list[bytes] = []
        self._records: list[bytes] = []
        self._commits: list[tuple[int, int]] = []
        self._open_step = 0
        self._has_news = False

    def read(self, file: BinaryIO, *, to_the_end: bool) -> Batch:
        """The rows committed since the last read. With `to_the_end`, also the rest, as part of the open step."""
        try:
            if self.damage is None:
                self._read_frames(file)
            if to_the_end:
                self._commits.append((_LAST_SEQ, self._open_step))
            return self._take_committed() if self._commits and (self._has_news or to_the_end) else {}
        except _MALFORMED as error:
            self.damage = f"its rows are malformed ({type(error).__name__})"
            return {}

    def _read_frames(self, file: BinaryIO) -> None:
        file.seek(self._offset)
        try:
            for frame in frames.read(file):
                self._add(frame)
        except DamagedFileError as error:
            self.damage = str(error)
        self._offset = file.tell()
        self.unread_bytes = file.seek(0, 2) - self._offset

    def _add(self, frame: frames.Frame) -> None:
        for kind, *fields in frame.entries:
            if kind == "row":
                self._rows[fields[0]].append(fields[1])
            elif kind == "commit":
                seq, step, self._open_step = fields
                self._has_news = True
                self._commits.append((max(seq, self._commits[-1][0]) if self._commits else seq, step))
            elif kind == "series":
                self._series_every = int(fields[0])
            elif kind == "begin":
                self._open_step = fields[0]
            else:
                self._values[kind][fields[0]] = fields[1:]
        self._calls.append(frame.calls)
        self._records.append(frame.records)

    def _take_committed(self) -> Batch:
        bounds, steps = np.array(self._commits, dtype=np.int64).T
        # A device's records may come after their commit, so the latest commits are kept.
        del self._commits[:-MAX_COMMITS_KEPT]
        self._has_news = False
        batch = {}
        for table, pending, dtype, convert in (
            ("records", self._records, frames.RECORD_DTYPE, self._record_columns),
            ("calls", self._calls, frames.CALL_DTYPE, self._call_columns),
        ):
            packed = np.frombuffer(b"".join(pending), dtype)
            pending.clear()
            if np.any(packed["seq"][1:] < packed["seq"][:-1]):
                packed = packed[np.argsort(packed["seq"], kind="stable")]
            count = np.searchsorted(packed["seq"], bounds[-1], side="right")
            pending.append(packed[count:].tobytes())
            if count:
                packed = packed[:count]
                columns = convert(packed) | {
                    "seq": packed["seq"],
                    "step": steps[np.searchsorted(bounds, packed["seq"])],
                    "microbatch": packed["microbatch"].astype(np.int32),
                    "phase": _PHASE_NAMES.take(pa.array(packed["phase"])),
                }
                batch[table] = pa.table({name: columns[name] for name in TABLES[table].names})
        for table, rows in self._rows.items():
            ready = sorted((row for row in rows if row["seq"] <= bounds[-1]), key=lambda row: row["seq"])
            rows[:] = [row for row in rows if row["seq"] > bounds[-1]]
            if ready:
                for row, step in zip(ready, steps[np.searchsorted(bounds, [row["seq"] for row in ready])], strict=True):
                    row.setdefault("step", int(step))
                batch[table] = pa.Table.from_pylist(ready, TABLES[table])
        if self._series_every and self._derives and "records" in batch:
            derived = derived_metrics.derive(batch["records"], self._series_every)
            batch["monitors"] = pa.concat_tables([derived, *filter(None, [batch.get("monitors")])])
        return batch

    def _look_up(self, table: str, dictionary: str, packed: NDArray[Any]) -> dict[str, pa.Array]:
        known = self._values[dictionary]
        if self._columns.get(dictionary, (0,))[0] != len(known):
            numbers = np.array(sorted(known))
            fields = [with_encoded_text(table).field(column) for column in frames.DICTIONARIES[dictionary]]
            values = zip(*(known[number] for number in numbers.tolist()), strict=True)
            arrays = {field.name: pa.array(column, field.type) for field, column in zip(fields, values, strict=True)}
            self._columns[dictionary] = (len(known), numbers, arrays)
        _, numbers, arrays = self._columns[dictionary]
        wanted = np.ascontiguousarray(packed[dictionary])
        is_dense = numbers[-1] == len(numbers) - 1
        indices = wanted if is_dense else np.searchsorted(numbers, wanted)
        if not is_dense and np.any(numbers[indices] != wanted):
            raise KeyError(dictionary)
        return {name: array.take(pa.array(indices)) for name, array in arrays.items()}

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
        is_partial = unread | (packed["flags"] & frames.FLAG_SUMMARY != 0)
        for name in ("min", "max", "mean", "norm"):
            columns[name] = pa.array(packed[name], mask=np.isnan(packed[name]))
        for name in ("num_nan", "num_neg_inf", "num_zero", "hash"):
            columns[name] = pa.array(packed[name], mask=is_partial if name == "num_zero" else unread)
        return columns | {
            "call": pa.array(packed["call"], mask=packed["call"] < 0),
            "num_inf": pa.array(packed["num_pos_inf"] + packed["num_neg_inf"], mask=unread),
            "sketch": _sketches(packed["sketch"], is_partial),
            "crc32": pa.array(packed["crc32"].astype(np.int64), mask=packed["flags"] & frames.FLAG_CRC32 == 0),
            "storage": pa.array(packed["storage"], mask=packed["storage"] == 0),
        }


def _sketches(values: NDArray[np.float64], absent: NDArray[np.bool_]) -> pa.Array:
    # A double's range with 21 significant bits: the four low bytes are zero, and compress to nothing.
    bits = (values[~absent] if absent.any() else values).view(np.uint64)
    rounded = (bits + np.uint64(1 << 31)) & np.uint64(0xFFFFFFFF00000000)
    overflowed = np.isinf(rounded.view(np.float64))
    rounded[overflowed] -= np.uint64(1 << 32)
    offsets = np.concatenate(([0], np.cumsum(~absent) * SKETCH_SIZE)).astype(np.int32)
    sketch_type = TABLES["records"].field("sketch").type
    return pa.ListArray.from_arrays(offsets, rounded.view(np.float64).ravel(), sketch_type, mask=pa.array(absent))
