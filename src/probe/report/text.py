"""The verdict, for a person and for a program."""

import dataclasses
import json
from typing import TYPE_CHECKING

from probe.analysis.finding import Finding, has_error
from probe.storage.reader.stored_run import StoredRun
from probe.utils import formatting
from probe.utils.formatting import printable

if TYPE_CHECKING:
    from probe.comparison.runs import Compared


def verdict(findings: list[Finding], run: StoredRun, report: object = None) -> str:
    last = [f"run: {address(run)}", f"report: {report}" if report else None]
    return printable(formatting.lines(all_clear(findings, run), *_blocks(findings), *last))


def comparison(compared: "Compared", run: StoredRun, reference: StoredRun, report: object = None) -> str:
    last = [f"run: {run.store}", f"reference: {reference.store}", f"report: {report}" if report else None]
    return printable(formatting.lines(all_alike(compared, run), *_blocks(compared.findings), *last))


def all_clear(findings: list[Finding], run: StoredRun) -> str | None:
    """The headline of a run with no error."""
    if has_error(findings):
        return None
    has_gaps = any(each.kind == "missing_records" for each in findings)
    scope = "what was recorded of " * has_gaps + f"{formatting.count(len(run.ranks), 'rank')}"
    scope += f" in {len(run.worlds)} worlds" * (len(run.worlds) > 1)
    return f"no error found in {scope}{_progress(run)}"


def all_alike(compared: "Compared", run: StoredRun) -> str | None:
    """The headline of a comparison with no error."""
    if has_error(compared.findings):
        return None
    headline = "bit-identical" if compared.is_identical else "no difference beyond rounding"
    if compared.is_identical and any(rank.manifest.imported_from for rank in run.ranks):
        headline = "identical as dumped"
    return f"{headline} in {formatting.count(compared.table.num_rows, 'tensor')} of {formatting.steps(compared.steps)}"


def address(run: StoredRun) -> str:
    others = formatting.numbers(set(run.attempts) - {run.attempt})
    return f"{run.store} (attempt {run.attempt}; it also has {others})" if others else str(run.store)


def _blocks(findings: list[Finding]) -> list[str]:
    return [str(each) if each.severity == "error" else f"{each.severity}: {each}" for each in findings]


def _progress(run: StoredRun) -> str:
    states = {rank.manifest.ending.state for rank in run.ranks}
    if any(rank.manifest.ending.state == "running" and not rank.manifest.unwritten for rank in run.ranks):
        return " so far: the job is still running"
    return next((f", until the job was {state}" for state in ("interrupted", "stopped") if state in states), "")


def as_json(findings: list[Finding]) -> str:
    return json.dumps(
        {"ok": not has_error(findings), "findings": [dataclasses.asdict(each) for each in findings]}, indent=2
    )


def failure(findings: list[Finding], verdict_text: str) -> str:
    """The verdict, and the traceback of the rank at fault, once."""
    entries = [entry for each in findings for entry in (vars(each), *each.evidence.get("consequences", ()))]
    crash = next((entry for entry in entries if entry["evidence"].get("traceback")), None)
    if crash is None:
        return verdict_text
    return f"{verdict_text}\n\nOn {formatting.ranks(crash['ranks'])}:\n{printable(crash['evidence']['traceback']).rstrip()}"
