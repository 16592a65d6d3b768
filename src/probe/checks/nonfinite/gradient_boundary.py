"""Places a fault of the backward pass from the parameters' gradients alone, as in a model that is compiled whole."""

from probe.analysis.state.rank import Rank
from probe.analysis.state.records import Record


def first_spoilt_module(record: Record, rank: Rank) -> str | None:
    """Backward runs from the last layer to the first, and spoils all gradients from its fault on.

    None unless the gradients split in just that way, or if the step has the gradients of blocks to go by.
    """
    step = rank.step(record.step)
    if step is None or any("." in gradient.name for gradient in step.having("role", "grad_output")):
        return None
    positions = {name: index for index, name in enumerate(rank.modules)}
    finite: list[int] = []
    spoilt: list[int] = []
    for gradient in step.having("role", "grad"):
        if gradient.unread is None and gradient.module in positions:
            (spoilt if gradient.num_bad else finite).append(positions[gradient.module])
    if len(set(spoilt)) < 2 or not finite or max(spoilt) > min(finite):
        return None
    return list(positions)[max(spoilt)]
