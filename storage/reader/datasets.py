"""One table of a run as a pyarrow dataset: its parts, and the rows that are still only in journals."""

import atexit
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs

from probe.storage.layout import RankFiles
from probe.storage.parquet import parts
from probe.storage.reader.segments import Part
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.storage.schema import PARTITION, TABLES, with_partition
from probe.utils.errors import DamagedFileError, ProbeError

# Up to this size, parts are read through first, so that a corrupt one is left out. Later ones fail the scan.
MAX_BYTES_CHECKED = 64 << 20
# Journalled rows past this size wait in a temporary folder.
MAX_BYTES_HELD = 256 << 20


def dataset(run: StoredRun, table: str, ranks: list[StoredRank] | None = None) -> ds.Dataset:
    """A table over the given ranks, or over all. Damaged files are left out."""
    if ranks is None:
        ranks = run.ranks
    builder = _Builder(table)
    try:
        for rank in ranks:
            builder.add_rank(rank)
    except OSError as error:
        raise ProbeError(f"can't read {run.store}: {error}. Check that it can be reached.") from None
    return builder.build()


class _Builder:
    """Gathers the files and the in-memory rows of one table."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._schema = with_partition(table)
        # These three are by the name of the file system's type.
        self._filesystems: dict[str, pyarrow.fs.FileSystem] = {}
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._partitions: dict[str, list[ds.Expression]] = defaultdict(list)
        self._held: list[pa.Table] = []
        self._held_bytes = 0
        self._checked_bytes = 0
        self._spill_folder: Path | None = None

    def add_rank(self, rank: StoredRank) -> None:
        for source in rank.segments.sources():
            if isinstance(source, Part):
                self._add_part(rank, source)
                continue
            batch = rank.segments.read(source.first, {self._table: None}).batch
            if self._table in batch:
                self._add_rows(rank.keys, batch[self._table])

    def build(self) -> ds.Dataset:
        parquet = ds.ParquetFileFormat(page_checksum_verification=True)
        children = []
        for name, filesystem in self._filesystems.items():
            children.append(
                ds.FileSystemDataset.from_paths(
                    self._paths[name], self._schema, parquet, filesystem, self._partitions[name]
                )
            )
        if self._held or not children:
            children.append(ds.InMemoryDataset(self._held, self._schema))
        if len(children) == 1:
            return children[0]
        return ds.dataset(children)

    def _add_part(self, rank: StoredRank, part: Part) -> None:
        if part.contents is not None and self._table not in part.contents.row_groups:
            return
        key = rank.keys.part(self._table, part.first)
        if key in rank.segments.damaged_files:
            return
        try:
            self._checked_bytes += parts.stored_bytes(part.store, key, self._table)
            if self._checked_bytes <= MAX_BYTES_CHECKED:
                for _ in parts.read_all(part.store, key, self._table):
                    pass
        except DamagedFileError:
            return
        filesystem, path = part.store.locate(key)
        self._add_file(filesystem, path, rank.keys)

    def _add_rows(self, keys: RankFiles, rows: pa.Table) -> None:
        rows = rows.cast(TABLES[self._table])
        self._held_bytes += rows.nbytes
        if self._held_bytes > MAX_BYTES_HELD:
            self._spill(keys, rows)
            return
        for name, value in _partition(keys).items():
            rows = rows.append_column(name, pa.repeat(value, rows.num_rows))
        self._held.append(rows)

    def _spill(self, keys: RankFiles, rows: pa.Table) -> None:
        if self._spill_folder is None:
            self._spill_folder = Path(tempfile.mkdtemp(prefix="probe-"))
            atexit.register(shutil.rmtree, self._spill_folder, ignore_errors=True)
        path = self._spill_folder / f"{self._held_bytes}.parquet"
        path.write_bytes(parts.encode_table(rows))
        self._add_file(pyarrow.fs.LocalFileSystem(), str(path), keys)

    def _add_file(self, filesystem: pyarrow.fs.FileSystem, path: str, keys: RankFiles) -> None:
        attempt, world, rank = (ds.field(name) == value for name, value in _partition(keys).items())
        name = filesystem.type_name
        self._filesystems[name] = filesystem
        self._paths[name].append(path)
        self._partitions[name].append(attempt & world & rank)


def _partition(keys: RankFiles) -> dict[str, pa.Scalar]:
    return {field.name: pa.scalar(getattr(keys, field.name), field.type) for field in PARTITION}
