"""Feeds one world's files to its diagnosis, a segment at a time, and goes on later from where it got to."""

import functools
import heapq
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from probe.analysis.diagnosis import Diagnosis
from probe.analysis.ingest import rank_updates
from probe.storage.manifest import Ending
from probe.storage.reader.segments import Segment
from probe.storage.reader.stored_run import StoredRank
from probe.storage.reader.tail import Tail
from probe.storage.schema import BULK_TABLES

NUM_SEGMENTS_CACHED = 16


class Feeder:
    """It can be pickled between two looks. Until the next, the copy can't read a step's records again."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis
        self._tails: dict[int, Tail] = {}
        self._files = _Files()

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
        self._feed_all(lambda rank: not rank.is_running, on_progress)

    def finish(self) -> None:
        """Take the job as it stands. No look may follow."""
        self._feed_all(lambda rank: True, lambda: None)

    def _feed_all(self, is_over: Callable[[StoredRank], bool], on_progress: Callable[[], None]) -> None:
        diagnosis = self.diagnosis
        stored = self._files.ranks
        segments = {
            number: self._tails.setdefault(number, Tail()).new_rows(rank.segments, to_the_end=is_over(rank))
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
            elif is_over(stored[number]):
                diagnosis.describe(number, stored[number].manifest)
                diagnosis.exhaust(number)

    def _turn(self, number: int) -> tuple[int, int, int]:
        rank = self.diagnosis.world.ranks[number]
        return rank.last_step, rank.num_collectives_in_step, number

    def _feed(self, number: int, segment: Segment) -> None:
        rank = self.diagnosis.world.ranks[number]
        rank.damage += segment.damage
        reload = None
        if segment.number is not None:
            # A segment in which no step ends is inside a long one, and no other step needs it.
            read = self._files.read_cached if "steps" in segment.batch else self._files.read
            reload = functools.partial(read, number, segment.number)
        try:
            update = rank_updates.pack(segment.batch, reload, with_magnitudes=rank.is_monitored)
        except Exception as error:
            self.diagnosis.note_bad_rows(number, error)
        else:
            self.diagnosis.add(number, update)


class _Files:
    """Reads a segment's records and calls again, for the few steps that a check looks into."""

    def __init__(self) -> None:
        self.ranks: dict[int, StoredRank] = {}
        self._cache: OrderedDict[tuple[int, int], rank_updates.SortedRows] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """A store's address may hold credentials."""
        return _Files, ()

    def update(self, ranks: list[StoredRank]) -> None:
        for rank in ranks:
            earlier = self.ranks.get(rank.keys.rank)
            if earlier is not None:
                rank.segments.take_listing_of(earlier.segments)
            self.ranks[rank.keys.rank] = rank

    def read(self, number: int, segment: int) -> rank_updates.SortedRows:
        return rank_updates.SortedRows(self.ranks[number].segments.read(segment, dict.fromkeys(BULK_TABLES)).batch)

    def read_cached(self, number: int, segment: int) -> rank_updates.SortedRows:
        rows = self._cache.pop((number, segment), None) or self.read(number, segment)
        self._cache[number, segment] = rows
        if len(self._cache) > NUM_SEGMENTS_CACHED:
            self._cache.popitem(last=False)
        return rows
