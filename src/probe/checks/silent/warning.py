"""The form that all warnings of silent errors have."""

from collections.abc import Iterable, Mapping
from typing import Any

from probe.analysis.finding import Finding
from probe.storage.rules import Rule
from probe.utils import formatting


def warning(
    rule: Rule,
    headline: str,
    *,
    seen: str,
    why: str,
    fix: str,
    step: int,
    ranks: Iterable[int],
    where: str,
    source: str | None = None,
    evidence: Mapping[str, Any] | None = None,
) -> Finding:
    """It says what was seen, why that is probably a bug, the fix, and how to silence it."""
    ranks = sorted(ranks)
    return Finding.create(
        rule,
        "warning",
        f"{headline}, from step {step} on {formatting.ranks(ranks)}",
        details=[f"{seen} ({formatting.line(source)})" if source else seen, why],
        advice=f'{fix}. If it is meant: silence="{rule}", or --silence {rule}',
        step=step,
        ranks=ranks,
        where=where,
        source=source,
        evidence=evidence,
    )
