"""A rank's rows, made ready for the diagnosis. Ranks do this work themselves, so that the coordinator has little."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.ingest.columns import codes
from probe.analysis.ingest.step_summary import StepSummary, Summarizer
from probe.storage.schema import BULK_TABLES, Batch, with_encoded_text

Row = dict[str, Any]

# The other tables travel whole, as Python rows.
_NOT_AS_ROWS = (*BULK_TABLES, "tensors", "monitors")
_NO_ROWS = slice(0, 0)
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


@dataclass
class CompressedTables:
    """Arrow streams of `calls`, of `records` without sketches, and of the parameters' `sketches`."""

    streams: dict[str, bytes]
    # Where the sketches have been left in the run's files, it reads the rows again.
    stored: Callable[[], Batch] | None = None


# Compressed tables, or a function that reads them again from the run's files, or fetches them from an aggregator.
Packed = CompressedTables | Callable[[], Batch | CompressedTables]
# Takes a step and the last `seq` of each of its tables, and gives a function that reads those rows again.
Stored = Callable[[int, dict[str, int]], Callable[[], Batch]]


@dataclass
class StepRows:
    """The records and calls that one batch has of one step. They stay packed, or on disk, until a check asks."""

    step: int
    summary: StepSummary
    content: Packed


@dataclass
class RankUpdate:
    """One batch of one rank: the small tables as rows, and the large ones step by step."""

    rows: dict[str, list[Row]]
    steps: list[StepRows]
    num_records: int
    # By group, how many collectives the rank had made before. Only where the steps before may have been reduced.
    counts_before: dict[str, int] | None = None


def pack(
    batch: Batch, stored: Stored | None = None, *, with_magnitudes: bool = False, packs_nonfinite: bool = False
) -> RankUpdate:
    """With `stored`, the update holds no records or calls, or with `packs_nonfinite` those of its first spoilt step."""
    rows = {name: table.to_pylist() for name, table in batch.items() if name not in _NOT_AS_ROWS}
    if "monitors" in batch:
        # The other metrics follow from the records, or are only drawn.
        rows["monitors"] = batch["monitors"].filter(pc.field("tensor") == "attention").to_pylist()
    if "stacks" in rows:
        rows["stacks"] = [_without_frames(row) for row in rows["stacks"]]
    sorted_rows = SortedRows(batch)
    summarizer = None
    steps = []
    for step, slices in sorted_rows.slices.items():
        summarizer = summarizer or Summarizer(sorted_rows.tables, with_magnitudes=with_magnitudes)
        summary = summarizer.summarize(slices.get("records", _NO_ROWS), slices.get("calls", _NO_ROWS))
        reload = stored(step, sorted_rows.last_seqs(step)) if stored else None
        if reload is None or (packs_nonfinite and summary.has_many_nonfinite):
            steps.append(StepRows(step, summary, compress(sorted_rows.of_step(step), reload)))
            packs_nonfinite = False
        else:
            steps.append(StepRows(step, summary, reload))
    num_records = batch["records"].num_rows if "records" in batch else 0
    return RankUpdate(rows, steps, num_records)


class SortedRows:
    """A batch's records and calls in the order of their steps, with encoded text and one chunk each."""

    def __init__(self, batch: Batch) -> None:
        self.tables: Batch = {}
        self._seqs: dict[str, NDArray[np.int64]] = {}
        slices: dict[int, dict[str, slice]] = {}
        for name in BULK_TABLES:
            if name not in batch or not batch[name].num_rows:
                continue
            table = batch[name].cast(_schema(name, tuple(batch[name].schema.names))).combine_chunks()
            numbers = table["step"].to_numpy()
            if np.any(numbers[1:] < numbers[:-1]):
                table = table.take(np.argsort(numbers, kind="stable"))
                numbers = np.sort(numbers)
            boundaries = (np.flatnonzero(np.diff(numbers)) + 1).tolist()
            for start, end in zip([0, *boundaries], [*boundaries, len(numbers)], strict=True):
                slices.setdefault(int(numbers[start]), {})[name] = slice(start, end)
            self.tables[name] = table
            self._seqs[name] = table["seq"].to_numpy()
        # By step and table.
        self.slices = dict(sorted(slices.items()))

    def of_step(self, step: int) -> Batch:
        return {name: self.tables[name][rows] for name, rows in self.slices.get(step, {}).items()}

    def last_seqs(self, step: int) -> dict[str, int]:
        """By table."""
        return {name: int(self._seqs[name][rows].max()) for name, rows in self.slices[step].items()}


def by_step(batch: Batch) -> dict[int, Batch]:
    """The batch's records and calls, with encoded text."""
    sorted_rows = SortedRows(batch)
    return {step: sorted_rows.of_step(step) for step in sorted_rows.slices}


def compress(tables: Batch, stored: Callable[[], Batch] | None = None) -> CompressedTables:
    streams = {}
    for name, table in _with_sketches_apart(tables).items():
        table = _without_unused_text(table)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=_WRITE_OPTIONS) as writer:
            writer.write_table(table)
        streams[name] = sink.getvalue().to_pybytes()
    return CompressedTables(streams, stored)


def unpacked(packed: Packed, names: tuple[str, ...]) -> Batch:
    """Of `calls`, `records` and `sketches`, those of `names` that have rows."""
    loaded = packed if isinstance(packed, CompressedTables) else packed()
    if isinstance(loaded, CompressedTables) and loaded.stored and "sketches" in names:
        loaded = loaded.stored()
    if not isinstance(loaded, CompressedTables):
        return {name: table for name, table in _with_sketches_apart(loaded).items() if name in names}
    tables = {}
    for name in loaded.streams.keys() & names:
        tables[name] = pa.ipc.open_stream(loaded.streams[name], options=_READ_OPTIONS).read_all()
    return tables


def _with_sketches_apart(tables: Batch) -> Batch:
    """Only the parameters keep theirs."""
    records = tables.get("records")
    if records is None or "sketch" not in records.schema.names:
        return tables
    of_parameters = np.flatnonzero(codes(records["role"], ("parameter", "updated")) >= 0)
    sketches = records.select(["seq", "norm", "sketch"]).take(of_parameters)
    return tables | {"records": records.drop_columns("sketch"), "sketches": sketches}


def _without_unused_text(table: pa.Table) -> pa.Table:
    """A step shares its dictionaries with its whole segment, and these texts may never repeat."""
    for name in ("arguments", "slot", "name"):
        if name not in table.schema.names or not table.num_rows:
            continue
        array = table[name].combine_chunks()
        if len(array.dictionary) > 2 * len(array):
            encoded = array.dictionary_decode().dictionary_encode()
            table = table.set_column(table.schema.get_field_index(name), name, encoded)
    return table


def function_at(source: str | None, frames: list[str]) -> str | None:
    """The name of the function that a stack's source line is in. A frame is `file:line in function`."""
    prefix = f"{source} in "
    for frame in frames:
        if frame.startswith(prefix):
            return frame.removeprefix(prefix)
    return None


def _without_frames(stack: Row) -> Row:
    function = function_at(stack["source"], stack["frames"])
    return {"stack": stack["stack"], "source": stack["source"], "function": function}


@functools.lru_cache(64)
def _schema(table: str, columns: tuple[str, ...]) -> pa.Schema:
    return pa.schema(map(with_encoded_text(table).field, columns))
