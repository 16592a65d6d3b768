"""One cause is one finding: puts the root cause first, and folds its consequences into its evidence."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from probe.analysis.finding import CHECK_FAILED, SEVERITIES, Finding, is_fault, revised, seqs_of

# Within one step, where no rank's own order decides.
_KIND_ORDER = ("collective_mismatch", "overflow", "divergence", "hang", "crash")
_AFTER_ALL_STEPS = 1 << 62


def rank_findings(findings: list[Finding]) -> list[Finding]:
    faults = sorted(filter(is_fault, findings), key=_order)
    faults.sort(key=functools.cmp_to_key(_compare_in_time))
    causes: list[Finding] = []
    for fault in faults:
        for index, cause in enumerate(causes):
            if _follows(fault, cause):
                causes[index] = with_consequence(cause, fault)
                break
        else:
            causes.append(fault)
    others = []
    for finding in findings:
        if not is_fault(finding) and not any(_follows(finding, cause) for cause in causes):
            others.append(finding)
    return causes + sorted(others, key=_order)


def damage_step(finding: Finding) -> int | None:
    """The step in which a fault showed, which may be later than the one in which it began."""
    step = finding.evidence.get("damage_step")
    return step if isinstance(step, int) else finding.step


def consequence_lines(consequences: Iterable[dict[str, Any]]) -> list[str]:
    return [f"then: {consequence['headline']}" for consequence in consequences]


def _step(finding: Finding) -> int:
    return _AFTER_ALL_STEPS if finding.step is None else finding.step


def _order(finding: Finding) -> tuple[int, int, int, float, list[int], str]:
    kind = _KIND_ORDER.index(finding.kind) if finding.kind in _KIND_ORDER else len(_KIND_ORDER)
    # How many times over its limit a measurement is.
    excess = finding.evidence.get("excess")
    if not isinstance(excess, int | float):
        excess = 0
    where = "" if finding.kind in ("crash", CHECK_FAILED) else finding.where
    return SEVERITIES.index(finding.severity), _step(finding), kind, -excess, finding.ranks, where


def _compare_in_time(first: Finding, second: Finding) -> int:
    """By step, and within one by the order of a culprit's own rows."""
    if first.step != second.step:
        return _step(first) - _step(second)
    first_seqs = seqs_of(first)
    second_seqs = seqs_of(second)
    in_both = {*first.ranks, *second.ranks} & first_seqs.keys() & second_seqs.keys()
    if not in_both:
        return 0
    return first_seqs[min(in_both)] - second_seqs[min(in_both)]


def _follows(later: Finding, cause: Finding) -> bool:
    if later.step is None or cause.step is None or later.step < cause.step or later.kind not in _KIND_ORDER:
        return False
    is_soon = later.step <= (damage_step(cause) or 0) + 1
    if cause.kind == "collective_mismatch":
        members = cause.evidence.get("members")
        if not isinstance(members, list) or not any(rank in members for rank in later.ranks):
            return False
        return is_soon or later.kind in ("collective_mismatch", "hang")
    if cause.kind == "overflow":
        return is_soon and later.kind != "overflow"
    if cause.kind == "hang":
        return is_soon and later.kind == "crash" and set(later.ranks) <= set(cause.ranks)
    return False


def with_consequence(cause: Finding, later: Finding) -> Finding:
    entry = dataclasses.asdict(later) | {"headline": later.headline}
    del entry["severity"]
    consequences = [*cause.evidence.get("consequences", ()), entry]
    return revised(
        cause,
        details=[*cause.details, *consequence_lines([entry])],
        evidence=cause.evidence | {"consequences": consequences},
    )
