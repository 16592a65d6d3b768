"""The check for attention whose entropy collapses: its logits have grown until each query sees only one key."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.utils import formatting

# Sharp heads are healthy. A whole layer this sharp, with logits this large, no longer passes a gradient.
MAX_ENTROPY = 0.2
MIN_LOGIT = 150.0
MAX_SHARE_OF_HIGHEST = 0.25
NUM_READINGS = 2

# A rank and a module.
LayerKey = tuple[int, str]


class CollapseEvidence(TypedDict):
    """Of the kind `attention_collapse`."""

    entropy: float
    max_logit: float
    # The other modules that collapsed.
    later: list[str]


class _Reading(NamedTuple):
    step: int
    entropy: float
    max_logit: float


class AttentionCollapse(Check):
    """Finds the kind `attention_collapse`, for the first layer that collapses."""

    def __init__(self) -> None:
        self._highest_entropy: dict[LayerKey, float] = {}
        # The low readings in a row, and those that made a collapse certain.
        self._low: dict[LayerKey, list[_Reading]] = defaultdict(list)
        self._collapsed: dict[LayerKey, list[_Reading]] = {}

    def update(self, step: GlobalStep) -> None:
        for number, own in step.by_rank.items():
            if own.monitors and own.rank.is_monitored:
                for name, reading in _readings(own).items():
                    self._add((number, name), reading)

    def provisional(self) -> Iterator[Finding]:
        if not self._collapsed:
            return
        (number, name), readings = next(iter(self._collapsed.items()))
        ranks = sorted(rank for rank, module in self._collapsed if module == name)
        later = list(dict.fromkeys(module for _, module in self._collapsed if module != name))
        last = readings[-1]
        details = [
            f"its entropy has fallen from {self._highest_entropy[number, name]:.3g} to {last.entropy:.3g} nats, "
            f"and its largest logit is {last.max_logit:,.0f}"
        ]
        if later:
            details.append(f"then in {formatting.some(later)}")
        yield Finding.create(
            "attention_collapse",
            "warning",
            f"attention collapses at step {readings[0].step} on {formatting.ranks(ranks)} in {name}",
            details=details,
            advice="lower the learning rate or warm up for longer, or normalise Q and K",
            step=readings[0].step,
            ranks=ranks,
            where=name,
            source=self.world.ranks[number].source_of_module(name),
            evidence=CollapseEvidence(entropy=last.entropy, max_logit=last.max_logit, later=later),
        )

    def _add(self, key: LayerKey, reading: _Reading) -> None:
        highest = max(reading.entropy, self._highest_entropy.get(key, 0.0))
        self._highest_entropy[key] = highest
        if reading.entropy >= min(MAX_ENTROPY, MAX_SHARE_OF_HIGHEST * highest) or reading.max_logit < MIN_LOGIT:
            self._low.pop(key, None)
        elif key not in self._collapsed:
            self._low[key].append(reading)
            if len(self._low[key]) == NUM_READINGS:
                self._collapsed[key] = self._low[key]


def _readings(step: RankStep) -> dict[str, _Reading]:
    """By module."""
    by_module: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, metric), value in step.monitors.items():
        by_module[name][metric] = value
    return {
        name: _Reading(step.number, values.get("entropy", 0.0), values.get("max_logit", 0.0))
        for name, values in by_module.items()
    }
