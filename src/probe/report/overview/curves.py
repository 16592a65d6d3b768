"""Many metrics over time: a line for each of a few ranks, and the lowest and highest of all."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.report.overview.axes import Axis, Integers, as_float32

MAX_CURVES = 12_000
# Fewer ranks get a line, before there are fewer cells than this.
_MIN_CELLS = 32
# After the ranks' own lines come these: the lowest and highest value of all ranks, and the rank that has each.
NUM_SUMMARY_LINES = 4
LOW, HIGH, LOW_RANK, HIGH_RANK = range(-NUM_SUMMARY_LINES, 0)


class Key(NamedTuple):
    """What one curve shows."""

    name: str
    metric: str
    # Which of a module's outputs.
    slot: str = ""


class Points(NamedTuple):
    """Values of many curves. `key_of` has each value's index in `keys`."""

    keys: list[Key]
    key_of: Integers
    steps: Integers
    values: NDArray[Any]


class CurveSet(NamedTuple):
    """The finished curves, as curves.js reads them."""

    keys: list[Key]
    # Those that have a line of their own.
    ranks: list[int]
    # The first and last step of each cell.
    steps: Integers
    # By curve, line and cell. NaN stands for no record, and infinity for a value that is not finite.
    values: NDArray[np.float32]
    # By curve, whether a rank has had several values in one step, as from microbatches.
    is_repeated: list[bool]
    num_left_out: int


