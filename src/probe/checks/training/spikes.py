"""The check for a loss or a gradient that leaps out of its recent course. It names the first layer that does too."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from typing_extensions import NotRequired, TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding, revised
from probe.analysis.ingest.magnitudes import FORWARD_ROLES, Layer, Magnitudes
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.checks.training import metrics
from probe.checks.training.metrics import Metric
from probe.storage import events
from probe.utils import formatting
from probe.utils.spikes import MIN_DEVIATIONS, NUM_RECENT, NUM_REMEMBERED, NUM_WARM_UP, deviations, usual_if_spike

# A spike is at least these factors above the usual level.
MIN_FACTORS: dict[Metric, float] = {"loss": 1.3, "gradient_norm": 10.0}
MIN_LAYER_FACTOR = 2.0
# Spikes this soon after another have the same cause.
NUM_STEPS_AFFECTED = 20
MAX_FINDINGS = 3
_ALL_AT_ONCE = "all ranks leap at once, so suspect the last update: lower the learning rate, or clip harder"


class SpikeEvidence(TypedDict):
    """Of the kind `spike`."""

    figure: Metric
    value: float
    usual: float
    # Of the spikes that got no finding of their own.
    later_steps: NotRequired[list[int]]
    # Where a rank has noticed it before the update, and has found the samples.
    microbatch: NotRequired[int]
    samples: NotRequired[list[int]]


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
        self._history: dict[int, deque[Magnitudes]] = defaultdict(partial(deque, maxlen=NUM_REMEMBERED))
        self._last_spike_step: int | None = None
        self._findings: list[Finding] = []
        self._later_steps: list[int] = []

    def update(self, step: GlobalStep) -> None:
        magnitudes = metrics.magnitudes_by_rank(step)
        spikes = {}
        for number, own in magnitudes.items():
            if spike := _spike(own, self._history[number]):
                spikes[number] = spike
        noticed = {number: event for number, own in step.by_rank.items() for event in own.events_of(events.Spike)}
        if spikes or noticed:
            step_number = step.by_rank[min(spikes or noticed)].number
            if self._last_spike_step is None or step_number > self._last_spike_step + NUM_STEPS_AFFECTED:
                if len(self._findings) < MAX_FINDINGS:
                    finding = self._describe(step, magnitudes, spikes) if spikes else _describe_noticed(step, noticed)
                    self._findings.append(_with_samples(finding, noticed))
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
            advice = _ALL_AT_ONCE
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
        past = [getattr(earlier, metric) for earlier in history if getattr(earlier, metric) is not None]
        usual = None if value is None else usual_if_spike(value, past, min_factor)
        if usual is not None:
            return _Spike(metric, float(value), usual)
    return None


def _describe_noticed(step: GlobalStep, noticed: dict[int, events.Spike]) -> Finding:
    """Without monitors, all that is known is what the ranks have noticed themselves."""
    with_samples = [number for number, event in noticed.items() if event.samples]
    with_loss = [number for number, event in noticed.items() if event.metric == "loss"]
    # A gradient norm is the same on all ranks.
    culprits = sorted(set(with_loss) & set(with_samples) or with_loss or with_samples or noticed)
    event = noticed[culprits[0]]
    number = step.by_rank[culprits[0]].number
    where = "the loss" if event.metric == "loss" else "the gradients"
    advice = "look at that rank's batch of this step"
    if len(culprits) == len(step.by_rank) > 1 and not event.samples:
        advice = _ALL_AT_ONCE
    details = [f"its {metrics.label_of(event.metric)} is {event.value:.4g}, and had been about {event.usual:.4g}"]
    is_routine = event.metric == "loss" and all(_follows_rollout(step.by_rank[rank]) for rank in noticed)
    if is_routine:
        details.append("the model has just run without training, as for a rollout, and new data may well explain it")
    return Finding.create(
        "spike",
        "info" if is_routine else "warning",
        f"spike at step {number} on {formatting.ranks(culprits)}, in {where}",
        details=details,
        advice=advice,
        step=number,
        ranks=culprits,
        where=where,
        evidence=SpikeEvidence(figure=event.metric, value=event.value, usual=event.usual),
    )


def _follows_rollout(step: RankStep) -> bool:
    passes = step.summary.passes
    trained = {call.name for call in passes.calls if call.seq in passes.trained}
    return any(call.name in trained and call.seq not in passes.trained for call in passes.calls)


def _with_samples(finding: Finding, noticed: dict[int, events.Spike]) -> Finding:
    event = noticed.get(finding.ranks[0])
    if event is None:
        return finding
    batch = formatting.batch(event.microbatch)
    if event.samples:
        factor = f"{event.factor:.3g} times the median"
        line = f"{formatting.samples(event.samples)} of {batch}: the {event.quantity} is {factor}"
    else:
        line = f"the samples are not known, for {event.reason}" if event.reason else f"no sample of {batch} stands out"
    if event.is_batch_saved:
        line += "; the batch is saved"
    evidence = finding.evidence | {"microbatch": event.microbatch, "samples": list(event.samples)}
    return revised(finding, details=[*finding.details, line], evidence=evidence)


def _first_grown_layer(magnitudes: Magnitudes, history: deque[Magnitudes]) -> _GrownLayer | None:
    comparable = [earlier.values for earlier in history if earlier.keys == magnitudes.keys]
    if len(comparable) < NUM_WARM_UP // 2:
        return None
    now = metrics.log_of(magnitudes.values)
    past = metrics.log_of(np.array(comparable))
    growth = now - np.median(past[-NUM_RECENT:], 0)
    layer = magnitudes.first_layer((deviations(now, past) > MIN_DEVIATIONS) & (growth > np.log(MIN_LAYER_FACTOR)))
    if layer is None:
        return None
    return _GrownLayer(layer, float(np.exp(growth[layer.position])))
