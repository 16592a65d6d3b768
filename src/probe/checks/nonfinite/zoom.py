"""Merges what a closer second run found into the first run's overflow."""

import dataclasses

from probe.analysis.finding import Finding


def first_overflow(findings: list[Finding]) -> Finding | None:
    return next((each for each in findings if each.kind == "overflow" and each.severity == "error"), None)


def merge(findings: list[Finding], closer: list[Finding]) -> list[Finding]:
    first, second = first_overflow(findings), first_overflow(closer)
    if first is None:
        return findings
    body, _, advice = first.message.rpartition("\ntry: ")
    if second is not None and second.step == first.step and set(second.ranks) & set(first.ranks):
        # Only the first run saw every rank, and so how the value spread.
        told = second.message.split("\n")
        spread = [line for line in body.split("\n") if line.startswith(("reached", "then"))]
        lines = [first.message.partition(" in ")[0] + f" in {second.where}", told[1], *spread, told[-1]]
        kept = {key: first.evidence[key] for key in ("damaged_ranks", "consequences") if key in first.evidence}
        evidence = second.evidence | kept | {"zoom": "reproduced", "where_before_zoom": first.where}
        merged = dataclasses.replace(
            first, where=second.where, source=second.source, message="\n".join(lines), evidence=evidence
        )
    else:
        failure = next((each for each in closer if each.severity == "error"), None)
        found = f"ended with: {failure.message.partition(chr(10))[0]}" if failure else "stayed finite"
        note = f"the fault did not reproduce: the second run, at level op, {found}"
        advice = (
            "make the job deterministic, or run it at level op from the start; a fault that moves may be the hardware's"
        )
        evidence = first.evidence | {"zoom": "not reproduced"}
        merged = dataclasses.replace(first, message=f"{body}\n{note}\ntry: {advice}", evidence=evidence)
    return [merged if each is first else each for each in findings]
