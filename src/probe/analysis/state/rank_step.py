"""One rank's rows of one step."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.analysis.ingest import step_summary
from probe.analysis.ingest.columns import codes
from probe.analysis.ingest.rank_updates import Row, StepRows
from probe.analysis.ingest.step_summary import StepSummary
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.analysis.state.coverage import infer_signals
from probe.analysis.state.rank_metadata import RankMetadata
from probe.analysis.state.records import Columns, Record, column, records_of
from probe.storage.events import Event
from probe.storage.schema import BULK_TABLES, Batch, with_encoded_text

E = TypeVar("E", bound=Event)

MAX_UNPACKED_BYTES = 64 << 20
# The `ended_by` of a step whose rows stop before its end.
CUT = "cut"
_NO_SIGNALS: frozenset[str] = frozenset()


class Sketch(NamedTuple):
    """What a record has for estimating distances."""

    norm: float | None
    values: list[float] | None


class TableCache:
    """The unpacked tables of the steps that were last looked into, up to a limit for all ranks together."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, tuple[Batch, int]] = OrderedDict()
        self._num_bytes = 0

    def get(self, key: Hashable, unpack: Callable[[], Batch]) -> Batch:
        if key not in self._tables:
            tables = unpack()
            num_bytes = sum(table.get_total_buffer_size() for table in tables.values())
            self._tables[key] = (tables, num_bytes)
            self._num_bytes += num_bytes
            while self._num_bytes > MAX_UNPACKED_BYTES and len(self._tables) > 1:
                self.drop(next(iter(self._tables)))
        return self._tables[key][0]

    def drop(self, key: Hashable) -> None:
        _, num_bytes = self._tables.pop(key, (None, 0))
        self._num_bytes -= num_bytes