class Curves:
    """Builds a `CurveSet` from the ranks' values, in memory that does not grow with their number."""

    def __init__(self, shown_ranks: list[int], steps: Axis, wanted: str) -> None:
        """The names in the text `wanted` get a curve even when there are too many."""
        self._ranks = shown_ranks
        self._steps = steps
        self._wanted = wanted
        # Each key's curve, or -1 if it is left out.
        self._numbers: dict[Key, int] = {}
        self._num_kept = 0
        # By line, the cells of all curves, one curve after the other.
        self._values = np.empty((len(shown_ranks) + NUM_SUMMARY_LINES, 0), np.float32)
        self._repeated: set[int] = set()
        # The rank that was added last, and by curve the last step that it had.
        self._rank: int | None = None
        self._last_steps = np.empty(0, np.int64)

    def add(self, rank: int, points: Points) -> None:
        """One rank's points after another's, and each one's in the order of its steps."""
        numbers = np.array([self._number(key) for key in points.keys], np.int64)[points.key_of]
        is_kept = (numbers >= 0) & ~np.isnan(points.values)
        numbers = numbers[is_kept]
        steps = points.steps[is_kept]
        values = as_float32(points.values[is_kept])
        values[np.isinf(values)] = np.inf
        cells = numbers * self._steps.num_cells + self._steps.cells(steps)
        self._make_room()
        self._note_repeats(rank, numbers, steps)
        if rank in self._ranks:
            own_line = self._values[self._ranks.index(rank)]
            np.fmax.at(own_line, cells, values)
        for line, rank_line, extreme in ((LOW, LOW_RANK, np.fmin), (HIGH, HIGH_RANK, np.fmax)):
            before = self._values[line, cells]
            extreme.at(self._values[line], cells, values)
            has_changed = self._values[line, cells] != before
            self._values[rank_line, cells[has_changed]] = rank

    def merge(self, other: "Curves") -> None:
        """Of higher ranks, with the same lines and steps."""
        pairs = [(self._number(key), number) for key, number in other._numbers.items() if number >= 0]
        self._numbers = self._numbers | {key: -1 for key in other._numbers if key not in self._numbers}
        self._repeated.update(own for own, number in pairs if number in other._repeated)
        self._make_room()
        starts = np.array([pair for pair in pairs if pair[0] >= 0], np.int64).reshape(-1, 2) * self._steps.num_cells
        own_cells, other_cells = (starts.T[..., None] + np.arange(self._steps.num_cells)).reshape(2, -1)
        own = self._values[:, own_cells]
        new = other._values[:, other_cells]
        merged = np.fmax(own, new)
        merged[LOW] = np.fmin(own[LOW], new[LOW])
        for line, rank_line in ((LOW, LOW_RANK), (HIGH, HIGH_RANK)):
            merged[rank_line] = np.where(merged[line] == own[line], own[rank_line], new[rank_line])
        self._values[:, own_cells] = merged

    def build(self, max_values: int) -> CurveSet:
        """Ranks lose their own line, and steps share cells, until there are about `max_values`."""
        axis = self._steps
        ranks = self._ranks
        values = self._values[:, : self._num_kept * axis.num_cells]
        values = values.reshape(len(ranks) + NUM_SUMMARY_LINES, self._num_kept, axis.num_cells)
        while len(ranks) > 2 and len(values) * self._num_kept * _MIN_CELLS > max_values:
            ranks = ranks[:-1]
            values = np.delete(values, len(ranks), axis=0)

        is_used = ~np.isnan(values[HIGH]).all(axis=0)
        first_steps = axis.edges[:-1]
        coarse = _coarse_enough(axis, first_steps[is_used], len(values) * self._num_kept, max_values)
        coarse_cell_of = coarse.cells(first_steps)
        used_cells = np.unique(coarse_cell_of[is_used])
        steps = coarse.spans[used_cells]
        num_left_out = len(self._numbers) - self._num_kept
        if not len(used_cells):
            return CurveSet([], ranks, steps, np.empty((0, 0, 0), np.float32), [], num_left_out)

        merged = [_merge_cells(values[..., is_used & (coarse_cell_of == cell)]) for cell in used_cells]
        by_curve = np.stack(merged, axis=2).transpose(1, 0, 2)
        keys = [key for key, number in self._numbers.items() if number >= 0]
        is_repeated = [number in self._repeated for number in range(len(keys))]
        return CurveSet(keys, ranks, steps, by_curve, is_repeated, num_left_out)

    def _note_repeats(self, rank: int, numbers: Integers, steps: Integers) -> None:
        if rank != self._rank:
            self._rank = rank
            self._last_steps = np.empty(0, np.int64)
        if num_new := self._num_kept - len(self._last_steps):
            self._last_steps = np.append(self._last_steps, np.full(num_new, -1))
        order = np.argsort(numbers, kind="stable")
        is_same_step = (np.diff(numbers[order]) == 0) & (np.diff(steps[order]) == 0)
        self._repeated.update(np.unique(numbers[order[1:][is_same_step]]).tolist())
        self._repeated.update(np.unique(numbers[steps == self._last_steps[numbers]]).tolist())
        np.maximum.at(self._last_steps, numbers, steps)

    def _number(self, key: Key) -> int:
        if key in self._numbers:
            return self._numbers[key]
        number = -1
        if self._num_kept < MAX_CURVES or (key.name in self._wanted and self._num_kept < 1.1 * MAX_CURVES):
            number = self._num_kept
            self._num_kept += 1
        self._numbers[key] = number
        return number

    def _make_room(self) -> None:
        capacity = self._values.shape[1]
        missing = self._num_kept * self._steps.num_cells - capacity
        if missing > 0:
            growth = max(missing, capacity // 4)
            self._values = np.pad(self._values, ((0, 0), (0, growth)), constant_values=np.nan)


def _coarse_enough(axis: Axis, used_steps: Integers, values_per_cell: int, max_values: int) -> Axis:
    """The finest axis on which the cells of these steps hold at most `max_values`, or else the coarsest."""
    for factor in range(1, axis.num_cells):
        coarse = axis.coarser(factor)
        num_used_cells = len(set(coarse.cells(used_steps)))
        if num_used_cells * values_per_cell <= max_values:
            return coarse
    return axis.coarser(axis.num_cells)


def _merge_cells(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """From values by line, curve and cell, the values of one cell by line and curve."""
    merged = np.fmax.reduce(values, axis=2)
    merged[LOW] = np.fmin.reduce(values[LOW], axis=1)
    for line, rank_line in ((LOW, LOW_RANK), (HIGH, HIGH_RANK)):
        extreme_cells = (values[line] == merged[line, :, None]).argmax(axis=1)
        merged[rank_line] = values[rank_line, np.arange(len(extreme_cells)), extreme_cells]
    return merged
