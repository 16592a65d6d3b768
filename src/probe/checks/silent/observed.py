"""The check that words what the ranks' own observers have seen."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.checks.silent import signs
from probe.checks.silent.warning import warning
from probe.storage.events import Observation, Sign, Trainable
from probe.utils import formatting

MAX_PLACES = 100
MAX_FINDINGS_PER_SIGN = 3


class ObservedEvidence(TypedDict):
    """Of the kinds in `signs.WORDINGS`."""

    cause: Sign
    names: list[str]
    values: dict[str, int | float | str]


class Observed(Check):
    """One sign in one place is one finding, on all the ranks that have seen it."""

    def __init__(self) -> None:
        self._standing: dict[tuple[Sign, str], dict[int, Observation]] = defaultdict(dict)

    def update(self, step: GlobalStep) -> None:
        for number, own in step.by_rank.items():
            for observation in own.events_of(Observation):
                key = (observation.sign, observation.where)
                if observation.is_withdrawn:
                    self._standing.get(key, {}).pop(number, None)
                elif key in self._standing or len(self._standing) < MAX_PLACES:
                    self._standing[key][number] = observation

    def provisional(self) -> Iterator[Finding]:
        by_sign: dict[Sign, list[Finding]] = defaultdict(list)
        for (sign, _), by_rank in self._standing.items():
            if by_rank and self._holds(sign, by_rank):
                by_sign[sign].append(_describe(by_rank))
        for findings in by_sign.values():
            yield from findings[:MAX_FINDINGS_PER_SIGN]

    def _holds(self, sign: Sign, by_rank: dict[int, Observation]) -> bool:
        if sign == "received weights unused":
            return self._is_trained_elsewhere(by_rank)
        # Batches that repeat are the same fault.
        return sign != "seeded again" or not any(finding.kind == "repeated_batches" for finding in self.world.findings)

    def _is_trained_elsewhere(self, by_rank: dict[int, Observation]) -> bool:
        paths = {formatting.without_model(name) for observation in by_rank.values() for name in observation.names}
        trainables = {rank.latest(Trainable) for number, rank in self.world.ranks.items() if number not in by_rank}
        for trainable in filter(None, trainables):
            if not paths.isdisjoint(map(formatting.without_model, trainable.names - trainable.at_zero_rate)):
                return True
        return False


def _describe(by_rank: dict[int, Observation]) -> Finding:
    first = min(by_rank.values(), key=lambda observation: observation.first_step)
    wording = signs.WORDINGS[first.sign]
    values = first.values | {"where": first.where, "names": formatting.some(first.names)}
    seen = wording.seen + (signs.SCHEDULER if "scheduler" in values else "")
    return warning(
        wording.rule,
        wording.headline.format_map(values),
        seen=seen.format_map(values),
        why=wording.why,
        fix=wording.fix.format_map(values),
        step=first.first_step,
        ranks=by_rank,
        where=first.where,
        source=first.source,
        evidence=ObservedEvidence(cause=first.sign, names=list(first.names), values=first.values),
    )
