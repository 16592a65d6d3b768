"""A few numbers about one rank's step. A healthy step is judged by them alone, and its records stay packed."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.analysis.ingest import buffer_hashes, model_passes, parameter_hashes
from probe.analysis.ingest.buffer_hashes import BufferHashes
from probe.analysis.ingest.columns import codes, filled, is_valid
from probe.analysis.ingest.digests import hash_of
from probe.analysis.ingest.magnitudes import Peaks, merge_peaks, peaks_of
from probe.analysis.ingest.model_passes import ModelPasses
from probe.analysis.ingest.parameter_hashes import PARAMETER_ROLES, ParameterHashes
from probe.analysis.ingest.recompute_distance import recompute_distance
from probe.analysis.state.records import COLUMNS, Columns
from probe.storage.schema import TABLES, Batch, with_encoded_text

FLOAT16_MAX = 65504.0
LARGE_FLOAT16 = FLOAT16_MAX / 64
# Up to this many non-finite records travel in the summary. Masks give a few in every step.
MAX_NONFINITE_IN_SUMMARY = 64
# Of those with only -Inf, and again of the others.
MAX_NONFINITE_COLLECTIVES = 1000
# The roles that checks search for. A summary has one bit for each.
INDEXED_ROLES = (*PARAMETER_ROLES, "state", "buffer", "local_grad", "loss", "loss_scale", "hyperparameter")
# The last is for any other role.
_ROLE_BITS = np.array([*(1 << bit for bit in range(len(INDEXED_ROLES))), 0], np.uint16)
# By table, all that the summary of an ordinary step is made from.
USUAL_COLUMNS = {
    "records": ("step", "seq", "call", "phase", "kind", "name", "role", "dtype", "num_nan", "num_inf", "hash"),
    "calls": ("step", "seq", "parent", "phase", "kind", "name"),
}


class Span(NamedTuple):
    """The lowest and the highest of some numbers. Without any, `first` is above `last`."""

    first: int = 1 << 62
    last: int = -1

    def union(self, other: "Span") -> "Span":
        return Span(min(self.first, other.first), max(self.last, other.last))


class RowIndex(NamedTuple):
    """What some rows may hold, so that a search can leave them packed."""

    # Of the records and the calls.
    seqs: Span
    # The calls that the records belong to.
    calls: Span
    # The bits of `INDEXED_ROLES`.
    roles: int

    def union(self, other: "RowIndex") -> "RowIndex":
        return RowIndex(self.seqs.union(other.seqs), self.calls.union(other.calls), self.roles | other.roles)

    def may_have(self, column: str, values: tuple[Any, ...]) -> bool:
        """Whether a record may have one of these values."""
        if column == "role":
            return any(role not in INDEXED_ROLES or self.roles >> INDEXED_ROLES.index(role) & 1 for role in values)
        if column in ("seq", "call"):
            span = self.seqs if column == "seq" else self.calls
            return any(value is not None and span.first <= value <= span.last for value in values)
        return True


class NonFiniteCollectives(NamedTuple):
    """The `seq` of the first collective calls that have a non-finite record. Masks must not crowd out the others."""

    only_negative_infinity: tuple[int, ...] = ()
    others: tuple[int, ...] = ()


class Recomputes(NamedTuple):
    """The records of modules that activation checkpointing has run again."""

    num_read: int = 0
    # With bits that no record of a forward pass has, as far as that is in the same batch.
    num_unmatched: int = 0
    # Of those, the largest distance to the nearest such record of the same tensor, relative to its size.
    distance: float = 0.0

    def union(self, other: "Recomputes") -> "Recomputes":
        num_unmatched = self.num_unmatched + other.num_unmatched
        return Recomputes(self.num_read + other.num_read, num_unmatched, max(self.distance, other.distance))


class StepSummary(NamedTuple):
    """What the checks need of every step."""

    num_rows: int
    row_index: RowIndex
    # Whether any tensor's values were read.
    has_records: bool
    num_nonfinite: int
    # The columns of the non-finite records, if they are few.
    nonfinite: dict[str, list[Any]] | None
    nonfinite_collectives: NonFiniteCollectives
    has_float16: bool
    has_large_float16: bool
    # Of the first backward pass, and of the first loss.
    backward_seq: int | None
    loss_seq: int | None
    parameters: ParameterHashes
    # Only under `monitors`.
    peaks: Peaks | None = None
    recomputes: Recomputes = Recomputes()
    passes: ModelPasses = ModelPasses()
    buffers: BufferHashes = buffer_hashes.NONE
    # Of the places and bits of the non-finite records, if they are many and in one batch. Otherwise 0.
    nonfinite_digest: int = 0

    @property
    def has_many_nonfinite(self) -> bool:
        """Then a check will ask for its records."""
        return self.num_nonfinite > MAX_NONFINITE_IN_SUMMARY


class Summarizer:
    """Reads a batch's columns once, for all its steps. Its tables are those of `SortedRows`."""

    def __init__(self, tables: Batch, *, with_magnitudes: bool = False) -> None:
        records = tables.get("records", _empty("records"))
        calls = tables.get("calls", _empty("calls"))
        self._records = records
        self._with_magnitudes = with_magnitudes
        self._seqs = records["seq"].to_numpy()
        self._calls = filled(records["call"], -1)
        self._is_read = is_valid(records["hash"])
        self._is_nonfinite = nonfinite_mask(records)
        self._is_float16 = codes(records["dtype"], ("float16",)) == 0
        self._is_large_float16 = self._is_float16
        if self._is_float16.any():
            self._is_large_float16 = large_float16_mask(records)
        roles = codes(records["role"], INDEXED_ROLES)
        self._role_bits = _ROLE_BITS.take(roles)
        self._is_loss = roles == INDEXED_ROLES.index("loss")
        self._phases = codes(records["phase"], ("forward", "recompute"))
        self._is_recomputed = (self._phases == 1) & self._is_read & (codes(records["kind"], ("module",)) == 0)
        self._parameters = parameter_hashes.Reader(records, calls)
        self._buffers = buffer_hashes.Reader(records)
        self._passes = model_passes.Reader(records, calls)
        self._call_seqs = calls["seq"].to_numpy()
        self._is_backward = codes(calls["name"], ("backward",)) == 0

    def summarize(self, records: slice, calls: slice) -> StepSummary:
        """Of the step that has these rows."""
        seqs = self._seqs[records]
        call_seqs = self._call_seqs[calls]
        row_index = RowIndex(
            seqs=_span(np.concatenate((seqs, call_seqs))),
            calls=_span(self._calls[records]),
            roles=int(np.bitwise_or.reduce(self._role_bits[records])),
        )
        num_nonfinite = int(np.count_nonzero(self._is_nonfinite[records]))
        nonfinite = None
        nonfinite_collectives = _NO_COLLECTIVES
        nonfinite_digest = 0
        if num_nonfinite:
            positions = records.start + np.flatnonzero(self._is_nonfinite[records])
            nonfinite_collectives = self._collectives_among(positions)
            if num_nonfinite <= MAX_NONFINITE_IN_SUMMARY:
                nonfinite = self._few_nonfinite(positions)
            else:
                nonfinite_digest = self._digest(positions)
        return StepSummary(
            num_rows=len(seqs) + len(call_seqs),
            row_index=row_index,
            has_records=bool(np.count_nonzero(self._is_read[records])),
            num_nonfinite=num_nonfinite,
            nonfinite=nonfinite,
            nonfinite_collectives=nonfinite_collectives,
            has_float16=bool(np.count_nonzero(self._is_float16[records])),
            has_large_float16=bool(np.count_nonzero(self._is_large_float16[records])),
            backward_seq=_first(call_seqs[self._is_backward[calls]]),
            loss_seq=_first(seqs[self._is_loss[records]]),
            parameters=self._parameters.read(records),
            peaks=peaks_of(self._records[records]) if self._with_magnitudes else None,
            recomputes=self._recomputes(records),
            passes=self._passes.read(records, calls),
            buffers=self._buffers.read(records),
            nonfinite_digest=nonfinite_digest,
        )

    def _digest(self, positions: NDArray[np.int64]) -> int:
        """Ranks number their rows differently, so only the order of the calls counts."""
        rows = self._records.select(["phase", "kind", "name", "role"]).take(positions)
        texts = [column.cast(pa.string()).to_numpy().tolist() for column in rows.columns]
        _, calls = np.unique(self._calls[positions], return_inverse=True)
        return hash_of(ascii(texts).encode(), calls.tobytes(), self._hashes[positions].tobytes())

    def _recomputes(self, records: slice) -> Recomputes:
        is_recomputed = self._is_recomputed[records]
        if not is_recomputed.any():
            return Recomputes()
        hashes = self._hashes[records]
        is_matched = np.isin(hashes[is_recomputed], hashes[self._phases[records] == 0])
        if is_matched.all():
            return Recomputes(len(is_matched))
        unmatched = records.start + np.flatnonzero(is_recomputed)[~is_matched]
        forward = records.start + np.flatnonzero((self._phases[records] == 0) & self._is_read[records])
        return Recomputes(len(is_matched), len(unmatched), recompute_distance(self._records, unmatched, forward))

    @functools.cached_property
    def _hashes(self) -> NDArray[np.uint64]:
        return filled(self._records["hash"], 0)

    def _few_nonfinite(self, positions: NDArray[np.int64]) -> dict[str, list[Any]]:
        all_positions, columns = self._nonfinite_of_all_steps
        start = int(np.searchsorted(all_positions, positions[0]))
        return {name: columns[name][start : start + len(positions)] for name in COLUMNS}

    @functools.cached_property
    def _nonfinite_of_all_steps(self) -> tuple[NDArray[np.intp], Columns]:
        """Of those that have few, with their positions. One conversion for the batch is far faster than one a step."""
        positions = np.flatnonzero(self._is_nonfinite)
        _, counts = np.unique(self._records["step"].to_numpy()[positions], return_counts=True)
        positions = positions[np.repeat(counts <= MAX_NONFINITE_IN_SUMMARY, counts)]
        return positions, Columns(self._records.take(positions))

    def _collectives_among(self, positions: NDArray[np.int64]) -> NonFiniteCollectives:
        positions = positions[self._is_collective[positions]]
        if not len(positions):
            return _NO_COLLECTIVES
        is_mask = self._is_only_negative_infinity[positions]
        calls = self._calls[positions]
        return NonFiniteCollectives(_lowest(calls[is_mask].tolist()), _lowest(calls[~is_mask].tolist()))

    @functools.cached_property
    def _is_only_negative_infinity(self) -> NDArray[np.bool_]:
        return only_negative_infinity_mask(self._records)

    @functools.cached_property
    def _is_collective(self) -> NDArray[np.bool_]:
        return codes(self._records["kind"], ("collective",)) == 0


