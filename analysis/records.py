"""Rows of `records` as objects. A column becomes Python values only when it is first asked for."""

import math
from typing import Any

import pyarrow as pa

from probe.storage.schema import TABLES


class Columns(dict[str, list[Any]]):
    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __missing__(self, name: str) -> list[Any]:
        values = self[name] = to_list(self._table[name])
        return values


def to_list(column: pa.ChunkedArray) -> list[Any]:
    """Through numpy where that is possible, which is many times faster."""
    if column.null_count or pa.types.is_list(column.type):
        return column.to_pylist()
    return column.to_numpy().tolist()


class Record:
    """One tensor, with the columns of `records` as attributes."""

    __slots__ = ("_columns", "_index", "rank")

    def __init__(self, rank: int, columns: dict[str, list[Any]], index: int) -> None:
        self.rank, self._columns, self._index = rank, columns, index

    def __getattr__(self, column: str) -> Any:
        raise AttributeError(column)

    @property
    def numel(self) -> int:
        return math.prod(self.shape or ()) * (2 if self.dtype.startswith("complex") else 1)

    @property
    def num_bad(self) -> int:
        return (self.num_nan or 0) + (self.num_inf or 0)

    @property
    def is_only_negative_infinity(self) -> bool:
        return self.num_bad == self.num_neg_inf


def _column(name: str) -> property:
    return property(lambda record: record._columns[name][record._index])


for _name in TABLES["records"].names:
    setattr(Record, _name, _column(_name))


def records_of(rank: int, columns: dict[str, list[Any]]) -> list[Record]:
    return [Record(rank, columns, index) for index in range(len(columns["seq"]))]
