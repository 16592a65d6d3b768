"""Limits that are measured: how far a second healthy run is from the reference, the argument `noise` of `compare`."""

from collections.abc import Iterable

from probe.comparison.numerics.kinds import PairResult
from probe.comparison.numerics.limits import Limits
from probe.comparison.tensor import ACTIVATION_ROLES, WEIGHT_ROLES, TensorKey

# Two draws of the noise, each measured by a sketch, can be this many times apart.
NOISE_MARGIN = 4.0

# The least limits of the tensors of one step.
NoiseFloors = dict[TensorKey, Limits]


def noise_floors(results: Iterable[PairResult]) -> NoiseFloors:
    """From one step of a healthy run, whose every difference from the reference is noise."""
    floors: NoiseFloors = {}
    # One draw of the noise may be near zero, so the largest among the activations so far counts too.
    largest_elementwise = 0.0
    largest_scale = 0.0
    for result in results:
        if result.distance is None:
            continue
        key = result.pair.key
        if key.role in WEIGHT_ROLES:
            # Weights have only their own.
            elementwise = scale = result.distance.elementwise
        else:
            elementwise = max(largest_elementwise, result.distance.elementwise)
            scale = max(largest_scale, result.distance.scale)
        if key.role in ACTIVATION_ROLES:
            largest_elementwise = elementwise
            largest_scale = scale
        # Ranks that differ have one result each.
        known = floors.get(key, Limits(0.0, 0.0))
        floors[key] = Limits(max(known.elementwise, NOISE_MARGIN * elementwise), max(known.scale, NOISE_MARGIN * scale))
    return floors
