"""What is known of one rank: its operations, its steps that await their turn, and where it stands."""

import json
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.manifest import RankManifest
from probe.storage.schema import P2P_OPS, TABLES, Batch

from . import words

Row = dict[str, Any]

# A birth is traced back through this many finished steps.
NUM_STEPS_KEPT = 8
MAX_HABITS = 100_000
MAX_NOTES = 200


@dataclass(frozen=True)
class Group:
    name: str
    members: tuple[int, ...]


@dataclass(eq=False)
class Operation:
    """One rank's call of a collective, a send or a receive."""

    rank: int
    row: Row
    group: Group
    source: str | None
    # Whether the rank has never made this call with these sizes, or after the one before it.
    is_novel: bool
    after_stall: Row | None
    completion: Row | None = None
    blocked_s: float = 0.0
    # The calls of all ranks that belong together, this one included.
    match: "dict[int, Operation]" = field(default_factory=dict)

    @property
    def op(self) -> str:
        return self.row["op"]

    @property
    def seq(self) -> int:
        return self.row["seq"]

    @property
    def step(self) -> int:
        return self.row["step"]

    @property
    def peer(self) -> int | None:
        return self.row["peer"] if self.row["peer"] is not None or not self.completion else self.completion["peer"]

    @property
    def title(self) -> str:
        if self.op in P2P_OPS:
            peer = "any rank" if self.peer is None else f"rank {self.peer}"
            tag = f" with tag {self.row['tag']}" if self.row["tag"] else ""
            return f"{self.op} {'to' if self.op == 'send' else 'from'} {peer}{tag}"
        number = f" #{self.row['group_seq']}" if self.row["group_seq"] else ""
        return f"{self.op}{number} on group {self.group.name}"

    @property
    def place(self) -> str:
        return words.place(self.title, self.row["module"], words.line(self.source))


@dataclass(frozen=True, eq=False)
class Record:
    """One tensor, with the columns of `records` as attributes."""

    rank: int
    row: Row

    def __getattr__(self, column: str) -> Any:
        try:
            return self.row[column]
        except KeyError:
            raise AttributeError(column) from None

    @property
    def numel(self) -> int:
        return math.prod(self.row["shape"] or ()) * (2 if self.row["dtype"].startswith("complex") else 1)

    @property
    def num_bad(self) -> int:
        return (self.row["num_nan"] or 0) + (self.row["num_inf"] or 0)

    @property
    def is_only_negative_infinity(self) -> bool:
        return self.num_bad == self.row["num_neg_inf"]


