"""Feeds one world's files to its diagnosis, a segment at a time, and goes on later from where it got to."""

import heapq
from collections.abc import Callable

from probe.analysis.diagnosis import Diagnosis
from probe.analysis.ingest import rank_updates
from probe.analysis.ingest.stored_rows import SegmentFiles
from probe.storage.manifest import Ending
from probe.storage.reader.segments import Segment
from probe.storage.reader.stored_run import StoredRank
from probe.storage.reader.tail import Tail


class Feeder:
    """It can be pickled between two looks. Until the next, the copy can't read a step's records again."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis
        self._tails: dict[int, Tail] = {}
        self._files = SegmentFiles()

    def can_go_on_with(self, ranks: list[StoredRank]) -> bool:
        """False if a rank that was given up has turned up, so that the steps since were judged without it."""
        world = self.diagnosis.world
        stored = {rank.keys.rank: rank for rank in ranks}
        if world.ranks.keys() - stored.keys() or (world.has_all_ranks and stored.keys() - world.ranks.keys()):
            return False
        return not any(rank.is_exhausted and stored[number].is_running for number, rank in world.ranks.items())

    def look(
        self, ranks: list[StoredRank], *, expects_more_ranks: bool, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Feed what is new. `ranks` have the manifests as they are now."""
        self._files.update(ranks)
        followed = self.diagnosis.world.ranks
        for rank in ranks:
            number = rank.keys.rank
            # An ending is told only after the last row before it.
            is_exhausted = number in followed and followed[number].is_exhausted
            manifest = rank.manifest if is_exhausted else rank.manifest.model_copy(update={"ending": Ending()})
            self.diagnosis.describe(number, manifest)
        if not expects_more_ranks:
            self.diagnosis.expect_no_more_ranks()
        self._feed_all(on_progress, takes_all_as_over=False)

    def finish(self) -> None:
        """Take the job as it stands. No look may follow."""
        self._feed_all(lambda: None, takes_all_as_over=True)

    def _feed_all(self, on_progress: Callable[[], None], *, takes_all_as_over: bool) -> None:
        diagnosis = self.diagnosis
        stored = self._files.ranks
        over = {number for number, rank in stored.items() if takes_all_as_over or not rank.is_running}
        segments = {
            number: self._tails.setdefault(number, Tail()).new_rows(rank.segments, to_the_end=number in over)
            for number, rank in stored.items()
            if not diagnosis.world.ranks[number].is_exhausted
        }
        # The rank with the fewest steps in hand goes next, since it is the one that the others wait for.
        # Within a long step they take turns, so that few collectives wait for their peers' rows.
        turns = sorted(map(self._turn, segments))
        while turns:
            *_, number = heapq.heappop(turns)
            segment = next(segments[number], None)
            if segment is not None:
                self._feed(number, segment)
                heapq.heappush(turns, self._turn(number))
                on_progress()
            elif number in over:
                diagnosis.describe(number, stored[number].manifest)
                diagnosis.exhaust(number)

    def _turn(self, number: int) -> tuple[int, int, int]:
        rank = self.diagnosis.world.ranks[number]
        return rank.last_step, rank.num_collectives_in_step, number

    def _feed(self, number: int, segment: Segment) -> None:
        rank = self.diagnosis.world.ranks[number]
        rank.damage += segment.damage
        place = self._files.place_of(number, segment)
        try:
            update = rank_updates.pack(segment.batch, place, with_magnitudes=rank.is_monitored)
        except Exception as error:
            self.diagnosis.note_bad_rows(number, error)
        else:
            self.diagnosis.add(number, update)
