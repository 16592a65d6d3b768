"""Turns a finished journal segment into Parquet parts, and reads them back."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from . import layout
from .decoder import SegmentDecoder
from .errors import DamagedFileError
from .layout import RankFiles
from .schema import TABLES, Batch

_TABLES_KEY = b"probe.tables"
_COUNTERS = ("step", "seq", "call", "time_ns")
_MEASURES = ("min", "max", "mean", "norm", "sketch.list.element")


def seal(files: RankFiles, segment: int) -> None:
    """Store a segment that will not grow. It is removed only once all of it is in Parquet."""
    decoder = SegmentDecoder(files.segment(segment), encodes_text=True)
    batch = decoder.read(to_the_end=True)
    if decoder.damage:
        raise DamagedFileError(f"{decoder.path}: {decoder.damage}")
    steps = batch.pop("steps", TABLES["steps"].empty_table())
    for table, rows in batch.items():
        write_table(rows, files.part(table, segment))
    write_table(steps.replace_schema_metadata({_TABLES_KEY: json.dumps(list(batch))}), files.part("steps", segment))
    decoder.path.unlink()


def write_table(table: pa.Table, path: Path) -> None:
    leaves = [f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name for field in table.schema]
    encodings = {name: "DELTA_BINARY_PACKED" for name in leaves if name in _COUNTERS}
    encodings |= {name: "BYTE_STREAM_SPLIT" for name in leaves if name in _MEASURES}
    with layout.appearing(path) as hidden, hidden.open("wb") as file:
        pq.write_table(
            table,
            file,
            compression="zstd",
            use_dictionary=[name for name in leaves if name not in encodings and name != "hash"],
            column_encoding=encodings,
            write_statistics=[name for name in ("step", "seq", "num_nan", "num_inf") if name in leaves],
            write_page_checksum=True,
            memory_pool=pa.system_memory_pool(),  # the default pool keeps tens of megabytes of a rank's memory
            # So that every reader sees plain text, whichever way it was handed in.
            store_schema=table.schema.metadata is not None,
        )
        file.flush()
        os.fsync(file.fileno())


def tables_of(files: RankFiles, segment: int) -> list[str]:
    """The tables that have a part for a stored segment."""
    path = files.part("steps", segment)
    try:
        listed = json.loads(pq.read_schema(path).metadata[_TABLES_KEY])
        return [table for table in TABLES if table in listed or table == "steps"]
    except (OSError, ValueError, TypeError, KeyError, pa.ArrowException) as error:
        raise DamagedFileError(f"{path} can't be read: {_first_line(error)}") from None


def read_part(files: RankFiles, table: str, segment: int) -> pa.Table:
    path = files.part(table, segment)
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read(TABLES[table].names, use_threads=False).cast(TABLES[table])
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DamagedFileError(f"{path} can't be read: {_first_line(error)}") from None


def read_segment(files: RankFiles, segment: int) -> tuple[Batch, list[str]]:
    """What can be read of a stored segment, and what can't."""
    batch, damage = {}, []
    try:
        tables = tables_of(files, segment)
    except DamagedFileError as error:
        damage.append(str(error))
        tables = [table for table in TABLES if table != "steps" and files.part(table, segment).exists()]
    for table in tables:
        try:
            batch[table] = read_part(files, table, segment)
        except DamagedFileError as error:
            damage.append(str(error))
    return batch, damage


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
