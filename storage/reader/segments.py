"""Finds and reads one rank's segments, wherever each is by now: in a part or a journal, in the run or in a spool."""

import bisect
import contextlib
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from probe.storage import layout
from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.layout import RankFiles
from probe.storage.parquet import parts
from probe.storage.remote.stores import Store
from probe.storage.schema import BULK_TABLES, TABLES, Batch
from probe.utils.errors import DamagedFileError

MAX_JOURNAL_BYTES = 1 << 30
# A segment's number, and in an object store, the offset of one piece of it.
_JOURNAL_NAME = re.compile(r"([0-9]{1,12})\.journal(?:\.([0-9]{1,12}))?")
# By table, its columns, or None for all.
Wanted = Mapping[str, Sequence[str] | None]
EVERYTHING: Wanted = dict.fromkeys(TABLES)


@dataclass
class Segment:
    """The rows of one segment, and a message for each of its files that is damaged or missing."""

    # None where this only tells of what is missing.
    number: int | None
    batch: Batch = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)


class Part(NamedTuple):
    """A Parquet part, which holds the segments from `first` up to but not including `end`."""

    store: Store
    first: int
    # None if the part's index can't be read, and `damage` then says why.
    contents: parts.Index | None
    damage: str = ""

    @property
    def end(self) -> int:
        if self.contents is None:
            return self.first + 1
        return self.first + self.contents.num_segments

    def is_settled(self, run: Store) -> bool:
        return self.contents is not None and self.store.path == run.path


class JournalSegment(NamedTuple):
    """A segment that is not in a part yet."""

    first: int

    @property
    def end(self) -> int:
        return self.first + 1


class _JournalCopy(NamedTuple):
    """The files of a journal segment in one store."""

    store: Store
    names_by_offset: dict[int, str]


