"""Many figures over time: a line for each of a few ranks, and the lowest and highest of all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.report.overview.axes import Axis, Whole

MAX_CURVES = 12_000
# Fewer ranks get a line, before there are fewer cells than this.
_MIN_CELLS = 32
# After the ranks' own lines come these.
LOW, HIGH, LOW_RANK, HIGH_RANK = range(-4, 0)
_LARGEST = float(np.finfo(np.float32).max)
# A name, and which of its figures.
Key = tuple[str, str]


class Drawn(NamedTuple):
    keys: list[Key]
    ranks: list[int]
    steps: Whole
    # By curve, line and cell. NaN stands for no record, and infinity for a value that is not finite.
    values: NDArray[np.float32]
    num_left_out: int


class Curves:
    def __init__(self, shown_ranks: list[int], steps: Axis, wanted: str) -> None:
        """The names in the text `wanted` get a curve even when there are too many."""
        self._ranks, self._steps, self._wanted = shown_ranks, steps, wanted
        self._numbers: dict[Key, int] = {}
        self._num_kept = 0
        self._values = np.empty((len(shown_ranks) + 4, 0), np.float32)

    def add(self, rank: int, keys: Sequence[Key], key_of: Whole, steps: Whole, values: NDArray[Any]) -> None:
        """`key_of` has each value's index in `keys`."""
        numbers = np.array([self._number(key) for key in keys], np.int64)[key_of]
        is_kept = (numbers >= 0) & ~np.isnan(values)
        cells = numbers[is_kept] * self._steps.num_cells + self._steps.cells(steps[is_kept])
        values = values[is_kept]
        values = np.where(np.isinf(values), np.inf, values.clip(-_LARGEST, _LARGEST)).astype(np.float32)
        self._make_room()
        if rank in self._ranks:
            np.fmax.at(self._values[self._ranks.index(rank)], cells, values)
        for line, owners, extreme in ((LOW, LOW_RANK, np.fmin), (HIGH, HIGH_RANK, np.fmax)):
            before = self._values[line, cells]
            extreme.at(self._values[line], cells, values)
            self._values[owners, cells[self._values[line, cells] != before]] = rank

    def drawn(self, max_values: int) -> Drawn:
        """Steps share cells until there are about `max_values`."""
        axis, ranks = self._steps, self._ranks
        values = self._values[:, : self._num_kept * axis.num_cells]
        values = values.reshape(len(ranks) + 4, self._num_kept, axis.num_cells)
        while len(ranks) > 2 and values.shape[0] * values.shape[1] * _MIN_CELLS > max_values:
            ranks = ranks[:-1]
            values = np.delete(values, len(ranks), axis=0)
        is_used, factor = ~np.isnan(values[HIGH]).all(axis=0), 1
        used_steps = axis.edges[:-1][is_used]
        while (
            factor < axis.num_cells
            and values[..., 0].size * len(set(axis.coarser(factor).cells(used_steps))) > max_values
        ):
            factor += 1
        coarse = axis.coarser(factor)
        cell_of = coarse.cells(axis.edges[:-1])
        kept = np.unique(cell_of[is_used])
        merged = [_merged(values[..., is_used & (cell_of == cell)]) for cell in kept]
        keys = [key for key, number in self._numbers.items() if number >= 0]
        stacked = np.stack(merged, axis=2).transpose(1, 0, 2) if merged else np.empty((0, 0, 0), np.float32)
        return Drawn(keys if merged else [], ranks, coarse.spans[kept], stacked, len(self._numbers) - len(keys))

    def _number(self, key: Key) -> int:
        if key not in self._numbers:
            has_room = self._num_kept < MAX_CURVES or (key[0] in self._wanted and self._num_kept < 1.1 * MAX_CURVES)
            self._numbers[key] = self._num_kept if has_room else -1
            self._num_kept += has_room
        return self._numbers[key]

    def _make_room(self) -> None:
        if (missing := self._num_kept * self._steps.num_cells - self._values.shape[1]) > 0:
            more = max(missing, self._values.shape[1] // 4)
            self._values = np.pad(self._values, ((0, 0), (0, more)), constant_values=np.nan)


def _merged(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Several cells as one."""
    merged = np.fmax.reduce(values, axis=2)
    merged[LOW] = np.fmin.reduce(values[LOW], axis=1)
    for line, owners in ((LOW, LOW_RANK), (HIGH, HIGH_RANK)):
        first = (values[line] == merged[line, :, None]).argmax(axis=1)
        merged[owners] = values[owners, np.arange(len(first)), first]
    return merged
