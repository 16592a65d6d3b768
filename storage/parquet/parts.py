"""Writes and reads Parquet parts.

A part holds consecutive journal segments: one file per table, and one row group per segment.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from probe.storage import layout
from probe.storage.layout import RankFiles
from probe.storage.parquet import footers
from probe.storage.remote.stores import Folder, Store
from probe.storage.schema import ADDED_COLUMNS, BULK_TABLES, TABLES, Batch, with_encoded_text
from probe.utils.errors import DamagedFileError

MAX_SEGMENTS = 4096
# What one row group may unpack to.
MAX_GROUP_BYTES = 1 << 30
MAX_GROUP_ROWS = 4_000_000
MAX_SMALL_BYTES = 128 << 10
_READ_ERRORS = (OSError, ValueError, LookupError, RecursionError, pa.ArrowException)
_INDEX_KEY = b"probe.part"
# Columns that mostly rise in small steps, and columns of floats. Each kind has an encoding that suits it.
_COUNTERS = ("step", "seq", "call", "time_ns")
_FLOATS = ("min", "max", "mean", "norm", "sketch.list.element")


class Index(pydantic.BaseModel):
    """Which segments a part holds, and where. It is stored in the footer of the part's `steps` file."""

    num_segments: int = pydantic.Field(ge=1, le=MAX_SEGMENTS)
    # By table, the segment of each row group, counted from the part's first.
    row_groups: dict[str, list[int]]


class _OpenFile(NamedTuple):
    hidden_path: Path
    file: BinaryIO
    writer: pq.ParquetWriter


class PartWriter:
    """Writes one part. Nothing is visible before `finish`, and until then the segments must stay."""

    def __init__(self, files: RankFiles, first_segment: int) -> None:
        self.first_segment = first_segment
        self.num_segments = 0
        self._files = files
        self._row_groups: dict[str, list[int]] = {}
        self._open: dict[str, _OpenFile] = {}
        self._finished_bytes = 0

    @property
    def num_bytes(self) -> int:
        """Written so far."""
        return self._finished_bytes or sum(file.tell() for _, file, _ in self._open.values())

    def add(self, batch: Batch) -> None:
        """Append the rows of the next segment."""
        for table, rows in batch.items():
            if rows.num_rows:
                self._writer(table, rows.schema).write_table(rows, row_group_size=rows.num_rows)
                self._row_groups.setdefault(table, []).append(self.num_segments)
        self.num_segments += 1

    def finish(self) -> None:
        """Make the files visible. That of `steps` comes last, and marks the part as complete."""
        index = Index(num_segments=self.num_segments, row_groups=self._row_groups)
        self._writer("steps", TABLES["steps"]).add_key_value_metadata({_INDEX_KEY: index.model_dump_json()})
        for _, file, writer in self._open.values():
            writer.add_key_value_metadata(footers.PLACEHOLDER)
            writer.close()
            self._finished_bytes += file.tell()
            footers.add_checksum(file)
            file.flush()
            os.fsync(file.fileno())
            file.close()
        for table in TABLES:
            if table in self._open:
                self._open[table].hidden_path.replace(self._files.part(table, self.first_segment))

    def abandon(self) -> None:
        """Remove what has been written, after a failure."""
        for hidden, file, writer in self._open.values():
            for undo in (writer.close, file.close, hidden.unlink):
                with contextlib.suppress(OSError, ValueError):
                    undo()

    def _writer(self, table: str, schema: pa.Schema) -> pq.ParquetWriter:
        if table not in self._open:
            hidden = layout.hidden_beside(self._files.part(table, self.first_segment))
            file = hidden.open("w+b", buffering=0)
            try:
                writer = pq.ParquetWriter(file, schema, **_options(schema, table))
            except OSError:
                file.close()
                hidden.unlink()
                raise
            self._open[table] = _OpenFile(hidden, file, writer)
        return self._open[table].writer


def encode_table(table: pa.Table) -> bytes:
    """The bytes of a Parquet file that holds `table`."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **_options(table.schema, ""))
    return sink.getvalue().to_pybytes()


def _options(schema: pa.Schema, table: str) -> dict[str, Any]:
    encodings = {}
    in_dictionary = []
    for field in schema:
        leaf = field.name
        if pa.types.is_list(field.type):
            leaf += ".list.element"
        if leaf in _COUNTERS:
            encodings[leaf] = "DELTA_BINARY_PACKED"
        elif leaf in _FLOATS:
            encodings[leaf] = "BYTE_STREAM_SPLIT"
        elif leaf != "hash":
            in_dictionary.append(leaf)
    return {
        "compression": "zstd",
        "use_dictionary": in_dictionary,
        "column_encoding": encodings,
        "write_statistics": [name for name in ("step", "seq", "num_nan", "num_inf") if name in schema.names],
        "write_page_checksum": True,
        "memory_pool": pa.system_memory_pool(),  # the default pool keeps tens of megabytes of a rank's memory
        # So that every reader sees plain text, whichever way it was handed in.
        "store_schema": table not in BULK_TABLES,
    }


def read_index(store: Store, key: Path) -> Index:
    """The index in a part's `steps` file. Like every read here, this raises DamagedFileError."""
    with _opened(store, key, "steps") as file:
        return Index.model_validate(json.loads((file.metadata.metadata or {})[_INDEX_KEY]))


