"""What the checks on magnitudes share."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from probe.analysis.ingest.magnitudes import FORWARD_ROLES, Layer, Magnitudes
from probe.analysis.state.global_step import GlobalStep
from probe.storage.schema import DUMPED

# The fields of `Magnitudes` that stand for a whole step.
Metric = Literal["loss", "gradient_norm"]

# Keeps the logarithm of a zero finite.
_TINY = 1e-37


def magnitudes_by_rank(step: GlobalStep) -> dict[int, Magnitudes]:
    """Of the monitored ranks that applied an update. A skipped step says more of the loss scale than of the model."""
    found = {}
    for number, own in step.by_rank.items():
        if own.magnitudes and own.ended_by in ("update", DUMPED):
            found[number] = own.magnitudes
    return found


def log_of(values: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.log(values + _TINY)


def label_of(metric: Metric) -> str:
    return metric.replace("_", " ")


def place_of(layer: Layer) -> str:
    if layer.role == "input":
        return f"the input of {layer.name}"
    if layer.role == "grad_output":
        return f"the backward after {layer.name}"
    return layer.name


def tensor_of(layer: Layer) -> str:
    """What was measured at that place."""
    if layer.role in FORWARD_ROLES:
        return f"its {layer.role}"
    return "its output's gradient" if layer.role == "grad_output" else "its gradient"