class Segments:
    """One rank's segments. `stores` are the run and perhaps a spool, and `expected` is the manifest's count."""

    def __init__(
        self, stores: list[Store], keys: RankFiles, *, is_finished: bool, expected: int, is_journal_ended: bool = False
    ) -> None:
        self._stores = stores
        self._keys = keys
        self._is_finished = is_finished
        self._expected = expected
        self._is_journal_ended = is_journal_ended
        self._parts: dict[int, Part] = {}
        self._journals: dict[int, list[_JournalCopy]] = {}
        # By table and part, and what closes them.
        self._open_files: tuple[dict[tuple[str, int], parts.OpenTable], contextlib.ExitStack] | None = None
        self.damaged_files: set[Path] = set()
        # Called for each segment that a pass over all of them reads.
        self.on_progress: Callable[[], None] | None = None

    def take_listing_of(self, earlier: "Segments") -> None:
        """Of an earlier look at the same rank, so that no part's index is read twice. One in a spool will move."""
        self._parts = {first: part for first, part in earlier._parts.items() if part.is_settled(self._stores[0])}

    def __iter__(self) -> Iterator[Segment]:
        return self.select(EVERYTHING)

    def select(self, wanted: Wanted = EVERYTHING, start: int = 0, stop: int | None = None) -> Iterator[Segment]:
        """The segments in order, and whatever is damaged or missing. A segment may have more than is wanted."""
        try:
            sources = self.sources()
        except OSError as error:
            yield Segment(None, damage=[f"its files in {self._stores[0]} can't be listed: {error}"])
            return
        # None after a part with a damaged index, which may hold any number of segments.
        next_number: int | None = start
        for source in sources:
            if source.end <= start or (stop is not None and source.first >= stop):
                continue
            if next_number is not None and source.first > next_number:
                yield self._missing(next_number)
            if isinstance(source, Part) and source.contents is None:
                yield from self._salvage(source)
                next_number = None
                continue
            next_number = source.end if stop is None else min(source.end, stop)
            for number in range(max(source.first, start), next_number):
                yield self.read(number, wanted)
                self.note_progress()
        if next_number is not None and next_number < (self._expected if stop is None else stop):
            yield self._missing(next_number)

    @contextlib.contextmanager
    def keeping_files_open(self) -> Iterator[None]:
        """For reading several segments in a row. Opening a file costs about as much as reading a row group."""
        with contextlib.ExitStack() as stack:
            self._open_files = ({}, stack)
            try:
                yield
            finally:
                self._open_files = None

    def note_progress(self) -> None:
        if self.on_progress:
            self.on_progress()

    def sources(self) -> list[Part | JournalSegment]:
        """The parts, and the segments that are only in a journal, in order. No two overlap."""
        self._list_files()
        sources: list[Part | JournalSegment] = []
        for number in sorted({*self._parts, *self._journals}):
            if sources and number < sources[-1].end:
                continue
            part = self._parts.get(number)
            if part is None or (part.contents is None and number in self._journals):
                sources.append(JournalSegment(number))
            else:
                sources.append(part)
        return sources

    def growing(self, at_least: int) -> int:
        """The segment that a running rank is writing, or will begin next. All before it are whole."""
        self._list_journals()
        newest = max(self._journals, default=-1)
        if newest >= at_least:
            return newest
        sources = self.sources()
        if not sources:
            return at_least
        last = sources[-1]
        return max(at_least, last.end if isinstance(last, Part) else last.first)

    def journal_from(self, number: int, offset: int) -> bytes:
        """What a segment's journal has from `offset` on, as last listed. Raises OSError."""
        if number not in self._journals:
            raise FileNotFoundError("it does not exist")
        return max((self._join_pieces(copy, offset) for copy in self._journals[number]), key=len)

    def read_finished(self, number: int) -> Segment:
        """As `read`, of a segment that need not have been listed."""
        try:
            self._list_journals()
            if number not in self._journals:
                self._list_files()
        except OSError as error:
            return Segment(None, damage=[f"its files in {self._stores[0]} can't be listed: {error}"])
        return self.read(number)

    def count(self) -> int:
        """How many segments there are, with any that are missing in between. 0 if they can't be listed."""
        try:
            return max((source.end for source in self.sources()), default=0)
        except OSError:
            return 0

    def read(self, number: int, wanted: Wanted = EVERYTHING) -> Segment:
        """Read one segment. It may move after a listing, even just after the rank's end, so a failure gets a retry."""
        segment = self._read(number, wanted)
        is_in_journal = segment.number is None or number in self._journals
        if segment.damage and (is_in_journal or not self._is_finished):
            try:
                if not is_in_journal:
                    self._parts.clear()
                self._list_files()
            except OSError:
                return segment
            return self._read(number, wanted)
        return segment

    def _list_files(self) -> None:
        # Journals are listed first: a segment that is compacted meanwhile then shows up in a part.
        self._list_journals()
        for store in reversed(self._stores):
            self._list_parts(store)

    def _list_journals(self) -> None:
        self._journals = {}
        for store in self._stores:
            self._list_journal(store)

    def _list_journal(self, store: Store) -> None:
        pieces: dict[int, dict[int, str]] = {}
        for name in store.names(self._keys.folder("journal")):
            if match := _JOURNAL_NAME.fullmatch(name):
                offset = int(match[2] or 0)
                pieces.setdefault(int(match[1]), {})[offset] = name
        for number, names_by_offset in pieces.items():
            self._journals.setdefault(number, []).append(_JournalCopy(store, names_by_offset))

    def _list_parts(self, store: Store) -> None:
        for first in layout.numbers(store.names(self._keys.folder("steps")), "", ".parquet"):
            if first in self._parts:
                continue
            try:
                self._parts[first] = Part(store, first, parts.read_index(store, self._keys.part("steps", first)))
            except DamagedFileError as error:
                self._parts[first] = Part(store, first, None, str(error))

    def _read(self, number: int, wanted: Wanted) -> Segment:
        nearest = max((first for first in self._parts if first <= number), default=-1)
        part = self._parts.get(nearest)
        if part is None or part.contents is None or number >= part.end:
            return self._read_journal(number)
        segment = Segment(number)
        offset = number - part.first
        for table, columns in wanted.items():
            groups = part.contents.row_groups.get(table, [])
            if offset not in groups:
                continue
            try:
                segment.batch[table] = self._read_group(part, table, groups.index(offset), columns)
            except DamagedFileError as error:
                segment.damage.append(str(error))
                self.damaged_files.add(self._keys.part(table, part.first))
        return segment

    def _read_group(self, part: Part, table: str, group: int, columns: Sequence[str] | None) -> pa.Table:
        if self._open_files is None:
            return parts.read_group(part.store, self._keys.part(table, part.first), table, group, columns)
        files, stack = self._open_files
        if (table, part.first) not in files:
            opened = parts.OpenTable(part.store, self._keys.part(table, part.first), table)
            files[table, part.first] = stack.enter_context(contextlib.closing(opened))
        return files[table, part.first].read(group, columns)

    def _read_journal(self, number: int) -> Segment:
        if number not in self._journals:
            return self._missing(number)
        key = self._keys.segment(number)
        name = self._stores[0].name(key)
        content = b""
        try:
            # A spool may be ahead of the run, so the longest copy is taken.
            for copy in self._journals[number]:
                candidate = self._join_pieces(copy)
                if len(candidate) >= len(content):
                    name = copy.store.name(key)
                    content = candidate
        except (OSError, DamagedFileError) as error:
            return Segment(number, damage=[f"{name} can't be read: {error}"])
        decoder = SegmentDecoder()
        segment = Segment(number, decoder.read(io.BytesIO(content), to_the_end=True))
        if decoder.damage:
            segment.damage.append(f"{name} is damaged: {decoder.damage}")
        elif (decoder.unread_bytes and self._is_finished) or (decoder.lacks_end and self._was_ended(number)):
            segment.damage.append(f"{name} is cut short")
        return segment

    def _was_ended(self, number: int) -> bool:
        """Only the last segment of a rank that is running, or was killed, has no end."""
        return self._is_journal_ended or number < max((*self._parts, *self._journals))

    def _join_pieces(self, copy: _JournalCopy, start: int = 0) -> bytes:
        """Pieces may overlap, where an upload was repeated."""
        offsets = sorted(copy.names_by_offset)
        content = bytearray()
        for offset in offsets[max(0, bisect.bisect_right(offsets, start) - 1) :]:
            position = start + len(content)
            if offset > position:
                raise OSError(f"the piece before byte {offset} is missing")
            key = self._keys.folder("journal") / copy.names_by_offset[offset]
            content += copy.store.read(key, MAX_JOURNAL_BYTES - offset, position - offset)
        return bytes(content)

    def _salvage(self, part: Part) -> Iterator[Segment]:
        """Without the index, row groups can't be told apart by segment. The small tables go first, and whole."""
        yield Segment(None, damage=[part.damage])
        for table in sorted(TABLES, key=lambda table: table in BULK_TABLES):
            if table == "steps":
                continue
            key = self._keys.part(table, part.first)
            try:
                for rows in parts.read_all(part.store, key, table):
                    yield Segment(None, {table: rows})
            except DamagedFileError:
                self.damaged_files.add(key)

    def _missing(self, number: int) -> Segment:
        journal = self._stores[0].name(self._keys.segment(number))
        part = self._stores[0].name(self._keys.part("steps", number))
        return Segment(None, damage=[f"neither {journal} nor {part} exists"])
