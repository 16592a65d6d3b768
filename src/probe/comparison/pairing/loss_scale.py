"""Infers a loss scale where the records don't state it, from how large the gradients are beside the other run's."""

import itertools
import math
import statistics

from probe.comparison.pairing.step_tensors import StepTensors

# A smaller factor is more likely a sum in place of a mean.
_MIN_LOSS_SCALE_BITS = 6.5


def infer_for_dump(step: StepTensors, other: StepTensors) -> float | None:
    """A dump has no loss scale. In float16, gradients that are all a large power of two apart give it away."""
    if not step.is_dump or all(tensor.dtype != "float16" for tensor in step.first_rank.step.tensors):
        return None
    log_ratios = []
    for key, gradient in step.first_rank.tensors.items():
        if key.role != "grad_output":
            continue
        other_gradient = other.first_rank.tensors.get(key)
        if other_gradient and gradient.magnitude and other_gradient.magnitude:
            log_ratios.append(math.log2(gradient.rms / other_gradient.rms))
    if not log_ratios:
        return None
    bits = statistics.median(log_ratios) + math.log2(other.loss_scale)
    if bits > _MIN_LOSS_SCALE_BITS:
        return 2.0 ** round(bits)
    return None


def left_in_gradients(step: StepTensors, other: StepTensors) -> float:
    """The scale that parameter gradients still carry at the update: a fused optimizer is handed them scaled."""
    if step.loss_scale == 1:
        return 1.0
    sizes = _gradient_sizes(step)
    other_sizes = _gradient_sizes(other)
    if not sizes or not other_sizes:
        return 1.0
    log_ratio = math.log(statistics.median(sizes) / statistics.median(other_sizes))
    candidates = itertools.product((1.0, step.loss_scale), (1.0, other.loss_scale))
    scale, _ = min(candidates, key=lambda scales: abs(log_ratio - math.log(scales[0] / scales[1])))
    return scale


def _gradient_sizes(step: StepTensors) -> list[float]:
    return [gradient.rms for gradient in step.first_rank.with_role("grad") if gradient.magnitude]
