"""One rank as the engine follows it: its collective calls, its steps, and where it stands."""

import itertools
import sys
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from probe.analysis.ingest.rank_updates import RankUpdate, Row, StepRows
from probe.analysis.state.call_history import CallHistory
from probe.analysis.state.chunks import TableCache
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.analysis.state.interning import Interner
from probe.analysis.state.memory_history import MemoryHistory
from probe.analysis.state.rank_metadata import Notice, RankMetadata
from probe.analysis.state.rank_step import CUT, RankStep
from probe.analysis.state.spill import Spill
from probe.storage import events
from probe.storage.manifest import RankManifest
from probe.storage.signals import THINNED_SIGNALS

# A non-finite value is traced back through this many judged steps.
NUM_STEPS_KEPT = 8
MAX_NOTICES = 200
MAX_EXCEPTIONS = 8
MAX_UNFINISHED = 100_000
# Level `auto` takes these only in some steps, so a step without them has skipped nothing.
_OCCASIONAL_AT_AUTO = frozenset(("modules", "optimizer_state", "buffers", "collective_values"))
_NOTICES = (events.Gap, events.NotRecorded, events.UnmatchedPatterns, events.Remark)


class NewCalls(NamedTuple):
    """The collective calls that one update issues, and those that it completes."""

    issued: list[CollectiveCall]
    completed: list[CollectiveCall]


@dataclass
class RaisedInPass:
    """An exception that has left a pass, and the rank's first collective call after it."""

    step: int
    event: events.Raised
    next_call: CollectiveCall | None = None


