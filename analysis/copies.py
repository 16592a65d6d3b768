"""Each rank's copy of each parameter, as one step shows it."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from .rank import Row, Step

_ROLES = pa.array(["initial", "parameter", "grad", "updated"])


@dataclass(eq=False)
class Copy:
    rank: int
    name: str
    # The record in which it was first seen.
    first: Row
    hash: int
    seen_at: int
    replicas: "ReplicaSet | None" = None
    is_trained: bool = False
    is_exempt: bool = False

    @property
    def started_constant(self) -> bool:
        return self.first["min"] == self.first["max"]


@dataclass(eq=False)
class ReplicaSet:
    """Copies that must be equal, and why."""

    copies: list[Copy]
    basis: str
    was_equal: bool = False
    has_parted: bool = False


@dataclass(eq=False)
class Sighting:
    """Hashes before the update, of the applied gradient and after the update. `rows` index the step's table by role."""

    copy: Copy
    step: Step
    table: pa.Table
    is_new: bool
    # The hash that the previous step left, if that step was recorded.
    previous: int | None
    before: int | None = None
    grad: int | None = None
    updated: int | None = None
    rows: dict[str, int] = field(default_factory=dict)

    @property
    def after(self) -> int | None:
        return self.before if self.updated is None else self.updated

    def row(self, *roles: str) -> Row | None:
        return _row(self.table, self.rows, *roles)


def _row(table: pa.Table, rows: dict[str, int], *roles: str) -> Row | None:
    index = next((rows[role] for role in roles if role in rows), None)
    return None if index is None else table.slice(index, 1).to_pylist()[0]


class Copies:
    def __init__(self) -> None:
        self.by_rank: dict[int, dict[str, Copy]] = {}

    def sight(self, step: Step) -> list[Sighting]:
        table = step.records.filter(pc.and_(pc.is_in(step.records["role"], _ROLES), pc.is_valid(step.records["hash"])))
        known = self.by_rank.setdefault(step.rank.number, {})
        columns: list[Any] = [table[column].to_pylist() for column in ("name", "role", "hash")]
        found: dict[str, tuple[dict[str, int], dict[str, int]]] = {}
        for index, (name, role, value) in enumerate(zip(*columns, strict=True)):
            rows, hashes = found.get(name) or found.setdefault(name, ({}, {}))
            # Of two optimizers' records, the first says how the step began and the last how it ended.
            if role != "parameter" or "updated" not in rows:
                rows[role], hashes[role] = index, value
        sightings = []
        for name, (rows, hashes) in found.items():
            before = hashes.get("parameter", hashes.get("initial"))
            after = hashes.get("updated", before)
            if after is None:
                continue
            copy = known.get(name)
            # What a model held at its first forward may since have been replaced, as by DDP's broadcast.
            is_new = copy is None or (copy.first["role"] == "initial" and "parameter" in rows)
            if copy is None or is_new:
                first = _row(table, rows, "parameter", "initial", "updated")
                assert first is not None
                copy = known.setdefault(name, Copy(step.rank.number, name, first, after, step.number))
                copy.first = first
            previous = copy.hash if copy.seen_at == step.number - 1 and not is_new else None
            before = previous if before is None else before
            sightings.append(
                Sighting(copy, step, table, is_new, previous, before, hashes.get("grad"), hashes.get("updated"), rows)
            )
            copy.hash, copy.seen_at = after, step.number
            copy.is_trained |= "updated" in rows
        if step.ended_by == "discard" and step.has_records:
            for copy in known.values():
                if copy.seen_at == step.number - 1:
                    sightings.append(Sighting(copy, step, table, False, copy.hash, copy.hash))
                    copy.seen_at = step.number
        return sightings
