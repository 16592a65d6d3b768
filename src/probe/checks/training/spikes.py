"""A loss or a gradient that leaps out of its recent course, and the first layer that is out of its own."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Finding, Suspect
from probe.analysis.ingest.magnitudes import FORWARD_ROLES, Magnitudes
from probe.checks.nonfinite import explanation
from probe.utils import formatting

NUM_WARM_UP = 16
NUM_REMEMBERED = 48
# The level is the median of this many, so that it follows a falling loss.
NUM_RECENT = 8
# A leap is this many robust deviations above the median, and at least these factors above it.
MIN_DEVIATIONS = 8.0
MIN_FACTORS = {"loss": 1.3, "gradient_norm": 10.0}
MIN_LAYER_FACTOR = 2.0
# One cause shakes the steps that follow.
NUM_STEPS_SHAKEN = 20
MAX_FINDINGS = 3


class Leap(NamedTuple):
    figure: str
    value: float
    usual: float


class Spikes:
    def __init__(self) -> None:
        self.suspects: list[Suspect] = []
        self._history: dict[int, deque[Magnitudes]] = {}
        self._last_step: int | None = None

    def check(self, steps: Round, sizes: dict[int, Magnitudes]) -> None:
        leaps = {
            number: found
            for number, each in sizes.items()
            if (found := _leap(each, self._history.get(number, deque())))
        }
        if leaps:
            step = steps[min(leaps)].number
            if self._last_step is None or step > self._last_step + NUM_STEPS_SHAKEN:
                self._report(steps, sizes, leaps)
            self._last_step = step
        for number, each in sizes.items():
            self._history.setdefault(number, deque(maxlen=NUM_REMEMBERED)).append(each)

    def _report(self, steps: Round, sizes: dict[int, Magnitudes], leaps: dict[int, Leap]) -> None:
        # A rank's loss is its own. Its gradients may already hold its peers'.
        culprits = [number for number, each in leaps.items() if each.figure == "loss"] or list(leaps)
        layers = {number: _first_layer(sizes[number], self._history[number]) for number in culprits}
        in_forward = [number for number, layer in layers.items() if layer and layer[0] in FORWARD_ROLES]
        culprits = sorted(in_forward or culprits)
        leap, layer, step = leaps[culprits[0]], layers[culprits[0]], steps[culprits[0]]
        if len(self.suspects) >= MAX_FINDINGS:
            self.suspects[-1].finding.evidence.setdefault("later_steps", []).append(step.number)
            return
        if leap.figure == "loss" and not in_forward:
            where, source, line = (
                "the loss",
                None,
                "every layer's output has its usual size, so suspect the tokens or labels",
            )
        elif layer is None:
            where, source, line = "the gradients", None, "no one layer stands out"
        else:
            where, what = describe_layer(*layer[:2])
            source = explanation.own_source(step.rank, layer[1])
            line = f"{what} is the first out of line, at {layer[2]:.3g} times its usual size"
        is_everywhere = len(culprits) == len(sizes) > 1
        message = formatting.lines(
            f"spike at step {step.number} on {formatting.ranks(culprits)}, beginning in {where}",
            f"its {leap.figure.replace('_', ' ')} is {leap.value:.4g}, and had been about {leap.usual:.4g}",
            line,
            "try: all ranks leap at once, so suspect the last update: lower the learning rate, or clip harder"
            if is_everywhere
            else "try: look at that rank's batch of this step",
        )
        finding = Finding("spike", "warning", step.number, culprits, where, source, message, leap._asdict())
        self.suspects.append(Suspect(finding))


def describe_layer(role: str, name: str) -> tuple[str, str]:
    """The place, and what of it was measured."""
    if role in FORWARD_ROLES:
        return f"the input of {name}" if role == "input" else name, f"its {role}"
    return (f"the backward after {name}", "its output's gradient") if role == "grad_output" else (name, "its gradient")


def _leap(sizes: Magnitudes, history: deque[Magnitudes]) -> Leap | None:
    for figure, min_factor in MIN_FACTORS.items():
        value = getattr(sizes, figure)
        past = np.array([each for earlier in history if (each := getattr(earlier, figure)) is not None])
        if value is None or len(past) < NUM_WARM_UP or value <= past[-NUM_WARM_UP:].max():
            continue
        usual = float(np.median(past[-NUM_RECENT:]))
        # Logarithms tame the long tail of a small loss. A loss that is not always positive is taken as it is.
        own, others = (np.log(value), np.log(past)) if past.min() > 0 else (value, past)
        if _deviations(own, others) > MIN_DEVIATIONS and value - usual > (min_factor - 1) * abs(usual):
            return Leap(figure, float(value), usual)
    return None


def _deviations(value: NDArray[np.floating] | float, past: NDArray[np.floating]) -> NDArray[np.floating]:
    """The noise is taken from the changes between neighbours, which a trend hardly adds to."""
    noise = 1.4826 / 2**0.5 * np.median(abs(np.diff(past, axis=0)), 0)
    return abs(value - np.median(past[-NUM_RECENT:], 0)) / (noise + 1e-12)


def _first_layer(sizes: Magnitudes, history: Iterable[Magnitudes]) -> tuple[str, str, float] | None:
    """Its role, its name, and how many times its usual size it has."""
    past = [each.values for each in history if each.keys == sizes.keys]
    if len(past) < NUM_WARM_UP // 2:
        return None
    own, others = np.log(sizes.values + 1e-37), np.log(np.array(past) + 1e-37)
    growth = own - np.median(others[-NUM_RECENT:], 0)
    found = sizes.first_layer((_deviations(own, others) > MIN_DEVIATIONS) & (growth > np.log(MIN_LAYER_FACTOR)))
    return found and (found[0], found[1], float(np.exp(growth[found[2]])))
