"""Attention whose entropy collapses: its logits have grown until each query sees only one key."""

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Finding, Suspect
from probe.checks.nonfinite import explanation
from probe.utils import formatting

# Sharp heads are healthy. A whole layer this sharp, with logits this large, no longer passes a gradient.
MAX_ENTROPY = 0.2
MIN_LOGIT = 150.0
MAX_SHARE_OF_HIGHEST = 0.25
NUM_READINGS = 2


class Collapses:
    def __init__(self) -> None:
        self._highest: dict[tuple[int, str], float] = {}
        self._low: dict[tuple[int, str], list[tuple[int, float, float]]] = {}
        self._collapsed: dict[tuple[int, str], list[tuple[int, float, float]]] = {}
        self._sources: dict[str, str | None] = {}

    def check(self, steps: Round) -> None:
        for number, step in steps.items():
            for name, figures in step.attention.items():
                key, entropy, logit = (number, name), figures.get("entropy", 0.0), figures.get("max_logit", 0.0)
                highest = self._highest[key] = max(entropy, self._highest.get(key, 0.0))
                if entropy >= min(MAX_ENTROPY, MAX_SHARE_OF_HIGHEST * highest) or logit < MIN_LOGIT:
                    self._low.pop(key, None)
                elif key not in self._collapsed:
                    self._low.setdefault(key, []).append((step.number, entropy, logit))
                    if len(self._low[key]) == NUM_READINGS:
                        self._collapsed[key], self._sources[name] = (
                            self._low[key],
                            explanation.own_source(step.rank, name),
                        )

    def suspects(self) -> list[Suspect]:
        if not self._collapsed:
            return []
        (number, name), readings = next(iter(self._collapsed.items()))
        ranks = sorted(rank for rank, other in self._collapsed if other == name)
        others = list(dict.fromkeys(other for _, other in self._collapsed if other != name))
        (step, _, _), (_, entropy, logit) = readings[0], readings[-1]
        message = formatting.lines(
            f"attention collapses at step {step} on {formatting.ranks(ranks)} in {name}",
            f"its entropy has fallen from {self._highest[number, name]:.3g} to {entropy:.3g} nats, "
            f"and its largest logit is {logit:,.0f}",
            f"then in {formatting.some(others)}" if others else None,
            "try: lower the learning rate or warm up for longer, or normalise Q and K",
        )
        evidence = {"entropy": entropy, "max_logit": logit, "later": others}
        return [
            Suspect(Finding("attention_collapse", "warning", step, ranks, name, self._sources[name], message, evidence))
        ]
