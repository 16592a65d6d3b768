"""Reports what the ranks' self-check of operators has found. One operator is one finding."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding, Severity
from probe.analysis.state.global_step import GlobalStep
from probe.storage.events import Altered, SelfCheckFailure, SelfCheckSummary
from probe.utils import formatting

MAX_FINDINGS = 10
MAX_SKIPPED_SHOWN = 5
# Stands for infinity, which JSON lacks.
_NOTHING_ALLOWED = 1e30


class _Wording(NamedTuple):
    """`measured` and `advice` are templates for the fields of a `SelfCheckFailure`."""

    verdict: str
    severity: Severity
    measured: str
    advice: str


_FIX = 'confirm it by the loss with self_check={{"fix": "{name}"}}'
# The gravest first.
_WORDING = {
    "repeat": _Wording(
        "is not repeatable",
        "error",
        "run again on the same inputs, its result differs by",
        "if only this rank has it, suspect its device; otherwise look for a race or uninitialised memory in the kernel",
    ),
    "gradient": _Wording(
        "has a wrong backward",
        "error",
        "in float64, the gradient of its input {tensor} differs from a finite difference by",
        "derive its backward again, and test it with gradcheck",
    ),
    "oracle": _Wording(
        "is inaccurate", "error", "its result differs from the oracle's by", f"accumulate in float32; {_FIX}"
    ),
    "perturbed": _Wording(
        "is unstable",
        "warning",
        "after {perturbation} in its inputs, its result differs from the oracle's by",
        f"look for cancellation or an overflow inside it; {_FIX}",
    ),
}


class SelfCheckEvidence(TypedDict):
    """Of the kind `self_check`. The first five are of the worst call, and the last two name the first."""

    check: str
    error: float
    allowed: float
    perturbation: str | None
    device: str
    excess: float
    num_calls: int
    rank: int
    call: int


@dataclass
class _Tally:
    """One operator's failures of one check, on one rank."""

    first_step: int
    first: SelfCheckFailure
    worst: SelfCheckFailure
    count: int = 0
    modules: set[str | None] = field(default_factory=set)

    def add(self, failure: SelfCheckFailure) -> None:
        self.worst = max(self.worst, failure, key=_excess)
        self.count += 1
        self.modules.add(failure.module)


class SelfCheckResults(Check):
    """Finds the kinds `self_check` and `altered`."""

    def __init__(self) -> None:
        # By operator, check and rank.
        self._tallies: dict[str, dict[str, dict[int, _Tally]]] = defaultdict(partial(defaultdict, dict))
        # By operator, the first step in which its result was replaced.
        self._altered: dict[str, int] = {}
        self._altered_ranks: set[int] = set()
        self._skipped: dict[str, str] = {}
        self._num_checked = 0

    def update(self, step: GlobalStep) -> None:
        for number, own in step.by_rank.items():
            for _, event in own.events:
                if isinstance(event, SelfCheckFailure):
                    by_rank = self._tallies[event.name][event.check]
                    by_rank.setdefault(number, _Tally(own.number, event, event)).add(event)
                elif isinstance(event, SelfCheckSummary):
                    self._num_checked += event.count
                    self._skipped |= event.skipped
                elif isinstance(event, Altered):
                    self._altered.setdefault(event.name, own.number)
                    self._altered_ranks.add(number)

    def provisional(self) -> Iterator[Finding]:
        findings = []
        for by_check in self._tallies.values():
            # An operator's gravest fault explains its others.
            gravest = min(by_check, key=list(_WORDING).index)
            findings.append(_describe(by_check[gravest]))
        findings.sort(key=lambda finding: (finding.severity != "error", -finding.evidence["excess"]))
        yield from findings[:MAX_FINDINGS]
        if self._altered:
            yield self._describe_altered()
        if self._num_checked or self._skipped:
            yield self._describe_coverage()

    def _describe_altered(self) -> Finding:
        ranks = sorted(self._altered_ranks)
        where = formatting.some(list(self._altered))
        return Finding.create(
            "altered",
            "warning",
            f"this run was altered on {formatting.ranks(ranks)}: fix mode handed on the oracle's result for {where}",
            step=min(self._altered.values()),
            ranks=ranks,
            where=where,
            evidence={"operators": list(self._altered)},
        )

    def _describe_coverage(self) -> Finding:
        headline = f"self-check ran {formatting.count(self._num_checked, 'call')} again"
        if self._skipped:
            headline += f". Not checked, or only in part: {formatting.some(list(self._skipped), MAX_SKIPPED_SHOWN)}"
        ranks = sorted(self.world.ranks)
        return Finding.create(
            "self_check", "info", headline, ranks=ranks, where="self-check", evidence={"skipped": dict(self._skipped)}
        )


def _excess(failure: SelfCheckFailure) -> float:
    return failure.error / failure.allowed if failure.allowed else _NOTHING_ALLOWED


def _describe(by_rank: dict[int, _Tally]) -> Finding:
    ranks = sorted(by_rank)
    tallies = [by_rank[number] for number in ranks]
    first_rank = min(ranks, key=lambda number: by_rank[number].first_step)
    step = by_rank[first_rank].first_step
    first = by_rank[first_rank].first
    worst = max((tally.worst for tally in tallies), key=_excess)
    wording = _WORDING[first.check]
    phase = "backward" if first.phase == "backward" else None
    where = formatting.place(first.name, phase, first.module, formatting.line(first.source))

    measured = f"{wording.measured.format(**vars(worst))} {_percent(worst.error)}"
    if first.check != "gradient":
        measured += f"; {worst.dtype} and its conditioning would explain {_percent(worst.allowed)}"
    num_calls = sum(tally.count for tally in tallies)
    num_modules = len(set().union(*(tally.modules for tally in tallies)))
    seen = f"seen in {formatting.count(num_calls, 'call')}"
    if num_modules > 1:
        seen += f" in {num_modules} modules"
    details = [measured, seen]
    if first.is_saved:
        details.append("its inputs are saved for `probe replay`")

    return Finding.create(
        "self_check",
        wording.severity,
        f"self-check at step {step} on {formatting.ranks(ranks)}: {where} {wording.verdict}",
        details=details,
        advice=wording.advice.format(**vars(first)),
        step=step,
        ranks=ranks,
        where=where,
        source=first.source,
        evidence=SelfCheckEvidence(
            check=worst.check,
            error=worst.error,
            allowed=worst.allowed,
            perturbation=worst.perturbation,
            device=worst.device,
            excess=_excess(worst),
            num_calls=num_calls,
            rank=first_rank,
            call=first.call,
        ),
    )


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.3g} times its size"
