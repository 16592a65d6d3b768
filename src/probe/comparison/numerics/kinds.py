"""Judges one pair, and says what kind of difference it has."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from probe.comparison.numerics.distance import Distance, is_identical, is_masked, measure, statistics_apart
from probe.comparison.numerics.exact import Exact
from probe.comparison.numerics.limits import RESOLUTION, UNLIMITED, Limits
from probe.comparison.numerics.tolerance import Tolerance
from probe.comparison.tensor import Pair

IDENTICAL, ROUNDING, DTYPE, MASK, INHERITED = "identical", "rounding", "dtype", "mask", "inherited"
FACTOR, ORDER, VALUES, SHAPE, NON_FINITE = "factor", "order", "values", "shape", "non-finite"
CHECKSUM = "checksum"
HARMLESS = (IDENTICAL, ROUNDING, DTYPE, MASK, INHERITED)
MAX_CHANGE_OF_LENGTH = 0.25


@dataclass(slots=True, eq=False)
class Judged:
    pair: Pair
    difference: str
    distance: Distance | None = None
    limits: Limits = UNLIMITED
    exact: Exact | None = None

    @property
    def differs(self) -> bool:
        return self.difference not in HARMLESS


def judge(pair: Pair, tolerance: Tolerance, floor: Limits | None, exact: Exact | None) -> Judged:
    run, reference = pair.run, pair.reference
    if not is_identical(run, reference) and (difference := _without_distance(pair, tolerance)):
        tolerance.has_rerouted |= difference == INHERITED
        return Judged(pair, difference)
    distance = measure(run, reference)
    if exact is not None and distance.size and not distance.is_identical:
        distance = distance._replace(apart=exact.error_norm / distance.size)
    limits = tolerance.limits(pair, distance)
    if floor is not None:
        limits = limits._replace(apart=max(limits.apart, floor.apart), scale=max(limits.scale, floor.scale))
    difference = kind_of(pair, distance, limits)
    if difference in (ROUNDING, DTYPE) and not tolerance.is_rounding(distance):
        difference = INHERITED
    return Judged(pair, difference, distance, limits, exact)


def kind_of(pair: Pair, distance: Distance, limits: Limits) -> str:
    if distance.is_identical:
        return IDENTICAL
    if limits.excess(distance) <= 1:
        return ROUNDING if pair.run.dtype == pair.reference.dtype else DTYPE
    noise = max(limits.inherited, RESOLUTION)
    if distance.factor is not None and (
        distance.factor < 0 or distance.scale > limits.scale or distance.scale > distance.apart / 2
    ):
        if distance.residual is not None and distance.residual <= max(distance.apart / 10, 4 * noise):
            return FACTOR
        if distance.residual is None and _ends_agree(pair, abs(distance.factor), distance.scale / 4):
            return FACTOR
    if distance.residual is not None and statistics_apart(pair.run, pair.reference) <= min(noise, distance.apart / 20):
        return ORDER
    return VALUES


def _without_distance(pair: Pair, tolerance: Tolerance) -> str | None:
    run, reference = pair.run, pair.reference
    if run.has_only_checksum:
        return CHECKSUM
    masks = [is_masked(each) or (each.num_inf > 0 and not each.max and not each.num_nan) for each in (run, reference)]
    if any(masks) and (all(masks) or "bool" in (run.dtype, reference.dtype)) and run.num_nan == reference.num_nan:
        is_comparable = all(masks) and run.shape == reference.shape and not run.max and not reference.max
        is_comparable &= not (run.is_summary or reference.is_summary)
        return VALUES if is_comparable and run.num_zero != reference.num_zero else MASK
    if run.numel != reference.numel:
        return INHERITED if tolerance.may_be_rerouted(pair) and _is_rerouted(run.shape, reference.shape) else SHAPE
    if (run.num_nan > 0, run.num_inf > 0) != (reference.num_nan > 0, reference.num_inf > 0):
        return NON_FINITE
    return None


def _is_rerouted(own: list[int], other: list[int]) -> bool:
    """Whether two lists of tokens differ in length by no more than rounding may send to another expert."""
    if not (0 < len(own) < 3 and own[1:] == other[1:] and other):
        return False
    return abs(own[0] - other[0]) <= max(2, MAX_CHANGE_OF_LENGTH * max(own[0], other[0]))


def _ends_agree(pair: Pair, factor: float, limit: float) -> bool:
    scaled = pair.reference.scaled(factor) if 0 < factor < math.inf else pair.reference
    return statistics_apart(pair.run, scaled) <= limit


def name_factor(factor: float, margin: float, known: Iterable[tuple[float, str]]) -> str:
    """As in "2.0, the size of the group"."""
    for value, meaning in known:
        for candidate, words in ((value, meaning), (1 / value, f"one over {meaning}")):
            if value != 1 and abs(factor / candidate - 1) <= min(margin, 0.02):
                return f"{round(candidate, 6)}, {words}"
    digits = 3 if factor == 1 else max(3, 2 - math.floor(math.log10(abs(factor - 1))))
    return str(float(f"{factor:.{min(digits, 8)}g}"))
