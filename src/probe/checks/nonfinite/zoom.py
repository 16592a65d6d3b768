"""Merges what the second run of `zoom=True` found into the first run's overflow."""

from probe.analysis.finding import Finding, revised
from probe.analysis.ranking import consequence_lines
from probe.checks.nonfinite.findings import headline, spread_line

# Only the first run saw every rank and every step.
_KEPT_EVIDENCE = ("damaged_ranks", "spread", "stages", "num_skipped", "loss_scale", "consequences")


def first_overflow(findings: list[Finding]) -> Finding | None:
    """Of the built-in check. A user's check may use the same `kind`."""
    for finding in findings:
        if finding.kind == "overflow" and finding.severity == "error" and "birth" in finding.evidence:
            return finding
    return None


def merge(findings: list[Finding], zoomed: list[Finding]) -> list[Finding]:
    first = first_overflow(findings)
    if first is None:
        return findings
    second = first_overflow(zoomed)
    if second is not None and second.step == first.step and set(second.ranks) & set(first.ranks):
        merged = _reproduced(first, second)
    else:
        merged = _not_reproduced(first, zoomed)
    return [merged if finding is first else finding for finding in findings]


def _reproduced(first: Finding, second: Finding) -> Finding:
    kept = {key: first.evidence[key] for key in _KEPT_EVIDENCE if key in first.evidence}
    evidence = second.evidence | kept | {"zoom": "reproduced", "where_before_zoom": first.where}
    return revised(
        first,
        headline=headline(first.step, first.ranks, second.where, evidence),
        details=[
            second.details[0],
            spread_line(first.evidence["spread"]),
            *consequence_lines(first.evidence.get("consequences", ())),
        ],
        advice=second.advice,
        where=second.where,
        source=second.source,
        evidence=evidence,
    )


def _not_reproduced(first: Finding, zoomed: list[Finding]) -> Finding:
    errors = [finding for finding in zoomed if finding.severity == "error"]
    outcome = f"ended with: {errors[0].headline}" if errors else "stayed finite"
    return revised(
        first,
        details=[*first.details, f"the fault did not reproduce: the second run, at level op, {outcome}"],
        advice="make the job deterministic, or run it at level op from the start; "
        "a fault that moves may be the hardware's",
        evidence=first.evidence | {"zoom": "not reproduced"},
    )
