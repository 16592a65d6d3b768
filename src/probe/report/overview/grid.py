"""One figure for every rank and step."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.report.overview.axes import Axis, Whole

# Of a cell's values, the worst is the largest, or the furthest from the other ranks' by ratio or by difference.
Worst = Literal["largest", "ratio", "difference"]
_TINY = 1e-300


class Layer(NamedTuple):
    """Rows of ranks by columns of steps. NaN stands for no record, and infinity for a value that is not finite."""

    steps: Whole
    values: NDArray[np.float64]
    # The rank that each value is from.
    ranks: Whole


class Grid:
    def __init__(self, ranks: list[int], steps: Axis, worst: Worst) -> None:
        self._ranks, self._steps, self._worst = np.array(ranks), steps, worst
        self._lows, self._highs = np.full((2, len(ranks), steps.num_cells), np.nan)

    def add(self, rank: int, steps: Whole, values: NDArray[Any]) -> None:
        line, cells = np.searchsorted(self._ranks, rank), self._steps.cells(steps)
        np.fmin.at(self._lows[line], cells, values)
        np.fmax.at(self._highs[line], cells, values)

    def layer(self, rows: Axis) -> Layer | None:
        """Without the steps that no rank has recorded."""
        is_used = ~np.isnan(self._highs).all(axis=0)
        if not is_used.any():
            return None
        lows, highs = self._lows[:, is_used], self._highs[:, is_used]
        below, above = self._oddness(lows), self._oddness(highs)
        own, oddness = np.where(below > above, lows, highs), np.maximum(below, above)
        values = np.full((rows.num_cells, own.shape[1]), np.nan)
        ranks, row_of = np.zeros(values.shape, np.int64), rows.cells(self._ranks)
        for row in np.unique(row_of):
            lines = np.flatnonzero(row_of == row)
            worst = lines[oddness[lines].argmax(axis=0)]
            values[row], ranks[row] = own[worst, np.arange(own.shape[1])], self._ranks[worst]
        return Layer(self._steps.spans[is_used], values, ranks)

    def _oddness(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._worst != "largest":
            scaled = np.log(np.maximum(values, _TINY)) if self._worst == "ratio" else values
            with warnings.catch_warnings(action="ignore"):  # a column may have nothing finite
                typical = np.nan_to_num(np.nanmedian(np.where(np.isfinite(scaled), scaled, np.nan), axis=0))
                values = np.abs(scaled - typical)
        return np.where(np.isnan(values), -np.inf, values)
