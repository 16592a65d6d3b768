"""Decides, on one rank, whose rows it takes to judge each of its steps."""

import functools
import pickle
from collections import Counter
from collections.abc import Hashable

from probe.analysis.aggregation.checksum import Checksum, Membership
from probe.analysis.aggregation.pieces import Header, Need
from probe.analysis.ingest import step_summary
from probe.analysis.ingest.digests import hash_of
from probe.analysis.ingest.rank_updates import RankUpdate, Row
from probe.analysis.ingest.step_summary import StepSummary
from probe.analysis.state.call_history import CallHistory
from probe.storage import events

# A wait that is over, and was no longer, is no news.
MAX_QUIET_S = 4.0
MAX_REMEMBERED = 10_000
MAX_OPEN_CALLS = 100_000
_PLAIN_ENDINGS = ("update", "skip", "discard", "inference", "user")
# The checks of these look at no other rank.
_OWN_EVENTS = (events.Observation, events.Accumulation, events.DataSource, events.Spike, events.SelfCheckSummary)
_MASK_ROLES = ("input", "output", "buffer")


class ScreenedStep:
    """What is known of one step of one rank so far."""

    def __init__(self, rank: int, number: int, counts_before: dict[str, int]) -> None:
        self.number = number
        self.counts_before: dict[str, int] | None = counts_before
        self.need = Need.REPRESENTATIVES
        # Whether it may hold a fault, so that it must not wait for its calls to complete.
        self.is_urgent = False
        self.num_pieces = 0
        # By `seq`, the calls that have not completed.
        self.open_calls: dict[int, Row] = {}
        self.longest_wait_ns = 0
        self.summary = step_summary.empty_summary()
        self.checksum = Checksum(rank)
        self.signals: tuple[str, ...] = ()
        # Its row of the table `steps`.
        self.ending: Row | None = None

    def needs(self, need: Need, *, is_urgent: bool = False) -> None:
        self.need = max(self.need, need)
        self.is_urgent |= is_urgent

    def closing(self, header: Header) -> Header:
        """With all that is compared between ranks."""
        assert self.ending is not None
        summary = self.summary
        names, hashes, seqs = summary.parameters
        kind = (self.ending["ended_by"], self.signals, summary.has_records, summary.recomputes.num_read > 0)
        texts = (_hash_of_names(names), _hash_of_names(summary.buffers.names), kind)
        batches = summary.passes.batches
        return header._replace(
            end_ns=self.ending["time_ns"],
            longest_wait_ns=self.longest_wait_ns,
            digest=hash_of(ascii(texts).encode(), hashes.tobytes(), (seqs >= 0).tobytes()),
            checksum=self.checksum.value,
            first_batch=batches[0].inputs if batches else 0,
            buffers=hash_of(ascii(texts[1]).encode(), summary.buffers.hashes.tobytes()),
        )

    def pickled_buffers(self) -> bytes | None:
        buffers = self.summary.buffers
        return pickle.dumps((buffers.names, buffers.hashes.tobytes())) if buffers.names else None


