"""Temporary files for what a long step holds, so that memory does not grow with its length."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

# A file goes when nothing in it is needed, so a new one is begun now and then.
FILE_BYTES = 256 << 20
MAX_ITEMS_IN_MEMORY = 5_000


class _File:
    """It has no name, so it goes with the process too."""

    def __init__(self) -> None:
        self.descriptor, path = tempfile.mkstemp(prefix="probe-")
        weakref.finalize(self, os.close, self.descriptor)
        os.unlink(path)
        self.size = 0

    def append(self, content: bytes) -> "Spilled":
        with open(self.descriptor, "r+b", closefd=False) as file:
            file.seek(self.size)
            file.write(content)
        spilled = Spilled(self, self.size, len(content))
        self.size += len(content)
        return spilled


class Spilled(NamedTuple):
    """A value in a temporary file."""

    file: _File
    offset: int
    num_bytes: int

    def load(self) -> Any:
        return pickle.loads(self._content())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the value itself, which may stand wherever this does."""
        return pickle.loads, (self._content(),)

    def _content(self) -> bytes:
        return os.pread(self.file.descriptor, self.num_bytes, self.offset)


class Spill:
    """One for all ranks of a world."""

    def __init__(self) -> None:
        self._file: weakref.ref[_File] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Spill, ()

    def store(self, value: T) -> Spilled | T:
        """Where the disk is full or can't be written, the value stays in memory, and the verdict is the same."""
        try:
            file = self._file() if self._file else None
            if file is None or file.size >= FILE_BYTES:
                file = _File()
                self._file = weakref.ref(file)
            return file.append(pickle.dumps(value))
        except OSError:
            return value


class SpillList(Generic[T]):
    """A list that is only appended to and read in order. All but its last items are in a temporary file."""

    __slots__ = ("_earlier", "_last", "_spill")

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._earlier: tuple[Spilled | list[T], ...] = ()
        self._last: list[T] = []

    def append(self, item: T) -> None:
        if len(self._last) >= MAX_ITEMS_IN_MEMORY:
            self._earlier += (self._spill.store(self._last),)
            self._last = []
        self._last.append(item)

    def blocks(self) -> Iterator[list[T]]:
        """All items, a few thousand at a time."""
        for block in self._earlier:
            yield block.load() if isinstance(block, Spilled) else block
        yield self._last

    def __iter__(self) -> Iterator[T]:
        for block in self.blocks():
            yield from block

    def __bool__(self) -> bool:
        return bool(self._last)
