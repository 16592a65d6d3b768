"""One rank's rows of one step."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.analysis.ingest import step_summary
from probe.analysis.ingest.columns import codes, first_seq
from probe.analysis.ingest.magnitudes import Magnitudes, magnitudes_of
from probe.analysis.ingest.rank_updates import Row, StepRows
from probe.analysis.state import kept_collectives, nonfinite_sample
from probe.analysis.state.chunks import Chunk, TableCache
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.analysis.state.coverage import infer_signals
from probe.analysis.state.rank_metadata import RankMetadata
from probe.analysis.state.records import Columns, Record, column, records_of
from probe.analysis.state.spill import Spill, SpillList
from probe.storage.events import Event

E = TypeVar("E", bound=Event)

# The `ended_by` of a step whose rows stop before its end.
CUT = "cut"
_CACHED = ("nonfinite", "nonfinite_sample", "parameter_records", "loss_scale", "magnitudes")
_NO_SIGNALS: frozenset[str] = frozenset()
_NO_COUNTS: Counter[Group] = Counter()


class Sketch(NamedTuple):
    """What a record has for estimating distances."""

    norm: float | None
    values: list[float] | None


class RankStep:
    """One step of one rank. `summary` and the small tables are at hand, and the rest is unpacked on demand.

    A step may be of any length, such as one with a whole evaluation in it, so nothing here gives all its rows at once.
    """

    def __init__(self, rank: RankMetadata, number: int, cache: TableCache, spill: Spill) -> None:
        self.rank = rank
        self.number = number
        self.ended_by: str | None = None
        self.time_ns: int | None = None
        self.summary = step_summary.empty_summary()
        self.chunks: list[Chunk] = []
        # By `seq`. A long step has only those that `kept_collectives` chooses.
        self.collectives: dict[int, CollectiveCall] = {}
        self.num_collectives = 0
        # Each with its `seq`.
        self.events: SpillList[tuple[int, Event]] = SpillList(spill)
        self.scalars: SpillList[Row] = SpillList(spill)
        # By module and metric, the last value that the attention monitor took.
        self.monitors: dict[tuple[str, str], float] = {}
        # As the table `coverage` has them.
        self.recorded_signals: frozenset[str] | None = None
        # Those that earlier steps of this rank took and this one did not, as under `probe.pause()`.
        self.skipped_signals = _NO_SIGNALS
        # How many collectives the rank made on each group in this step, and had made when it ended.
        self.counts: dict[Group, int] = {}
        self.counts_at_end = _NO_COUNTS
        self._cache = cache
        self._spill = spill
        self._calls: dict[int, Row | None] = {}
        self._seq_before_backward_collective: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Records are large, and can be unpacked again."""
        return {name: value for name, value in vars(self).items() if name not in ("nonfinite", "parameter_records")}

    def add(self, rows: StepRows) -> None:
        if self.summary.num_rows:
            self.summary = step_summary.merge(self.summary, rows.summary)
        else:
            self.summary = rows.summary
        self._forget(*_CACHED)
        if not self.chunks or not self.chunks[-1].has_room_for(rows):
            if self.chunks:
                self.chunks[-1].evict(self._spill)
            self.chunks.append(Chunk(self._cache))
        self.chunks[-1].add(rows)

    def add_collective(self, call: CollectiveCall) -> None:
        self.collectives[call.seq] = call
        self.num_collectives += 1
        if call.row["group_seq"]:
            self.counts[call.group] = self.counts.get(call.group, 0) + 1
        if call.row["phase"] == "backward" and self._seq_before_backward_collective is None:
            self._seq_before_backward_collective = call.seq - 1

    def trim_collectives(self) -> None:
        """Let go of the calls of a long step that no check will ask for."""
        if len(self.collectives) <= kept_collectives.MAX_CALLS:
            return
        calls = list(self.collectives.values())
        masks, others = self.summary.nonfinite_collectives
        kept = kept_collectives.kept(calls, self.backward_seq, {*masks, *others})
        self.collectives = {call.seq: call for call in calls if call in kept}
        for call in calls:
            if call not in kept:
                call.unlink()

    def release(self) -> None:
        """Keep only what backtracking from a later step could need."""
        self._forget("parameter_records")
        for chunk in self.chunks:
            chunk.drop_unpacked()
        if not self.summary.num_nonfinite:
            self.chunks = []

    @property
    def num_rows(self) -> int:
        return self.summary.num_rows

    @cached_property
    def magnitudes(self) -> Magnitudes | None:
        """Only under `monitors`."""
        return magnitudes_of(self.summary.peaks) if self.summary.peaks else None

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

    def events_of(self, event_type: type[E]) -> Iterator[E]:
        return (event for _, event in self.events if isinstance(event, event_type))

    @cached_property
    def nonfinite(self) -> list[Record]:
        """The records with a NaN or an infinity, in order. Where they are too many, those of `nonfinite_sample`."""
        if not self.summary.num_nonfinite:
            return []
        if self.summary.nonfinite is not None:
            return records_of(self.rank.number, self.summary.nonfinite)
        if self.nonfinite_sample is not None:
            return self._as_records(self.nonfinite_sample.records)
        return self._as_records(nonfinite_sample.all_nonfinite(self.chunks))

    @cached_property
    def nonfinite_sample(self) -> nonfinite_sample.Sample | None:
        """None if `nonfinite` has them all."""
        if self.summary.num_nonfinite <= nonfinite_sample.MAX_NONFINITE:
            return None
        return nonfinite_sample.sample(self.chunks)

    def nonfinite_as(self, *roles: str) -> list[Record]:
        records = self.nonfinite
        return [record for record, role in zip(records, column(records, "role"), strict=True) if role in roles]

    def having(self, name: str, *values: Any, newest_first: bool = False) -> Iterator[Record]:
        """The records with one of these values in the column `name`. They are unpacked as they are asked for."""
        direction = -1 if newest_first else 1
        for chunk in self.chunks[::direction]:
            if chunk.row_index.may_have(name, values):
                found = chunk.records[name]
                if pa.types.is_dictionary(found.type):
                    yield from self.where(chunk, codes(found, values) >= 0)[::direction]
                else:
                    yield from self.where(chunk, np.isin(found.to_numpy(), values))[::direction]

    def where(self, chunk: Chunk, mask: NDArray[np.bool_]) -> list[Record]:
        if not mask.any():
            return []
        return self._as_records(chunk.records.take(np.flatnonzero(mask)))

    @cached_property
    def parameter_records(self) -> dict[int, Record]:
        """By `seq`, those that the summary has the hashes of."""
        return {record.seq: record for record in self.having("seq", *self._parameter_seqs)}

    def sketches(self) -> dict[int | None, Sketch]:
        """Of those parameters, by `seq`."""
        seqs = self._parameter_seqs
        sketches: dict[int | None, Sketch] = {}
        for chunk in self.chunks:
            if not chunk.row_index.may_have("seq", seqs):
                continue
            for table in chunk.pieces_of("sketches"):
                for row in table.filter(np.isin(table["seq"].to_numpy(), seqs)).to_pylist():
                    sketches[row["seq"]] = Sketch(row["norm"], row["sketch"])
        return sketches

    @cached_property
    def loss_scale(self) -> float | None:
        return next((scale.max for scale in self.having("role", "loss_scale")), None)

    def call(self, seq: int | None) -> Row | None:
        """A row of the table `calls`."""
        seqs = self.summary.row_index.seqs
        if seq is None or not seqs.first <= seq <= seqs.last:
            return None
        if seq not in self._calls:
            self._calls[seq] = self._find_call(seq)
        return self._calls[seq]

    def first_call(self, kind: str) -> Row | None:
        for chunk in self.chunks:
            if (seq := first_seq(chunk.calls, "kind", kind)) is not None:
                return self.call(seq)
        return None

    def last_call(self) -> Row | None:
        for chunk in reversed(self.chunks):
            if chunk.calls.num_rows:
                return chunk.calls[-1:].to_pylist()[0]
        return None

    @property
    def backward_seq(self) -> int | None:
        """Where the first backward pass began."""
        if self.summary.backward_seq is not None:
            return self.summary.backward_seq
        return self._seq_before_backward_collective

    @property
    def _parameter_seqs(self) -> tuple[int, ...]:
        seqs = self.summary.parameters.seqs
        return tuple(seqs[seqs >= 0].tolist())

    def _find_call(self, seq: int) -> Row | None:
        for chunk in self.chunks:
            if chunk.row_index.may_have("seq", (seq,)):
                found = np.flatnonzero(chunk.calls["seq"].to_numpy() == seq)
                if len(found):
                    return chunk.calls.slice(found[0], 1).to_pylist()[0]
        return None

    def _as_records(self, table: pa.Table) -> list[Record]:
        return records_of(self.rank.number, Columns(table))

    def _forget(self, *cached: str) -> None:
        self._calls.clear()
        for name in cached:
            self.__dict__.pop(name, None)
