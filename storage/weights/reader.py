"""Reads the weight logs of a run as they grow, each entry once."""

import heapq
import json
import re
from collections.abc import Iterator

import pydantic

from probe.storage import layout
from probe.storage.remote.stores import Store
from probe.storage.weights import entries
from probe.storage.weights.entries import Entry
from probe.storage.weights.writer import CHUNK_BYTES
from probe.utils.errors import DamagedFileError

MAX_CHUNK_BYTES = 128 << 20
MAX_LOGS = 100_000


class WeightLogs:
    """All logs of a run. What can't be read is described in `damage`, by log."""

    def __init__(self) -> None:
        self.damage: dict[str, str] = {}
        # By log, the chunk and the byte at which to go on.
        self._places: dict[str, tuple[int, int]] = {}

    def new_entries(self, store: Store, *, is_final: bool) -> Iterator[tuple[str, Entry]]:
        """Each with the name of its log, merged by time. Only a final look searches for files that are cut short."""
        try:
            names = [name for name in store.names(entries.FOLDER) if re.fullmatch("[0-9a-f]{32}", name)]
        except OSError as error:
            self.damage[""] = f"{store.name(entries.FOLDER)} can't be listed: {error}"
            return
        self.damage.pop("", None)
        logs = [self._rest_of(store, name, is_final) for name in names[:MAX_LOGS]]
        yield from heapq.merge(*logs, key=lambda item: item[1].time_ns)

    def _rest_of(self, store: Store, log: str, is_final: bool) -> Iterator[tuple[str, Entry]]:
        try:
            # Listed before any is read, since the log may grow meanwhile. All before the last are full.
            names = store.names(entries.FOLDER / log) if is_final else []
        except OSError as error:
            self.damage[log] = f"{store.name(entries.FOLDER / log)} can't be listed: {error}"
            return
        last = max(layout.numbers(names, "", entries.CHUNK_SUFFIX), default=0)
        while True:
            number, offset = self._places.get(log, (0, 0))
            key = entries.chunk_key(log, number)
            must_be_full = number < last
            try:
                content = store.read(key, MAX_CHUNK_BYTES, offset)
            except FileNotFoundError:
                if must_be_full:
                    self.damage[log] = f"{store.name(key)} does not exist"
                return
            except (OSError, DamagedFileError) as error:
                self.damage[log] = f"{store.name(key)} can't be read: {error}"
                return
            # The last line may be half written.
            content = content[: content.rfind(b"\n") + 1]
            end = offset + len(content)
            is_full = end >= CHUNK_BYTES
            self._places[log] = (number + 1, 0) if is_full else (number, end)
            for line in content.splitlines():
                try:
                    yield log, entries.PARSER.validate_json(line)
                except pydantic.ValidationError:
                    if not _is_of_unknown_kind(line):
                        self.damage[log] = f"{store.name(key)} has a damaged line"
            if not is_full:
                if must_be_full:
                    self.damage[log] = f"{store.name(key)} is cut short"
                return


def _is_of_unknown_kind(line: bytes) -> bool:
    try:
        return json.loads(line)["kind"] not in entries.KINDS
    except (ValueError, TypeError, KeyError, RecursionError):
        return False
