"""Finds and reads one rank's segments, wherever each is by now: in a part or a journal, in the run or in a spool."""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from probe.storage import layout
from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.layout import RankFiles
from probe.storage.parquet import parts
from probe.storage.remote.stores import Store
from probe.storage.schema import BULK_TABLES, TABLES, Batch
from probe.utils.errors import DamagedFileError

MAX_JOURNAL_BYTES = 1 << 30
_JOURNAL_NAME = re.compile(r"([0-9]{1,12})\.journal(?:\.([0-9]{1,12}))?")
# By table, its columns, or None for all.
Wanted = Mapping[str, Sequence[str] | None]
_EVERYTHING: Wanted = dict.fromkeys(TABLES)


@dataclass
class Segment:
    # None where this only tells of what is missing.
    number: int | None
    batch: Batch = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)


class Part(NamedTuple):
    store: Store
    first: int
    # Its description, if the index is damaged.
    listing: parts.Index | str

    @property
    def end(self) -> int:
        return self.first + (1 if isinstance(self.listing, str) else self.listing.num_segments)


class Segments:
    def __init__(self, stores: list[Store], keys: RankFiles, *, is_finished: bool, expected: int) -> None:
        self._stores, self._keys, self._is_finished, self._expected = stores, keys, is_finished, expected
        self._parts: dict[int, Part] = {}
        self._journals: dict[int, list[tuple[Store, dict[int, str]]]] = {}
        self.damaged_files: set[Path] = set()
        # Called for each segment that a pass over all of them reads.
        self.on_progress: Callable[[], None] | None = None

    def __iter__(self) -> Iterator[Segment]:
        return self.select(_EVERYTHING)

    def select(self, wanted: Wanted) -> Iterator[Segment]:
        """In order, with a description of whatever is damaged or missing. A segment may have more than is wanted."""
        try:
            sources = self.sources()
        except OSError as error:
            yield Segment(None, damage=[f"its files in {self._stores[0]} can't be listed: {error}"])
            return
        following, is_exact = 0, True
        for source in sources:
            first = source if isinstance(source, int) else source.first
            if first > following and is_exact:
                yield self._missing(following)
            if isinstance(source, Part) and isinstance(source.listing, str):
                yield from self._salvage(source, source.listing)
                following, is_exact = first + 1, False
            else:
                following, is_exact = source + 1 if isinstance(source, int) else source.end, True
                for number in range(first, following):
                    yield self.read(number, wanted)
                    if self.on_progress:
                        self.on_progress()
        if following < self._expected and is_exact:
            yield self._missing(following)

    def sources(self) -> list[Part | int]:
        """Parts, and the numbers of the segments that are only in a journal. No two overlap."""
        self._list()
        found: list[Part | int] = []
        following = 0
        for number in sorted({*self._parts, *self._journals}):
            part = self._parts.get(number)
            if number >= following:
                is_usable = part is not None and not (isinstance(part.listing, str) and number in self._journals)
                found.append(part if part and is_usable else number)
                following = part.end if part and is_usable else number + 1
        return found

    def count(self) -> int:
        try:
            return max((each + 1 if isinstance(each, int) else each.end for each in self.sources()), default=0)
        except OSError:
            return 0

    def read(self, number: int, wanted: Wanted = _EVERYTHING) -> Segment:
        """A running rank's segment may move between a listing and the read, so a failure gets a second look."""
        segment = self._read(number, wanted)
        if segment.damage and not self._is_finished:
            try:
                self._parts.clear()
                self._list()
            except OSError:
                return segment
            return self._read(number, wanted)
        return segment

    def _list(self) -> None:
        # Journals are listed first: a segment that is sealed meanwhile then shows up as stored.
        self._journals = {}
        for store in self._stores:
            pieces: dict[int, dict[int, str]] = {}
            for found in filter(None, map(_JOURNAL_NAME.fullmatch, store.names(self._keys.folder("journal")))):
                pieces.setdefault(int(found[1]), {})[int(found[2] or 0)] = found[0]
            for number, by_offset in pieces.items():
                self._journals.setdefault(number, []).append((store, by_offset))
        for store in reversed(self._stores):
            for first in layout.numbers(store.names(self._keys.folder("steps")), "", ".parquet"):
                if first not in self._parts:
                    try:
                        self._parts[first] = Part(
                            store, first, parts.read_index(store, self._keys.part("steps", first))
                        )
                    except DamagedFileError as error:
                        self._parts[first] = Part(store, first, str(error))

    def _read(self, number: int, wanted: Wanted) -> Segment:
        first = max((each for each in self._parts if each <= number), default=None)
        part = None if first is None else self._parts[first]
        if part is None or number >= part.end or isinstance(part.listing, str):
            return self._from_journal(number)
        segment = Segment(number)
        for table, columns in wanted.items():
            if (offset := number - part.first) in (groups := part.listing.row_groups.get(table, [])):
                key = self._keys.part(table, part.first)
                try:
                    segment.batch[table] = parts.read_group(part.store, key, table, groups.index(offset), columns)
                except DamagedFileError as error:
                    segment.damage.append(str(error))
                    self.damaged_files.add(key)
        return segment

    def _from_journal(self, number: int) -> Segment:
        name, content = self._stores[0].name(self._keys.segment(number)), b""
        try:
            for store, pieces in self._journals.get(number, ()):
                if len(found := self._joined(store, pieces)) >= len(content):
                    name, content = store.name(self._keys.segment(number)), found
        except (OSError, DamagedFileError) as error:
            return Segment(number, damage=[f"{name} can't be read: {error}"])
        if number not in self._journals:
            return self._missing(number)
        decoder = SegmentDecoder()
        batch = decoder.read(io.BytesIO(content), to_the_end=True)
        if decoder.damage:
            return Segment(number, batch, [f"{name} is damaged: {decoder.damage}"])
        return Segment(number, batch, [f"{name} is cut short"] if decoder.unread_bytes and self._is_finished else [])

    def _joined(self, store: Store, pieces: dict[int, str]) -> bytes:
        """Pieces may overlap, where an upload was repeated."""
        content = bytearray()
        for offset, name in sorted(pieces.items()):
            if offset > len(content):
                raise OSError(f"the piece before byte {offset} is missing")
            piece = store.read(self._keys.folder("journal") / name, MAX_JOURNAL_BYTES - offset)
            content += piece[len(content) - offset :]
        return bytes(content)

    def _salvage(self, part: Part, damage: str) -> Iterator[Segment]:
        """Without the index, row groups can't be told apart by segment. The small tables go first, and whole."""
        yield Segment(None, damage=[damage])
        for table in sorted(TABLES, key=lambda table: table in BULK_TABLES):
            key = self._keys.part(table, part.first)
            try:
                for rows in parts.read_all(part.store, key, table) if table != "steps" else ():
                    yield Segment(None, {table: rows})
            except DamagedFileError:
                self.damaged_files.add(key)

    def _missing(self, number: int) -> Segment:
        journal, part = (
            self._stores[0].name(key) for key in (self._keys.segment(number), self._keys.part("steps", number))
        )
        return Segment(None, damage=[f"neither {journal} nor {part} exists"])
