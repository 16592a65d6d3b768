"""Numbers the values that packed rows refer to. A segment defines the numbers that it uses, and no others."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

from probe.storage.journal import frames

# A dictionary that expires starts over once it has this many values, or this much text.
MAX_VALUES = 20_000
MAX_CHARS = 8 << 20

Values = tuple[Hashable, ...]


class Dictionary(dict[Any, int]):
    """Gives each tuple of values a number. Any thread may look one up.

    Shapes, slots and arguments may never repeat, so those dictionaries are told to `expire`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        # Other keys for the same numbers, which expire with them.
        self.aliases: dict[bytes, int] = {}
        self._numbers = itertools.count(1)
        self._values: dict[int, Values] = {}
        # Rows that are still on their way, in a device or in another thread, may have these numbers.
        self._expired: dict[int, Values] = {}
        self._num_chars = 0

    def __missing__(self, values: Values) -> int:
        number = next(self._numbers)
        self._values[number] = values
        self[values] = number
        if isinstance(values[0], str):
            self._num_chars += len(values[0])
        return number

    def values_of(self, number: int) -> Values:
        """A number that has expired twice over stands for nulls."""
        values = self._values.get(number) or self._expired.get(number)
        return values or (None,) * len(frames.DICTIONARIES[self.name])

    def definitions(self, numbers: Iterable[int]) -> list[Any]:
        """The journal's entries for these numbers."""
        return [(self.name, number, *self.values_of(number)) for number in sorted(numbers)]

    def expire(self) -> None:
        """Start over if it is full. A value that comes again then gets a new number."""
        if len(self._values) > MAX_VALUES or self._num_chars > MAX_CHARS:
            self._expired, self._values = self._values, {}
            self._num_chars = 0
            self.clear()
            self.aliases.clear()
