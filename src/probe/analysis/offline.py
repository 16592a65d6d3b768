"""Feeds a stored run to the diagnosis, a segment at a time."""

import functools
import heapq
from collections.abc import Mapping

from probe.analysis import check_runner, nothing_read
from probe.analysis.diagnosis import Diagnosis, Verdict
from probe.analysis.finding import Finding, by_severity, has_error, in_world
from probe.analysis.ingest import rank_updates
from probe.storage.reader.segments import Segment
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.storage.schema import BULK_TABLES

NUM_SEGMENTS_CACHED = 16
MAX_DAMAGED_FILES_LISTED = 20


def judge(ranks: list[StoredRank], diagnosis: Diagnosis) -> Verdict:
    """Of one world. If the engine itself fails, what the checks have found until then stands."""
    failures = []
    verdict = Verdict([], {})
    try:
        _Feeder(ranks, diagnosis).run()
    except Exception as error:
        failures.append(check_runner.failure("the analysis", "analysis", error))
    try:
        verdict = diagnosis.verdict()
    except Exception as error:
        failures.append(check_runner.failure("the analysis", "analysis", error))
    findings = by_severity(verdict.findings + failures[:1])
    return verdict._replace(findings=findings, is_unread=nothing_read.is_unread(diagnosis.world, ranks))


def findings_of(run: StoredRun, verdicts: Mapping[str, Verdict]) -> list[Finding]:
    """Those of all worlds, and of the run's own files."""
    findings = []
    for name, verdict in verdicts.items():
        if len(verdicts) > 1:
            findings += [in_world(finding, name) for finding in verdict.findings]
        else:
            findings += verdict.findings
    if not has_error(findings) and all(verdict.is_unread for verdict in verdicts.values()):
        findings.append(nothing_read.finding())
    return by_severity(findings + about_files(run))


def about_files(run: StoredRun) -> list[Finding]:
    return [
        Finding.create("missing_records", "warning", f"missing records: {problem}", where="files")
        for problem in run.damage[:MAX_DAMAGED_FILES_LISTED]
    ]


class _Feeder:
    def __init__(self, ranks: list[StoredRank], diagnosis: Diagnosis) -> None:
        self._stored = {rank.keys.rank: rank for rank in ranks}
        self._diagnosis = diagnosis
        self._cached_read = functools.lru_cache(NUM_SEGMENTS_CACHED)(self._read_records_and_calls)

    def run(self) -> None:
        diagnosis = self._diagnosis
        for number, rank in self._stored.items():
            diagnosis.describe(number, rank.manifest)
        diagnosis.world.expect_no_more_ranks()
        segments = {number: iter(rank.segments) for number, rank in self._stored.items()}
        # The rank with the fewest steps in hand goes next, since it is the one that the others wait for.
        # Within a long step they take turns, so that few collectives wait for their peers' rows.
        turns = [(0, 0, number) for number in sorted(segments)]
        while turns:
            *_, number = heapq.heappop(turns)
            segment = next(segments[number], None)
            if segment is None:
                diagnosis.exhaust(number)
            else:
                self._feed(number, segment)
                followed = diagnosis.world.ranks[number]
                heapq.heappush(turns, (followed.last_step, followed.num_collectives_in_step, number))

    def _feed(self, number: int, segment: Segment) -> None:
        rank = self._diagnosis.world.ranks[number]
        rank.damage += segment.damage
        reload = None
        if segment.number is not None:
            # A segment in which no step ends is inside a long one, and no other step needs it.
            read = self._cached_read if "steps" in segment.batch else self._read_records_and_calls
            reload = functools.partial(read, number, segment.number)
        try:
            update = rank_updates.pack(segment.batch, reload, with_magnitudes=rank.is_monitored)
        except Exception as error:
            self._diagnosis.note_bad_rows(number, error)
        else:
            self._diagnosis.add(number, update)

    def _read_records_and_calls(self, number: int, segment: int) -> rank_updates.SortedRows:
        return rank_updates.SortedRows(self._stored[number].segments.read(segment, dict.fromkeys(BULK_TABLES)).batch)
