"""Measures how far apart two tensors are, and in what way, from their sketches and statistics."""

import math
from operator import mul
from typing import NamedTuple

from probe.comparison.tensor import RecordedTensor

# What masks are filled with is as negative as the dtype allows, and so differs between dtypes.
_MASK_THRESHOLDS = {"float16": -6e4}
_DEFAULT_MASK_THRESHOLD = -1e30


class Distance(NamedTuple):
    """The errors between two tensors. They are relative to `norm`, the larger of the two norms."""

    norm: float
    # The norm of the difference. Without sketches, it is the least that the statistics allow.
    elementwise: float
    # The run's norm over the reference's. It is negative where the two point opposite ways.
    factor: float | None
    # The error that a constant factor does not explain. None without sketches.
    residual: float | None
    # How much of the norm its largest element is.
    concentration: float
    is_identical: bool = False

    @property
    def scale(self) -> float:
        """The error of scale: by what share the smaller norm falls short of the larger."""
        if self.factor is None:
            return 0.0
        ratio = abs(self.factor)
        if ratio <= 1:
            return 1 - ratio
        return 1 - 1 / ratio


def measure(run: RecordedTensor, reference: RecordedTensor) -> Distance:
    """The distance between two tensors with equally many elements."""
    norm = max(run.magnitude, reference.magnitude)
    concentration = 1.0
    if norm:
        concentration = max(run.abs_max, reference.abs_max) / norm
    if is_identical(run, reference):
        return Distance(norm, 0.0, factor=1.0, residual=0.0, concentration=concentration, is_identical=True)
    if not 0 < norm < math.inf:
        return Distance(norm, 0.0, factor=None, residual=0.0, concentration=1.0)

    factor = None
    if run.norm is not None and reference.norm:
        factor = run.norm / reference.norm
    lower_bound = _lower_bound(run, reference, norm)
    if run.sketch is None or reference.sketch is None:
        return Distance(norm, lower_bound, factor, residual=None, concentration=concentration)

    # A least-squares fit of the run's sketch as a multiple of the reference's.
    run_sketch = [value / norm for value in run.sketch]
    reference_sketch = [value / norm for value in reference.sketch]
    reference_square = sum(map(mul, reference_sketch, reference_sketch))
    slope = 0.0
    if reference_square:
        slope = sum(map(mul, run_sketch, reference_sketch)) / reference_square
    residual = math.dist(run_sketch, [slope * value for value in reference_sketch])

    if factor is None and residual < abs(slope - 1) / 4:
        factor = abs(slope)
    if factor and slope < 0 and residual < 0.5 * math.hypot(*run_sketch):
        factor = -factor
    elementwise = max(math.dist(run_sketch, reference_sketch), lower_bound)
    return Distance(norm, elementwise, factor, residual, concentration)


def is_identical(run: RecordedTensor, reference: RecordedTensor) -> bool:
    """Whether they have the same bits, and are scaled alike."""
    if run.hash is None or run.hash != reference.hash:
        return False
    return run.dtype == reference.dtype and run.scaled_by == reference.scaled_by


def has_mask_fill(tensor: RecordedTensor) -> bool:
    """Whether it holds the large negative value of an attention mask, which then dominates its statistics."""
    return tensor.min is not None and tensor.min < _MASK_THRESHOLDS.get(tensor.dtype, _DEFAULT_MASK_THRESHOLD)


def unordered_distance(run: RecordedTensor, reference: RecordedTensor) -> float:
    """The distance in the statistics that the order of the elements doesn't change, each relative to its own size."""
    abs_max = max(run.abs_max, reference.abs_max)
    if run.norm is None or reference.norm is None or not abs_max:
        return math.inf
    min_gap = abs((run.min or 0) - (reference.min or 0))
    max_gap = abs((run.max or 0) - (reference.max or 0))
    norm = max(run.norm, reference.norm)
    return max(max(min_gap, max_gap) / abs_max / 4, _lower_bound(run, reference, norm))


def _lower_bound(run: RecordedTensor, reference: RecordedTensor, norm: float) -> float:
    """The least element-wise distance at which the means, norms and extremes can differ as they do."""
    gaps = [0.0]
    if run.mean is not None and reference.mean is not None:
        gaps.append(abs(run.mean - reference.mean) * math.sqrt(run.numel))
    if run.norm is not None and reference.norm is not None:
        gaps.append(abs(run.norm - reference.norm))
    if run.min is not None and reference.min is not None:
        gaps.append(abs(run.min - reference.min))
    if run.max is not None and reference.max is not None:
        gaps.append(abs(run.max - reference.max))
    return max(gaps) / norm
