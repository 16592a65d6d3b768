"""The hashes of a step's parameters and of their gradients, which is all that replicas are compared by."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.analysis.ingest.columns import codes, filled, is_valid

PARAMETER_ROLES = ("initial", "parameter", "grad", "updated")
INITIAL, PARAMETER, GRAD, UPDATED = range(len(PARAMETER_ROLES))


class ParameterHashes(NamedTuple):
    """One row per name, and one column for each of `PARAMETER_ROLES`. A `seq` of -1 stands for no record."""

    names: tuple[str, ...]
    hashes: NDArray[np.uint64]
    seqs: NDArray[np.int64]


class _Arrangement(NamedTuple):
    """Which of a step's records of parameters count, and the row and column of each."""

    names: tuple[str, ...]
    is_kept: NDArray[np.bool_]
    cells: tuple[NDArray[Any], NDArray[Any]]


class Reader:
    """Of one batch's records and calls, with encoded text and one chunk. A discarded gradient does not count."""

    def __init__(self, records: pa.Table, calls: pa.Table) -> None:
        self._roles = codes(records["role"], PARAMETER_ROLES)
        has_values = is_valid(records["hash"]) & is_valid(records["name"])
        self._is_usable = (self._roles >= 0) & has_values
        discards = calls["seq"].to_numpy()[codes(calls["kind"], ("discard",)) == 0]
        if len(discards):
            self._is_usable &= ~np.isin(filled(records["call"], -1), discards)
        names = records["name"].combine_chunks()
        self._dictionary = names.dictionary
        self._names = names.indices.fill_null(0).to_numpy()
        self._hashes = filled(records["hash"], 0)
        self._seqs = records["seq"].to_numpy()
        # Most steps read the same parameters in the same order.
        self._arrangements: dict[bytes, _Arrangement] = {}

    def read(self, rows: slice) -> ParameterHashes:
        """Of the step that has these rows."""
        chosen = rows.start + np.flatnonzero(self._is_usable[rows])
        name_codes = self._names[chosen]
        roles = self._roles[chosen]
        key = name_codes.tobytes() + roles.tobytes()
        if key not in self._arrangements:
            self._arrangements[key] = self._arrange(name_codes, roles)
        names, is_kept, cells = self._arrangements[key]
        chosen = chosen[is_kept]
        found = _blank(names)
        found.hashes[cells] = self._hashes[chosen]
        found.seqs[cells] = self._seqs[chosen]
        return found

    def _arrange(self, name_codes: NDArray[np.int32], roles: NDArray[Any]) -> _Arrangement:
        numbered = pa.array(name_codes).dictionary_encode()  # in the order of first appearance
        names = tuple(self._dictionary.take(numbered.dictionary).to_numpy(False))
        name_index = numbered.indices.to_numpy()
        # Of two optimizers' records, the first says how the step began and the last how it ended.
        positions = np.arange(len(roles))
        first_update = np.full(len(names), len(roles))
        is_update = roles == UPDATED
        np.minimum.at(first_update, name_index[is_update], positions[is_update])
        is_kept = (roles != PARAMETER) | (positions < first_update[name_index])
        return _Arrangement(names, is_kept, (name_index[is_kept], roles[is_kept]))


def merge(earlier: ParameterHashes, later: ParameterHashes) -> ParameterHashes:
    """Of a step that spans batches. A device's records may come late, so `seq` decides which is the last."""
    if not later.names:
        return earlier
    if not earlier.names:
        return later
    names = tuple(dict.fromkeys(earlier.names + later.names))
    merged = _blank(names)
    merged.hashes[: len(earlier.names)] = earlier.hashes
    merged.seqs[: len(earlier.names)] = earlier.seqs
    row_of = {name: row for row, name in enumerate(names)}
    rows = [row_of[name] for name in later.names]
    is_newer = later.seqs > merged.seqs[rows]
    update_seqs = merged.seqs[rows, UPDATED]
    is_newer[:, PARAMETER] &= (update_seqs < 0) | (later.seqs[:, PARAMETER] < update_seqs)
    merged.hashes[rows] = np.where(is_newer, later.hashes, merged.hashes[rows])
    merged.seqs[rows] = np.where(is_newer, later.seqs, merged.seqs[rows])
    return merged


def _blank(names: tuple[str, ...]) -> ParameterHashes:
    shape = (len(names), len(PARAMETER_ROLES))
    return ParameterHashes(names, np.zeros(shape, np.uint64), np.full(shape, -1))
