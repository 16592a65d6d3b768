"""Reads some ranks' files into pieces, and holds those as an aggregator would. It runs in a worker."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from probe.analysis.aggregation.host_buffer import HostBuffer
from probe.analysis.aggregation.pieces import ENDED, Body, HostReport, Piece, PieceKey
from probe.analysis.aggregation.splitter import Splitter
from probe.analysis.diagnosis import describe_bad_rows
from probe.analysis.ingest import rank_updates, step_summary
from probe.analysis.ingest.stored_rows import SegmentFiles
from probe.storage.reader.segments import Segment, Wanted
from probe.storage.reader.stored_run import StoredRank
from probe.storage.reader.tail import Tail
from probe.storage.schema import TABLES

# A rank's turn opens its files once. All ranks' pieces of a turn are held at the same time.
NUM_STEPS_AHEAD = 24
MAX_SEGMENTS_AHEAD = 4
_WANTED: Wanted = {table: step_summary.USUAL_COLUMNS.get(table) for table in TABLES if table != "tensors"}


@dataclasses.dataclass
class Position:
    """How far one rank has been read."""

    splitter: Splitter
    tail: Tail = dataclasses.field(default_factory=Tail)


class Round(NamedTuple):
    """What one call of `read` has brought."""

    report: HostReport
    # Among the ranks that have more rows.
    lowest_step: int
    num_segments: int


class FileReader:
    """With `takes_all_as_over`, it reads running ranks to the end of what they have written."""

    def __init__(self, ranks: list[StoredRank], positions: dict[int, Position], *, takes_all_as_over: bool) -> None:
        # A copy has no listing and no progress bar.
        self._ranks = {rank.keys.rank: dataclasses.replace(rank) for rank in ranks}
        self._positions = positions
        self._over = {number for number, rank in self._ranks.items() if takes_all_as_over or not rank.is_running}
        self._buffer = HostBuffer()
        self._files = SegmentFiles()
        self._segments: dict[int, Iterator[Segment]] | None = None

    def read(self, last_step: int, first_pending_step: int) -> Round:
        """Go on with each rank that has not got past `last_step`."""
        self._buffer.release(first_pending_step)
        if self._segments is None:
            self._segments = {number: self._new_rows(number) for number in self._ranks}
        num_segments = 0
        for number in list(self._segments):
            if self._positions[number].splitter.next_step > last_step:
                continue
            num_segments += self._read_ahead(number, self._segments, last_step + NUM_STEPS_AHEAD)
        lowest = min((self._positions[number].splitter.next_step for number in self._segments), default=ENDED)
        return Round(self._buffer.report(), lowest, num_segments)

    def bodies(self, keys: list[PieceKey]) -> list[Body | None]:
        return self._buffer.bodies(keys)

    def finish(self) -> tuple[dict[int, Position], dict[int, set[Path]]]:
        """By rank: how far it has got, and its damaged files."""
        return self._positions, {number: rank.segments.damaged_files for number, rank in self._ranks.items()}

    def _read_ahead(self, number: int, segments: dict[int, Iterator[Segment]], last_step: int) -> int:
        """Returns how many segments that took."""
        num_segments = 0
        with self._ranks[number].segments.keeping_files_open():
            for segment in itertools.islice(itertools.chain(segments[number], [None]), MAX_SEGMENTS_AHEAD):
                if segment is None:
                    del segments[number]
                    self._hold(self._last_pieces(number))
                    break
                num_segments += segment.number is not None
                self._hold(self._pieces_of(number, segment))
                # The rank's iterator holds the segment until its next turn.
                segment.batch = {}
                if self._positions[number].splitter.next_step > last_step:
                    break
        return num_segments

    def _hold(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._buffer.add(piece, sends_records=True)

    def _new_rows(self, number: int) -> Iterator[Segment]:
        tail = self._positions[number].tail
        return tail.new_rows(self._ranks[number].segments, to_the_end=number in self._over, wanted=_WANTED)

    def _last_pieces(self, number: int) -> list[Piece]:
        splitter = self._positions[number].splitter
        return splitter.end(self._ranks[number].manifest) if number in self._over else splitter.release()

    def _pieces_of(self, number: int, segment: Segment) -> list[Piece]:
        splitter = self._positions[number].splitter
        is_monitored = bool(self._ranks[number].manifest.config.get("monitors"))
        self._read_more_columns(number, segment, is_monitored)
        pieces = splitter.add_damage(segment.damage) if segment.damage else []
        try:
            place = self._files.place_of(number, segment)
            update = rank_updates.pack(
                segment.batch, place, with_magnitudes=is_monitored, packs_nonfinite=not splitter.is_spoilt
            )
            pieces.extend(splitter.add(update))
        except Exception as error:  # the files may be anyone's
            pieces += splitter.add_damage([describe_bad_rows(error)])
        return pieces

    def _read_more_columns(self, number: int, segment: Segment, is_monitored: bool) -> None:
        """Most columns are needed only where something is out of the ordinary."""
        batch = segment.batch
        wanted = step_summary.more_columns(batch, with_magnitudes=is_monitored)
        if not wanted or segment.number is None:
            return
        more = self._ranks[number].segments.read(segment.number, wanted)
        segment.damage += more.damage
        for table, columns in wanted.items():
            if table not in more.batch:
                del batch[table]
                continue
            by_name = {name: batch[table][name] for name in batch[table].schema.names}
            by_name |= {name: more.batch[table][name] for name in columns}
            batch[table] = pa.table({name: by_name[name] for name in TABLES[table].names if name in by_name})
