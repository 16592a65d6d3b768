"""One rank's rows of one step."""

import functools
from collections import Counter, OrderedDict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from probe.analysis.ingest import rank_updates
from probe.analysis.ingest.rank_updates import Row, StepRows, StepSummary
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.analysis.state.records import Columns, Record, column, records_of
from probe.storage.schema import BULK_TABLES, Batch, with_encoded_text

if TYPE_CHECKING:
    from probe.analysis.state.rank import Rank

MAX_UNPACKED_BYTES = 64 << 20


class Unpacked:
    """The bulk of the steps that were last looked into."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Step, tuple[Batch, int]] = OrderedDict()
        self._num_bytes = 0

    def get(self, step: "Step") -> Batch:
        if step not in self._tables:
            tables = step.unpack()
            self._tables[step] = (tables, size := sum(each.get_total_buffer_size() for each in tables.values()))
            self._num_bytes += size
            while self._num_bytes > MAX_UNPACKED_BYTES and len(self._tables) > 1:
                self.drop(next(iter(self._tables)))
        return self._tables[step][0]

    def drop(self, step: "Step") -> None:
        self._num_bytes -= self._tables.pop(step, (None, 0))[1]


class Step:
    def __init__(self, rank: "Rank", number: int) -> None:
        self.rank, self.number = rank, number
        self.ended_by: str | None = None
        self.time_ns: int | None = None
        self.operations: dict[int, CollectiveCall] = {}
        self.replica_events: list[Row] = []
        # Where the device's overflow flag was found raised.
        self.saturations: list[int] = []
        # By module, the monitors' figures.
        self.attention: dict[str, dict[str, float]] = {}
        # The parameters that want a gradient, if they have changed.
        self.trainable: frozenset[str] | None = None
        self.counts_at_end: Counter[Group] = Counter()
        self.num_rows = 0
        self._bulks: list[StepRows] = []
        self._calls: dict[int, Row | None] = {}

    def add(self, bulk: StepRows) -> None:
        self._bulks.append(bulk)
        self.num_rows += bulk.digest.num_rows
        self._forget("digest", "bad", "parameter_records", "loss_scale", "backward_seq")

    def release(self) -> None:
        """Keep only what a later trace could need."""
        if not self.digest.num_bad:
            self._bulks = []
        self._forget("parameter_records")

    def unpack(self) -> Batch:
        return {table: _joined(table, self._pieces(table)) for table in BULK_TABLES}

    def sketches(self) -> dict[int | None, tuple[float | None, list[float] | None]]:
        """The parameters' norms and sketches, by `seq`."""
        rows = (row for piece in self._pieces("sketches") for row in piece.to_pylist())
        return {row["seq"]: (row["norm"], row["sketch"]) for row in rows}

    @cached_property
    def digest(self) -> StepSummary:
        if len(self._bulks) == 1:
            return self._bulks[0].digest
        return (
            rank_updates.digest(self.rank.unpacked.get(self), with_sizes=self.rank.is_monitored)
            if self._bulks
            else _no_digest()
        )

    @property
    def records(self) -> pa.Table:
        return self.rank.unpacked.get(self)["records"]

    @property
    def calls(self) -> pa.Table:
        return self.rank.unpacked.get(self)["calls"]

    @property
    def has_records(self) -> bool:
        return self.digest.has_records

    @cached_property
    def bad(self) -> list[Record]:
        """The records with a NaN or an infinity, in order."""
        if self.digest.few_bad is not None:
            return records_of(self.rank.number, self.digest.few_bad)
        return self.where(rank_updates.bad_mask(self.records)) if self.digest.num_bad else []

    def where(self, mask: Any) -> list[Record]:
        return records_of(self.rank.number, Columns(self.records.take(np.flatnonzero(mask)))) if mask.any() else []

    def having(self, name: str, *values: Any) -> list[Record]:
        found = self.records[name]
        is_text = pa.types.is_dictionary(found.type)
        return self.where(rank_updates.codes(found, values) >= 0 if is_text else np.isin(found.to_numpy(), values))

    def bad_as(self, *roles: str) -> list[Record]:
        return [record for record, role in zip(self.bad, column(self.bad, "role"), strict=True) if role in roles]

    @cached_property
    def parameter_records(self) -> dict[int, Record]:
        """By `seq`."""
        return {record.seq: record for record in self.having("role", *rank_updates.PARAMETER_ROLES)}

    @cached_property
    def loss_scale(self) -> float | None:
        return next((record.max for record in self.having("role", "loss_scale")), None)

    def call(self, seq: int | None) -> Row | None:
        if seq is None or not self._bulks:
            return None
        if seq not in self._calls:
            found = np.flatnonzero(self.calls["seq"].to_numpy() == seq)
            self._calls[seq] = self.calls.slice(found[0], 1).to_pylist()[0] if len(found) else None
        return self._calls[seq]

    @cached_property
    def backward_seq(self) -> int | None:
        """Where the first backward pass began."""
        if self.digest.backward_seq is not None:
            return self.digest.backward_seq
        seen = [each.seq for each in self.operations.values() if each.row["phase"] == "backward"]
        return min(seen) - 1 if seen else None

    def _pieces(self, table: str) -> list[pa.Table]:
        return [piece for bulk in self._bulks if (piece := bulk.table(table)) is not None]

    def _forget(self, *cached: str) -> None:
        self.rank.unpacked.drop(self)
        self._calls.clear()
        for name in cached:
            self.__dict__.pop(name, None)


def _joined(table: str, pieces: list[pa.Table]) -> pa.Table:
    if len(pieces) == 1:
        return pieces[0].combine_chunks()
    if not pieces:
        return with_encoded_text(table).empty_table()
    return pa.concat_tables(pieces).unify_dictionaries().combine_chunks().sort_by("seq")


@functools.cache
def _no_digest() -> StepSummary:
    return rank_updates.digest({})