_NO_COLLECTIVES = NonFiniteCollectives()


@functools.cache
def empty_summary() -> StepSummary:
    return Summarizer({}).summarize(slice(0, 0), slice(0, 0))


def merge(earlier: StepSummary, later: StepSummary) -> StepSummary:
    """Of a step that spans batches."""
    nonfinite = None
    nonfinite_digest = 0
    if not earlier.num_nonfinite or not later.num_nonfinite:
        nonfinite = earlier.nonfinite or later.nonfinite
        nonfinite_digest = earlier.nonfinite_digest or later.nonfinite_digest
    collectives = zip(earlier.nonfinite_collectives, later.nonfinite_collectives, strict=True)
    return StepSummary(
        num_rows=earlier.num_rows + later.num_rows,
        row_index=earlier.row_index.union(later.row_index),
        has_records=earlier.has_records or later.has_records,
        num_nonfinite=earlier.num_nonfinite + later.num_nonfinite,
        nonfinite=nonfinite,
        nonfinite_collectives=NonFiniteCollectives(*(_lowest([*old, *new]) for old, new in collectives)),
        has_float16=earlier.has_float16 or later.has_float16,
        has_large_float16=earlier.has_large_float16 or later.has_large_float16,
        backward_seq=_earliest(earlier.backward_seq, later.backward_seq),
        loss_seq=_earliest(earlier.loss_seq, later.loss_seq),
        parameters=parameter_hashes.merge(earlier.parameters, later.parameters),
        peaks=merge_peaks(earlier.peaks, later.peaks),
        recomputes=earlier.recomputes.union(later.recomputes),
        passes=model_passes.merge(earlier.passes, later.passes),
        buffers=buffer_hashes.merge(earlier.buffers, later.buffers),
        nonfinite_digest=nonfinite_digest,
    )


