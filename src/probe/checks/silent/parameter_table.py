"""One array for each rank with a row for each parameter, so that a step is judged without a loop over names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.analysis.state.identity_cache import IdentityCache
from probe.storage.events import Trainable
from probe.storage.schema import MASTER_SUFFIX

MAX_LAYOUTS = 512


class Layout(NamedTuple):
    """For the names of a step's summary: their rows in the table, and what `Trainable` says of each."""

    rows: NDArray[np.intp]
    is_trainable: NDArray[np.bool_]
    is_frozen: NDArray[np.bool_]
    is_unoptimized: NDArray[np.bool_]
    is_in_eval_mode: NDArray[np.bool_]
    is_at_zero_rate: NDArray[np.bool_]
    is_low_precision: NDArray[np.bool_]


class ParameterTable:
    """A new row is all zeros."""

    def __init__(self, columns: list[tuple[str, Any]]) -> None:
        # By row.
        self.names: list[str] = []
        self.by_rank: dict[int, NDArray[np.void]] = {}
        self._dtype = np.dtype(columns)
        self._rows: dict[str, int] = {}
        # Ranks share these objects, so they are known by their ids, and kept alive here.
        self._layouts: dict[tuple[int, int], tuple[Layout, object, object]] = IdentityCache()

    def layout(self, names: tuple[str, ...], trainable: Trainable) -> Layout:
        key = (id(names), id(trainable))
        if key not in self._layouts:
            if len(self._layouts) >= MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = (self._lay_out(names, trainable), names, trainable)
        return self._layouts[key][0]

    def of_rank(self, number: int) -> NDArray[np.void]:
        """With a row for each name that any layout has had."""
        table = self.by_rank.get(number, np.zeros(0, self._dtype))
        if len(table) < len(self.names):
            table = np.concatenate((table, np.zeros(len(self.names) - len(table), self._dtype)))
        self.by_rank[number] = table
        return table

    def copy_ranks(self, sources: Mapping[int, int]) -> None:
        for rank, source in sources.items():
            if source in self.by_rank:
                self.by_rank[rank] = self.by_rank[source].copy()

    def _lay_out(self, names: tuple[str, ...], trainable: Trainable) -> Layout:
        for name in names:
            if name not in self._rows:
                self._rows[name] = len(self.names)
                self.names.append(name)

        def among(chosen: frozenset[str]) -> NDArray[np.bool_]:
            return np.array([name in chosen for name in names], bool)

        unoptimized = trainable.unoptimized
        if unoptimized is None:
            unoptimized = frozenset(name for name in trainable.names if name + MASTER_SUFFIX not in names)
        return Layout(
            rows=np.array([self._rows[name] for name in names], np.intp),
            is_trainable=among(trainable.names),
            is_frozen=among(trainable.frozen),
            is_unoptimized=among(unoptimized),
            is_in_eval_mode=among(trainable.in_eval_mode),
            is_at_zero_rate=among(trainable.at_zero_rate),
            is_low_precision=among(trainable.low_precision),
        )
