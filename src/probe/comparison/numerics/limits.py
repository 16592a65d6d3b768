"""The two limits that a pair must keep, and how errors grow.

One is on the element-wise distance, which a layer may amplify many times. The other is on the ratio of the norms, and
is much tighter, since rounding errors have no common sign. The constants are set so that healthy pairs of the models in
the detection benchmark, and of other architectures, stay below the limits.
"""

import math
from typing import NamedTuple

from probe.comparison.numerics.distance import Distance

# Sketches are stored to 21 bits.
RESOLUTION = 2.0**-21
# What one layer may do to a small error. Near 1, errors have less room to grow, and the root of the error is the limit.
MAX_GAIN = 200.0
MIN_GAIN = 3.0
# In backward the root alone holds: an error of e flips a share e of a ReLU's gates, each of which counts in full.
FORWARD_ROOTS, BACKWARD_ROOTS, UPDATE_ROOTS = 1.5, 2.0, 10.0
# A product of two tensors adds their errors of scale.
SCALE_GAIN = 2.0
# Independent errors of relative size e move a norm by about e times its concentration.
SCALE_SPREAD = 2.5
# A model amplifies errors along few directions. At this many roundings, they count as having only one.
ROUNDINGS_OF_ONE_DIRECTION = 16.0
# The least concentration where many tokens share one error: that of a key, or in the sum that a gradient is.
SHARED = 0.5
# Two updates in opposite directions are two moves apart, and sketches may make more of it.
MAX_MOVES = 4.0
# Up to this many gates may flip by chance, however small the error.
FEW_FLIPS = 4
# What a token that has gone to another expert may do to the layers after it.
REROUTED = 0.1
# From here on, unrelated values would pass.
TOO_FAR = 0.3


class Limits(NamedTuple):
    apart: float
    scale: float
    # The distance of what went into it.
    inherited: float = 0.0

    def excess(self, distance: Distance) -> float:
        return max(distance.apart / self.apart, distance.scale / self.scale)


UNLIMITED = Limits(math.inf, math.inf)
EXACT = Limits(2 * RESOLUTION, 2 * RESOLUTION)


def in_forward(error: float) -> float:
    return amplified(error, FORWARD_ROOTS, MAX_GAIN)


def in_backward(error: float) -> float:
    return amplified(error, BACKWARD_ROOTS)


def amplified(error: float, num_roots: float, max_gain: float = math.inf) -> float:
    return max(MIN_GAIN * error, min(max_gain * error, num_roots * math.sqrt(error)))


def scale_noise(distance: Distance, inherited: float, rounding: float, least_concentration: float = 0.0) -> float:
    """How far an error of the size `inherited`, with no sign of its own, may move the norm."""
    noise = max(inherited, distance.residual or 0.0)
    concentration = max(distance.concentration, least_concentration, inherited / rounding / ROUNDINGS_OF_ONE_DIRECTION)
    return max(rounding / 2, MAX_GAIN / 2 * RESOLUTION) + SCALE_SPREAD * noise * min(1.0, concentration) + noise**2
