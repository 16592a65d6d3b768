"""The two limits that a pair of tensors must keep, and how errors grow from layer to layer.

One is on the element-wise distance, which a layer may amplify many times. The other is on the ratio of the norms, and
is much tighter, since rounding errors have no common sign. The constants are set so that healthy pairs of the models in
the detection benchmark, and of other architectures, stay below the limits.
"""

import math
from typing import NamedTuple

from probe.comparison.numerics.distance import Distance

# Sketches are stored to 21 bits.
RESOLUTION = 2.0**-21
# What one layer may multiply a small error by, and what it may multiply any error by.
MAX_GAIN = 200.0
MIN_GAIN = 3.0
# Near 1, errors have less room to grow, and the limit is a multiple of the error's square root.
FORWARD_SQRT_GAIN = 1.5
# In backward only the root holds: an error of e flips a share e of a ReLU's gates, each of which counts in full.
BACKWARD_SQRT_GAIN = 2.0
UPDATE_SQRT_GAIN = 10.0
# A product of two tensors adds their errors of scale.
SCALE_GAIN = 2.0
# Independent errors of relative size e move a norm by about e times its concentration.
SCALE_SPREAD = 2.5
# A model amplifies errors along few directions. At this many rounding errors, they count as having only one.
ROUNDINGS_OF_ONE_DIRECTION = 16.0
# The least concentration where many tokens share one error: that of an attention key, or in the sum that a gradient is.
SHARED_ERROR_CONCENTRATION = 0.5
# Two updates in opposite directions are two step lengths apart, and sketches may make more of it.
MAX_UPDATE_LENGTHS = 4.0
# Up to this many of a ReLU's gates may flip by chance, however small the error.
MAX_CHANCE_FLIPS = 4
# The error that a token which has gone to another expert may cause in the layers after it.
REROUTING_ERROR = 0.1
# From this distance on, unrelated values would pass.
MAX_USEFUL_DISTANCE = 0.3


class Limits(NamedTuple):
    """The largest `Distance.elementwise` and `Distance.scale` that rounding explains."""

    elementwise: float
    scale: float
    # The distance of what the tensor was computed from.
    inherited: float = 0.0

    def allow(self, distance: Distance) -> bool:
        return max(distance.elementwise / self.elementwise, distance.scale / self.scale) <= 1


UNLIMITED = Limits(math.inf, math.inf)
EXACT = Limits(2 * RESOLUTION, 2 * RESOLUTION)


def forward_limit(error: float) -> float:
    """What one layer's forward pass may make of an error in its input."""
    return amplified(error, FORWARD_SQRT_GAIN, MAX_GAIN)


def backward_limit(error: float) -> float:
    """What one layer's backward pass may make of an error in its input."""
    return amplified(error, BACKWARD_SQRT_GAIN)


def amplified(error: float, sqrt_gain: float, max_gain: float = math.inf) -> float:
    """`sqrt_gain` times the error's square root, but between `MIN_GAIN` and `max_gain` times the error."""
    return max(MIN_GAIN * error, min(max_gain * error, sqrt_gain * math.sqrt(error)))


def scale_noise(distance: Distance, inherited: float, rounding: float, min_concentration: float = 0.0) -> float:
    """How far an error of the size `inherited`, with no sign of its own, may move the norm."""
    noise = max(inherited, distance.residual or 0.0)
    concentration = max(distance.concentration, min_concentration, inherited / rounding / ROUNDINGS_OF_ONE_DIRECTION)
    floor = max(rounding / 2, MAX_GAIN / 2 * RESOLUTION)
    return floor + SCALE_SPREAD * noise * min(1.0, concentration) + noise**2
