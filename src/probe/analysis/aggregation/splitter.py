"""Splits one rank's updates into pieces of one step each. It runs where the rank's rows are packed."""

import pickle
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from probe.analysis.aggregation import bodies
from probe.analysis.aggregation.pieces import ENDED, Header, Need, Piece
from probe.analysis.aggregation.screening import ScreenedStep, Screener
from probe.analysis.ingest.rank_updates import RankUpdate, Row
from probe.analysis.state.timings import Timing
from probe.storage import events
from probe.storage.manifest import RankManifest

# A call may complete in a later step, as on a device. Its own step waits for that, up to this many.
MAX_STEPS_HELD = 4
# A step in more pieces is a long one, and is judged as it comes.
MAX_PIECES = 6
# These only update what is known of the rank, and belong to no step.
_NOTED_EVENTS = (events.Memory.kind, events.DeviceHealth.kind)


class Notes(NamedTuple):
    """What the diagnosis takes in at once."""

    # With the rank's first piece.
    manifest: RankManifest | None
    rows: dict[str, list[Row]]


class Splitter:
    """Each method returns the pieces that are ready, in order."""

    def __init__(self, rank: int, first_step: int = 0) -> None:
        self._rank = rank
        self._screener = Screener(rank)
        self._step = self._screener.begin(first_step)
        self._held: deque[tuple[ScreenedStep, RankUpdate]] = deque()
        self._num_pieces = 0
        # Whether its last step had many non-finite values. The checks look into the first such step of every rank.
        self.is_spoilt = False
        # These go with the next piece.
        self._manifest: RankManifest | None = None
        self._noted: dict[str, list[Row]] = defaultdict(list)
        self._timings: list[tuple[float, ...]] = []
        self._num_records = 0

    @property
    def next_step(self) -> int:
        return self._held[0][0].number if self._held else self._step.number

    def start(self, manifest: RankManifest) -> list[Piece]:
        self._manifest = manifest
        return [self._piece(self._step, _no_rows())]

    def add(self, update: RankUpdate) -> Iterator[Piece]:
        self._num_records += update.num_records
        for number, own in self._by_step(self._without_notes(update)):
            yield from self._add_step(number, own)

    def add_damage(self, problems: list[str]) -> list[Piece]:
        pieces = self.release()
        self._step.needs(Need.ALL_RANKS)
        return [*pieces, self._piece(self._step, _no_rows(), damage=problems)]

    def release(self) -> list[Piece]:
        """The steps that wait for a completion go without it."""
        pieces = [self._piece(step, update) for step, update in self._held]
        self._held.clear()
        return pieces

    def end(self, manifest: RankManifest) -> list[Piece]:
        pieces = self.release()
        self._step.needs(Need.ALL_RANKS)
        return [*pieces, self._piece(self._step, _no_rows(), ending=manifest)]

    def _without_notes(self, update: RankUpdate) -> RankUpdate:
        rows = dict(update.rows)
        self._timings += [(row["step"], *Timing.of_row(row)) for row in rows.pop("timings", ())]
        if stacks := rows.pop("stacks", None):
            self._screener.add_stacks(stacks)
            self._noted["stacks"] += stacks
        for row in rows.pop("events", ()):
            target = self._noted if row["kind"] in _NOTED_EVENTS else rows
            target.setdefault("events", []).append(row)
        return RankUpdate(rows, update.steps, 0)

    def _by_step(self, update: RankUpdate) -> list[tuple[int, RankUpdate]]:
        parts: dict[int, RankUpdate] = defaultdict(_no_rows)
        for table, rows in update.rows.items():
            for row in rows:
                parts[row["step"]].rows.setdefault(table, []).append(row)
        for step_rows in update.steps:
            parts[step_rows.step].steps.append(step_rows)
        return sorted(parts.items())

    def _add_step(self, number: int, update: RankUpdate) -> list[Piece]:
        if not 0 <= number < ENDED - 2:
            raise ValueError(f"no step has the number {number}")
        if number > self._step.number:
            self._step = self._screener.begin(number)
            self._step.needs(Need.ALL_RANKS, is_urgent=True)
        step = self._step
        if number < step.number or step.num_pieces >= MAX_PIECES:
            step.needs(Need.ALL_RANKS, is_urgent=True)
        if "events" not in update.rows:
            self._complete_held(update)
        self._screener.add(step, update)
        if step.ending is None:
            return [*self.release(), self._piece(step, update)]
        self._held.append((step, update))
        self._step = self._screener.begin(step.number + 1)
        if step.is_urgent:
            return self.release()
        pieces = []
        while self._held and (not self._held[0][0].open_calls or len(self._held) > MAX_STEPS_HELD):
            pieces.append(self._piece(*self._held.popleft()))
        return pieces

    def _complete_held(self, update: RankUpdate) -> None:
        """Move each completion to the step of its call."""
        if not self._held:
            return
        for row in update.rows.pop("completions", ()):
            target = update
            for step, held in self._held:
                if row["call"] in step.open_calls and not row["error"]:
                    del step.open_calls[row["call"]]
                    target = held
            target.rows.setdefault("completions", []).append(row)

    def _piece(
        self,
        step: ScreenedStep,
        update: RankUpdate,
        damage: list[str] | None = None,
        ending: RankManifest | None = None,
    ) -> Piece:
        is_closing = step.ending is not None
        if is_closing and step.open_calls:
            step.needs(Need.ALL_RANKS)
        next_step = step.number + is_closing if ending is None else ENDED
        header = Header(self._rank, self._num_pieces, step.number, next_step, step.need, self._num_records)
        update.counts_before = step.counts_before
        has_notes = self._manifest is not None or bool(self._noted)
        piece = Piece(
            header=step.closing(header) if is_closing and step.need < Need.ALL_RANKS else header,
            body=bodies.dump(bodies.Rows(update, damage or [], ending)),
            notes=pickle.dumps(Notes(self._manifest, dict(self._noted))) if has_notes else None,
            timings=self._timings,
            buffers=step.pickled_buffers() if is_closing else None,
        )
        if is_closing:
            self.is_spoilt = step.summary.has_many_nonfinite
        step.counts_before = None
        step.num_pieces += 1
        self._num_pieces += 1
        self._manifest = None
        self._noted = defaultdict(list)
        self._timings = []
        self._num_records = 0
        return piece


def _no_rows() -> RankUpdate:
    return RankUpdate({}, [], 0)
