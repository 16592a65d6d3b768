"""Puts one pair's difference into words, as in "its output is the reference's times 2.0, the size of the group"."""

import math
from collections.abc import Iterable

from probe.comparison.numerics import kinds
from probe.comparison.numerics.kinds import PairResult
from probe.comparison.pairing.pairs import StepPairing
from probe.comparison.tensor import RecordedTensor

# What a finding calls a tensor, after its headline has named the module or the parameter.
ROLE_SUBJECTS = {
    "input": "its input",
    "output": "its output",
    "value": "the saved value",
    "gradient": "the saved value's gradient",
    "loss": "the loss",
    "grad_input": "the gradient of its input",
    "grad_output": "the gradient of its output",
    "local_grad": "its gradient before the reduction",
    "grad": "its gradient",
    "total_norm": "the norm that the gradients are clipped by",
    "state": "its optimizer state",
    "updated": "its value after the update",
    "updated buffer": "its value after the step",
    "parameter": "its value",
    "buffer": "its value",
}
# How near a factor must be to a known one, to be named after it: the pair's limit on scale, within these bounds.
_MIN_FACTOR_MARGIN = 1e-4
_MAX_FACTOR_MARGIN = 0.02


def describe_difference(result: PairResult, pairing: StepPairing) -> str:
    """The rest of a sentence whose subject is the tensor."""
    run = result.pair.run
    reference = result.pair.reference
    distance = result.distance
    if result.difference == kinds.SHAPE:
        return f"has {_describe_size(run)} in the run, and {_describe_size(reference)} in the reference"
    if result.difference == kinds.NON_FINITE:
        return f"has {_describe_non_finite(run)} in the run, and {_describe_non_finite(reference)} in the reference"
    if result.difference == kinds.CHECKSUM:
        return "has another checksum; the dumps have no statistics to tell whether that is more than rounding"
    if distance is None:
        num_masked = run.numel - run.num_zero
        return f"masks {num_masked:,} elements, and the reference's {reference.numel - reference.num_zero:,}"
    if result.difference == kinds.FACTOR and distance.factor is not None:
        if distance.factor == 0:
            return "is zero in the run, and not in the reference"
        return f"is the reference's times {name_factor(distance.factor, result.limits.scale, _known_factors(pairing))}"
    if result.difference == kinds.ORDER:
        return "has the reference's values in another order"
    amount = percent(distance.elementwise)
    if distance.residual is None:
        amount = f"at least {amount}"
    return f"is {amount} away from the reference's (norm {run.magnitude:.6g} against {reference.magnitude:.6g})"


def describe_limit(result: PairResult) -> str | None:
    """How large a difference would have passed. None where the limit does not follow from earlier errors."""
    limits = result.limits
    if result.distance is None or not limits.inherited:
        return None
    broke_scale_limit = result.distance.elementwise <= limits.elementwise or result.difference == kinds.FACTOR
    if broke_scale_limit and limits.scale < math.inf:
        limit = f"{percent(limits.scale)} of scale"
    else:
        limit = percent(limits.elementwise)
    return f"all before it is within {percent(limits.inherited)}, which explains at most {limit}"


def name_factor(factor: float, scale_limit: float, known: Iterable[tuple[float, str]]) -> str:
    """As in "2.0, the size of the group". `known` holds factors with their meanings, the likeliest first."""
    margin = min(max(scale_limit, _MIN_FACTOR_MARGIN), _MAX_FACTOR_MARGIN)
    for value, meaning in known:
        if value == 1:
            continue
        for candidate, words in ((value, meaning), (1 / value, f"one over {meaning}")):
            if abs(factor / candidate - 1) <= margin:
                return f"{round(candidate, 6)}, {words}"
    # Enough digits to show how it differs from 1.
    digits = 3
    if factor != 1:
        digits = max(digits, 2 - math.floor(math.log10(abs(factor - 1))))
    rounded = float(f"{factor:.{min(digits, 8)}g}")
    return str(rounded)


def percent(share: float) -> str:
    """To two digits. A tiny share is written as a power of ten."""
    if share >= 1e-4:
        rounded = float(f"{100 * share:.2g}")
        return f"{rounded:g}%"
    return f"{share:.1e}"


def _describe_size(tensor: RecordedTensor) -> str:
    if tensor.joined_as == "pool":
        return f"{tensor.numel:,} elements over all ranks"
    return f"shape {tensor.shape}"


def _describe_non_finite(tensor: RecordedTensor) -> str:
    if not tensor.has_imported_stats:
        return f"{tensor.num_nan:,} NaN and {tensor.num_inf:,} Inf"
    # A dump tells only whether there are any.
    if tensor.num_nan:
        return "NaN"
    if tensor.num_inf:
        return "Inf"
    return "only finite values"


def _known_factors(pairing: StepPairing) -> list[tuple[float, str]]:
    """The factors that a misplaced sum, mean or scale gives."""
    steps = (pairing.run, pairing.reference)
    all_sizes: set[int] = set()
    for step in steps:
        for reader in step.readers.values():
            all_sizes |= reader.group_sizes
    group_sizes = sorted(all_sizes - {0})

    known = [(float(size), "the size of the group") for size in group_sizes]
    for step in steps:
        known.append((float(len(step.trained_microbatches) or 1), "the number of microbatches"))
    for step in steps:
        known.append((step.loss_scale, "the loss scale"))
    for size in group_sizes:
        known.append((math.sqrt(size), "the root of the size of the group"))
    return known
