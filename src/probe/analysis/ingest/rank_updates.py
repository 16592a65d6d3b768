"""A rank's rows, made ready for the diagnosis. Ranks do this work themselves, so that the coordinator has little.

A healthy step is judged by its digest alone. Its records and calls stay packed until a check asks for them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.ingest.magnitudes import Magnitudes, sizes_of
from probe.analysis.state.records import COLUMNS, Columns
from probe.storage.schema import BULK_TABLES, Batch, with_encoded_text

Row = dict[str, Any]

PARAMETER_ROLES = ("initial", "parameter", "grad", "updated")
# A float16 of this size is a sixty-fourth of the way to its limit.
LARGE_FLOAT16 = 65504.0 / 64
# Up to this many non-finite records travel in the digest. Masks give a few in every step.
MAX_BAD_IN_DIGEST = 64
_IPC = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Parameters(NamedTuple):
    """One line per name, and one column for each of `PARAMETER_ROLES`. A `seq` of -1 stands for no record."""

    names: tuple[str, ...]
    hashes: NDArray[np.uint64]
    seqs: NDArray[np.int64]


class StepSummary(NamedTuple):
    num_rows: int
    has_records: bool
    num_bad: int
    few_bad: dict[str, list[Any]] | None
    has_float16: bool
    has_large_float16: bool
    # Of the first backward pass, and of the first loss.
    backward_seq: int | None
    loss_seq: int | None
    parameters: Parameters
    # Only under `monitors`.
    sizes: Magnitudes | None = None


@dataclass
class Packed:
    """Compressed Arrow streams of `calls`, of `records` without sketches, and of the parameters' `sketches`."""

    streams: dict[str, bytes]

    def table(self, name: str) -> pa.Table | None:
        if name not in self.streams:
            return None
        return pa.ipc.open_stream(self.streams[name], options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


@dataclass
class StepRows:
    """The records and calls that one batch has of one step."""

    step: int
    digest: StepSummary
    content: Packed | Callable[[], Batch]

    def table(self, name: str) -> pa.Table | None:
        if not isinstance(self.content, Packed):  # reading its file a second time would take ten times as long
            self.content = compress(self.content())
        return self.content.table(name)


@dataclass
class RankUpdate:
    rows: dict[str, list[Row]]
    bulks: list[StepRows]
    num_records: int


def pack(batch: Batch, reload: Callable[[], Batch] | None = None, *, with_sizes: bool = False) -> RankUpdate:
    """With `reload`, which reads the batch again, the parcel holds no bulk at all."""
    rows = {table: batch[table].to_pylist() for table in batch if table not in (*BULK_TABLES, "tensors", "monitors")}
    if "monitors" in batch:
        rows["attention"] = batch["monitors"].filter(pc.field("tensor") == "attention").to_pylist()
    if "stacks" in rows:
        rows["stacks"] = [_without_frames(row) for row in rows["stacks"]]
    bulks = []
    for step, tables in by_step(batch).items():
        content = functools.partial(_step_of, reload, step, _last_seqs(tables)) if reload else compress(tables)
        bulks.append(StepRows(step, digest(tables, with_sizes=with_sizes), content))
    return RankUpdate(rows, bulks, batch["records"].num_rows if "records" in batch else 0)


def by_step(batch: Batch) -> dict[int, Batch]:
    steps: dict[int, Batch] = {}
    for table in BULK_TABLES:
        if table in batch and batch[table].num_rows:
            rows = batch[table].cast(with_encoded_text(table)).combine_chunks()
            numbers = rows["step"].to_numpy()
            if np.any(numbers[1:] < numbers[:-1]):
                rows, numbers = rows.take(np.argsort(numbers, kind="stable")), np.sort(numbers)
            starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist()]
            for start, end in zip(starts, [*starts[1:], len(numbers)], strict=True):
                steps.setdefault(int(numbers[start]), {})[table] = rows.slice(start, end - start)
    return dict(sorted(steps.items()))


def compress(tables: Batch) -> Packed:
    streams = {}
    if (records := tables.get("records")) is not None:
        chosen = np.flatnonzero(codes(records["role"], ("parameter", "updated")) >= 0)
        sketches = records.select(["seq", "norm", "sketch"]).take(chosen)
        tables = tables | {"records": records.drop_columns("sketch"), "sketches": sketches}
    for table, rows in tables.items():
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema, options=_IPC) as writer:
            writer.write_table(rows)
        streams[table] = sink.getvalue().to_pybytes()
    return Packed(streams)


