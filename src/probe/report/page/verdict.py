"""The findings as the page's templates want them: one card for each."""

import linecache
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from probe.analysis.finding import Finding
from probe.report import evidence
from probe.utils import formatting
from probe.utils.formatting import printable

MAX_FINDINGS = 100
MAX_NODES = 12
MAX_SOURCE_BYTES = 4 << 20
MAX_CODE_LINE_LENGTH = 200
LINES_AROUND = 2
_SOURCE = re.compile(r"(?P<file>[^\0]{1,4096}\.py):(?P<line>\d{1,7})")


class CodeLine(NamedTuple):
    """A line of the user's code, at or near a finding's source."""

    number: int
    text: str
    is_source: bool


class Card(NamedTuple):
    """What the page shows of one finding."""

    finding: Finding
    headline: str
    details: list[str]
    advice: str
    # Relative to the working directory, if it is below that.
    source: str | None
    code: list[CodeLine]
    evidence: evidence.Evidence


def cards(findings: list[Finding]) -> list[Card]:
    """For the first `MAX_FINDINGS`."""
    return [_card(finding) for finding in findings[:MAX_FINDINGS]]


def _card(finding: Finding) -> Card:
    source = finding.source
    code = _code_around(source)
    if source and code:
        source = os.path.relpath(source)
    return Card(
        finding,
        headline=printable(finding.headline),
        details=[printable(line) for line in finding.details],
        advice=printable(finding.advice or ""),
        source=source,
        code=code,
        evidence=evidence.parse(finding.evidence),
    )


def _code_around(source: str | None) -> list[CodeLine]:
    parts = _SOURCE.fullmatch(source or "")
    if parts is None:
        return []
    path = _quotable_file(parts["file"])
    if path is None:
        return []
    linecache.checkcache(path)
    source_line = int(parts["line"])
    code = []
    for number in range(source_line - LINES_AROUND, source_line + LINES_AROUND + 1):
        if text := linecache.getline(path, number):
            shown = printable(text.rstrip()[:MAX_CODE_LINE_LENGTH])
            code.append(CodeLine(number, shown, is_source=number == source_line))
    return code


def _quotable_file(name: str) -> str | None:
    """A run may be anyone's, so only Python files in the working directory are read."""
    try:
        path = Path(name).resolve()
        if not path.is_relative_to(Path.cwd().resolve()) or path.suffix != ".py":
            return None
        if not path.is_file() or path.stat().st_size > MAX_SOURCE_BYTES:
            return None
    except (OSError, ValueError, RuntimeError):
        return None
    return str(path)


def chart_data(card: Card) -> dict[str, Any]:
    """What findings.js draws inside this card."""
    known = card.evidence.known
    return {
        "graph": _wait_graph(known.waits, culprits=card.finding.ranks),
        "distances": [distance.model_dump() for distance in known.distances],
    }


def _wait_graph(all_waits: list[evidence.Wait], culprits: list[int]) -> dict[str, Any]:
    """Ranks that wait alike are one node, and so are those that are awaited and wait for nobody."""
    waits = all_waits[:MAX_NODES]
    groups = [(set(wait.ranks), wait.call) for wait in waits]
    absent: set[int] = set()
    for wait in waits:
        absent.update(wait.awaited)
    for wait in all_waits:
        absent.difference_update(wait.ranks)
    if absent:
        groups.append((absent, "not in any collective"))

    nodes = []
    for ranks, state in groups:
        nodes.append({"ranks": formatting.ranks(ranks), "state": state, "is_culprit": not ranks.isdisjoint(culprits)})
    edges = []
    for start, wait in enumerate(waits):
        for end, (ranks, _) in enumerate(groups):
            if start != end and not ranks.isdisjoint(wait.awaited):
                edges.append((start, end))
    return {"nodes": nodes, "edges": edges}
