"""Takes the hosts' reports, and has each step judged: as a reduced one if it is healthy, or else from all its rows."""

import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from probe.analysis.aggregation import reduction
from probe.analysis.aggregation.bodies import Rows
from probe.analysis.aggregation.pieces import ENDED, HEADERS, Header, HostReport, Need, PieceKey, StepReport
from probe.analysis.aggregation.splitter import Notes
from probe.analysis.diagnosis import Diagnosis
from probe.analysis.ingest.rank_updates import RankUpdate

# When no rank has brought the lowest step any further for so long, the job may hang, and all that waits is judged.
PATIENCE_S = 5.0
PATIENCE_AFTER_AN_END_S = 1.0


class Hosts(Protocol):
    """Where the pieces are held."""

    def fetch(self, keys: list[PieceKey]) -> Iterator[tuple[int, Rows]]:
        """Each piece's rank and rows. A rank's come in order."""


class _PendingStep:
    def __init__(self) -> None:
        self.headers: list[bytes] = []
        self.buffers: dict[int, bytes] = {}
        self.needs_all_ranks = False


class Scheduler:
    """A healthy step costs it a few operations on arrays, and the checks of the representatives."""

    def __init__(self, diagnosis: Diagnosis, ranks: Iterable[int]) -> None:
        self.diagnosis = diagnosis
        self.num_reduced = 0
        # It counts the times that rows of all ranks were fed.
        self.num_feeds = 0
        self._ranks = np.array(sorted(ranks), np.int64)
        # By rank, of its next piece.
        self._next_numbers = dict.fromkeys(self._ranks.tolist(), 0)
        self._next_steps = dict(self._next_numbers)
        self._num_ranks_by_step = Counter(self._next_steps.values())
        self._leads: NDArray[np.intp] | None = None
        self._pending: dict[int, _PendingStep] = defaultdict(_PendingStep)
        # Up to this step, pieces are fed as they come.
        self._full_until = -1
        self._first_end = ENDED
        self._progress_at_s = time.monotonic()

    @property
    def lowest_step(self) -> int:
        """The first that some rank has not closed."""
        return min(self._num_ranks_by_step)

    @property
    def first_pending_step(self) -> int:
        """No body of an earlier one that has been reported will be fetched."""
        return min(self._pending, default=ENDED)

    @property
    def is_overdue(self) -> bool:
        patience_s = PATIENCE_S if self._first_end == ENDED else PATIENCE_AFTER_AN_END_S
        return bool(self._pending) and time.monotonic() - self._progress_at_s > patience_s

    def add(self, report: HostReport) -> None:
        """A piece that has been reported before is left out."""
        if not self._pending or min(report.steps, default=ENDED) <= self.lowest_step:
            self._progress_at_s = time.monotonic()
        for (rank, number), notes in report.notes:
            if number >= self._next_numbers[rank]:
                self._add_notes(rank, pickle.loads(notes))
        for step, content in report.timings.items():
            self.diagnosis.world.timings.add_array(step, content)
        for step, of_step in report.steps.items():
            self._add_headers(step, of_step)

    def advance(self, hosts: Hosts, before_step: int = ENDED) -> None:
        """Judge what can be judged. From `before_step` on, a healthy step waits."""
        lowest = self.lowest_step
        for step in sorted(self._pending):
            if step <= self._full_until or (step <= lowest and self._pending[step].needs_all_ranks):
                self._feed(step, hosts)
            elif step >= min(lowest, before_step):
                return
            elif not self._reduce(step, hosts):
                self._feed(step, hosts)

    def flush(self, hosts: Hosts) -> None:
        """Feed all that waits, however far the other ranks have got."""
        self.advance(hosts)
        for step in sorted(self._pending):
            self._feed(step, hosts)

    def _add_notes(self, rank: int, notes: Notes) -> None:
        if notes.manifest is not None:
            self.diagnosis.describe(rank, notes.manifest)
        self.diagnosis.add(rank, RankUpdate(notes.rows, [], 0))

    def _add_headers(self, step: int, report: StepReport) -> None:
        headers = np.frombuffer(report.headers, HEADERS).tolist()
        new = [header for header in map(Header._make, headers) if header.number >= self._next_numbers[header.rank]]
        if not new:
            return
        pending = self._pending[step]
        pending.headers.append(report.headers if len(new) == len(headers) else np.array(new, HEADERS).tobytes())
        pending.buffers |= report.buffers
        for header in new:
            self._next_numbers[header.rank] = header.number + 1
            self._move(header.rank, header.next_step)
            self.diagnosis.world.num_records += header.num_records
            pending.needs_all_ranks |= header.need == Need.ALL_RANKS
            if header.next_step == ENDED:
                self._first_end = min(self._first_end, step)

    def _move(self, rank: int, next_step: int) -> None:
        counts = self._num_ranks_by_step
        earlier, self._next_steps[rank] = self._next_steps[rank], next_step
        counts[next_step] += 1
        counts[earlier] -= 1
        if not counts[earlier]:
            del counts[earlier]

    def _reduce(self, step: int, hosts: Hosts) -> bool:
        """Returns whether it could. A rank's last step tells where it died, so that one is not reduced."""
        pending = self._pending[step]
        headers = np.frombuffer(b"".join(pending.headers), HEADERS)
        closing = headers[headers["next_step"] > step]
        if len(closing) != len(self._ranks) or step + 1 >= self._first_end or not self.diagnosis.world.cohorts.leads:
            return False
        closing = closing[closing["rank"].argsort()]
        leads = self._lead_positions()
        reduced = reduction.reduce(closing, leads, pending.buffers)
        if reduced is None or not self.diagnosis.can_judge_reduced(reduced):
            return False
        is_wanted = (leads == np.arange(len(leads))) | (closing["need"] == Need.THIS_RANK)
        wanted = headers[np.isin(headers["rank"], self._ranks[is_wanted])]
        fetched = list(hosts.fetch(_keys(wanted)))
        if any(rows.damage for _, rows in fetched):
            return False
        updates = defaultdict(list)
        for rank, rows in fetched:
            updates[rank].append(rows.update)
        del self._pending[step]
        self.diagnosis.judge_reduced(reduced, updates)
        self.num_reduced += 1
        self._progress_at_s = time.monotonic()
        return True

    def _lead_positions(self) -> NDArray[np.intp]:
        if self._leads is None:
            leads = self.diagnosis.world.cohorts.leads
            self._leads = self._ranks.searchsorted([leads.get(rank, rank) for rank in self._ranks.tolist()])
        return self._leads

    def _feed(self, step: int, hosts: Hosts) -> None:
        diagnosis = self.diagnosis
        headers = np.frombuffer(b"".join(self._pending.pop(step).headers), HEADERS)
        self._full_until = max(self._full_until, step)
        self._leads = None
        self.num_feeds += 1
        for rank, rows in hosts.fetch(_keys(headers)):
            diagnosis.world.ranks[rank].damage += rows.damage
            diagnosis.add(rank, rows.update)
            if rows.ending is not None:
                diagnosis.describe(rank, rows.ending)
                diagnosis.exhaust(rank)
        self._progress_at_s = time.monotonic()


def _keys(headers: NDArray[np.void]) -> list[PieceKey]:
    return list(zip(headers["rank"].tolist(), headers["number"].tolist(), strict=True))