class Step:
    """One rank's rows of one step."""

    def __init__(self, rank: "Rank", number: int) -> None:
        self.rank, self.number = rank, number
        self.ended_by: str | None = None
        self.time_ns: int | None = None
        self.operations: dict[int, Operation] = {}
        self.replica_events: list[Row] = []
        self.counts_at_end: Counter[Group] = Counter()
        self._pieces: dict[str, list[pa.Table]] = {"records": [], "calls": []}

    def add(self, table: str, rows: pa.Table) -> None:
        self._pieces[table].append(rows)
        for cached in ("records", "calls", "bad", "_call_seqs"):
            self.__dict__.pop(cached, None)

    def release(self) -> None:
        """Keep only what a later trace could need."""
        if not self.bad:
            had_records = self.has_records
            self._pieces = {"records": [], "calls": []}
            for cached in ("records", "calls", "_call_seqs"):
                self.__dict__.pop(cached, None)
            self.has_records = had_records

    def _joined(self, table: str) -> pa.Table:
        return pa.concat_tables(self._pieces[table]) if self._pieces[table] else TABLES[table].empty_table()

    @cached_property
    def records(self) -> pa.Table:
        return self._joined("records")

    @cached_property
    def calls(self) -> pa.Table:
        return self._joined("calls")

    @cached_property
    def has_records(self) -> bool:
        return self.records["hash"].null_count < self.records.num_rows

    @property
    def num_rows(self) -> int:
        return sum(piece.num_rows for pieces in self._pieces.values() for piece in pieces)

    @cached_property
    def bad(self) -> list[Record]:
        """The records with a NaN or an infinity, in order."""
        counts = pc.add(self.records["num_nan"], self.records["num_inf"])
        return self.where(pc.greater(counts, 0)) if pc.max(counts).as_py() else []

    def where(self, mask: Any) -> list[Record]:
        rows = self.records.drop_columns("sketch").filter(mask).to_pylist()
        return [Record(self.rank.number, row) for row in rows]

    def having(self, column: str, *values: Any) -> list[Record]:
        return self.where(pc.is_in(self.records[column], pa.array(values, self.records[column].type)))

    @property
    def loss_scale(self) -> float | None:
        return next((record.max for record in self.having("role", "loss_scale")), None)

    @cached_property
    def _call_seqs(self) -> Any:
        return self.calls["seq"].to_numpy()

    def call(self, seq: int) -> Row | None:
        index = int(np.searchsorted(self._call_seqs, seq))
        found = index < len(self._call_seqs) and self._call_seqs[index] == seq
        return self.calls.slice(index, 1).to_pylist()[0] if found else None

    @cached_property
    def backward_seq(self) -> int | None:
        """Where the first backward pass began."""
        index = pc.index(self.calls["name"], "backward").as_py()
        seen = [each.seq for each in self.operations.values() if each.row["phase"] == "backward"]
        return self.calls["seq"][index].as_py() if index >= 0 else min(seen, default=0) - 1 if seen else None