class RankStep:
    """One step of one rank. `summary` and the small tables are at hand, and the rest is unpacked on demand."""

    def __init__(self, rank: RankMetadata, number: int, cache: TableCache) -> None:
        self.rank = rank
        self.number = number
        self.ended_by: str | None = None
        self.time_ns: int | None = None
        # By `seq`.
        self.collectives: dict[int, CollectiveCall] = {}
        self.events: dict[int, Event] = {}
        self.scalars: list[Row] = []
        self.monitors: list[Row] = []
        # As the table `coverage` has them.
        self.recorded_signals: frozenset[str] | None = None
        # Those that earlier steps of this rank took and this one did not, as under `probe.pause()`.
        self.skipped_signals = _NO_SIGNALS
        # How many collectives the rank had made on each group when the step ended.
        self.counts_at_end: Counter[Group] = Counter()
        self.num_rows = 0
        self.packed_rows: tuple[StepRows, ...] = ()
        self._cache = cache
        self._calls: dict[int, Row | None] = {}

    def add(self, rows: StepRows) -> None:
        self.packed_rows += (rows,)
        self.num_rows += rows.summary.num_rows
        self._forget("summary", "nonfinite", "parameter_records", "loss_scale", "backward_seq")

    def release(self) -> None:
        """Keep only what backtracking from a later step could need."""
        if not self.summary.num_nonfinite:
            self.packed_rows = ()
        self._forget("parameter_records")

    @cached_property
    def summary(self) -> StepSummary:
        if not self.packed_rows:
            return step_summary.empty_summary()
        if len(self.packed_rows) == 1:
            return self.packed_rows[0].summary
        return step_summary.summarize(self._tables, with_magnitudes=self.rank.is_monitored)

    @property
    def has_records(self) -> bool:
        """Whether any values were read. For whether some kind of them was, ask `signals`."""
        return self.summary.has_records

    @property
    def signals(self) -> frozenset[str]:
        """Those that this step took in full."""
        if not self.has_records:  # `keep_steps` may have dropped what was taken
            return _NO_SIGNALS
        if self.recorded_signals is not None:
            return self.recorded_signals
        return infer_signals(self.rank.config, self.ended_by, self.summary)

    @property
    def is_last(self) -> bool:
        """Whether the job's end closed it, so that it may be only the start of a step."""
        return self.ended_by in ("exit", CUT)

    @property
    def is_empty(self) -> bool:
        return not (self.num_rows or self.collectives or self.events or self.scalars or self.monitors)

    @property
    def records(self) -> pa.Table:
        return self._tables["records"]

    @property
    def calls(self) -> pa.Table:
        return self._tables["calls"]

    def events_of(self, event_type: type[E]) -> Iterator[E]:
        return (event for event in self.events.values() if isinstance(event, event_type))

    @cached_property
    def nonfinite(self) -> list[Record]:
        """The records with a NaN or an infinity, in order."""
        if not self.summary.num_nonfinite:
            return []
        if self.summary.nonfinite is not None:
            return records_of(self.rank.number, self.summary.nonfinite)
        return self.where(step_summary.nonfinite_mask(self.records))

    def nonfinite_as(self, *roles: str) -> list[Record]:
        records = self.nonfinite
        return [record for record, role in zip(records, column(records, "role"), strict=True) if role in roles]

    def where(self, mask: NDArray[np.bool_]) -> list[Record]:
        if not mask.any():
            return []
        return records_of(self.rank.number, Columns(self.records.take(np.flatnonzero(mask))))

    def having(self, name: str, *values: Any) -> list[Record]:
        """The records with one of these values in the column `name`."""
        found = self.records[name]
        if pa.types.is_dictionary(found.type):
            return self.where(codes(found, values) >= 0)
        return self.where(np.isin(found.to_numpy(), values))

    @cached_property
    def parameter_records(self) -> dict[int, Record]:
        """By `seq`."""
        return {record.seq: record for record in self.having("role", *step_summary.PARAMETER_ROLES)}

    def sketches(self) -> dict[int | None, Sketch]:
        """Of the parameters, by `seq`."""
        sketches: dict[int | None, Sketch] = {}
        for table in unpack(self.packed_rows, "sketches"):
            for row in table.to_pylist():
                sketches[row["seq"]] = Sketch(row["norm"], row["sketch"])
        return sketches

    @cached_property
    def loss_scale(self) -> float | None:
        scales = self.having("role", "loss_scale")
        return scales[0].max if scales else None

    def call(self, seq: int | None) -> Row | None:
        """A row of the table `calls`."""
        if seq is None or not self.packed_rows:
            return None
        if seq not in self._calls:
            found = np.flatnonzero(self.calls["seq"].to_numpy() == seq)
            self._calls[seq] = self.calls.slice(found[0], 1).to_pylist()[0] if len(found) else None
        return self._calls[seq]

    @cached_property
    def backward_seq(self) -> int | None:
        """Where the first backward pass began."""
        if self.summary.backward_seq is not None:
            return self.summary.backward_seq
        seqs = [call.seq for call in self.collectives.values() if call.row["phase"] == "backward"]
        return min(seqs) - 1 if seqs else None

    @property
    def _tables(self) -> Batch:
        return self._cache.get(self, self._unpack_all)

    def _unpack_all(self) -> Batch:
        return {name: _joined(name, unpack(self.packed_rows, name)) for name in BULK_TABLES}

    def _forget(self, *cached: str) -> None:
        self._cache.drop(self)
        self._calls.clear()
        for name in cached:
            self.__dict__.pop(name, None)


def unpack(packed_rows: tuple[StepRows, ...], name: str) -> list[pa.Table]:
    """The pieces of one table."""
    tables = [rows.table(name) for rows in packed_rows]
    return [table for table in tables if table is not None]


def _joined(name: str, pieces: list[pa.Table]) -> pa.Table:
    if not pieces:
        return with_encoded_text(name).empty_table()
    if len(pieces) == 1:
        return pieces[0].combine_chunks()
    return pa.concat_tables(pieces).unify_dictionaries().combine_chunks().sort_by("seq")
