"""One rank whose loss or gradients stay unlike those of its peers: the ranks that run the same layers."""

from collections import defaultdict, deque

import numpy as np

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Finding, Suspect
from probe.analysis.ingest.magnitudes import Magnitudes
from probe.checks.training.spikes import describe_layer
from probe.utils import formatting

NUM_STEPS = 20
MIN_STEPS_APART = 18
MIN_FACTORS = {"loss": 1.25, "gradient_norm": 2.0}
# Of the distance at which the other ranks typically stand from the median.
MIN_DEVIATIONS = 5.0
MIN_LAYER_FACTOR = 1.5
MAX_FINDINGS = 3


class Outliers:
    def __init__(self) -> None:
        self.suspects: dict[int, Suspect] = {}
        self._history: dict[tuple[int, str], deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=NUM_STEPS))

    def check(self, steps: Round, sizes: dict[int, Magnitudes]) -> None:
        peers: dict[int, list[int]] = defaultdict(list)
        for number, each in sizes.items():
            peers[id(each.keys)].append(number)  # ranks share equal keys
        for ranks in (each for each in peers.values() if len(each) >= 3):
            for figure, min_factor in MIN_FACTORS.items():
                values = np.array([getattr(sizes[number], figure) or 0 for number in ranks])
                if values.min() > 0:
                    apart = np.log(values / np.median(values))
                    limit = max(np.log(min_factor), MIN_DEVIATIONS * np.median(abs(apart)))
                    for number, distance in zip(ranks, np.where(abs(apart) > limit, apart, 0).tolist(), strict=True):
                        self._history[number, figure].append((steps[number].number, distance))
                        if distance and number not in self.suspects and len(self.suspects) < MAX_FINDINGS:
                            self._judge(number, figure, [sizes[each] for each in ranks], sizes[number])

    def _judge(self, number: int, figure: str, peers: list[Magnitudes], own: Magnitudes) -> None:
        history = self._history[number, figure]
        apart = [(step, distance) for step, distance in history if distance * history[-1][1] > 0]
        if len(apart) < MIN_STEPS_APART:
            return
        factor, what = float(np.exp(np.median([distance for _, distance in apart]))), figure.replace("_", " ")
        growth = np.log((own.values + 1e-37) / (np.median([each.values for each in peers], 0) + 1e-37))
        layer = own.first_layer(abs(growth) > np.log(MIN_LAYER_FACTOR))
        where = describe_layer(*layer[:2])[0] if layer else f"the {what}"
        message = formatting.lines(
            f"rank {number} stays unlike its peers from step {apart[0][0]}, beginning in {where}",
            f"in {len(apart)} of {len(history)} steps its {what} is about {factor:.3g} times theirs",
            "try: compare its share of the data, its preprocessing and its device with the others'",
        )
        evidence = {"figure": figure, "factor": round(factor, 3)}
        self.suspects[number] = Suspect(
            Finding("outlier", "warning", apart[0][0], [number], where, None, message, evidence)
        )
