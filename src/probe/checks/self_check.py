"""Ranks the operators that the self-check suspects. One operator and one kind of fault is one finding."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from probe.analysis.finding import Finding, Severity, Suspect
from probe.utils import formatting

Event = dict[str, Any]
MAX_FINDINGS = 10
_FIX = 'confirm it by the loss with self_check={{"fix": "{name}"}}'
# In the order of their rank.
_TEXTS: dict[str, tuple[str, Severity, str, str]] = {
    "repeat": (
        "is not repeatable",
        "error",
        "run again on the same inputs, its result differs by",
        "if only this rank has it, suspect its device; otherwise look for a race or uninitialised memory in the kernel",
    ),
    "gradient": (
        "has a wrong backward",
        "error",
        "in float64, the gradient of its input {tensor} differs from a finite difference by",
        "derive its backward again, and test it with gradcheck",
    ),
    "oracle": ("is inaccurate", "error", "its result differs from the oracle's by", f"accumulate in float32; {_FIX}"),
    "perturbed": (
        "is unstable",
        "warning",
        "after {perturbation} in its inputs, its result differs from the oracle's by",
        f"look for cancellation or an overflow inside it; {_FIX}",
    ),
}


@dataclass
class Tally:
    first: Event
    worst: Event
    count: int = 0
    modules: dict[str | None, None] = field(default_factory=dict)


class Checks:
    """What one rank's self-check has told."""

    def __init__(self) -> None:
        self.tallies: dict[tuple[str, str], Tally] = {}
        self.altered: dict[str, int] = {}
        self.skipped: dict[str, str] = {}
        self.num_checked = 0

    def note(self, event: Event) -> None:
        if event["kind"] == "altered":
            self.altered.setdefault(event["name"], event["step"])
        elif event["kind"] == "checked":
            self.num_checked += event["count"]
            self.skipped |= event["skipped"]
        else:
            tally = self.tallies.setdefault((event["name"], event["check"]), Tally(event, event))
            tally.worst, tally.count = max(tally.worst, event, key=_excess), tally.count + 1
            tally.modules[event["module"]] = None


def suspects(ranks: dict[int, Checks]) -> list[Suspect]:
    faults: dict[str, dict[str, dict[int, Tally]]] = {}
    for number, checks in sorted(ranks.items()):
        for (name, check), tally in checks.tallies.items():
            faults.setdefault(name, {}).setdefault(check, {})[number] = tally
    # An operator's gravest fault explains its others.
    gravest = [by_check[min(by_check, key=list(_TEXTS).index)] for by_check in faults.values()]
    found = sorted(map(_describe, gravest), key=lambda each: (each.severity != "error", -each.evidence["excess"]))
    return list(map(Suspect, found[:MAX_FINDINGS] + _altered(ranks) + _coverage(ranks)))


def _excess(event: Event) -> float:
    return event["error"] / event["allowed"] if event["allowed"] else 1e30


def _describe(by_rank: dict[int, Tally]) -> Finding:
    number = min(by_rank, key=lambda each: by_rank[each].first["step"])
    first, worst = by_rank[number].first, max((each.worst for each in by_rank.values()), key=_excess)
    what, severity, how, advice = _TEXTS[first["check"]]
    where = formatting.place(
        first["name"],
        "backward" if first["phase"] == "backward" else None,
        first["module"],
        formatting.line(first["source"]),
    )
    modules = Counter(module for each in by_rank.values() for module in each.modules)
    count = sum(each.count for each in by_rank.values())
    reason = f"; {worst['dtype']} and its conditioning would explain {_percent(worst['allowed'])}"
    message = formatting.lines(
        f"self-check at step {first['step']} on {formatting.ranks(by_rank)}: {where} {what}",
        f"{how.format(**worst)} {_percent(worst['error'])}{reason * (first['check'] != 'gradient')}",
        f"seen in {formatting.count(count, 'call')}" + (f" in {len(modules)} modules" if len(modules) > 1 else ""),
        "its inputs are saved for `probe replay`" if first["is_saved"] else None,
        f"try: {advice.format(**first)}",
    )
    evidence = {key: worst[key] for key in ("check", "error", "allowed", "perturbation", "device")}
    evidence |= {"excess": _excess(worst), "num_calls": count, "rank": number, "call": first["call"]}
    return Finding("self_check", severity, first["step"], list(by_rank), where, first["source"], message, evidence)


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.3g} times its size"


def _altered(ranks: dict[int, Checks]) -> list[Finding]:
    steps = {name: step for checks in ranks.values() for name, step in checks.altered.items()}
    if not steps:
        return []
    numbers, where = (
        [number for number, checks in sorted(ranks.items()) if checks.altered],
        formatting.some(list(steps)),
    )
    message = f"this run was altered on {formatting.ranks(numbers)}: fix mode handed on the oracle's result for {where}"
    return [
        Finding("altered", "warning", min(steps.values()), numbers, where, None, message, {"operators": list(steps)})
    ]


def _coverage(ranks: dict[int, Checks]) -> list[Finding]:
    count = sum(checks.num_checked for checks in ranks.values())
    skipped = {name: reason for checks in ranks.values() for name, reason in checks.skipped.items()}
    if not count and not skipped:
        return []
    message = f"self-check ran {formatting.count(count, 'call')} again"
    message += f". Not checked, or only in part: {formatting.some(list(skipped), 5)}" if skipped else ""
    return [Finding("self_check", "info", None, sorted(ranks), "self-check", None, message, {"skipped": skipped})]
