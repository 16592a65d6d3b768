"""Cuts a range of steps or ranks into cells."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
_LARGEST = float(np.finfo(np.float32).max)


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """As the page holds them. A finite value stays finite, however large it is."""
    return np.where(np.isinf(values), values, values.clip(-_LARGEST, _LARGEST)).astype(np.float32)


class Axis(NamedTuple):
    """Consecutive cells of about one width. A number that a finding names can have a cell to itself."""

    # Cell i holds the numbers from edges[i] to before edges[i + 1].
    edges: Integers
    # The edges around the numbers that have a cell to themselves.
    pinned: Integers

    @classmethod
    def over(cls, first: int, last: int, num_cells: int, singled_out: Iterable[int]) -> "Axis":
        """About `num_cells` from `first` to `last`, and one more for each number that is singled out."""
        edges = [first, last + 1]
        for number in singled_out:
            if first <= number <= last:
                edges += [number, number + 1]
        pinned = np.array(edges, np.int64)
        width = -(-(last + 1 - first) // num_cells)  # rounded up
        return cls(np.union1d(np.arange(first, last + 1, width), pinned), pinned)

    @property
    def num_cells(self) -> int:
        return len(self.edges) - 1

    @property
    def spans(self) -> Integers:
        """The first and last number of each cell."""
        return np.stack([self.edges[:-1], self.edges[1:] - 1], axis=1)

    def cells(self, numbers: Integers) -> Integers:
        """The cell of each number. Those outside the range go into the first or the last."""
        return np.clip(np.searchsorted(self.edges, numbers, "right") - 1, 0, self.num_cells - 1)

    def coarser(self, factor: int) -> "Axis":
        """With cells `factor` times as wide, except for the pinned ones."""
        return Axis(np.union1d(self.edges[::factor], self.pinned), self.pinned)
