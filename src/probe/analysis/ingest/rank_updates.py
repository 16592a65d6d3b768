"""A rank's rows, made ready for the diagnosis. Ranks do this work themselves, so that the coordinator has little."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.analysis.ingest.columns import codes
from probe.analysis.ingest.step_summary import StepSummary, summarize
from probe.storage.schema import BULK_TABLES, Batch, with_encoded_text

Row = dict[str, Any]

# The other tables travel whole, as Python rows.
_NOT_AS_ROWS = (*BULK_TABLES, "tensors", "monitors")
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


@dataclass
class CompressedTables:
    """Arrow streams of `calls`, of `records` without sketches, and of the parameters' `sketches`."""

    streams: dict[str, bytes]

    def table(self, name: str) -> pa.Table | None:
        if name not in self.streams:
            return None
        return pa.ipc.open_stream(self.streams[name], options=_READ_OPTIONS).read_all()


@dataclass
class StepRows:
    """The records and calls that one batch has of one step. They stay packed, or on disk, until a check asks."""

    step: int
    summary: StepSummary
    content: CompressedTables | Callable[[], Batch]

    def table(self, name: str) -> pa.Table | None:
        if not isinstance(self.content, CompressedTables):
            # Kept, since reading the file a second time would take ten times as long.
            self.content = _compress(self.content())
        return self.content.table(name)


@dataclass
class RankUpdate:
    """One batch of one rank: the small tables as rows, and the large ones step by step."""

    rows: dict[str, list[Row]]
    steps: list[StepRows]
    num_records: int


def pack(batch: Batch, reload: Callable[[], Batch] | None = None, *, with_magnitudes: bool = False) -> RankUpdate:
    """With `reload`, which reads the batch again, the update holds no records or calls at all."""
    rows = {name: table.to_pylist() for name, table in batch.items() if name not in _NOT_AS_ROWS}
    if "monitors" in batch:
        # The other metrics follow from the records, or are only drawn.
        rows["monitors"] = batch["monitors"].filter(pc.field("tensor") == "attention").to_pylist()
    if "stacks" in rows:
        rows["stacks"] = [_without_frames(row) for row in rows["stacks"]]
    steps = []
    for step, tables in by_step(batch).items():
        summary = summarize(tables, with_magnitudes=with_magnitudes)
        if reload is None:
            steps.append(StepRows(step, summary, _compress(tables)))
        else:
            steps.append(StepRows(step, summary, functools.partial(_reload_step, reload, step, _last_seqs(tables))))
    num_records = batch["records"].num_rows if "records" in batch else 0
    return RankUpdate(rows, steps, num_records)


def by_step(batch: Batch) -> dict[int, Batch]:
    """The batch's records and calls, with encoded text."""
    steps: dict[int, Batch] = {}
    for name in BULK_TABLES:
        if name not in batch or not batch[name].num_rows:
            continue
        table = batch[name].cast(with_encoded_text(name)).combine_chunks()
        numbers = table["step"].to_numpy()
        if np.any(numbers[1:] < numbers[:-1]):
            table = table.take(np.argsort(numbers, kind="stable"))
            numbers = np.sort(numbers)
        boundaries = (np.flatnonzero(np.diff(numbers)) + 1).tolist()
        for start, end in zip([0, *boundaries], [*boundaries, len(numbers)], strict=True):
            steps.setdefault(int(numbers[start]), {})[name] = table.slice(start, end - start)
    return dict(sorted(steps.items()))


def _compress(tables: Batch) -> CompressedTables:
    records = tables.get("records")
    if records is not None:
        of_parameters = np.flatnonzero(codes(records["role"], ("parameter", "updated")) >= 0)
        sketches = records.select(["seq", "norm", "sketch"]).take(of_parameters)
        tables = tables | {"records": records.drop_columns("sketch"), "sketches": sketches}
    streams = {}
    for name, table in tables.items():
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=_WRITE_OPTIONS) as writer:
            writer.write_table(table)
        streams[name] = sink.getvalue().to_pybytes()
    return CompressedTables(streams)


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


def _last_seqs(tables: Batch) -> dict[str, int]:
    return {name: int(table["seq"].to_numpy().max()) for name, table in tables.items()}


def _reload_step(reload: Callable[[], Batch], step: int, last_seqs: dict[str, int]) -> Batch:
    """A journal may have grown since, so later rows are left out."""
    tables = by_step(reload()).get(step, {})
    reloaded = {}
    for name, last_seq in last_seqs.items():
        if name in tables:
            reloaded[name] = tables[name].filter(tables[name]["seq"].to_numpy() <= last_seq)
    return reloaded
