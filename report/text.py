"""The verdict, for a person and for a program."""

import dataclasses
import json
import re
from typing import TYPE_CHECKING

from probe.analysis import words
from probe.analysis.finding import Finding
from probe.storage.reader import StoredRun

if TYPE_CHECKING:
    from probe.analysis.comparison.runs import Compared

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names and error messages come from the job, and must not steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def verdict(findings: list[Finding], run: StoredRun) -> str:
    blocks = _blocks(findings)
    if not any(each.severity == "error" for each in findings):
        has_gaps = any(each.kind == "missing_records" for each in findings)
        scope = "what was recorded of " * has_gaps + f"{words.count(len(run.ranks), 'rank')}"
        scope += f" in {len(run.worlds)} worlds" * (len(run.worlds) > 1)
        blocks.insert(0, f"no error found in {scope}{_progress(run)}")
    others = words.numbers(set(run.attempts) - {run.attempt})
    attempt = f" (attempt {run.attempt}; it also has {others})" if others else ""
    return printable("\n".join([*blocks, f"run: {run.store}{attempt}"]))


def comparison(compared: "Compared", run: StoredRun, reference: StoredRun) -> str:
    blocks = _blocks(compared.findings)
    if not any(each.severity == "error" for each in compared.findings):
        headline = "bit-identical" if compared.is_identical else "no difference beyond rounding"
        if compared.is_identical and any(rank.manifest.imported_from for rank in run.ranks):
            headline = "identical as dumped"
        steps = words.steps(compared.steps)
        blocks.insert(0, f"{headline} in {words.count(compared.table.num_rows, 'tensor')} of {steps}")
    return printable("\n".join([*blocks, f"run: {run.store}", f"reference: {reference.store}"]))


def _blocks(findings: list[Finding]) -> list[str]:
    return [str(each) if each.severity == "error" else f"{each.severity}: {each}" for each in findings]


def _progress(run: StoredRun) -> str:
    states = {rank.manifest.ending.state for rank in run.ranks}
    if any(rank.manifest.ending.state == "running" and not rank.manifest.unwritten for rank in run.ranks):
        return " so far: the job is still running"
    return next((f", until the job was {state}" for state in ("interrupted", "stopped") if state in states), "")


def as_json(findings: list[Finding]) -> str:
    is_ok = not any(each.severity == "error" for each in findings)
    return json.dumps({"ok": is_ok, "findings": [dataclasses.asdict(each) for each in findings]}, indent=2)


def failure(findings: list[Finding], verdict_text: str) -> str:
    """The verdict, and the traceback of the rank at fault, once."""
    entries = [entry for each in findings for entry in (vars(each), *each.evidence.get("consequences", ()))]
    crash = next((entry for entry in entries if entry["evidence"].get("traceback")), None)
    if crash is None:
        return verdict_text
    return f"{verdict_text}\n\nOn {words.ranks(crash['ranks'])}:\n{printable(crash['evidence']['traceback']).rstrip()}"
