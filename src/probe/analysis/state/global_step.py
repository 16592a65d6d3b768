"""One step of the job, over all its ranks: what `Check.update` is given."""

from collections.abc import Collection

import pyarrow as pa

from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.reduced_step import ReducedStep
from probe.analysis.state.spill import MAX_ITEMS_IN_MEMORY
from probe.storage.schema import PARTITION, TABLES

_RANK = PARTITION.field("rank")
# Sketches are most of a record's bytes, and are not sent to the coordinator.
_RECORDS = pa.schema([field for field in TABLES["records"] if field.name != "sketch"])
_SCALARS = TABLES["scalars"].append(_RANK)


class GlobalStep:
    """The ranks' steps that belong together, since they exchange gradients with each other."""

    def __init__(self, by_rank: dict[int, RankStep], reduced: ReducedStep | None = None) -> None:
        self.by_rank = by_rank
        # If so, `by_rank` has only the representatives, and ranks with something to tell. No user's check gets one.
        self.reduced = reduced
        #: Where ranks count differently, as after `join()`, the lowest of their numbers.
        self.number = min(step.number for step in by_rank.values())
        # The engine lets go of these after a step, and a check may keep this object for longer.
        self._chunks = {rank: step.chunks for rank, step in by_rank.items()}

    @property
    def ranks(self) -> list[int]:
        """Those that took part, in order."""
        return list(self.by_rank)

    def records(self) -> pa.Table:
        """The step's rows of the table `records`, with a column `rank` and without `sketch`."""
        tables = [_with_rank(_RECORDS.empty_table(), 0)]
        for rank, chunks in self._chunks.items():
            for chunk in chunks:
                tables += [_with_rank(table.cast(_RECORDS), rank) for table in chunk.pieces_of("records")]
        return pa.concat_tables(tables)

    def scalars(self) -> pa.Table:
        """What the ranks gave to `probe.log` in this step, with the columns `rank`, `name` and `value` among others."""
        tables = []
        rows: list[Row] = []
        for rank, step in self.by_rank.items():
            for block in step.scalars.blocks():
                if len(rows) >= MAX_ITEMS_IN_MEMORY:
                    tables.append(pa.Table.from_pylist(rows, _SCALARS))
                    rows = []
                rows += [row | {"rank": rank} for row in block]
        return pa.concat_tables([*tables, pa.Table.from_pylist(rows, _SCALARS)])

    def with_signals(self, signals: Collection[str]) -> "GlobalStep | None":
        """Only the ranks that took all of these in full, or None if none did."""
        if not signals:
            return self
        covered = {rank: step for rank, step in self.by_rank.items() if step.signals.issuperset(signals)}
        return GlobalStep(covered, self.reduced) if covered else None

    def __repr__(self) -> str:
        return f"GlobalStep(number={self.number}, num_ranks={len(self.by_rank)})"


def _with_rank(table: pa.Table, rank: int) -> pa.Table:
    return table.append_column(_RANK, pa.repeat(pa.scalar(rank, _RANK.type), table.num_rows))
