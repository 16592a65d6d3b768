"""Fast lookups in tables whose text is dictionary-encoded, and whose columns have one chunk each."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def codes(column: pa.ChunkedArray, values: tuple[str | None, ...]) -> NDArray[np.int32]:
    """Each row's index in `values`, or -1."""
    if not len(column):
        return np.empty(0, np.int32)
    array = column.chunk(0)
    found = pc.index_in(array.dictionary, _as_array(values)).take(array.indices)
    if found.null_count:
        found = found.fill_null(-1)
    return found.to_numpy()


def first_seq(table: pa.Table, column: str, value: str) -> int | None:
    """The `seq` of the first row that has this value."""
    found = np.flatnonzero(codes(table[column], (value,)) == 0)
    return table["seq"][found[0]].as_py() if len(found) else None


@functools.lru_cache(256)
def _as_array(values: tuple[str | None, ...]) -> pa.Array:
    return pa.array(values, pa.string())
