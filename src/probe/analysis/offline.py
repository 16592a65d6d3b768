"""Feeds a stored run to the diagnosis, a segment at a time."""

import dataclasses
import functools
import heapq

from probe.analysis.diagnosis import Diagnosis
from probe.analysis.finding import Finding
from probe.analysis.ingest import rank_updates
from probe.checks.coverage import MAX_FINDINGS
from probe.storage.reader.segments import Segment
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.storage.schema import BULK_TABLES, Batch

NUM_SEGMENTS_CACHED = 16


def diagnose(run: StoredRun) -> list[Finding]:
    findings = []
    for name, ranks in run.worlds.items():
        try:
            found = _diagnose_world(ranks)
        except Exception as error:  # the files may be anyone's, and hold values that no recorder writes
            found = [_missing(f"the rows could not be judged ({reason(error)})")]
        findings += [in_world(each, name) for each in found] if len(run.worlds) > 1 else found
    return by_severity(findings + about_files(run))


def by_severity(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: ("error", "warning", "info").index(finding.severity))


def about_files(run: StoredRun) -> list[Finding]:
    return [_missing(text) for text in run.damage[:MAX_FINDINGS]]


def _missing(text: str) -> Finding:
    return Finding("missing_records", "warning", None, [], "files", None, f"missing records: {text}")


def in_world(finding: Finding, name: str) -> Finding:
    evidence = finding.evidence | {"world": name}
    return dataclasses.replace(finding, message=f"world {name}: {finding.message}", evidence=evidence)


def _diagnose_world(ranks: list[StoredRank]) -> list[Finding]:
    diagnosis, by_number = Diagnosis(), {rank.keys.rank: rank for rank in ranks}
    for number, rank in by_number.items():
        diagnosis.describe(number, rank.manifest)
    diagnosis.no_more_ranks()

    @functools.lru_cache(NUM_SEGMENTS_CACHED)
    def reload(number: int, segment: int) -> Batch:
        return by_number[number].segments.read(segment, dict.fromkeys(BULK_TABLES)).batch

    def take(number: int, segment: Segment) -> None:
        again = None if segment.number is None else functools.partial(reload, number, segment.number)
        diagnosis.ranks[number].damage += segment.damage
        try:
            diagnosis.take(
                number, rank_updates.pack(segment.batch, again, with_sizes=diagnosis.ranks[number].is_monitored)
            )
        except Exception as error:
            diagnosis.ranks[number].damage.append(f"some of its rows make no sense ({reason(error)})")
        diagnosis.advance()

    segments = {number: iter(rank.segments) for number, rank in by_number.items()}
    # The rank with the fewest steps in hand goes next, since it is the one that the others wait for.
    turns = [(0, number) for number in sorted(segments)]
    while turns:
        _, number = heapq.heappop(turns)
        segment = next(segments[number], None)
        if segment is None:
            diagnosis.exhaust(number)
        else:
            take(number, segment)
            heapq.heappush(turns, (diagnosis.ranks[number].last_step, number))
    return diagnosis.findings()


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
