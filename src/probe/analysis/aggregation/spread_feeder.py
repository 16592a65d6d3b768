"""Feeds a large world's files to its diagnosis, with the reading spread over workers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from probe.analysis.aggregation import bodies
from probe.analysis.aggregation.file_reader import FileReader, Position, Round
from probe.analysis.aggregation.pieces import ENDED, PieceKey
from probe.analysis.aggregation.scheduler import Scheduler
from probe.analysis.aggregation.splitter import Splitter
from probe.analysis.diagnosis import Diagnosis
from probe.analysis.feeder import Feeder
from probe.analysis.ingest.rank_updates import CompressedTables
from probe.analysis.ingest.stored_rows import SegmentFiles, StoredStep
from probe.analysis.state import cohorts
from probe.storage.reader.stored_run import StoredRank
from probe.utils import workers
from probe.utils.workers import Pool, ThisProcess, Worker

PIECES_PER_FETCH = 128
# Fewer are read before workers would have started.
MIN_SEGMENTS = 200


def is_large(ranks: list[StoredRank]) -> bool:
    """Whether it pays to spread the reading of this world."""
    if len(ranks) >= cohorts.MIN_RANKS:
        return True
    return len(ranks) > 1 and sum(rank.segments.count() for rank in ranks) >= MIN_SEGMENTS


class SpreadFeeder(Feeder):
    """Workers live for one look, so between two it can be pickled like any feeder."""

    def __init__(self, diagnosis: Diagnosis, ranks: list[StoredRank]) -> None:
        super().__init__(diagnosis)
        self.pool: Pool = ThisProcess()
        self.scheduler = Scheduler(diagnosis, [rank.keys.rank for rank in ranks])
        self._positions = {rank.keys.rank: Position(Splitter(rank.keys.rank, _first_step(rank))) for rank in ranks}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"pool": ThisProcess()}

    def can_go_on_with(self, ranks: list[StoredRank]) -> bool:
        return self._positions.keys() == {rank.keys.rank for rank in ranks} and super().can_go_on_with(ranks)

    def _feed_all(self, on_progress: Callable[[], None], *, takes_all_as_over: bool) -> None:
        followed = self.diagnosis.world.ranks
        ranks = [rank for number, rank in sorted(self._files.ranks.items()) if not followed[number].is_exhausted]
        # Little is left by then.
        pool = ThisProcess() if takes_all_as_over else self.pool
        shares = workers.shares(ranks, pool)
        readers = [self._reader_of(share, takes_all_as_over) for share in shares]
        with workers.holding(readers, pool) as started:
            hosts = _Readers(started, shares, self._files)
            last_step = -1
            while last_step < ENDED:
                rounds = workers.call_all(started, "read", last_step, self.scheduler.first_pending_step)
                last_step = self._take(rounds, hosts, ranks) + 1
                on_progress()
            for positions, damaged_files in workers.call_all(started, "finish"):
                self._positions |= positions
                for number, files in damaged_files.items():
                    self._files.ranks[number].segments.damaged_files |= files

    def _reader_of(self, ranks: Sequence[StoredRank], takes_all_as_over: bool) -> FileReader:
        positions = {rank.keys.rank: self._positions[rank.keys.rank] for rank in ranks}
        return FileReader(list(ranks), positions, takes_all_as_over=takes_all_as_over)

    def _take(self, rounds: list[Round], hosts: "_Readers", ranks: list[StoredRank]) -> int:
        """Returns the lowest step of the ranks that have more rows."""
        for own in rounds:
            self.scheduler.add(own.report)
            for _ in range(own.num_segments):
                ranks[0].segments.note_progress()
        lowest = min((own.lowest_step for own in rounds), default=ENDED)
        if lowest == ENDED or lowest > self.scheduler.lowest_step:
            # A running rank has no more rows for now, and the others don't wait for it.
            self.scheduler.flush(hosts)
        else:
            # Only the next step shows whether a rank ends after this one.
            self.scheduler.advance(hosts, before_step=lowest - 1)
        return lowest


class _Readers:
    """The workers, as the scheduler sees them."""

    def __init__(self, started: list[Worker], shares: list[Sequence[StoredRank]], files: SegmentFiles) -> None:
        self._workers = {rank.keys.rank: own for own, share in zip(started, shares, strict=True) for rank in share}
        self._files = files

    def fetch(self, keys: list[PieceKey]) -> Iterator[tuple[int, bodies.Rows]]:
        by_worker: dict[Worker, list[PieceKey]] = defaultdict(list)
        for key in keys:
            by_worker[self._workers[key[0]]].append(key)
        for worker, own in by_worker.items():
            for start in range(0, len(own), PIECES_PER_FETCH):
                asked = own[start : start + PIECES_PER_FETCH]
                for (rank, _), body in zip(asked, worker.submit("bodies", asked)(), strict=True):
                    yield rank, self._with_files(bodies.load(body))

    def _with_files(self, rows: bodies.Rows) -> bodies.Rows:
        for step in rows.update.steps:
            stored = step.content.stored if isinstance(step.content, CompressedTables) else step.content
            if isinstance(stored, StoredStep):
                stored.segment.files = self._files
        return rows


def _first_step(rank: StoredRank) -> int:
    first_step = rank.manifest.config.get("first_step")
    return first_step if isinstance(first_step, int) and 0 <= first_step < ENDED else 0
