"""Judges one pair of tensors, and says what kind of difference it has."""

import math
from dataclasses import dataclass

from probe.comparison.numerics.distance import Distance, has_mask_fill, is_identical, measure, unordered_distance
from probe.comparison.numerics.exact import ExactMetrics
from probe.comparison.numerics.limits import RESOLUTION, UNLIMITED, Limits
from probe.comparison.numerics.tolerance import Tolerance
from probe.comparison.tensor import RecordedTensor, TensorPair

# The values of the table's column `difference`. These are no fault:
IDENTICAL = "identical"
ROUNDING = "rounding"
DTYPE = "dtype"
MASK = "mask"
INHERITED = "inherited"
HARMLESS = (IDENTICAL, ROUNDING, DTYPE, MASK, INHERITED)
# And these are:
FACTOR = "factor"
ORDER = "order"
VALUES = "values"
SHAPE = "shape"
NON_FINITE = "non-finite"
CHECKSUM = "checksum"

# The share of an expert's tokens that rounding may send to another expert.
MAX_REROUTED_SHARE = 0.25


@dataclass(slots=True, eq=False)
class PairResult:
    """The verdict on one pair. It has no distance where the two can't be measured, as when their sizes differ."""

    pair: TensorPair
    difference: str
    distance: Distance | None = None
    limits: Limits = UNLIMITED
    exact: ExactMetrics | None = None

    @property
    def differs(self) -> bool:
        return self.difference not in HARMLESS


def judge(pair: TensorPair, tolerance: Tolerance, noise_floor: Limits | None, exact: ExactMetrics | None) -> PairResult:
    """Measure a pair and hold it against its limits, which are no tighter than `noise_floor`."""
    if not is_identical(pair.run, pair.reference):
        difference = _unmeasurable_difference(pair, tolerance)
        if difference == INHERITED:
            tolerance.has_rerouted = True
        if difference is not None:
            return PairResult(pair, difference)

    distance = measure(pair.run, pair.reference)
    if exact is not None and distance.norm and not distance.is_identical:
        distance = distance._replace(elementwise=exact.error_norm / distance.norm)
    limits = tolerance.limits(pair, distance)
    if noise_floor is not None:
        elementwise_limit = max(limits.elementwise, noise_floor.elementwise)
        limits = Limits(elementwise_limit, max(limits.scale, noise_floor.scale), limits.inherited)
    difference = classify(pair, distance, limits)
    if difference in (ROUNDING, DTYPE) and not tolerance.is_only_rounding(distance):
        difference = INHERITED
    return PairResult(pair, difference, distance, limits, exact)


def classify(pair: TensorPair, distance: Distance, limits: Limits) -> str:
    """The kind of difference of a pair that has been measured."""
    if distance.is_identical:
        return IDENTICAL
    if limits.allow(distance):
        if pair.run.dtype == pair.reference.dtype:
            return ROUNDING
        return DTYPE
    noise = max(limits.inherited, RESOLUTION)
    if _is_constant_factor(pair, distance, limits, noise):
        return FACTOR
    has_sketches = distance.residual is not None
    if has_sketches and unordered_distance(pair.run, pair.reference) <= min(noise, distance.elementwise / 20):
        return ORDER
    return VALUES


def _is_constant_factor(pair: TensorPair, distance: Distance, limits: Limits, noise: float) -> bool:
    if distance.factor is None:
        return False
    is_scaled = distance.factor < 0 or distance.scale > limits.scale or distance.scale > distance.elementwise / 2
    if not is_scaled:
        return False
    if distance.residual is not None:
        return distance.residual <= max(distance.elementwise / 10, 4 * noise)
    # Without sketches, the factor must explain the other statistics too.
    reference = pair.reference
    if 0 < abs(distance.factor) < math.inf:
        reference = reference.scaled(abs(distance.factor))
    return unordered_distance(pair.run, reference) <= distance.scale / 4


def _unmeasurable_difference(pair: TensorPair, tolerance: Tolerance) -> str | None:
    """The kind of difference of a pair for which a distance has no meaning. None for all others."""
    run = pair.run
    reference = pair.reference
    if run.has_only_checksum:
        return CHECKSUM
    run_is_mask = _is_additive_mask(run)
    reference_is_mask = _is_additive_mask(reference)
    if (run_is_mask or reference_is_mask) and run.num_nan == reference.num_nan:
        if run_is_mask and reference_is_mask:
            return _compare_masks(run, reference)
        if "bool" in (run.dtype, reference.dtype):
            return MASK
    if run.numel != reference.numel:
        if tolerance.may_be_rerouted(pair) and _is_rerouted(run.shape, reference.shape):
            return INHERITED
        return SHAPE
    if (run.num_nan > 0, run.num_inf > 0) != (reference.num_nan > 0, reference.num_inf > 0):
        return NON_FINITE
    return None


def _is_additive_mask(tensor: RecordedTensor) -> bool:
    """Whether it hides positions with a large negative value, or is made of zeros and infinities."""
    return has_mask_fill(tensor) or (tensor.num_inf > 0 and not tensor.max and not tensor.num_nan)


def _compare_masks(run: RecordedTensor, reference: RecordedTensor) -> str:
    """Masks differ if they hide another number of positions, which their zeros tell."""
    if run.shape != reference.shape or run.max or reference.max:
        return MASK
    if run.has_imported_stats or reference.has_imported_stats or run.num_zero == reference.num_zero:
        return MASK
    return VALUES


def _is_rerouted(run_shape: list[int], reference_shape: list[int]) -> bool:
    """Whether two lists of tokens differ in length by no more than rounding may send to another expert."""
    if len(run_shape) not in (1, 2) or not reference_shape or run_shape[1:] != reference_shape[1:]:
        return False
    longer = max(run_shape[0], reference_shape[0])
    return abs(run_shape[0] - reference_shape[0]) <= max(2, MAX_REROUTED_SHARE * longer)
