"""The hashes of a step's floating-point buffers, as the step leaves them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.analysis.ingest.columns import codes, filled, is_valid

_FLOATS = ("float64", "float32", "float16", "bfloat16")


class BufferHashes(NamedTuple):
    """In the order of their records. Of a name that comes twice, the last stands."""

    names: tuple[str, ...]
    hashes: NDArray[np.uint64]


NONE = BufferHashes((), np.empty(0, np.uint64))


class Reader:
    """Of one batch's records, with encoded text and one chunk."""

    def __init__(self, records: pa.Table) -> None:
        positions = np.flatnonzero(codes(records["role"], ("buffer",)) == 0)
        buffers = records.select(["phase", "dtype", "name", "hash"]).take(positions)
        is_usable = (codes(buffers["phase"], ("optimizer",)) == 0) & (codes(buffers["dtype"], _FLOATS) >= 0)
        is_usable &= is_valid(buffers["hash"]) & is_valid(buffers["name"])
        self._positions = positions[is_usable]
        self._names = buffers["name"].cast(pa.string()).to_numpy()[is_usable]
        self._hashes = filled(buffers["hash"], 0)[is_usable]

    def read(self, rows: slice) -> BufferHashes:
        """Of the step that has these rows."""
        if not len(self._positions):
            return NONE
        start, stop = np.searchsorted(self._positions, (rows.start, rows.stop))
        return BufferHashes(tuple(self._names[start:stop]), self._hashes[start:stop].copy())


def merge(earlier: BufferHashes, later: BufferHashes) -> BufferHashes:
    """Of a step that spans batches."""
    if not later.names:
        return earlier
    by_name = dict(zip(earlier.names + later.names, [*earlier.hashes, *later.hashes], strict=True))
    return BufferHashes(tuple(by_name), np.array(list(by_name.values()), np.uint64))
