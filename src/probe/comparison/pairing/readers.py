"""Reads the ranks of a stored run in lockstep, one step at a time."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.analysis.ingest.rank_updates import Row, by_step
from probe.analysis.state.records import Columns
from probe.comparison.pairing.forward_passes import ForwardPasses
from probe.comparison.tensor import RecordedTensor
from probe.storage import events
from probe.storage.reader.stored_run import StoredRank
from probe.storage.schema import BULK_TABLES, REDUCING_OPS, Batch

# A rank's step with more records stays in its files, until it is known which of them are compared.
MAX_RECORDS_HELD = 100_000
_REQUIRED_FIELDS = [field.name for field in dataclasses.fields(RecordedTensor) if field.default is dataclasses.MISSING]
# The first field is the rank, which is no column.
_RECORD_COLUMNS = _REQUIRED_FIELDS[1:]


class RankReader:
    """Reads one rank's segments as its steps are asked for. Its attributes hold what has been read so far."""

    def __init__(self, stored: StoredRank) -> None:
        self.stored = stored
        self.rank = stored.keys.rank
        self.modules: dict[str, Row] = {}
        self.placements: dict[int, Row] = {}
        # The source line of each stack.
        self.sources: dict[int, str | None] = {}
        self.group_sizes: set[int] = set()
        self.settings: list[dict[str, Any]] = []
        # The dtype of each record whose tensor is saved, by `seq`.
        self.saved_dtypes: dict[int, str] = {}
        self.damage: list[str] = []
        # Steps of which the next segment may hold more.
        self._open_steps: dict[int, RankStep] = {}
        self._complete_steps: deque[RankStep] = deque()
        self._segments = iter(stored.segments)

    def next_step_number(self) -> int | None:
        """The number of the step that `pop` would return. None at the end."""
        while not self._complete_steps:
            segment = next(self._segments, None)
            if segment is None:
                self._close_steps(before=None)
                break
            self.damage += segment.damage
            self._read_metadata(segment.batch)
            self._read_events(segment.batch)
            self._read_steps(segment.batch, segment.number)
        if not self._complete_steps:
            return None
        return self._complete_steps[0].number

    def pop(self) -> "RankStep":
        return self._complete_steps.popleft()

    def module_class(self, name: str) -> str:
        """The name of a module's class, without its package. Empty if it is unknown."""
        qualified = self.modules.get(name, {}).get("type") or ""
        return qualified.rpartition(".")[2]

    def _read_metadata(self, batch: Batch) -> None:
        for row in _rows(batch, "modules"):
            self.modules[row["name"]] = row
        for row in _rows(batch, "placements"):
            self.placements[row["placement"]] = row
        for row in _rows(batch, "stacks", "stack", "source"):
            self.sources[row["stack"]] = row["source"]
        for row in _rows(batch, "groups", "members"):
            self.group_sizes.add(len(row["members"]))
        for row in _rows(batch, "tensors", "record", "dtype"):
            self.saved_dtypes[row["record"]] = row["dtype"]

    def _read_events(self, batch: Batch) -> None:
        for row in _rows(batch, "events", "kind", "data"):
            if row["kind"] not in (events.Settings.kind, events.Gap.kind):
                continue
            event = events.parse(row["kind"], row["data"])
            if isinstance(event, events.Settings):
                self.settings.append(event.values)
            elif isinstance(event, events.Gap):
                self.damage.append(event.reason)

    def _read_steps(self, batch: Batch, segment: int | None) -> None:
        for row in _rows(batch, "steps", "step", "ended_by"):
            self._open_step(row["step"]).ended_by = row["ended_by"]
        for row in _rows(batch, "collectives", "step", "seq", "op"):
            if row["op"] in REDUCING_OPS:
                self._open_step(row["step"]).reductions.append(row["seq"])
        batches = by_step(batch)
        for number, step_batch in batches.items():
            reload = None if segment is None else functools.partial(self._reload, segment, number)
            self._open_step(number).add(step_batch, reload)
        if batches:
            self._close_steps(before=max(batches))

    def _reload(self, segment: int, step: int) -> Batch:
        again = self.stored.segments.read(segment, dict.fromkeys(BULK_TABLES))
        self.damage += [problem for problem in again.damage if problem not in self.damage]
        return by_step(again.batch).get(step, {})

    def _open_step(self, number: int) -> "RankStep":
        if number not in self._open_steps:
            self._open_steps[number] = RankStep(self, number)
        return self._open_steps[number]

    def _close_steps(self, before: int | None) -> None:
        """A step with no records is dropped."""
        for number in sorted(self._open_steps):
            if before is not None and number >= before:
                break
            step = self._open_steps.pop(number)
            if step.num_records:
                self._complete_steps.append(step)


