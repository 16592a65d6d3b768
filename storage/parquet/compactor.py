"""Turns a rank's finished journal segments into Parquet parts. A segment is removed only once all of it is stored."""

import contextlib
from collections.abc import Callable, Iterator

import pyarrow as pa

from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.layout import RankFiles
from probe.storage.parquet import parts
from probe.storage.schema import Batch
from probe.utils.errors import DamagedFileError

# A part grows with the run, so that a long run has few files and a short one is soon Parquet.
MAX_SEGMENTS_PER_PART = 64
# A part may have one more segment for each this many that came before it.
SHARE_OF_RUN = 8


class Compactor:
    """Collects one rank's segments into parts. Unless it `grows`, each part is as large as a part can be."""

    def __init__(self, files: RankFiles, *, grows: bool = True, max_segments: int = MAX_SEGMENTS_PER_PART) -> None:
        self._files = files
        self._grows = grows
        self._most_segments = min(max_segments, MAX_SEGMENTS_PER_PART)
        self._finished_bytes = 0
        self._writer: parts.PartWriter | None = None

    @property
    def num_bytes(self) -> int:
        """Of all the parts that it has written or begun."""
        return self._finished_bytes + (self._writer.num_bytes if self._writer else 0)

    def add(self, segment: int, select: Callable[[Batch], Batch] = lambda batch: batch) -> None:
        """Add the rows of a segment that `select` keeps. If this fails, the open part's segments stay as they are."""
        if self._writer is not None and self._writer.first_segment + self._writer.num_segments != segment:
            self.finish()
        batch = select(decode(self._files, segment))
        if self._writer is None:
            self._writer = parts.PartWriter(self._files, segment)
        writer = self._writer
        with self._abandoning_on_error(writer):
            writer.add(batch)
        if writer.num_segments >= self._max_segments(writer.first_segment):
            self.finish()

    def finish(self) -> None:
        """Complete the open part, if there is one, and remove its segments from the journal."""
        writer = self._writer
        if writer is None:
            return
        with self._abandoning_on_error(writer):
            writer.finish()
        self._writer = None
        self._finished_bytes += writer.num_bytes
        _remove_segments(self._files, writer.first_segment, writer.num_segments)

    def _max_segments(self, first_segment: int) -> int:
        if not self._grows:
            return parts.MAX_SEGMENTS
        return min(self._most_segments, 1 + first_segment // SHARE_OF_RUN)

    @contextlib.contextmanager
    def _abandoning_on_error(self, writer: parts.PartWriter) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            writer.abandon()
            self._writer = None
            raise OSError(str(error)) from None


def decode(files: RankFiles, segment: int) -> Batch:
    """All rows of a journal segment on this host. Raises DamagedFileError."""
    decoder = SegmentDecoder()
    with files.segment(segment).open("rb") as file:
        batch = decoder.read(file, to_the_end=True)
    if decoder.damage:
        raise DamagedFileError(f"{files.segment(segment)}: {decoder.damage}")
    if decoder.lacks_end and files.segment(segment + 1).exists():
        raise DamagedFileError(f"{files.segment(segment)} is cut short")
    return batch


def compact_remaining(files: RankFiles) -> None:
    """Compact the journal of a rank that writes no more. A damaged segment stays as it is, for a reader to name."""
    if stored := files.stored_parts():
        # The rank may have died between storing its last part and removing that part's segments.
        with contextlib.suppress(DamagedFileError):
            _remove_segments(files, stored[-1], parts.count_segments(files, stored[-1]))
    for hidden in files.unfinished_files():
        hidden.unlink()
    compactor = Compactor(files, grows=False)
    for segment in files.journal_segments():
        with contextlib.suppress(DamagedFileError):
            compactor.add(segment)
    compactor.finish()


def _remove_segments(files: RankFiles, first: int, count: int) -> None:
    # The first goes last: while it is there, the part is not uploaded.
    for segment in reversed(range(first, first + count)):
        files.segment(segment).unlink(missing_ok=True)
