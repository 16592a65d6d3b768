"""The findings as the page's templates want them."""

import linecache
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from probe.analysis.finding import Finding
from probe.utils import formatting
from probe.utils.formatting import printable

MAX_FINDINGS, MAX_NODES = 100, 12
MAX_SOURCE_BYTES = 4 << 20


class Told(NamedTuple):
    finding: Finding
    headline: str
    lines: list[str]
    advice: str | None
    # Relative to the working directory, if it is below that.
    source: str | None
    # The lines around the source line: number, text, and whether it is the one.
    code: list[tuple[int, str, bool]]


def told(findings: list[Finding]) -> list[Told]:
    found = []
    for finding in findings[:MAX_FINDINGS]:
        body, _, advice = printable(finding.message).partition("\ntry: ")
        headline, *lines = body.split("\n")
        code = _code(finding.source)
        source = os.path.relpath(finding.source) if finding.source and code else finding.source
        found.append(Told(finding, headline, lines, advice or None, source, code))
    return found


def _code(source: str | None) -> list[tuple[int, str, bool]]:
    """A run may be anyone's, so only Python files in the working directory are read."""
    found = re.fullmatch(r"([^\0]{1,4096}\.py):(\d{1,7})", source or "")
    try:
        path = Path(found[1]).resolve() if found else None
        if not found or not path or not path.is_relative_to(Path.cwd().resolve()) or path.suffix != ".py":
            return []
        if not path.is_file() or path.stat().st_size > MAX_SOURCE_BYTES:
            return []
    except (OSError, ValueError, RuntimeError):
        return []
    linecache.checkcache(str(path))
    line = int(found[2])
    lines = ((number, linecache.getline(str(path), number)) for number in range(line - 2, line + 3))
    return [(number, printable(text.rstrip()[:200]), number == line) for number, text in lines if text]


def wait_graph(finding: Finding) -> dict[str, Any]:
    """Ranks that wait alike are one node, and so are those that are awaited and wait for nobody."""
    waits = finding.evidence["waits"][:MAX_NODES]
    waiting = {number for wait in finding.evidence["waits"] for number in wait["ranks"]}
    absent = {number for wait in waits for number in wait["for"]} - waiting
    nodes = [(set(wait["ranks"]), wait["in"]) for wait in waits] + [(absent, "not in any collective")] * bool(absent)
    return {
        "nodes": [
            {"ranks": formatting.ranks(ranks), "state": state, "is_culprit": not ranks.isdisjoint(finding.ranks)}
            for ranks, state in nodes
        ],
        "edges": [
            (start, end)
            for start, wait in enumerate(waits)
            for end, (ranks, _) in enumerate(nodes)
            if start != end and not ranks.isdisjoint(wait["for"])
        ],
    }