class Rank:
    def __init__(self, number: int, manifest: RankManifest) -> None:
        self.number, self.manifest = number, manifest
        self.sources: dict[int | None, str | None] = {}
        self.functions: dict[int | None, str | None] = {}
        self.groups: dict[str, Group] = {}
        self.placements: dict[int, Row] = {}
        self.modules: dict[str, Row] = {}
        self.open: dict[int, Step] = {}
        self.queue: deque[Step] = deque()
        self.past: deque[Step] = deque(maxlen=NUM_STEPS_KEPT)
        self.last_step: int = manifest.config.get("first_step", 0)
        self.unfinished: dict[int, Operation] = {}
        self.failed: Operation | None = None
        self.last_novel_step = -1
        self.stall: Row | None = None
        self.calls_made: set[tuple[str, str | None]] = set()
        # Events that tell of records that were not taken, and what was found damaged on disk.
        self.notes: list[Row] = []
        self.damage: list[str] = []
        self.is_exhausted = False
        self._last_closed = -1
        self._counts: Counter[Group] = Counter()
        self._habits: set[tuple[Any, Any]] = set()
        self._forms: set[int] = set()
        self._last_call: Any = None

    def add(self, batch: Batch) -> tuple[list[Operation], list[Operation]]:
        """Take in rows. Returns the operations that they issue, and those that they complete."""
        rows = {table: batch[table].to_pylist() for table in batch if table not in ("records", "calls", "tensors")}
        for row in rows.get("stacks", ()):
            self.sources[row["stack"]], prefix = row["source"], f"{row['source']} in "
            self.functions[row["stack"]] = next((f[len(prefix) :] for f in row["frames"] if f.startswith(prefix)), None)
        self.groups |= {row["group"]: Group(row["group"], tuple(row["members"])) for row in rows.get("groups", ())}
        self.placements |= {row["placement"]: row for row in rows.get("placements", ())}
        self.modules |= {row["name"]: row for row in rows.get("modules", ())}
        for table in ("records", "calls"):
            if table in batch:
                numbers, starts, counts = np.unique(batch[table]["step"].to_numpy(), True, False, True)
                for number, start, count in zip(numbers.tolist(), starts.tolist(), counts.tolist(), strict=True):
                    step = self._open(number) if number > self._last_closed else self.step(number)
                    if step is not None:
                        step.add(table, batch[table].slice(start, count))
        issued, completed = [], []
        ordered = [
            (row["seq"], table, row)
            for table in ("collectives", "completions", "events")
            for row in rows.get(table, ())
        ]
        for _, table, row in sorted(ordered, key=lambda entry: entry[0]):
            if table == "collectives":
                issued.append(self._issue(row))
            elif table == "events":
                self._note(row)
            elif (operation := self.unfinished.pop(row["call"], None)) is not None:
                operation.completion = row
                self.failed = self.failed or operation if row["error"] else None
                self.stall = None
                completed.append(operation)
        for row in rows.get("steps", ()):
            self._close(row["step"], row["ended_by"], row["time_ns"])
        return issued, completed

    def exhaust(self) -> None:
        """No more rows will come. A step without an end was cut short."""
        self.is_exhausted = True
        if self.open:
            self._close(max(self.open), "cut", None)

    def step(self, number: int) -> Step | None:
        return next((step for step in self.steps() if step.number == number), None)

    def steps(self) -> list[Step]:
        return [*self.past, *self.queue, *self.open.values()]

    def call(self, seq: int | None) -> Row | None:
        found = (step.call(seq) for step in reversed(self.steps()) if seq is not None)
        return next((call for call in found if call), None)

    def operation(self, seq: int) -> Operation | None:
        return next((step.operations[seq] for step in self.steps() if seq in step.operations), None)

    @property
    def has_lost_operations(self) -> bool:
        return bool(self.damage) or any(_loses_operations(note) for note in self.notes)

    def _open(self, number: int) -> Step:
        number = max(number, self._last_closed + 1)
        self.last_step = max(self.last_step, number)
        return self.open.get(number) or self.open.setdefault(number, Step(self, number))

    def _close(self, number: int, ended_by: str, time_ns: int | None) -> None:
        self._open(number).time_ns = time_ns
        for earlier in sorted(each for each in self.open if each <= number):
            step = self.open.pop(earlier)
            step.ended_by = ended_by if earlier == number else "cut"
            self._counts.update(each.group for each in step.operations.values() if each.row["group_seq"])
            step.counts_at_end = self._counts.copy()
            self.queue.append(step)
        self._last_closed = max(self._last_closed, number)
        if ended_by not in ("exit", "cut"):
            self.last_step = max(self.last_step, number + 1)

    def _issue(self, row: Row) -> Operation:
        source = self.sources.get(row["stack"])
        call = (row["op"], row["group"], row["peer"], row["tag"], source)
        form = hash(
            (call, row["dtype"], row["reduce_op"], row["root"], str(row["input_numels"] or row["output_numels"]))
        )
        has_new_form = form not in self._forms
        is_novel = (self._last_call, call) not in self._habits
        if len(self._habits) < MAX_HABITS:
            self._habits.add((self._last_call, call))
        if len(self._forms) < MAX_HABITS:
            self._forms.add(form)
        if is_novel:
            self.last_novel_step = row["step"]
        self._last_call = call
        self.calls_made.add((row["op"], source))
        stall = self.stall if self.stall and not self.stall["blocked_in"] else None
        group = self.groups.get(row["group"]) or Group(row["group"], ())
        operation = Operation(self.number, row, group, source, is_novel or has_new_form, stall)
        self.unfinished[row["seq"]] = self._open(row["step"]).operations[row["seq"]] = operation
        self.stall = None
        return operation

    def _note(self, row: Row) -> None:
        event = json.loads(row["data"]) | {"kind": row["kind"], "step": row["step"], "seq": row["seq"]}
        if row["kind"] in ("stall", "last_position"):
            self.stall = event
            for seq in event["blocked_in"]:
                if seq in self.unfinished:
                    self.unfinished[seq].blocked_s = event["quiet_s"]
        elif row["kind"] == "resume":
            self.stall = None
        elif row["kind"] == "replicas":
            self._open(row["step"]).replica_events.append(event)
        elif len(self.notes) < MAX_NOTES:
            self.notes.append(event)


def _loses_operations(note: Row) -> bool:
    return bool(note.get("lost_collectives")) or note.get("topic", "").endswith(" calls")
