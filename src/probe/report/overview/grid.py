"""One metric for every rank and step, which the page draws as a heat map."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.report.overview.axes import Axis, Integers, as_float32

# Of a cell's values, the worst is the largest, or the furthest from the other ranks' by ratio or by difference.
Worst = Literal["largest", "ratio", "difference"]
_TINY = 1e-300


class Layer(NamedTuple):
    """Rows of ranks by columns of steps. NaN stands for no record, and infinity for a value that is not finite."""

    values: NDArray[np.float64]
    # The rank that each value is from.
    ranks: Integers


class Grid:
    """Builds a `Layer`. It keeps each cell's lowest and highest value, since either may turn out to be the worst."""

    def __init__(self, ranks: list[int], steps: Axis, worst: Worst) -> None:
        self._ranks = np.array(ranks)
        self._steps = steps
        self._worst = worst
        self._lows = np.full((len(ranks), steps.num_cells), np.nan, np.float32)
        self._highs = self._lows.copy()

    def add(self, rank: int, steps: Integers, values: NDArray[Any]) -> None:
        line = np.searchsorted(self._ranks, rank)
        cells = self._steps.cells(steps)
        values = as_float32(values)
        np.fmin.at(self._lows[line], cells, values)
        np.fmax.at(self._highs[line], cells, values)

    def merge(self, other: "Grid") -> None:
        """Of higher ranks, and the same steps."""
        self._ranks = np.concatenate((self._ranks, other._ranks))
        self._lows = np.concatenate((self._lows, other._lows))
        self._highs = np.concatenate((self._highs, other._highs))

    @property
    def is_recorded(self) -> NDArray[np.bool_]:
        """By column, whether any rank has a value."""
        return np.asarray(~np.isnan(self._highs).all(axis=0))

    def layer(self, rows: Axis, is_shown: NDArray[np.bool_]) -> Layer:
        """Merges the ranks into `rows`, and keeps the columns that `is_shown` picks."""
        lows = self._lows[:, is_shown].astype(np.float64)
        highs = self._highs[:, is_shown].astype(np.float64)
        low_scores = self._outlier_scores(lows)
        high_scores = self._outlier_scores(highs)
        worst_by_rank = np.where(low_scores > high_scores, lows, highs)
        scores = np.maximum(low_scores, high_scores)

        columns = np.arange(lows.shape[1])
        values = np.full((rows.num_cells, len(columns)), np.nan)
        ranks = np.zeros(values.shape, np.int64)
        row_of_line = rows.cells(self._ranks)
        for row in np.unique(row_of_line):
            lines = np.flatnonzero(row_of_line == row)
            worst_lines = lines[scores[lines].argmax(axis=0)]
            values[row] = worst_by_rank[worst_lines, columns]
            ranks[row] = self._ranks[worst_lines]
        return Layer(values, ranks)

    def _outlier_scores(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The higher, the worse. A cell with no record scores lowest."""
        scores = values
        if self._worst == "ratio":
            scores = _distance_from_median(np.log(np.maximum(values, _TINY)))
        elif self._worst == "difference":
            scores = _distance_from_median(values)
        return np.where(np.isnan(scores), -np.inf, scores)


def _distance_from_median(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The median is that of a column's finite values."""
    finite = np.where(np.isfinite(values), values, np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a column may have nothing finite
        medians = np.nan_to_num(np.nanmedian(finite, axis=0))
        return np.abs(values - medians)