def more_columns(batch: Batch, *, with_magnitudes: bool) -> dict[str, list[str]]:
    """By table, those that a batch which was read with `USUAL_COLUMNS` needs besides."""
    if "records" not in batch:
        return {}
    records = batch["records"]
    needed: set[str] = set()
    if with_magnitudes:
        needed |= {"shape", "mean", "norm"}
    if _has(records["dtype"], "float16"):
        needed |= {"min", "max"}
    if _has(records["phase"], "recompute"):
        needed |= {"slot", "sketch"}
    columns = {"records": needed}
    if nonfinite_mask(records).any():
        columns = {"records": needed | set(COLUMNS), "calls": set(TABLES["calls"].names)}
    missing = {}
    for table in columns.keys() & batch.keys():
        absent = columns[table].difference(batch[table].schema.names)
        missing[table] = [name for name in TABLES[table].names if name in absent]
    return {table: names for table, names in missing.items() if names}


def _has(column: pa.ChunkedArray, text: str) -> bool:
    for chunk in column.chunks:
        texts = chunk.dictionary.to_pylist()
        if text in texts and (chunk.null_count or texts.index(text) in chunk.indices.to_numpy()):
            return True
    return False


def nonfinite_mask(records: pa.Table) -> NDArray[np.bool_]:
    return records["num_nan"].to_numpy() + records["num_inf"].to_numpy() > 0


