"""The check for a loss or a gradient that leaps out of its recent course. It names the first layer that does too."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from probe.analysis.check import Check
from probe.analysis.finding import Finding, revised
from probe.analysis.ingest.magnitudes import FORWARD_ROLES, Layer, Magnitudes
from probe.analysis.state.global_step import GlobalStep
from probe.checks.training import metrics
from probe.checks.training.metrics import Metric
from probe.utils import formatting

NUM_WARM_UP = 16
NUM_REMEMBERED = 48
# The level is the median of this many, so that it follows a falling loss.
NUM_RECENT = 8
# A spike is this many robust deviations above the median, and at least these factors above it.
MIN_DEVIATIONS = 8.0
MIN_FACTORS: dict[Metric, float] = {"loss": 1.3, "gradient_norm": 10.0}
MIN_LAYER_FACTOR = 2.0
# Spikes this soon after another have the same cause.
NUM_STEPS_AFFECTED = 20
MAX_FINDINGS = 3
# From the median absolute difference of two normal values to their standard deviation.
_DIFFERENCE_TO_DEVIATION = 1.4826 / 2**0.5


class SpikeEvidence(TypedDict):
    """Of the kind `spike`."""

    figure: Metric
    value: float
    usual: float
    # Of the spikes that got no finding of their own.
    later_steps: NotRequired[list[int]]


class _Spike(NamedTuple):
    metric: Metric
    value: float
    usual: float


class _GrownLayer(NamedTuple):
    layer: Layer
    # Over its usual size.
    factor: float


class Spikes(Check):
    """Finds the kind `spike`."""

    def __init__(self) -> None:
        self._history: dict[int, deque[Magnitudes]] = defaultdict(lambda: deque(maxlen=NUM_REMEMBERED))
        self._last_spike_step: int | None = None
        self._findings: list[Finding] = []
        self._later_steps: list[int] = []

    def update(self, step: GlobalStep) -> None:
        magnitudes = metrics.magnitudes_by_rank(step)
        spikes = {}
        for number, own in magnitudes.items():
            if spike := _spike(own, self._history[number]):
                spikes[number] = spike
        if spikes:
            step_number = step.by_rank[min(spikes)].number
            if self._last_spike_step is None or step_number > self._last_spike_step + NUM_STEPS_AFFECTED:
                if len(self._findings) < MAX_FINDINGS:
                    self._findings.append(self._describe(step, magnitudes, spikes))
                else:
                    self._later_steps.append(step_number)
            self._last_spike_step = step_number
        for number, own in magnitudes.items():
            self._history[number].append(own)

    def provisional(self) -> Iterator[Finding]:
        if not self._later_steps:
            yield from self._findings
            return
        *earlier, last = self._findings
        yield from earlier
        yield revised(last, evidence=last.evidence | {"later_steps": list(self._later_steps)})

    def _describe(self, step: GlobalStep, magnitudes: dict[int, Magnitudes], spikes: dict[int, _Spike]) -> Finding:
        # A rank's loss is its own. Its gradients may already hold its peers'.
        culprits = [number for number, spike in spikes.items() if spike.metric == "loss"] or list(spikes)
        layers = {number: _first_grown_layer(magnitudes[number], self._history[number]) for number in culprits}
        in_forward = [number for number, grown in layers.items() if grown and grown.layer.role in FORWARD_ROLES]
        culprits = sorted(in_forward or culprits)
        spike = spikes[culprits[0]]
        grown = layers[culprits[0]]
        own = step.by_rank[culprits[0]]
        source = None
        if spike.metric == "loss" and not in_forward:
            where = "the loss"
            detail = "every layer's output has its usual size, so suspect the tokens or labels"
        elif grown is None:
            where = "the gradients"
            detail = "no one layer stands out"
        else:
            where = metrics.place_of(grown.layer)
            source = own.rank.source_of_module(grown.layer.name)
            tensor = metrics.tensor_of(grown.layer)
            detail = f"{tensor} is the first out of line, at {grown.factor:.3g} times its usual size"
        advice = "look at that rank's batch of this step"
        if len(culprits) == len(magnitudes) > 1:
            advice = "all ranks leap at once, so suspect the last update: lower the learning rate, or clip harder"
        label = metrics.label_of(spike.metric)
        return Finding.create(
            "spike",
            "warning",
            f"spike at step {own.number} on {formatting.ranks(culprits)}, beginning in {where}",
            details=[f"its {label} is {spike.value:.4g}, and had been about {spike.usual:.4g}", detail],
            advice=advice,
            step=own.number,
            ranks=culprits,
            where=where,
            source=source,
            evidence=SpikeEvidence(figure=spike.metric, value=spike.value, usual=spike.usual),
        )


def _spike(magnitudes: Magnitudes, history: deque[Magnitudes]) -> _Spike | None:
    for metric, min_factor in MIN_FACTORS.items():
        value = getattr(magnitudes, metric)
        past = np.array([getattr(earlier, metric) for earlier in history if getattr(earlier, metric) is not None])
        if value is None or len(past) < NUM_WARM_UP or value <= past[-NUM_WARM_UP:].max():
            continue
        usual = float(np.median(past[-NUM_RECENT:]))
        # Logarithms tame the long tail of a small loss. A loss that is not always positive is taken as it is.
        deviations = _deviations(np.log(value), np.log(past)) if past.min() > 0 else _deviations(value, past)
        if deviations > MIN_DEVIATIONS and value - usual > (min_factor - 1) * abs(usual):
            return _Spike(metric, float(value), usual)
    return None


def _deviations(value: NDArray[np.floating] | float, past: NDArray[np.floating]) -> NDArray[np.floating]:
    """The noise is taken from the changes between neighbours, which a trend hardly adds to."""
    noise = _DIFFERENCE_TO_DEVIATION * np.median(abs(np.diff(past, axis=0)), 0)
    return abs(value - np.median(past[-NUM_RECENT:], 0)) / (noise + 1e-12)


def _first_grown_layer(magnitudes: Magnitudes, history: deque[Magnitudes]) -> _GrownLayer | None:
    comparable = [earlier.values for earlier in history if earlier.keys == magnitudes.keys]
    if len(comparable) < NUM_WARM_UP // 2:
        return None
    now = metrics.log_of(magnitudes.values)
    past = metrics.log_of(np.array(comparable))
    growth = now - np.median(past[-NUM_RECENT:], 0)
    layer = magnitudes.first_layer((_deviations(now, past) > MIN_DEVIATIONS) & (growth > np.log(MIN_LAYER_FACTOR)))
    if layer is None:
        return None
    return _GrownLayer(layer, float(np.exp(growth[layer.position])))
