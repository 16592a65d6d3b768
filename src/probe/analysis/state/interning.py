"""Holds once what all ranks of a world have in common, so that memory does not grow with their number."""

from collections.abc import Hashable
from typing import Any, TypeVar

from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.collective_call import Group
from probe.storage import events

T = TypeVar("T")

# Experts that come and go may give every step another list of names.
MAX_NAME_LISTS = 1000
# The events that list parameters.
_LONG_EVENTS = (events.ReplicaDeclaration.kind, events.Trainable.kind)


class Interner:
    """Returns one shared object for all equal values."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._name_lists: dict[Hashable, Any] = {}
        self._last_modules: tuple[list[Row], dict[str, Row]] = ([], {})

    def text(self, text: str | None) -> str | None:
        return self._values.setdefault(text, text)

    def signals(self, signals: list[str]) -> frozenset[str]:
        key = frozenset(signals)
        return self._values.setdefault(key, key)

    def group(self, name: str, members: list[int]) -> Group:
        group = Group(name, tuple(members))
        return self._values.setdefault(("group", name, group.members), group)

    def row(self, row: Row, *columns: str) -> Row:
        """With only these columns, and tuples for lists."""
        values = tuple(_hashable(row[name]) for name in columns)
        return self._values.setdefault((columns, values), dict(zip(columns, values, strict=True)))

    def modules(self, rows: list[Row]) -> dict[str, Row]:
        """By name. Ranks that send the same list one after the other cost one pass over it."""
        if rows is not self._last_modules[0]:
            modules = (self.row(row, "name", "parent", "type", "source", "parameters") for row in rows)
            self._last_modules = (rows, {module["name"]: module for module in modules})
        return self._last_modules[1]

    def names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return self._name_list(names, names)

    def event(self, kind: str, data: str) -> events.Event | None:
        if kind not in _LONG_EVENTS:
            return events.parse(kind, data)
        key = (events.Event, kind, data)
        return self._name_lists.get(key) or self._name_list(key, events.parse(kind, data))

    def _name_list(self, key: Hashable, value: T) -> T:
        if len(self._name_lists) > MAX_NAME_LISTS:
            self._name_lists.clear()
        return self._name_lists.setdefault(key, value)


def _hashable(value: Any) -> Hashable:
    return tuple(value) if isinstance(value, list) else value
