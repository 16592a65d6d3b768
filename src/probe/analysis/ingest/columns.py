"""Fast lookups in tables whose text is dictionary-encoded, and whose columns have one chunk each."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# Up to this many texts, Python is faster than a call into Arrow.
_FEW = 32


def codes(column: pa.ChunkedArray, values: tuple[str | None, ...]) -> NDArray[np.signedinteger[Any]]:
    """Each row's index in `values`, or -1."""
    if not len(column):
        return np.empty(0, np.int8)
    array = column.chunk(0)
    if array.null_count or len(array.dictionary) > _FEW or len(values) > _FEW:
        return pc.index_in(array.dictionary, _as_array(values)).take(array.indices).fill_null(-1).to_numpy()
    found = [values.index(text) if text in values else -1 for text in array.dictionary.to_pylist()]
    if max(found) < 0:
        return np.full(len(array), -1, np.int8)
    return np.array(found, np.int8).take(array.indices.to_numpy())


def filled(column: pa.ChunkedArray, fill: int) -> NDArray[Any]:
    """A column of numbers, with `fill` for null."""
    return (column.fill_null(fill) if column.null_count else column).to_numpy()


def is_valid(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    return column.is_valid().to_numpy() if column.null_count else np.ones(len(column), bool)


def first_seq(table: pa.Table, column: str, value: str) -> int | None:
    """The `seq` of the first row that has this value."""
    found = np.flatnonzero(codes(table[column], (value,)) == 0)
    return table["seq"][found[0]].as_py() if len(found) else None


@functools.lru_cache(256)
def _as_array(values: tuple[str | None, ...]) -> pa.Array:
    return pa.array(values, pa.string())
