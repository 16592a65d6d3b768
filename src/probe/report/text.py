"""The verdict, as text for a person and as JSON for a program."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from probe.analysis.finding import Finding, has_error
from probe.storage.reader.stored_run import StoredRun
from probe.utils import formatting
from probe.utils.formatting import printable

if TYPE_CHECKING:
    from probe.comparison.runs import Compared


def verdict(findings: list[Finding], run: StoredRun, report: object = None) -> str:
    """What `print(run)` shows. `report` is the path of the page, if one was written."""
    lines = [all_clear(findings, run), *map(_describe, findings), f"run: {address(run)}"]
    if report:
        lines.append(f"report: {report}")
    return printable(formatting.lines(*lines))


def comparison(compared: "Compared", run: StoredRun, reference: StoredRun, report: object = None) -> str:
    """What `print(comparison)` shows."""
    lines = [all_alike(compared, run), *map(_describe, compared.findings)]
    lines += [f"run: {run.store}", f"reference: {reference.store}"]
    if report:
        lines.append(f"report: {report}")
    return printable(formatting.lines(*lines))


def comparison_of_checkpoints(compared: "Compared", run: object, reference: object) -> str:
    """As `comparison`, with the two paths."""
    headline = None
    if not has_error(compared.findings):
        outcome = "bit-identical" if compared.is_identical else "no difference beyond rounding"
        headline = f"{outcome} in {formatting.count(compared.table.num_rows, 'tensor')}"
    lines = [headline, *map(_describe, compared.findings), f"run: {run}", f"reference: {reference}"]
    return printable(formatting.lines(*lines))


def all_clear(findings: list[Finding], run: StoredRun) -> str | None:
    """The headline of a run with no error."""
    if has_error(findings):
        return None
    scope = formatting.count(len(run.ranks), "rank")
    if any(finding.kind == "missing_records" for finding in findings):
        scope = f"what was recorded of {scope}"
    if len(run.worlds) > 1:
        scope += f" in {len(run.worlds)} worlds"
    num_warnings = sum(finding.severity == "warning" for finding in findings)
    result = f"{formatting.count(num_warnings, 'warning')} and no error" if num_warnings else "no error found"
    return f"{result} in {scope}{_how_far(run)}"


def all_alike(compared: "Compared", run: StoredRun) -> str | None:
    """The headline of a comparison with no error."""
    if has_error(compared.findings):
        return None
    if not compared.is_identical:
        headline = "no difference beyond rounding"
    elif any(rank.manifest.imported_from for rank in run.ranks):
        headline = "identical as dumped"
    else:
        headline = "bit-identical"
    return f"{headline} in {formatting.count(compared.table.num_rows, 'tensor')} of {formatting.steps(compared.steps)}"


def address(run: StoredRun) -> str:
    """Where the run is, and which attempt this is if it has several."""
    others = set(run.attempts) - {run.attempt}
    if not others:
        return str(run.store)
    return f"{run.store} (attempt {run.attempt}; it also has {formatting.numbers(others)})"


def _describe(finding: Finding) -> str:
    if finding.severity == "error":
        return str(finding)
    return f"{finding.severity}: {finding}"


def _how_far(run: StoredRun) -> str:
    manifests = [rank.manifest for rank in run.ranks if not rank.is_manifest_damaged]
    if not manifests:
        return ", but how the job has ended can't be read"
    if any(manifest.ending.state == "running" and not manifest.unwritten for manifest in manifests):
        return " so far: the job is still running"
    states = {manifest.ending.state for manifest in manifests}
    for state in ("interrupted", "stopped"):
        if state in states:
            return f", until the job was {state}"
    return ""


def as_json(findings: list[Finding], indent: int | None = 2) -> str:
    """What `--json` prints."""
    entries = [dataclasses.asdict(finding) for finding in findings]
    return json.dumps({"ok": not has_error(findings), "findings": entries}, indent=indent)


def failure(findings: list[Finding], verdict_text: str) -> str:
    """The message of a `LaunchError`: the verdict, and the traceback of the rank at fault, once."""
    for entry in _with_consequences(findings):
        # A pattern, since a user's check may put anything under these keys.
        match entry:
            case {"kind": "crash", "ranks": [_, *_] as ranks, "evidence": {"traceback": str(traceback)}}:
                if traceback and all(isinstance(rank, int) for rank in ranks):
                    return f"{verdict_text}\n\nOn {formatting.ranks(ranks)}:\n{printable(traceback).rstrip()}"
    return verdict_text


def _with_consequences(findings: list[Finding]) -> Iterator[Mapping[str, Any]]:
    for finding in findings:
        yield vars(finding)
        consequences = finding.evidence.get("consequences")
        if isinstance(consequences, list):
            yield from consequences
