"""Rows of `records` as objects. A column becomes Python values only when it is first asked for."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.schema import TABLES

COLUMNS = (*(name for name in TABLES["records"].names if name != "sketch"), "num_bad")


class Columns(dict[str, list[Any]]):
    """A table's columns as lists, by name."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __missing__(self, name: str) -> list[Any]:
        table = self._table
        if name == "num_bad":
            self[name] = _to_list(pc.add(table["num_nan"], table["num_inf"]).fill_null(0))
        else:
            self[name] = _to_list(table[name])
        return self[name]


def _to_list(column: pa.ChunkedArray) -> list[Any]:
    """Through numpy where that is possible, which is many times faster. Ranks share their texts."""
    if pa.types.is_dictionary(column.type) and column.num_chunks == 1:
        array = column.chunk(0)
        used = array.indices.dictionary_encode(null_encoding="encode")
        distinct = array.dictionary.take(used.dictionary).to_numpy(False).tolist()
        texts = [text and sys.intern(text) for text in distinct]
        return np.array(texts, object)[used.indices.to_numpy()].tolist()
    if column.null_count or pa.types.is_list(column.type):
        return column.to_pylist()
    return column.to_numpy().tolist()


class Record:
    """One tensor, with `COLUMNS` as attributes. `num_bad` counts NaNs and infinities together."""

    __slots__ = ("_columns", "_index", "rank")

    def __init__(self, rank: int, columns: dict[str, list[Any]], index: int) -> None:
        self.rank = rank
        self._columns = columns
        self._index = index

    def __getattr__(self, column: str) -> Any:
        raise AttributeError(column)

    def on_rank(self, rank: int) -> "Record":
        """For a rank that has the same."""
        return Record(rank, self._columns, self._index)

    @property
    def numel(self) -> int:
        """A complex number counts as two."""
        numel = math.prod(self.shape or ())
        return 2 * numel if self.dtype.startswith("complex") else numel

    @property
    def is_only_negative_infinity(self) -> bool:
        return self.num_bad == self.num_neg_inf


def _attribute(name: str) -> property:
    return property(lambda record: record._columns[name][record._index])


for _name in COLUMNS:
    setattr(Record, _name, _attribute(_name))


def records_of(rank: int, columns: dict[str, list[Any]]) -> list[Record]:
    return [Record(rank, columns, index) for index in range(len(columns["seq"]))]


def column(records: list[Record], name: str) -> list[Any]:
    """Of a whole list that `records_of` has made. Far faster than asking each record."""
    return records[0]._columns[name] if records else []


def detached(records: Iterable[Record], *names: str) -> list[Record]:
    """Of one rank, with only these columns, so that their tables can go."""
    found = list(records)
    if not found:
        return []
    return records_of(found[0].rank, {name: [getattr(record, name) for record in found] for name in names})
