"""Cuts a range of steps or ranks into cells."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Whole = NDArray[np.int64]


class Axis(NamedTuple):
    # Cell i holds the numbers from edges[i] to before edges[i + 1].
    edges: Whole
    # The edges around the numbers that have a cell to themselves.
    pinned: Whole

    @classmethod
    def over(cls, first: int, last: int, num_cells: int, singled_out: Iterable[int]) -> "Axis":
        """Those singled out add to `num_cells`."""
        own = [edge for number in singled_out if first <= number <= last for edge in (number, number + 1)]
        pinned = np.array([first, last + 1, *own], np.int64)
        width = -(-(last + 1 - first) // num_cells)
        return cls(np.union1d(np.arange(first, last + 1, width), pinned), pinned)

    @property
    def num_cells(self) -> int:
        return len(self.edges) - 1

    @property
    def spans(self) -> Whole:
        """The first and last number of each cell."""
        return np.stack([self.edges[:-1], self.edges[1:] - 1], axis=1)

    def cells(self, numbers: Whole) -> Whole:
        return np.clip(np.searchsorted(self.edges, numbers, "right") - 1, 0, self.num_cells - 1)

    def coarser(self, factor: int) -> "Axis":
        return Axis(np.union1d(self.edges[::factor], self.pinned), self.pinned)