class RankStep:
    """One rank's rows of one step. They become Python objects only when they are asked for."""

    def __init__(self, reader: RankReader, number: int) -> None:
        self.reader = reader
        self.number = number
        self.ended_by: str | None = None
        self.num_records = 0
        # The number and the sum of the tensors' hashes: a cheap test of whether two steps are bit-identical.
        self.fingerprint = (0, 0)
        # The `seq` of each collective that reduces.
        self.reductions: list[int] = []
        # For each segment that holds rows of the step, those rows, or a function that reads them again.
        self._batches: list[Batch | Callable[[], Batch]] = []

    def add(self, batch: Batch, reload: Callable[[], Batch] | None) -> None:
        if "records" in batch:
            self.num_records += batch["records"].num_rows
            hashes = batch["records"]["hash"].drop_null().to_numpy()
            count, total = self.fingerprint
            self.fingerprint = (count + len(hashes), (total + int(hashes.sum(dtype=np.uint64))) % 2**64)
        self._batches.append(reload if reload and self.is_long else batch)

    @property
    def is_long(self) -> bool:
        return self.num_records > MAX_RECORDS_HELD

    @cached_property
    def forward_passes(self) -> ForwardPasses:
        return ForwardPasses(self._read())

    def thin_out(self, num_first: int, max_records: int) -> bool:
        """Keep the first forward passes and those that train. Returns whether that leaves few enough records."""
        passes = self.forward_passes
        kept: list[Batch | Callable[[], Batch]] = []
        num_kept = 0
        for batch in self._read():
            thinned = passes.thinned(batch, num_first)
            kept.append(thinned)
            num_kept += len(thinned.get("records", ()))
            if num_kept > max_records:
                return False
        self._batches = kept
        return True

    @cached_property
    def tensors(self) -> list[RecordedTensor]:
        """The tensors whose values were read, in the order of recording."""
        tensors: list[RecordedTensor] = []
        for table in self.tables("records"):
            table = table.filter(pc.is_null(table["unread"])).combine_chunks()
            columns = Columns(table)
            columns["num_zero"] = table["num_zero"].fill_null(0).to_pylist()
            if table["shape"].null_count:
                columns["shape"] = [shape or [] for shape in columns["shape"]]
            ranks = [self.reader.rank] * table.num_rows
            values = [columns[name] for name in _RECORD_COLUMNS]
            tensors += map(RecordedTensor, ranks, *values)
        return sorted(tensors, key=lambda tensor: tensor.seq)

    @cached_property
    def calls(self) -> dict[int, Row]:
        """The rows of the table `calls`, by `seq` and in that order."""
        rows = []
        for table in self.tables("calls"):
            rows += table.to_pylist()
        rows.sort(key=lambda row: row["seq"])
        return {row["seq"]: row for row in rows}

    def source(self, call: int) -> str | None:
        """The `file:line` of a call."""
        if call not in self.calls:
            return None
        return self.reader.sources.get(self.calls[call]["stack"])

    def tables(self, name: str) -> list[pa.Table]:
        return [batch[name] for batch in self._read() if name in batch]

    def _read(self) -> Iterator[Batch]:
        for batch in self._batches:
            yield batch() if callable(batch) else batch


# One step of a run, by rank.
RankSteps = dict[int, RankStep]


class RunReader:
    """Reads all ranks of one world of a run."""

    def __init__(self, ranks: list[StoredRank]) -> None:
        self.readers = {rank.keys.rank: RankReader(rank) for rank in ranks}
        manifests = [rank.manifest for rank in ranks]
        self.world_size = max((manifest.world_size for manifest in manifests), default=0)
        # Whether it is imported from another tool's dump.
        self.is_dump = any(manifest.imported_from for manifest in manifests)
        self.first_step = min((manifest.config.get("first_step", 0) for manifest in manifests), default=0)

    def next_step_numbers(self) -> set[int]:
        """The steps at which the ranks stand. Empty at the end."""
        numbers = set()
        for reader in self.readers.values():
            number = reader.next_step_number()
            if number is not None:
                numbers.add(number)
        return numbers

    def pop(self, number: int) -> RankSteps:
        """Take this step from each rank that stands at it."""
        return {rank: reader.pop() for rank, reader in self.readers.items() if reader.next_step_number() == number}


def _rows(batch: Batch, table: str, *columns: str) -> list[Row]:
    if table not in batch:
        return []
    if columns:
        return batch[table].select(columns).to_pylist()
    return batch[table].to_pylist()
