"""Keeps what the user's checks found in the run. Nothing in a run is executed, so they can't be run again from it."""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from probe.analysis import check_runner
from probe.analysis.check import Check
from probe.analysis.finding import Finding, arguments_of
from probe.storage.remote.stores import Store
from probe.utils import formatting
from probe.utils.errors import ProbeError

MAX_FILE_BYTES = 64 << 20
MAX_CHECKS = 1000


class StoredResult(Check):
    """Says again what one of the user's checks said when the job ran."""

    def __init__(self, findings: list[Finding]) -> None:
        self._findings = findings

    def finish(self) -> list[Finding]:
        return self._findings


def folder_of(attempt: int, world: str) -> Path:
    return Path("checks", f"attempt={attempt}", f"world={world}")


def announce(store: Store, folder: Path, names: Iterable[str]) -> None:
    """Before the job, so that a result that never comes is missed."""
    store.create(folder / "results.json", json.dumps(dict.fromkeys(names)).encode())


def write(store: Store, folder: Path, results: Mapping[str, list[Finding]]) -> None:
    content = {name: list(map(_to_json, findings)) for name, findings in results.items()}
    store.write(folder / "results.json", json.dumps(content).encode())


def read(store: Store, folder: Path, *, except_for: Collection[str]) -> list[Check]:
    """One stand-in for each check that the job was given."""
    key = folder / "results.json"
    try:
        if not store.exists(key):
            return []
        content = json.loads(store.read(key, MAX_FILE_BYTES))
        if len(content) > MAX_CHECKS:
            raise ValueError(f"it lists more than {MAX_CHECKS:,} checks")
        return [_stand_in(name, entries) for name, entries in content.items() if name not in except_for]
    except (OSError, ProbeError, ValueError, TypeError, AttributeError, RecursionError) as error:
        reason = f"the results of the job's own checks can't be read ({formatting.error_summary(error)})"
        return [StoredResult([_missing(reason, "checks")])]


def _stand_in(name: str, entries: list[dict[str, Any]] | None) -> Check:
    if entries is None:
        reason = f"the check {name} has no result, since the job has not ended on every rank, or was killed"
        return StoredResult([_missing(reason, name)])
    return StoredResult([check_runner.validated(Finding.create(**entry)) for entry in entries])


def _missing(reason: str, where: str) -> Finding:
    advice = "probe.open(path, checks=[...]) runs checks on what was recorded"
    finding = Finding.create("missing_records", "warning", f"missing records: {reason}", advice=advice, where=where)
    return check_runner.validated(finding)


def _to_json(finding: Finding) -> dict[str, Any]:
    arguments = arguments_of(finding)
    del arguments["seqs"]
    return arguments
