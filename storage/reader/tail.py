"""Reads one rank's rows as they come, each of them once."""

import io
import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.reader.segments import EVERYTHING, Segment, Segments, Wanted
from probe.storage.schema import Batch
from probe.utils.errors import DamagedFileError

RETRY_FOR_S = 60.0


class Tail:
    """A place among a rank's rows. A look costs as much as what is new, however long the run is."""

    def __init__(self) -> None:
        # The first segment that has not been read to its end.
        self.number = 0
        self._open: _OpenSegment | None = None
        self._damaged_at_s: float | None = None

    def new_rows(self, segments: Segments, *, to_the_end: bool, wanted: Wanted = EVERYTHING) -> Iterator[Segment]:
        """With `to_the_end`, no more will be asked for, so the rows of the open step come too.

        Part of a segment has no number, since it can't be read again by that.
        """
        growing = None
        if not to_the_end:
            try:
                growing = segments.growing(self.number)
            except OSError:
                return
        if self._open is not None and self.number != growing:
            rest = self._open.rest(segments)
            if not to_the_end and self._tries_again(rest):
                return
            self._open = None
            self.number += 1
            yield rest
        if self.number != growing:
            for segment in segments.select(wanted, start=self.number, stop=growing):
                if not to_the_end and self._tries_again(segment):
                    return
                if segment.number is not None:
                    self.number = segment.number + 1
                yield segment
        if growing is not None:
            self.number = growing
            self._damaged_at_s = None
            if rows := self._committed(segments):
                yield Segment(None, rows)

    def _tries_again(self, segment: Segment) -> bool:
        """What looks like damage may be a store that is down for a while."""
        if not segment.damage:
            return False
        self._damaged_at_s = self._damaged_at_s or time.time()
        return time.time() - self._damaged_at_s < RETRY_FOR_S

    def _committed(self, segments: Segments) -> Batch:
        open_segment = self._open or _OpenSegment(self.number)
        try:
            rows = open_segment.read(segments)
        except (OSError, DamagedFileError):  # it is not begun, or has just moved. `rest` tells of real damage
            return {}
        self._open = open_segment
        return rows


class _OpenSegment:
    """A segment of which some rows have been handed on."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._decoder = SegmentDecoder(derives_series=False)
        self._seen: defaultdict[str, list[NDArray[np.int64]]] = defaultdict(list)

    def read(self, segments: Segments) -> Batch:
        offset = self._decoder.offset
        content = segments.journal_from(self._number, offset)
        batch = self._decoder.read(_Suffix(content, offset), to_the_end=False)
        for table, rows in batch.items():
            self._seen[table].append(rows["seq"].to_numpy().copy())
        return batch

    def rest(self, segments: Segments) -> Segment:
        """It is read whole once more, since it may have become Parquet."""
        whole = segments.read_finished(self._number)
        batch = {}
        for table, rows in whole.batch.items():
            # A row of `coverage` takes the place of an earlier one with its `seq`.
            if table in self._seen and table != "coverage":
                rows = rows.filter(~np.isin(rows["seq"].to_numpy(), np.concatenate(self._seen[table])))
            if rows.num_rows:
                batch[table] = rows
        return Segment(None, batch, whole.damage)


class _Suffix(io.BytesIO):
    """The bytes of a file from `start` on, at the positions that they have in it."""

    def __init__(self, content: bytes, start: int) -> None:
        super().__init__(content)
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, position: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_SET:
            position -= self._start
        return self._start + super().seek(position, whence)