def digest(tables: Batch, *, with_sizes: bool = False) -> StepSummary:
    """Of tables of one chunk each, with encoded text."""
    records, calls = (tables.get(table, _empty(table)) for table in BULK_TABLES)
    is_bad = bad_mask(records)
    num_bad = int(is_bad.sum())
    few_bad = None
    if 0 < num_bad <= MAX_BAD_IN_DIGEST:
        columns = Columns(records.filter(is_bad))
        few_bad = {name: columns[name] for name in COLUMNS}
    is_float16 = codes(records["dtype"], ("float16",)) == 0
    has_float16 = bool(is_float16.any())
    return StepSummary(
        num_rows=records.num_rows + calls.num_rows,
        has_records=records["hash"].null_count < records.num_rows,
        num_bad=num_bad,
        few_bad=few_bad,
        has_float16=has_float16,
        has_large_float16=has_float16 and bool(large_float16_mask(records).any()),
        backward_seq=first_seq(calls, "name", "backward"),
        loss_seq=first_seq(records, "role", "loss"),
        parameters=_parameters(records),
        sizes=sizes_of(records) if with_sizes else None,
    )


def first_seq(table: pa.Table, column: str, value: str) -> int | None:
    found = np.flatnonzero(codes(table[column], (value,)) == 0)
    return table["seq"][found[0]].as_py() if len(found) else None


def bad_mask(records: pa.Table) -> NDArray[np.bool_]:
    return records["num_nan"].to_numpy() + records["num_inf"].to_numpy() > 0


def large_float16_mask(records: pa.Table) -> NDArray[np.bool_]:
    """Of the outputs of forward calls."""
    is_large = (records["max"].to_numpy() > LARGE_FLOAT16) | (records["min"].to_numpy() < -LARGE_FLOAT16)
    for column, value in (("dtype", "float16"), ("role", "output"), ("phase", "forward")):
        is_large &= codes(records[column], (value,)) == 0
    return is_large


def codes(column: pa.ChunkedArray, values: tuple[str | None, ...]) -> NDArray[np.int32]:
    """Each row's index in `values`, or -1."""
    if not len(column):
        return np.empty(0, np.int32)
    array = column.chunk(0)
    found = pc.index_in(array.dictionary, _texts(values)).take(array.indices)
    return (found.fill_null(-1) if found.null_count else found).to_numpy()


@functools.lru_cache(256)
def _texts(values: tuple[str | None, ...]) -> pa.Array:
    return pa.array(values, pa.string())


@functools.cache
def _empty(table: str) -> pa.Table:
    return with_encoded_text(table).empty_table()


def _parameters(records: pa.Table) -> Parameters:
    roles = codes(records["role"], PARAMETER_ROLES)
    chosen = np.flatnonzero(
        (roles >= 0) & records["hash"].is_valid().to_numpy() & records["name"].is_valid().to_numpy()
    )
    if not len(chosen):
        return Parameters((), np.empty((0, 4), np.uint64), np.empty((0, 4), np.int64))
    names, roles = records["name"].chunk(0), roles[chosen]
    numbered = names.indices.take(chosen).dictionary_encode()  # in the order of first appearance
    lines = numbered.indices.to_numpy()
    # Of two optimizers' records, the first says how the step began and the last how it ended.
    first_update = np.full(len(numbered.dictionary), records.num_rows)
    is_update = roles == PARAMETER_ROLES.index("updated")
    np.minimum.at(first_update, lines[is_update], chosen[is_update])
    is_kept = (roles != PARAMETER_ROLES.index("parameter")) | (chosen < first_update[lines])
    chosen, cells = chosen[is_kept], (lines[is_kept], roles[is_kept])
    hashes, seqs = np.zeros((len(first_update), 4), np.uint64), np.full((len(first_update), 4), -1)
    hashes[cells], seqs[cells] = records["hash"].take(chosen).to_numpy(), records["seq"].to_numpy()[chosen]
    return Parameters(tuple(names.dictionary.take(numbered.dictionary).to_numpy(False)), hashes, seqs)


def _without_frames(stack: Row) -> Row:
    prefix = f"{stack['source']} in "
    function = next((frame[len(prefix) :] for frame in stack["frames"] if frame.startswith(prefix)), None)
    return {"stack": stack["stack"], "source": stack["source"], "function": function}


def _last_seqs(tables: Batch) -> dict[str, int]:
    return {table: int(rows["seq"].to_numpy().max()) for table, rows in tables.items()}


def _step_of(reload: Callable[[], Batch], step: int, last_seqs: dict[str, int]) -> Batch:
    """A journal may have grown since."""
    tables = by_step(reload()).get(step, {})
    return {
        table: tables[table].filter(tables[table]["seq"].to_numpy() <= last)
        for table, last in last_seqs.items()
        if table in tables
    }
