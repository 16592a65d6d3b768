"""What is known of one rank: its operations, its steps that await their turn, and where it stands."""

import json
import sys
from collections import Counter, deque
from collections.abc import Hashable
from typing import Any, TypeVar

from probe.analysis.ingest.rank_updates import RankUpdate, Row
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.analysis.state.rank_step import Step, Unpacked
from probe.checks.self_check import Checks
from probe.storage.manifest import RankManifest

T = TypeVar("T")

# A birth is traced back through this many finished steps.
NUM_STEPS_KEPT = 8
MAX_HABITS = 100_000
MAX_NOTES = 200
MAX_NAME_LISTS = 1000
MAX_UNFINISHED = 100_000


class Shared:
    """What the ranks of a world have in common is held once."""

    def __init__(self) -> None:
        self.unpacked = Unpacked()
        self._values: dict[Hashable, Any] = {}
        self._names: dict[tuple[str, ...], tuple[str, ...]] = {}

    def once(self, key: Hashable, value: T) -> T:
        return self._values.setdefault(key, value)

    def names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Experts that come and go may give every step another list."""
        if len(self._names) > MAX_NAME_LISTS:
            self._names.clear()
        return self._names.setdefault(names, names)

    def group(self, name: str, members: list[int]) -> Group:
        return self.once(("group", name, key := tuple(members)), Group(name, key))

    def row(self, row: Row, *columns: str) -> Row:
        values = (tuple(row[each]) if isinstance(row[each], list) else row[each] for each in columns)
        return self.once((columns, key := tuple(values)), dict(zip(columns, key, strict=True)))


class Rank:
    def __init__(self, number: int, manifest: RankManifest, shared: Shared) -> None:
        self.number, self.manifest = number, manifest
        self.unpacked, self._shared = shared.unpacked, shared
        self.sources: dict[int | None, str | None] = {}
        self.functions: dict[int | None, str | None] = {}
        self.groups: dict[str, Group] = {}
        self.placements: dict[int, Row] = {}
        self.modules: dict[str, Row] = {}
        self.open: dict[int, Step] = {}
        self.queue: deque[Step] = deque()
        self.past: deque[Step] = deque(maxlen=NUM_STEPS_KEPT)
        self.last_step: int = manifest.config.get("first_step", 0)
        self.unfinished: dict[int, CollectiveCall] = {}
        self.failed: CollectiveCall | None = None
        self.last_novel_step = -1
        self.stall: Row | None = None
        self.calls_made: set[tuple[str, str | None]] = set()
        # Events that tell of records that were not taken, and what was found damaged on disk.
        self.notes: list[Row] = []
        self.damage: list[str] = []
        self.first_dump: Row | None = None
        self.num_dumps = 0
        self.checks = Checks()
        self.is_exhausted = False
        self._last_closed = -1
        self._counts: Counter[Group] = Counter()
        self._habits: set[tuple[Any, Any]] = set()
        self._forms: set[int] = set()
        self._last_call: Any = None

    def add(self, parcel: RankUpdate) -> tuple[list[CollectiveCall], list[CollectiveCall]]:
        """Take in rows. Returns the operations that they issue, and those that they complete."""
        rows, shared = parcel.rows, self._shared
        for row in rows.get("stacks", ()):
            self.sources[row["stack"]] = shared.once(row["source"], row["source"])
            self.functions[row["stack"]] = shared.once(row["function"], row["function"])
        for row in rows.get("groups", ()):
            self.groups[row["group"]] = shared.group(row["group"], row["members"])
        for row in rows.get("placements", ()):
            self.placements[row["placement"]] = shared.row(row, "mesh_shape", "mesh_axes", "mesh_ranks", "placements")
        for row in rows.get("modules", ()):
            module = shared.row(row, "name", "parent", "type", "source", "parameters")
            self.modules[module["name"]] = module
        for bulk in parcel.bulks:
            parameters = bulk.digest.parameters
            bulk.digest = bulk.digest._replace(parameters=parameters._replace(names=shared.names(parameters.names)))
            if sizes := bulk.digest.sizes:
                bulk.digest = bulk.digest._replace(sizes=sizes._replace(keys=shared.names(sizes.keys)))
            if step := self._open(bulk.step) if bulk.step > self._last_closed else self.step(bulk.step):
                step.add(bulk)
        for row in rows.get("attention", ()):
            self._open(row["step"]).attention.setdefault(row["name"], {})[row["metric"]] = row["value"]
        issued, completed = [], []
        ordered = [
            (row["seq"], table, row)
            for table in ("collectives", "completions", "events")
            for row in rows.get(table, ())
        ]
        for _, table, row in sorted(ordered, key=lambda entry: entry[0]):
            if table == "collectives":
                issued.append(self._issue(_with_shared_text(row)))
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

    def pass_step(self) -> None:
        """The first step in the queue gets its turn."""
        for operation in self.past[0].operations.values() if len(self.past) == NUM_STEPS_KEPT else ():
            operation.unlink()
        self.past.append(self.queue.popleft())

    def step(self, number: int) -> Step | None:
        return next((step for step in self.steps() if step.number == number), None)

    def steps(self) -> list[Step]:
        return [*self.past, *self.queue, *self.open.values()]

    def call(self, seq: int | None) -> Row | None:
        found = (step.call(seq) for step in reversed(self.steps()) if seq is not None)
        return next((call for call in found if call), None)

    def operation(self, seq: int) -> CollectiveCall | None:
        return next((step.operations[seq] for step in self.steps() if seq in step.operations), None)

    @property
    def is_monitored(self) -> bool:
        return bool(self.manifest.config.get("monitors"))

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

    def _issue(self, row: Row) -> CollectiveCall:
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
        group = self.groups.get(row["group"]) or self._shared.group(row["group"], [])
        operation = CollectiveCall(self.number, row, group, source, is_novel or has_new_form, stall)
        self.unfinished[row["seq"]] = self._open(row["step"]).operations[row["seq"]] = operation
        if len(self.unfinished) > MAX_UNFINISHED:
            del self.unfinished[next(iter(self.unfinished))]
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
            shared_event = self._shared.row(
                {"by": "DistributedDataParallel"} | event, "members", "equal", "local", "by"
            )
            self._open(row["step"]).replica_events.append(shared_event)
        elif row["kind"] == "saturated":
            self._open(row["step"]).saturations.append(row["seq"])
        elif row["kind"] == "trainable":
            self._open(row["step"]).trainable = self._shared.once(names := frozenset(event["names"]), names)
        elif row["kind"] in ("suspect", "checked", "altered"):
            self.checks.note(event)
        elif row["kind"] == "kernel_dump":
            self.first_dump, self.num_dumps = self.first_dump or event, self.num_dumps + 1
        elif len(self.notes) < MAX_NOTES:
            self.notes.append(event)


def _loses_operations(note: Row) -> bool:
    return bool(note.get("lost_collectives")) or note.get("topic", "").endswith(" calls")


def _with_shared_text(row: Row) -> Row:
    return {sys.intern(key): sys.intern(value) if type(value) is str else value for key, value in row.items()}
