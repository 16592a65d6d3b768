"""Reads a segment's records and calls again, for the few steps that a check looks into."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from probe.analysis.ingest.rank_updates import SortedRows
from probe.storage.reader.segments import Segment
from probe.storage.reader.stored_run import StoredRank
from probe.storage.schema import BULK_TABLES, Batch

NUM_SEGMENTS_CACHED = 16


class SegmentFiles:
    """Of one world."""

    def __init__(self) -> None:
        self.ranks: dict[int, StoredRank] = {}
        self._cache: OrderedDict[tuple[int, int], SortedRows] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """A store's address may hold credentials."""
        return SegmentFiles, ()

    def update(self, ranks: list[StoredRank]) -> None:
        for rank in ranks:
            earlier = self.ranks.get(rank.keys.rank)
            if earlier is not None:
                rank.segments.take_listing_of(earlier.segments)
            self.ranks[rank.keys.rank] = rank

    def place_of(self, rank: int, segment: Segment) -> "StoredSegment | None":
        """None for rows that can't be read again by a segment's number."""
        if segment.number is None:
            return None
        # A segment in which no step ends is inside a long one, and no other step needs it.
        return StoredSegment(self, rank, segment.number, is_cached="steps" in segment.batch)

    def read(self, rank: int, segment: int, *, is_cached: bool) -> SortedRows:
        rows = self._cache.pop((rank, segment), None)
        rows = rows or SortedRows(self.ranks[rank].segments.read(segment, dict.fromkeys(BULK_TABLES)).batch)
        if is_cached:
            self._cache[rank, segment] = rows
        if len(self._cache) > NUM_SEGMENTS_CACHED:
            self._cache.popitem(last=False)
        return rows


@dataclass
class StoredSegment:
    """Where one batch's rows are."""

    files: SegmentFiles
    rank: int
    number: int
    is_cached: bool

    def __call__(self, step: int, last_seqs: dict[str, int]) -> "StoredStep":
        return StoredStep(self, step, last_seqs)


@dataclass
class StoredStep:
    """Calling it reads one step's rows of a segment. A journal may have grown since, so later rows are left out."""

    segment: StoredSegment
    step: int
    # By table.
    last_seqs: dict[str, int]

    def __call__(self) -> Batch:
        place = self.segment
        tables = place.files.read(place.rank, place.number, is_cached=place.is_cached).of_step(self.step)
        reloaded = {}
        for name, last_seq in self.last_seqs.items():
            if name in tables:
                reloaded[name] = tables[name].filter(tables[name]["seq"].to_numpy() <= last_seq)
        return reloaded
