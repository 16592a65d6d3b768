"""A step's records and calls, in chunks of a bounded size that are unpacked one at a time. Most steps have one."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

import pyarrow as pa

from probe.analysis.ingest.rank_updates import CompressedTables, Packed, StepRows, compress, unpacked
from probe.analysis.ingest.step_summary import empty_summary
from probe.analysis.state.spill import Spill, Spilled
from probe.storage.schema import BULK_TABLES, Batch, with_encoded_text

MAX_UNPACKED_BYTES = 64 << 20
# A chunk has at most this many, or else those of one batch.
CHUNK_ROWS = 50_000


class TableCache:
    """The unpacked tables of the chunks that were last looked into, up to a limit for all ranks together."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, tuple[Batch, int]] = OrderedDict()
        self._num_bytes = 0

    def __reduce__(self) -> tuple[object, ...]:
        return TableCache, ()

    def get(self, key: Hashable, unpack: Callable[[], Batch]) -> Batch:
        if key not in self._tables:
            tables = unpack()
            num_bytes = sum(table.get_total_buffer_size() for table in tables.values())
            self._tables[key] = (tables, num_bytes)
            self._num_bytes += num_bytes
            while self._num_bytes > MAX_UNPACKED_BYTES and len(self._tables) > 1:
                self.drop(next(iter(self._tables)))
        return self._tables[key][0]

    def drop(self, key: Hashable) -> None:
        _, num_bytes = self._tables.pop(key, (None, 0))
        self._num_bytes -= num_bytes


class Chunk:
    """The rows that some consecutive batches have of one step."""

    def __init__(self, cache: TableCache) -> None:
        self.row_index = empty_summary().row_index
        self.num_rows = 0
        self.num_nonfinite = 0
        self.has_large_float16 = False
        self._cache = cache
        self._pieces: list[Packed | Spilled] = []
        self._is_evicted = False

    def __getstate__(self) -> dict[str, object]:
        """What is in the run's files stays there."""
        pieces = [getattr(piece, "stored", None) or piece for piece in self._pieces]
        return vars(self) | {"_pieces": pieces}

    def has_room_for(self, rows: StepRows) -> bool:
        return self.num_rows + rows.summary.num_rows <= CHUNK_ROWS

    def add(self, rows: StepRows) -> None:
        summary = rows.summary
        self.row_index = self.row_index.union(summary.row_index)
        self.num_rows += summary.num_rows
        self.num_nonfinite += summary.num_nonfinite
        self.has_large_float16 |= summary.has_large_float16
        self._pieces.append(rows.content)
        self.drop_unpacked()

    def evict(self, spill: Spill) -> None:
        """From now on its rows stay on disk: in the run's files, or in a temporary one if they came from a rank."""
        self._is_evicted = True
        for position, piece in enumerate(self._pieces):
            if isinstance(piece, CompressedTables):
                self._pieces[position] = spill.store(piece)

    def drop_unpacked(self) -> None:
        self._cache.drop(self)

    @property
    def records(self) -> pa.Table:
        """In order, and without sketches."""
        return self._cache.get(self, self._unpack)["records"]

    @property
    def calls(self) -> pa.Table:
        return self._cache.get(self, self._unpack)["calls"]

    def pieces_of(self, name: str) -> Iterator[pa.Table]:
        """Of `records`, `calls` or `sketches`, as they came."""
        for tables in self._read((name,)):
            yield from tables.values()

    def _unpack(self) -> Batch:
        batches = list(self._read(BULK_TABLES))
        return {name: joined(name, [batch[name] for batch in batches if name in batch]) for name in BULK_TABLES}

    def _read(self, names: tuple[str, ...]) -> Iterator[Batch]:
        for position, piece in enumerate(self._pieces):
            packed: Packed = piece.load() if isinstance(piece, Spilled) else piece
            if not isinstance(packed, CompressedTables) and not self._is_evicted:
                # Kept, since reading the file a second time would take ten times as long.
                loaded = packed()
                packed = loaded if isinstance(loaded, CompressedTables) else compress(loaded)
                self._pieces[position] = packed
            yield unpacked(packed, names)


def joined(name: str, pieces: list[pa.Table]) -> pa.Table:
    """One table with one chunk, in the order of `seq`."""
    if not pieces:
        return with_encoded_text(name).empty_table()
    if len(pieces) == 1:
        return pieces[0].combine_chunks()
    return pa.concat_tables(pieces).unify_dictionaries().combine_chunks().sort_by("seq")
