"""Reads one attempt of a finished, crashed or running run, and writes nothing."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

from . import manifest, parts
from .decoder import SegmentDecoder
from .errors import DamagedFileError, ProbeError
from .layout import RankFiles
from .manifest import Ending, RankManifest
from .schema import PARTITION, Batch, with_partition


@dataclass
class StoredRank:
    files: RankFiles
    manifest: RankManifest

    def segments(self) -> Iterator[tuple[Batch, list[str]]]:
        """Each segment's rows in order, with a description of whatever is damaged or missing."""
        expected = 0
        for segment in self._segment_numbers():
            if segment > expected:
                yield {}, [self._missing(expected)]
            yield self._from_journal(segment) or parts.read_segment(self.files, segment)
            expected = segment + 1
        if expected < (self.manifest.num_segments or 0):
            yield {}, [self._missing(expected)]

    def pieces(self, table: str) -> Iterator[Path | pa.Table]:
        """A table's readable Parquet files, and the rows that are still only in the journal."""
        for segment in self._segment_numbers():
            journalled = self._from_journal(segment)
            if journalled is None:
                with contextlib.suppress(OSError, pa.ArrowException):
                    pq.read_metadata(self.files.part(table, segment))
                    yield self.files.part(table, segment)
            elif table in journalled[0]:
                yield journalled[0][table]

    def _segment_numbers(self) -> list[int]:
        # The journal is listed first: a segment that is sealed meanwhile then shows up as stored.
        in_journal = self.files.journal_segments()
        return sorted({*in_journal, *self.files.stored_segments()})

    def _from_journal(self, segment: int) -> tuple[Batch, list[str]] | None:
        decoder = SegmentDecoder(self.files.segment(segment))
        try:
            batch = decoder.read(to_the_end=True)
        except FileNotFoundError:
            return None
        except OSError as error:
            return {}, [f"{decoder.path} can't be read: {error.strerror}"]
        if decoder.damage:
            return batch, [f"{decoder.path} is damaged: {decoder.damage}"]
        if decoder.unread_bytes and self.manifest.ending.state != "running":
            return batch, [f"{decoder.path} is cut short"]
        return batch, []

    def _missing(self, segment: int) -> str:
        return f"neither {self.files.segment(segment)} nor {self.files.part('steps', segment)} exists"


class StoredRun:
    def __init__(self, root: Path, attempt: int | None = None) -> None:
        self.root = root
        self.damage: list[str] = []
        self.attempts = manifest.attempts(root)
        try:
            manifest.check_run(root)
        except DamagedFileError as error:
            if not self.attempts:
                raise
            self.damage.append(str(error))
        if attempt is not None and attempt not in self.attempts:
            raise ProbeError(f"{root} has no attempt {attempt}. It has: {', '.join(map(str, self.attempts))}.")
        self.attempt = max(self.attempts, default=0) if attempt is None else attempt
        self.ranks = [self._open_rank(files) for files in manifest.list_ranks(root, self.attempt)]

    def _open_rank(self, files: RankFiles) -> StoredRank:
        try:
            found = manifest.read_rank(files)
            if found.ending.state == "running" and found.process_is_alive() is False:
                found = manifest.read_rank(files)  # it may have ended properly since the first read
                if found.ending.state == "running":
                    found.ending = Ending(state="died")
        except DamagedFileError as error:
            self.damage.append(str(error))
            found = RankManifest(world_size=min(files.rank + 1, manifest.MAX_WORLD_SIZE))
        return StoredRank(files, found)

    def dataset(self, table: str) -> ds.Dataset:
        schema = with_partition(table)
        paths, partitions, journalled = [], [], []
        for rank in self.ranks:
            keys = {"attempt": self.attempt, "world": rank.files.world, "rank": rank.files.rank}
            scalars = {name: pa.scalar(value, PARTITION.field(name).type) for name, value in keys.items()}
            attempt, world, number = (ds.field(name) == value for name, value in scalars.items())
            for piece in rank.pieces(table):
                if isinstance(piece, Path):
                    paths.append(str(piece))
                    partitions.append(attempt & world & number)
                else:
                    for name, value in scalars.items():
                        piece = piece.append_column(name, pa.repeat(value, piece.num_rows))
                    journalled.append(piece)
        stored = ds.FileSystemDataset.from_paths(
            paths, schema, ds.ParquetFileFormat(), pyarrow.fs.LocalFileSystem(), partitions
        )
        return ds.dataset([stored, ds.InMemoryDataset(journalled, schema)]) if journalled else stored