def count_segments(files: RankFiles, first: int) -> int:
    """The number of segments in a part on this host."""
    return read_index(Folder(files.root), files.keys.part("steps", first)).num_segments


def read_group(store: Store, key: Path, table: str, group: int, columns: Sequence[str] | None = None) -> pa.Table:
    """One row group of a part's file. The text of the bulk tables is dictionary-encoded."""
    with _opened(store, key, table) as file:
        return _read(file, table, [group], columns)


class OpenTable:
    """A part's file, open for reading several row groups. A small one is read whole."""

    def __init__(self, store: Store, key: Path, table: str) -> None:
        self._place = (store, key)
        self._table = table
        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(_opened(store, key, table))
        self._groups: list[pa.Table] | None = None

    def read(self, group: int, columns: Sequence[str] | None) -> pa.Table:
        with _damage_named(*self._place):
            if columns is None and self._groups is None:
                self._groups = self._all_if_small()
            if columns is None and self._groups:
                return self._groups[group]
            return _read(self._file, self._table, [group], columns)

    def close(self) -> None:
        self._stack.close()

    def _all_if_small(self) -> list[pa.Table]:
        groups = [self._file.metadata.row_group(group) for group in range(self._file.num_row_groups)]
        if sum(group.total_byte_size + 8 * group.num_rows for group in groups) > MAX_SMALL_BYTES:
            return []
        try:
            rows = _read(self._file, self._table, range(len(groups)))
        except _READ_ERRORS:  # its other row groups may be sound
            return []
        ends = itertools.accumulate(group.num_rows for group in groups)
        return [rows[end - group.num_rows : end] for end, group in zip(ends, groups, strict=True)]


def read_all(store: Store, key: Path, table: str) -> Iterator[pa.Table]:
    """Each row group of a part's file."""
    with _opened(store, key, table) as file:
        for group in range(file.num_row_groups):
            yield _read(file, table, [group])


def stored_bytes(store: Store, key: Path, table: str) -> int:
    """The unpacked size of a part's file. This also checks its footer."""
    with _opened(store, key, table) as file:
        if file.schema_arrow.names + _lacking(file, table) != TABLES[table].names:
            raise ValueError("it has other columns")
        return sum(_checked_size(file.metadata.row_group(group)) for group in range(file.num_row_groups))


def _read(file: pq.ParquetFile, table: str, groups: Sequence[int], columns: Sequence[str] | None = None) -> pa.Table:
    for group in groups:
        _checked_size(file.metadata.row_group(group))
    names = list(columns or TABLES[table].names)
    rows = file.read_row_groups(list(groups), names, use_threads=False)
    rows.validate(full=True)
    if rows.num_columns < len(names):
        for name in _lacking(file, table):
            if name in names:
                rows = rows.add_column(names.index(name), name, pa.nulls(rows.num_rows))
    schema = with_encoded_text(table)
    if columns:
        schema = pa.schema(map(schema.field, columns))
    return rows.cast(schema)


def _lacking(file: pq.ParquetFile, table: str) -> list[str]:
    """The columns that were added after the file was written."""
    return [name for name in ADDED_COLUMNS.get(table, ()) if name not in file.schema_arrow.names]


def _checked_size(group: pq.RowGroupMetaData) -> int:
    num_values = sum(group.column(index).num_values for index in range(group.num_columns))
    if group.num_rows > MAX_GROUP_ROWS or max(group.total_byte_size, 8 * num_values) > MAX_GROUP_BYTES:
        raise ValueError(f"a row group is past the limit of {MAX_GROUP_ROWS:,} rows or {MAX_GROUP_BYTES >> 30} GiB")
    return group.total_byte_size


@contextlib.contextmanager
def _opened(store: Store, key: Path, table: str) -> Iterator[pq.ParquetFile]:
    encoded = [field.name for field in with_encoded_text(table) if pa.types.is_dictionary(field.type)]
    with _damage_named(store, key), store.open(key) as source:
        footer = footers.read_checked(source)
        is_remote = not isinstance(store, Folder)
        # It saves a request. On a disk, reading the footer again is quicker.
        metadata = pq.read_metadata(pa.BufferReader(footer)) if is_remote else None
        yield pq.ParquetFile(
            source, metadata=metadata, read_dictionary=encoded, pre_buffer=is_remote, page_checksum_verification=True
        )


@contextlib.contextmanager
def _damage_named(store: Store, key: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedFileError(f"{store.name(key)} is missing") from None
    except _READ_ERRORS as error:
        first_line = str(error).partition("\n")[0]
        raise DamagedFileError(f"{store.name(key)} can't be read: {first_line[:200]}") from None
