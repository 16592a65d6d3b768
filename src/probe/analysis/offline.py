"""Judges a stored run as it stands."""

from collections.abc import Callable, Mapping

from probe.analysis import check_runner, nothing_read
from probe.analysis.diagnosis import Diagnosis, Verdict
from probe.analysis.feeder import Feeder
from probe.analysis.finding import Finding, by_severity, has_error, in_world
from probe.storage.reader.stored_run import StoredRank, StoredRun

MAX_DAMAGED_FILES_LISTED = 20


def judge(ranks: list[StoredRank], diagnosis: Diagnosis) -> Verdict:
    """Of one world."""
    return judge_rest(ranks, Feeder(diagnosis))


def judge_rest(ranks: list[StoredRank], feeder: Feeder, before_finish: Callable[[], None] = lambda: None) -> Verdict:
    """If the engine itself fails, what the checks have found until then stands."""
    diagnosis = feeder.diagnosis
    failures = []
    verdict = Verdict([], {})
    try:
        feeder.look(ranks, expects_more_ranks=False)
        before_finish()
        feeder.finish()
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
    return by_severity(findings + about_damage(run.damage))


def about_damage(problems: list[str]) -> list[Finding]:
    return [
        Finding.create("missing_records", "warning", f"missing records: {problem}", where="files")
        for problem in problems[:MAX_DAMAGED_FILES_LISTED]
    ]
