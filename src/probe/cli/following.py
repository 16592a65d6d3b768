"""What `--follow` prints: each finding as it is made, and then the verdict."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from probe import _follow
from probe._run import Run
from probe.analysis.diagnosis import collect_garbage_rarely
from probe.analysis.finding import Finding
from probe.live import notifier
from probe.report import text
from probe.worker_hooks.config import Capture


class _Text:
    def tell(self, finding: Finding, attempt: int) -> None:
        notifier.log(finding)

    def end(self, run: Run) -> None:
        _print(str(run))


class _JsonLines(_Text):
    def tell(self, finding: Finding, attempt: int) -> None:
        _print(_entry(finding, attempt))

    def end(self, run: Run) -> None:
        _print(text.as_json(run.findings, indent=None))


class _Json(_Text):
    """The whole output is one object, as without `--follow`. Its list `live` comes first, an entry to a line."""

    def __init__(self) -> None:
        self._has_begun = False

    def tell(self, finding: Finding, attempt: int) -> None:
        _print(("," if self._has_begun else '{"live": [\n') + _entry(finding, attempt))
        self._has_begun = True

    def end(self, run: Run) -> None:
        verdict = text.as_json(run.findings)
        _print(f"],{verdict.removeprefix('{')}" if self._has_begun else verdict)


def follow(
    path: str, attempt: int | None, options: dict[str, Any], wait_s: float | None, as_json: bool, as_lines: bool
) -> Run:
    collect_garbage_rarely()
    output = _JsonLines() if as_lines else _Json() if as_json else _Text()
    run = _follow.follow(path, attempt, Capture.from_options(options), wait_s, output.tell)
    output.end(run)
    return run


def follow_with_page(path: str, attempt: int | None, wait_s: float | None, page: Path | None) -> Run:
    """The last page is an ordinary one, which does not reload."""
    from probe._fresh_page import FreshPage

    collect_garbage_rarely()
    output = _Text()
    run = _follow.follow(path, attempt, Capture.from_options({}), wait_s, output.tell, FreshPage(page).update)
    run.report(page)
    output.end(run)
    return run


def _entry(finding: Finding, attempt: int) -> str:
    return json.dumps({"attempt": attempt, "finding": dataclasses.asdict(finding)})


def _print(line: str) -> None:
    """The exit code is the verdict's, even if its reader has gone."""
    with contextlib.suppress(BrokenPipeError):
        print(line, flush=True)
