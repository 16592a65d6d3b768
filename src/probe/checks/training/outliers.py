"""The check for one rank whose loss or gradients stay unlike those of its peers, which run the same layers."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.ingest.magnitudes import Magnitudes
from probe.analysis.state.global_step import GlobalStep
from probe.checks.training import metrics
from probe.checks.training.metrics import Metric

MIN_PEERS = 3
NUM_STEPS = 20
MIN_STEPS_APART = 18
MIN_FACTORS: dict[Metric, float] = {"loss": 1.25, "gradient_norm": 2.0}
# Of the distance at which the other ranks typically stand from the median.
MIN_DEVIATIONS = 5.0
MIN_LAYER_FACTOR = 1.5
MAX_FINDINGS = 3


class OutlierEvidence(TypedDict):
    """Of the kind `outlier`."""

    figure: Metric
    factor: float


class _Distance(NamedTuple):
    step: int
    # Of a rank's value over its peers' median, or 0 if that is within the limits.
    log_ratio: float


class Outliers(Check):
    """Finds the kind `outlier`, once for each rank."""

    def __init__(self) -> None:
        self._reported: set[int] = set()
        self._history: dict[tuple[int, Metric], deque[_Distance]] = defaultdict(partial(deque, maxlen=NUM_STEPS))

    def update(self, step: GlobalStep) -> Iterator[Finding]:
        by_layers: dict[tuple[str, ...], dict[int, Magnitudes]] = defaultdict(dict)
        for number, magnitudes in metrics.magnitudes_by_rank(step).items():
            by_layers[magnitudes.keys][number] = magnitudes
        for peers in by_layers.values():
            if len(peers) >= MIN_PEERS:
                for metric in MIN_FACTORS:
                    yield from self._compare(step, metric, peers)

    def _compare(self, step: GlobalStep, metric: Metric, peers: dict[int, Magnitudes]) -> Iterator[Finding]:
        values = np.array([getattr(magnitudes, metric) or 0 for magnitudes in peers.values()])
        if not values.min() > 0:
            return
        log_ratios = np.log(values / np.median(values))
        limit = max(np.log(MIN_FACTORS[metric]), MIN_DEVIATIONS * np.median(abs(log_ratios)))
        log_ratios = np.where(abs(log_ratios) > limit, log_ratios, 0)
        for number, log_ratio in zip(peers, log_ratios.tolist(), strict=True):
            history = self._history[number, metric]
            history.append(_Distance(step.by_rank[number].number, log_ratio))
            if not log_ratio or number in self._reported or len(self._reported) >= MAX_FINDINGS:
                continue
            on_same_side = [distance for distance in history if distance.log_ratio * log_ratio > 0]
            if len(on_same_side) >= MIN_STEPS_APART:
                self._reported.add(number)
                yield _describe(number, metric, on_same_side, len(history), peers)


def _describe(
    number: int, metric: Metric, apart: list[_Distance], num_steps: int, peers: dict[int, Magnitudes]
) -> Finding:
    factor = float(np.exp(np.median([distance.log_ratio for distance in apart])))
    typical = np.median([magnitudes.values for magnitudes in peers.values()], 0)
    growth = metrics.log_of(peers[number].values) - metrics.log_of(typical)
    layer = peers[number].first_layer(abs(growth) > np.log(MIN_LAYER_FACTOR))
    label = metrics.label_of(metric)
    where = metrics.place_of(layer) if layer else f"the {label}"
    return Finding.create(
        "outlier",
        "warning",
        f"rank {number} stays unlike its peers from step {apart[0].step}, beginning in {where}",
        details=[f"in {len(apart)} of {num_steps} steps its {label} is about {factor:.3g} times theirs"],
        advice="compare its share of the data, its preprocessing and its device with the others'",
        step=apart[0].step,
        ranks=[number],
        where=where,
        evidence=OutlierEvidence(figure=metric, factor=round(factor, 3)),
    )