class Screener:
    """Whatever the rank does for the first time needs all ranks' rows, as does anything that may be a fault."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._history = CallHistory()
        self._sources: dict[int | None, str | None] = {}
        self._thread_sources: dict[int | None, str | None] = {}
        self._groups: dict[str, Membership | None] = {}
        self._counts: Counter[str] = Counter()
        self._seen: set[Hashable] = set()
        self._is_stalled = False
        # What ends an exception's or a stall's effects may lie in the next step.
        self._needs_next_step = False

    def begin(self, number: int) -> ScreenedStep:
        step = ScreenedStep(self._rank, number, dict(self._counts))
        if self._needs_next_step or self._is_stalled:
            step.needs(Need.ALL_RANKS)
        self._needs_next_step = False
        return step

    def add_stacks(self, rows: list[Row]) -> None:
        self._sources |= {row["stack"]: row["source"] for row in rows}

    def add(self, step: ScreenedStep, update: RankUpdate) -> None:
        """The step's next rows. Its `collectives` get their place in the rank's history."""
        rows = update.rows
        if "groups" in rows or "placements" in rows or "modules" in rows or rows.get("monitors"):
            step.needs(Need.ALL_RANKS)
        for row in rows.get("groups", ()):
            self._add_group(row)
        for step_rows in update.steps:
            has_rows = step.summary.num_rows > 0
            step.summary = step_summary.merge(step.summary, step_rows.summary) if has_rows else step_rows.summary
        self._add_events(step, rows)
        for row in rows.get("collectives", ()):
            self._add_call(step, row)
        for row in rows.get("completions", ()):
            self._add_completion(step, row)
        for row in rows.get("coverage", ()):
            step.signals = tuple(row["signals"])
        for row in rows.get("steps", ()):
            step.ending = row
            self._close(step, row)

    def _add_group(self, row: Row) -> None:
        group = Membership.of(self._rank, row["group"], row["members"])
        if self._groups.get(row["group"]) != group:
            self._counts.pop(row["group"], None)
        self._groups[row["group"]] = group

    def _add_events(self, step: ScreenedStep, rows: dict[str, list[Row]]) -> None:
        progress = [row["seq"] for table in ("collectives", "completions") for row in rows.get(table, ())]
        if progress:
            self._is_stalled = False
        for row in sorted(rows.get("events", ()), key=lambda row: row["seq"]):
            event = events.parse(row["kind"], row["data"])
            if isinstance(event, events.BackgroundThread):
                self._thread_sources[event.stack] = event.source
            if isinstance(event, events.Stall):
                self._is_stalled = row["seq"] > max(progress, default=-1)
            if isinstance(event, events.Resume):
                self._is_stalled = False
            elif isinstance(event, _OWN_EVENTS):
                step.needs(Need.THIS_RANK)
            elif type(event) is not events.Stall or event.quiet_s > MAX_QUIET_S:
                step.needs(Need.ALL_RANKS, is_urgent=True)
            self._needs_next_step |= isinstance(event, events.Raised)

    def _add_call(self, step: ScreenedStep, row: Row) -> None:
        source = self._thread_sources.get(row["stack"]) or self._sources.get(row["stack"])
        row["history"] = (self._history.add(self._rank, row, source), self._history.last_changed_step)
        step.checksum.add(row, self._groups.get(row["group"]), source)
        if row["group_seq"]:
            self._counts[row["group"]] += 1
        if len(step.open_calls) < MAX_OPEN_CALLS:
            step.open_calls[row["seq"]] = row
        if self._is_new((row["op"], row["group"], row["peer"], source)) or not step.checksum.is_known:
            step.needs(Need.ALL_RANKS)

    def _add_completion(self, step: ScreenedStep, row: Row) -> None:
        call = step.open_calls.pop(row["call"], None)
        if row["error"] or call is None:
            step.needs(Need.ALL_RANKS, is_urgent=bool(row["error"]))
        elif call["group_seq"]:
            step.longest_wait_ns = max(step.longest_wait_ns, row["time_ns"] - call["time_ns"])

    def _close(self, step: ScreenedStep, ending: Row) -> None:
        summary = step.summary
        if ending["ended_by"] not in _PLAIN_ENDINGS or ending["time_ns"] is None or self._is_stalled:
            step.needs(Need.ALL_RANKS, is_urgent=True)
        if self._is_new(step.signals) or summary.peaks:
            step.needs(Need.ALL_RANKS)
        if summary.has_large_float16 or summary.recomputes.num_unmatched:
            step.needs(Need.THIS_RANK)
        if summary.num_nonfinite:
            masks = _masks(summary)
            self._needs_next_step |= masks is None
            if masks is None or self._is_new(masks):
                step.needs(Need.ALL_RANKS, is_urgent=True)

    def _is_new(self, key: Hashable) -> bool:
        if key in self._seen:
            return False
        if len(self._seen) < MAX_REMEMBERED:
            self._seen.add(key)
        return True


def _masks(summary: StepSummary) -> Hashable | None:
    """The places of a step's non-finite values, if they are few and all look like masks."""
    columns = summary.nonfinite
    if columns is None or columns["num_bad"] != columns["num_neg_inf"]:
        return None
    if not set(columns["role"]).issubset(_MASK_ROLES):
        return None
    places = zip(columns["name"], columns["role"], columns["slot"], columns["num_bad"], strict=True)
    # In a buffer, more of them than before is damage.
    return frozenset((name, role, slot, role == "buffer" and count) for name, role, slot, count in places)


@functools.lru_cache(64)
def _hash_of_names(names: tuple[str, ...]) -> int:
    return hash_of(ascii(names).encode())