def only_negative_infinity_mask(records: pa.Table) -> NDArray[np.bool_]:
    """Of non-finite records."""
    return records["num_nan"].to_numpy() + records["num_inf"].to_numpy() == records["num_neg_inf"].to_numpy()


def large_float16_mask(records: pa.Table) -> NDArray[np.bool_]:
    """Of the outputs of forward calls."""
    is_large = (records["max"].to_numpy() > LARGE_FLOAT16) | (records["min"].to_numpy() < -LARGE_FLOAT16)
    for column, value in (("dtype", "float16"), ("role", "output"), ("phase", "forward")):
        is_large &= codes(records[column], (value,)) == 0
    return is_large


@functools.cache
def _empty(table: str) -> pa.Table:
    return with_encoded_text(table).empty_table()


def _span(numbers: NDArray[np.int64]) -> Span:
    """Negative numbers stand for null."""
    last = int(numbers.max(initial=-1))
    if last < 0:
        return Span()
    # Without a sign, they are the highest.
    return Span(int(numbers.view(np.uint64).min()), last)


def _first(seqs: NDArray[np.int64]) -> int | None:
    return int(seqs[0]) if len(seqs) else None


def _earliest(*seqs: int | None) -> int | None:
    return min((seq for seq in seqs if seq is not None), default=None)


def _lowest(seqs: list[int]) -> tuple[int, ...]:
    return tuple(sorted(set(seqs))[:MAX_NONFINITE_COLLECTIVES])