class Rank(RankMetadata):
    """A step is first open, then queued until the other ranks have sent theirs, and then judged."""

    def __init__(
        self, number: int, manifest: RankManifest, interner: Interner, cache: TableCache, spill: Spill
    ) -> None:
        super().__init__(number, manifest)
        self.queued: deque[RankStep] = deque()
        self.judged: deque[RankStep] = deque(maxlen=NUM_STEPS_KEPT)
        # The step that it is in, or ended in.
        self.last_step = self.first_step
        # By `seq`, the calls that have not completed.
        self.unfinished: dict[int, CollectiveCall] = {}
        # The first of the failed calls with which its completions end.
        self.failed: CollectiveCall | None = None
        self.history = CallHistory()
        # Where it stands, for as long as it makes no progress.
        self.stall: events.Stall | None = None
        self.stall_step = self.first_step
        # Of the waits that have ended, as far as a stall has told of them.
        self.longest_wait_s = 0.0
        self.raised: deque[RaisedInPass] = deque(maxlen=MAX_EXCEPTIONS)
        # By place: "host" or "device".
        self.memory: dict[str, MemoryHistory] = {}
        self.device_health: events.DeviceHealth | None = None
        self.has_updated = False
        self.is_exhausted = False
        self.first_thinned_step: int | None = None
        self._interner = interner
        self._cache = cache
        self._spill = spill
        self._open: dict[int, RankStep] = {}
        self._last_closed = -1
        self._has_skipped = False
        self._threads_by_stack: dict[int, events.BackgroundThread] = {}
        self._counts: Counter[Group] = Counter()
        self._usual_signals: frozenset[str] = frozenset()

    def add(self, update: RankUpdate) -> NewCalls:
        rows = update.rows
        self._add_lookups(rows)
        if self._has_skipped and update.counts_before is not None:
            self._has_skipped = False
            self._counts = Counter({self._group(name): count for name, count in update.counts_before.items()})
        for step_rows in update.steps:
            self._add_step_rows(step_rows)
        for row in rows.get("monitors", ()):
            self._open_step(row["step"]).monitors[row["name"], row["metric"]] = row["value"]
        for row in rows.get("scalars", ()):
            self._open_step(row["step"]).scalars.append(row)
        new_calls = self._add_in_order(rows)
        for row in rows.get("coverage", ()):
            if step := self._step_for(row["step"]):
                step.recorded_signals = self._interner.signals(row["signals"])
        for row in rows.get("steps", ()):
            self._close_step(row["step"], row["ended_by"], row["time_ns"])
        return new_calls

    def skip(self, number: int) -> None:
        """A reduced step has been judged without its rows."""
        self._last_closed = number
        self.last_step = number + 1
        self._has_skipped = True
        while self.judged:
            for call in self.judged.pop().collectives.values():
                call.unlink()

    @property
    def num_collectives_in_step(self) -> int:
        """So far, in the step that it is in."""
        return sum(step.num_collectives for step in self._open.values())

    def trim_long_steps(self) -> None:
        """To be called once the new collective calls have been matched."""
        for step in self._open.values():
            step.trim_collectives()

    def exhaust(self) -> None:
        """No more rows will come. A step without an end was cut short."""
        self.is_exhausted = True
        if self._open:
            self._close_step(max(self._open), CUT, None)

    def start_judging(self) -> None:
        """The first step in the queue gets its turn."""
        if len(self.judged) == NUM_STEPS_KEPT:
            for call in self.judged[0].collectives.values():
                call.unlink()
        step = self.queued.popleft()
        self.judged.append(step)
        for _, event in step.events:
            self._latest_events[type(event)] = event
        signals = step.signals
        if signals == THINNED_SIGNALS and self.first_thinned_step is None and self.config.get("max_disk_mb"):
            self.first_thinned_step = step.number
        if self.config.get("level") == "auto":
            signals = signals - _OCCASIONAL_AT_AUTO
        if signals != self._usual_signals:
            step.skipped_signals = self._usual_signals - signals
            self._usual_signals |= signals

    def finish_judging(self) -> None:
        if len(self.judged) > 1:
            self.judged[-2].release()

    def steps(self) -> list[RankStep]:
        """All that are still held, in order."""
        return [*self.judged, *self.queued, *self._open.values()]

    def step(self, number: int) -> RankStep | None:
        for step in self.steps():
            if step.number == number:
                return step
        return None

    def call(self, seq: int | None) -> Row | None:
        """A row of the table `calls`."""
        if seq is None:
            return None
        # As a rule it is in the step that is being judged, and thousands may be queued.
        for step in itertools.chain(reversed(self.judged), self.queued, self._open.values()):
            if call := step.call(seq):
                return call
        return None

    def collective(self, seq: int) -> CollectiveCall | None:
        for step in self.steps():
            if seq in step.collectives:
                return step.collectives[seq]
        return None

    def _add_lookups(self, rows: dict[str, list[Row]]) -> None:
        interner = self._interner
        for row in rows.get("stacks", ()):
            self.sources[row["stack"]] = interner.text(row["source"])
            self.functions[row["stack"]] = interner.text(row["function"])
        for row in rows.get("events", ()):
            if row["kind"] == events.BackgroundThread.kind:
                thread = events.parse(row["kind"], row["data"])
                assert isinstance(thread, events.BackgroundThread)
                self._threads_by_stack[thread.stack] = thread
        for row in rows.get("groups", ()):
            self.groups[row["group"]] = interner.group(row["group"], row["members"])
        for row in rows.get("placements", ()):
            self.placements[row["placement"]] = interner.row(row, "mesh_shape", "mesh_axes", "mesh_ranks", "placements")
        if "modules" in rows:
            self.modules |= interner.modules(rows["modules"])

    def _add_step_rows(self, rows: StepRows) -> None:
        parameters = rows.summary.parameters
        parameters = parameters._replace(names=self._interner.names(parameters.names))
        peaks = rows.summary.peaks
        if peaks:
            peaks = peaks._replace(keys=self._interner.names(peaks.keys))
        buffers = rows.summary.buffers._replace(names=self._interner.names(rows.summary.buffers.names))
        rows.summary = rows.summary._replace(parameters=parameters, peaks=peaks, buffers=buffers)
        if step := self._step_for(rows.step):
            step.add(rows)

    def _add_in_order(self, rows: dict[str, list[Row]]) -> NewCalls:
        """Whether the rank is stalled depends on which of these rows came last."""
        entries = []
        for table in ("collectives", "completions", "events"):
            entries += [(table, row) for row in rows.get(table, ())]
        entries.sort(key=lambda entry: entry[1]["seq"])
        new_calls = NewCalls([], [])
        for table, row in entries:
            if table == "collectives":
                new_calls.issued.append(self._issue(_with_shared_text(row)))
            elif table == "events":
                self._add_event(row)
            elif row["call"] in self.unfinished:
                new_calls.completed.append(self._complete(row))
        return new_calls

    def _step_for(self, number: int) -> RankStep | None:
        """A device's rows may come after their step has ended."""
        return self._open_step(number) if number > self._last_closed else self.step(number)

    def _open_step(self, number: int) -> RankStep:
        number = max(number, self._last_closed + 1)
        self.last_step = max(self.last_step, number)
        if number not in self._open:
            self._open[number] = RankStep(self, number, self._cache, self._spill)
        return self._open[number]

    def _close_step(self, number: int, ended_by: str, time_ns: int | None) -> None:
        self._open_step(number).time_ns = time_ns
        for earlier in sorted(self._open):
            if earlier > number:
                break
            step = self._open.pop(earlier)
            step.ended_by = ended_by if earlier == number else CUT
            self._counts.update(step.counts)
            step.counts_at_end = self._counts.copy()
            self.queued.append(step)
        self._last_closed = max(self._last_closed, number)
        self.has_updated |= ended_by == "update"
        if ended_by not in ("exit", CUT):
            self.last_step = max(self.last_step, number + 1)

    def _issue(self, row: Row) -> CollectiveCall:
        thread = self._threads_by_stack.get(row["stack"])
        source = thread.source if thread else self.sources.get(row["stack"])
        after_stall = None
        if self.stall and not self.stall.blocked_in:
            after_stall = self.stall
        is_novel, last_changed_step = self._place_in_history(row, source)
        group = self._group(row["group"])
        call = CollectiveCall(self.number, row, group, source, is_novel, after_stall, last_changed_step)
        if thread is not None:
            call.thread = thread.name
        elif self.raised and self.raised[-1].next_call is None:
            self.raised[-1].next_call = call
        self._open_step(row["step"]).add_collective(call)
        self.unfinished[call.seq] = call
        if len(self.unfinished) > MAX_UNFINISHED:
            del self.unfinished[next(iter(self.unfinished))]
        self.stall = None
        return call

    def _place_in_history(self, row: Row, source: str | None) -> tuple[bool, int]:
        """Where steps may be reduced, only the rank's own splitter sees all its calls, and the row has its answer."""
        if "history" in row:
            self.history.add_site(self.number, row, source)
            return row.pop("history")
        return self.history.add(self.number, row, source), self.history.last_changed_step

    def _group(self, name: str) -> Group:
        return self.groups.get(name) or self._interner.group(name, [])

    def _complete(self, row: Row) -> CollectiveCall:
        call = self.unfinished.pop(row["call"])
        call.completion = row
        if not row["error"]:
            self.failed = None
            self.longest_wait_s = max(self.longest_wait_s, call.blocked_s)
        elif self.failed is None:
            self.failed = call
        self.stall = None
        return call

    def _add_event(self, row: Row) -> None:
        event = self._interner.event(row["kind"], row["data"])
        if isinstance(event, events.Stall):
            self.stall = event
            self.stall_step = row["step"]
            for seq in (*event.blocked_in, *(event.device.waits_in if event.device else ())):
                if seq in self.unfinished:
                    self.unfinished[seq].blocked_s = event.quiet_s
        elif isinstance(event, events.Resume):
            self.stall = None
        elif isinstance(event, _NOTICES):
            if len(self.notices) < MAX_NOTICES:
                self.notices.append(Notice(row["step"], event))
        elif isinstance(event, events.Raised):
            self.raised.append(RaisedInPass(row["step"], event))
        elif isinstance(event, events.Memory):
            self.memory.setdefault(event.place, MemoryHistory(self.first_step)).add(row["step"], event)
        elif isinstance(event, events.DeviceHealth):
            self.device_health = event
        elif event is not None and not isinstance(event, events.BackgroundThread):
            self._open_step(row["step"]).events.append((row["seq"], event))


def _with_shared_text(row: Row) -> Row:
    return {sys.intern(key): sys.intern(value) if type(value) is str else value for key, value in row.items()}
