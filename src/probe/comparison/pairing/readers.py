"""Reads the ranks of one world side by side, a step at a time."""

import dataclasses
import json
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.analysis.ingest.rank_updates import Row, by_step
from probe.analysis.state.records import Columns
from probe.comparison.tensor import Tensor
from probe.storage.reader.stored_run import StoredRank
from probe.storage.schema import REDUCING_OPS, Batch

_COLUMNS = [field.name for field in dataclasses.fields(Tensor) if field.default is dataclasses.MISSING][1:]


class RecordedRank:
    """The small tables hold what has been read so far."""

    def __init__(self, stored: StoredRank) -> None:
        self.stored, self.number = stored, stored.keys.rank
        self.modules: dict[str, Row] = {}
        self.placements: dict[int, Row] = {}
        self.sources: dict[int, str | None] = {}
        self.group_sizes: set[int] = set()
        self.settings: list[dict[str, Any]] = []
        # The dtypes of the records whose tensors are saved.
        self.saved: dict[int, str] = {}
        self.damage: list[str] = []
        self._steps: dict[int, RankStep] = {}
        self._ready: deque[RankStep] = deque()
        self._segments = iter(stored.segments)

    def peek(self) -> "RankStep | None":
        while not self._ready and (segment := next(self._segments, None)) is not None:
            self.damage += segment.damage
            self._take(segment.batch)
        if not self._ready:
            self._release(None)
        return self._ready[0] if self._ready else None

    def pop(self) -> "RankStep":
        return self._ready.popleft()

    def _take(self, batch: Batch) -> None:
        def rows(table: str, *columns: str) -> list[Row]:
            return (batch[table].select(columns) if columns else batch[table]).to_pylist() if table in batch else []

        self.modules |= {row["name"]: row for row in rows("modules")}
        self.placements |= {row["placement"]: row for row in rows("placements")}
        self.sources |= {row["stack"]: row["source"] for row in rows("stacks", "stack", "source")}
        self.group_sizes |= {len(row["members"]) for row in rows("groups", "members")}
        self.saved |= {row["record"]: row["dtype"] for row in rows("tensors", "record", "dtype")}
        for row in rows("events"):
            if row["kind"] == "settings":
                self.settings.append(json.loads(row["data"])["values"])
            elif row["kind"] == "gap":
                self.damage.append(json.loads(row["data"])["reason"])
        for row in rows("steps"):
            self._step(row["step"]).ended_by = row["ended_by"]
        for row in rows("collectives", "step", "seq", "op"):
            if row["op"] in REDUCING_OPS:
                self._step(row["step"]).reductions.append(row["seq"])
        steps = by_step(batch)
        for number, tables in steps.items():
            self._step(number).pieces.append(tables)
        if steps:
            self._release(max(steps))

    def _step(self, number: int) -> "RankStep":
        return self._steps.get(number) or self._steps.setdefault(number, RankStep(self, number))

    def _release(self, before: int | None) -> None:
        for number in sorted(self._steps):
            if before is None or number < before:
                step = self._steps.pop(number)
                if any("records" in piece for piece in step.pieces):
                    self._ready.append(step)


class RankStep:
    def __init__(self, rank: RecordedRank, number: int) -> None:
        self.rank, self.number = rank, number
        self.ended_by: str | None = None
        self.pieces: list[Batch] = []
        # The `seq` of each collective that adds up.
        self.reductions: list[int] = []

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Those that were read, in order."""
        found: list[Tensor] = []
        for table in self._tables("records"):
            table = table.filter(pc.is_null(table["unread"])).combine_chunks()
            columns = Columns(table)
            columns["num_zero"] = table["num_zero"].fill_null(0).to_pylist()
            if table["shape"].null_count:
                columns["shape"] = [shape or [] for shape in columns["shape"]]
            lists = (columns[name] for name in _COLUMNS)
            found += map(Tensor, [self.rank.number] * table.num_rows, *lists)
        return sorted(found, key=lambda tensor: tensor.seq)

    @cached_property
    def calls(self) -> dict[int, Row]:
        rows = (row for table in self._tables("calls") for row in table.to_pylist())
        return {row["seq"]: row for row in sorted(rows, key=lambda row: row["seq"])}

    def fingerprint(self) -> tuple[int, int]:
        hashes = [table["hash"].drop_null().to_numpy() for table in self._tables("records")]
        return sum(map(len, hashes)), int(np.concatenate(hashes).sum(dtype=np.uint64))

    def source(self, call: int) -> str | None:
        return self.rank.sources.get(self.calls[call]["stack"]) if call in self.calls else None

    def _tables(self, name: str) -> Iterator[pa.Table]:
        return (piece[name] for piece in self.pieces if name in piece)


class RecordedWorld:
    def __init__(self, ranks: list[StoredRank]) -> None:
        self.ranks = {rank.keys.rank: RecordedRank(rank) for rank in ranks}
        self.size = max((rank.manifest.world_size for rank in ranks), default=0)
        self.is_dump = any(rank.manifest.imported_from for rank in ranks)
        self.first_step = min((rank.manifest.config.get("first_step", 0) for rank in ranks), default=0)

    def next_number(self) -> int | None:
        return min((step.number for rank in self.ranks.values() if (step := rank.peek())), default=None)

    def take(self, number: int) -> dict[int, RankStep]:
        """Nothing, unless this is the next step."""
        due = [rank for rank in self.ranks.values() if (step := rank.peek()) and step.number == number]
        return {rank.number: rank.pop() for rank in due}
