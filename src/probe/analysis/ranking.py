"""One cause is one finding: puts the root cause first, and folds its consequences into its evidence."""

import dataclasses
import functools

from probe.analysis.finding import Finding, Suspect
from probe.utils import formatting

_SEVERITIES = ("error", "warning", "info")
# Within one step, where no rank's own order decides.
_KINDS = ("collective_mismatch", "overflow", "divergence", "hang", "crash")


def rank_findings(suspects: list[Suspect]) -> list[Finding]:
    errors = sorted(
        (each for each in suspects if each.finding.severity == "error"), key=lambda each: _order(each.finding)
    )
    causes: list[Finding] = []
    for suspect in sorted(errors, key=functools.cmp_to_key(_compare)):
        index = next((index for index, cause in enumerate(causes) if _follows(suspect.finding, cause)), None)
        if index is None:
            causes.append(suspect.finding)
        else:
            causes[index] = _with_consequence(causes[index], suspect.finding)
    others = [each.finding for each in suspects if each.finding.severity != "error"]
    others = [each for each in others if not any(_follows(each, cause) for cause in causes)]
    return causes + sorted(others, key=_order)


def _order(finding: Finding) -> tuple[int, int, int, float, list[int], str]:
    kind = _KINDS.index(finding.kind) if finding.kind in _KINDS else len(_KINDS)
    step = 1 << 62 if finding.step is None else finding.step
    return (
        _SEVERITIES.index(finding.severity),
        step,
        kind,
        -finding.evidence.get("excess", 0),
        finding.ranks,
        finding.where if finding.kind != "crash" else "",
    )


def _compare(first: Suspect, second: Suspect) -> int:
    if first.finding.step != second.finding.step:
        return (first.finding.step or 0) - (second.finding.step or 0)
    culprits = {*first.finding.ranks, *second.finding.ranks} & first.seqs.keys() & second.seqs.keys()
    return next((first.seqs[rank] - second.seqs[rank] for rank in sorted(culprits)), 0)


def _follows(later: Finding, cause: Finding) -> bool:
    if later.step is None or cause.step is None or later.step < cause.step:
        return False
    is_soon = later.step <= cause.evidence.get("damage_step", cause.step) + 1
    if cause.kind == "collective_mismatch":
        is_related = bool(set(later.ranks) & set(cause.evidence["members"]))
        return is_related and (later.kind in ("collective_mismatch", "hang") or (later.kind in _KINDS and is_soon))
    if cause.kind == "overflow":
        return later.kind in ("divergence", "hang", "collective_mismatch", "crash") and is_soon
    return cause.kind == "hang" and later.kind == "crash" and is_soon and set(later.ranks) <= set(cause.ranks)


def _with_consequence(cause: Finding, later: Finding) -> Finding:
    headline = later.message.partition("\n")[0]
    entry = {key: value for key, value in dataclasses.asdict(later).items() if key != "severity"}
    body, separator, advice = cause.message.rpartition("\ntry: ")
    message = formatting.lines(body, f"then: {headline}") + separator + advice if separator else cause.message
    evidence = cause.evidence | {"consequences": [*cause.evidence.get("consequences", ()), entry]}
    return dataclasses.replace(cause, message=message, evidence=evidence)
