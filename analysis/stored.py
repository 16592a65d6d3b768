"""Feeds a stored run to the diagnosis, a segment at a time."""

import dataclasses
import heapq
import itertools

from probe.storage.reader import StoredRank, StoredRun

from .diagnosis import Diagnosis
from .finding import Finding


def diagnose(run: StoredRun) -> list[Finding]:
    worlds = {name: list(ranks) for name, ranks in itertools.groupby(run.ranks, lambda rank: rank.files.world)}
    findings = []
    for name, ranks in worlds.items():
        found = _diagnose_world(ranks)
        if len(worlds) > 1:
            found = [dataclasses.replace(each, message=f"world {name}: {each.message}") for each in found]
        findings += found
    damage = run.damage if run.ranks else [*run.damage, "no rank has recorded anything"]
    findings += [
        Finding("missing_records", "warning", None, [], "files", None, f"missing records: {text}") for text in damage
    ]
    return sorted(findings, key=lambda finding: ("error", "warning", "info").index(finding.severity))


def _diagnose_world(ranks: list[StoredRank]) -> list[Finding]:
    diagnosis = Diagnosis()
    for rank in ranks:
        diagnosis.describe(rank.files.rank, rank.manifest)
    diagnosis.no_more_ranks()
    segments = {rank.files.rank: rank.segments() for rank in ranks}
    # The rank with the fewest steps in hand goes next, since it is the one that the others wait for.
    turns = [(0, number) for number in sorted(segments)]
    while turns:
        _, number = heapq.heappop(turns)
        segment = next(segments[number], None)
        if segment is None:
            diagnosis.exhaust(number)
        else:
            diagnosis.add(number, *segment)
            heapq.heappush(turns, (diagnosis.ranks[number].last_step, number))
    return diagnosis.findings()
