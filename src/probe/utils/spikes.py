"""Tells whether a number leaps out of its recent course. Ranks and checks judge by the same rule."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

NUM_WARM_UP = 16
NUM_REMEMBERED = 48
# The level is the median of this many, so that it follows a falling loss.
NUM_RECENT = 8
# A spike is this many robust deviations above that level.
MIN_DEVIATIONS = 8.0
# From the median absolute difference of two normal values to their standard deviation.
_DIFFERENCE_TO_DEVIATION = 1.4826 / 2**0.5


def usual_if_spike(value: float, history: Sequence[float], min_factor: float) -> float | None:
    """The usual level, if `value` is a spike and at least `min_factor` times as high."""
    if len(history) < NUM_WARM_UP or value <= max(history[-NUM_WARM_UP:]):
        return None
    past = np.array(history)
    usual = float(np.median(past[-NUM_RECENT:]))
    # Logarithms tame the long tail of a small loss. A loss that is not always positive is taken as it is.
    distance = deviations(np.log(value), np.log(past)) if past.min() > 0 else deviations(value, past)
    if distance > MIN_DEVIATIONS and value - usual > (min_factor - 1) * abs(usual):
        return usual
    return None


def deviations(value: NDArray[np.floating] | float, past: NDArray[np.floating]) -> NDArray[np.floating]:
    """The noise is taken from the changes between neighbours, which a trend hardly adds to."""
    noise = _DIFFERENCE_TO_DEVIATION * np.median(abs(np.diff(past, axis=0)), 0)
    return abs(value - np.median(past[-NUM_RECENT:], 0)) / (noise + 1e-12)
