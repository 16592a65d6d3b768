"""Turns a rank's finished journal segments into Parquet parts. A segment is removed only once all of it is stored."""

import contextlib
from collections.abc import Callable

import pyarrow as pa

from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.layout import RankFiles
from probe.storage.parquet import parts
from probe.storage.schema import Batch
from probe.utils.errors import DamagedFileError

# A part grows with the run, so that a long run has few files and a short one is soon Parquet.
MAX_SEGMENTS_PER_PART = 64
SHARE_OF_RUN = 8


class Compactor:
    def __init__(self, files: RankFiles, *, grows: bool = True) -> None:
        self._files, self._grows = files, grows
        self._writer: parts.PartWriter | None = None

    def add(self, segment: int, select: Callable[[Batch], Batch] = lambda batch: batch) -> None:
        """If this fails, the segments of the open part stay as they are."""
        if self._writer is not None and self._writer.first_segment + self._writer.num_segments != segment:
            self.finish()
        batch = select(decode(self._files, segment))
        writer = self._writer = self._writer or parts.PartWriter(self._files, segment)
        self._guarded(lambda: writer.add(batch))
        limit = min(MAX_SEGMENTS_PER_PART, 1 + writer.first_segment // SHARE_OF_RUN)
        if writer.num_segments >= (limit if self._grows else parts.MAX_SEGMENTS):
            self.finish()

    def finish(self) -> None:
        if (writer := self._writer) is not None:
            self._guarded(writer.finish)
            self._writer = None
            _remove(self._files, writer.first_segment, writer.num_segments)

    def _guarded(self, write: Callable[[], None]) -> None:
        try:
            write()
        except (OSError, pa.ArrowException) as error:
            assert self._writer is not None
            self._writer.abandon()
            self._writer = None
            raise OSError(str(error)) from None


def decode(files: RankFiles, segment: int) -> Batch:
    decoder = SegmentDecoder()
    with files.segment(segment).open("rb") as file:
        batch = decoder.read(file, to_the_end=True)
    if decoder.damage:
        raise DamagedFileError(f"{files.segment(segment)}: {decoder.damage}")
    return batch


def seal_the_rest(files: RankFiles) -> None:
    """Of a rank that writes no more. A damaged segment stays as it is, for a reader to name."""
    for first in files.stored_parts()[-1:]:
        with contextlib.suppress(DamagedFileError):
            _remove(files, first, parts.count_segments(files, first))
    for hidden in files.unfinished_files():
        hidden.unlink()
    sealer = Compactor(files, grows=False)
    for segment in files.journal_segments():
        with contextlib.suppress(DamagedFileError):
            sealer.add(segment)
    sealer.finish()


def _remove(files: RankFiles, first: int, count: int) -> None:
    # The first goes last: while it is there, the part is not shipped.
    for segment in reversed(range(first, first + count)):
        files.segment(segment).unlink(missing_ok=True)
