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
    builder = _Builder(table)
    try:
        for rank in run.ranks if ranks is None else ranks:
            for source in rank.segments.sources():
                if isinstance(source, Part):
                    builder.add_part(rank, source)
                elif table in (batch := rank.segments.read(source, {table: None}).batch):
                    builder.add_rows(rank.keys, batch[table])
    except OSError as error:
        raise ProbeError(f"can't read {run.store}: {error}. Check that it can be reached.") from None
    return builder.build()


class _Builder:
    def __init__(self, table: str) -> None:
        self._table, self._schema = table, with_partition(table)
        self._filesystems: dict[str, pyarrow.fs.FileSystem] = {"local": pyarrow.fs.LocalFileSystem()}
        self._files: dict[str, list[tuple[str, ds.Expression]]] = defaultdict(list)
        self._held: list[pa.Table] = []
        self._checked_bytes = self._held_bytes = 0
        self._folder: Path | None = None

    def add_part(self, rank: StoredRank, part: Part) -> None:
        key = rank.keys.part(self._table, part.first)
        is_listed = isinstance(part.listing, str) or self._table in part.listing.row_groups
        if not is_listed or key in rank.segments.damaged_files:
            return
        try:
            self._checked_bytes += parts.stored_bytes(part.store, key, self._table)
            for _ in parts.read_all(part.store, key, self._table) if self._checked_bytes <= MAX_BYTES_CHECKED else ():
                pass
        except DamagedFileError:
            return
        filesystem, path = part.store.locate(key)
        self._filesystems[filesystem.type_name] = filesystem
        self._add_file(filesystem.type_name, path, rank.keys)

    def add_rows(self, keys: RankFiles, rows: pa.Table) -> None:
        rows = rows.cast(TABLES[self._table])
        self._held_bytes += rows.nbytes
        if self._held_bytes <= MAX_BYTES_HELD:
            for name, value in _partition(keys).items():
                rows = rows.append_column(name, pa.repeat(value, rows.num_rows))
            self._held.append(rows)
            return
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="probe-"))
            atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        path = self._folder / f"{self._held_bytes}.parquet"
        path.write_bytes(parts.encode_table(rows))
        self._add_file("local", str(path), keys)

    def build(self) -> ds.Dataset:
        checked = ds.ParquetFileFormat(page_checksum_verification=True)
        found = [
            ds.FileSystemDataset.from_paths(
                [path for path, _ in files], self._schema, checked, self._filesystems[kind], [at for _, at in files]
            )
            for kind, files in self._files.items()
        ]
        found += [ds.InMemoryDataset(self._held, self._schema)] if self._held or not found else []
        return found[0] if len(found) == 1 else ds.dataset(found)

    def _add_file(self, kind: str, path: str, keys: RankFiles) -> None:
        attempt, world, rank = (ds.field(name) == value for name, value in _partition(keys).items())
        self._files[kind].append((path, attempt & world & rank))


def _partition(keys: RankFiles) -> dict[str, pa.Scalar]:
    return {field.name: pa.scalar(getattr(keys, field.name), field.type) for field in PARTITION}
