"""How far apart two tensors are, and in what way, from their statistics."""

import math
from typing import NamedTuple

from probe.comparison.tensor import Tensor

# What masks are filled with is as negative as the dtype allows, and so differs between dtypes.
_MASK_BELOW = {"float16": -6e4}
_MASK_BELOW_ELSE = -1e30


class Distance(NamedTuple):
    """All are relative to the larger of the two norms, which is `size`."""

    size: float
    # Element by element. Without sketches, it is the least that the statistics allow.
    apart: float
    # The run's norm over the reference's. It is negative where the two point opposite ways.
    factor: float | None
    # What a factor does not explain. None without sketches.
    residual: float | None
    # How much of the norm its largest element is.
    concentration: float
    is_identical: bool = False

    @property
    def scale(self) -> float:
        ratio = abs(1.0 if self.factor is None else self.factor)
        return 1 - (ratio if ratio <= 1 else 1 / ratio)


def measure(run: Tensor, reference: Tensor) -> Distance:
    """Of tensors with equally many elements."""
    size = max(run.size, reference.size)
    concentration = max(run.peak, reference.peak) / size if size else 1.0
    if is_identical(run, reference):
        return Distance(size, 0.0, 1.0, 0.0, concentration, True)
    if not 0 < size < math.inf:
        return Distance(size, 0.0, None, 0.0, 1.0)
    factor = None if run.norm is None or not reference.norm else run.norm / reference.norm
    least = _by_statistics(run, reference, size)
    if run.sketch is None or reference.sketch is None:
        return Distance(size, least, factor, None, concentration)
    own, other = [x / size for x in run.sketch], [x / size for x in reference.sketch]
    square = sum(x * x for x in other)
    along = sum(x * y for x, y in zip(own, other, strict=True)) / square if square else 0.0
    residual = math.dist(own, [along * x for x in other])
    if factor is None and residual < abs(along - 1) / 4:
        factor = abs(along)
    if factor and along < 0 and residual < 0.5 * math.hypot(*own):
        factor = -factor
    return Distance(size, max(math.dist(own, other), least), factor, residual, concentration)


def is_identical(run: Tensor, reference: Tensor) -> bool:
    is_same = (run.hash, run.dtype, run.factor) == (reference.hash, reference.dtype, reference.factor)
    return is_same and run.hash is not None


def is_masked(tensor: Tensor) -> bool:
    """Its statistics are those of the filler."""
    return tensor.min is not None and tensor.min < _MASK_BELOW.get(tensor.dtype, _MASK_BELOW_ELSE)


def statistics_apart(run: Tensor, reference: Tensor) -> float:
    """In what the order of the elements does not change, each relative to its own size."""
    if None in (run.norm, reference.norm) or not (peak := max(run.peak, reference.peak)):
        return math.inf
    ends = max(abs((run.min or 0) - (reference.min or 0)), abs((run.max or 0) - (reference.max or 0)))
    return max(ends / peak / 4, _by_statistics(run, reference, max(run.size, reference.size)))


def _by_statistics(run: Tensor, reference: Tensor, size: float) -> float:
    gaps = [0.0]
    if run.mean is not None and reference.mean is not None:
        gaps.append(abs(run.mean - reference.mean) * math.sqrt(run.numel))
    if run.norm is not None and reference.norm is not None:
        gaps.append(abs(run.norm - reference.norm))
    ends = ((run.min, reference.min), (run.max, reference.max))
    gaps += [abs(own - other) for own, other in ends if own is not None and other is not None]
    return max(gaps) / size
