"""What probe has to say about a run."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from probe.storage.schema import FINDINGS

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    """One cause. Its consequences are in `evidence`.

    `ranks` are the culprits, or all involved where none stands out. `where` is one line with the operator or
    collective and the module or parameter. `source` is `file:line`. The first line of `message` stands alone.
    """

    kind: str
    severity: Severity
    step: int | None
    ranks: list[int]
    where: str
    source: str | None
    message: str
    evidence: dict[str, Any] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return self.message.replace("\n", "\n  ")


@dataclass
class Suspect:
    """A finding that may yet turn out to follow from another. `seqs` place it in the order of each rank's rows."""

    finding: Finding
    seqs: dict[int, int] = field(default_factory=dict)


def has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def is_news(finding: Finding) -> bool:
    """Whether to tell of it while the job runs, when records may only be late."""
    return finding.severity != "info" and finding.kind != "missing_records"


def identity(finding: Finding) -> Hashable:
    """More ranks and more evidence may join a finding, and it is still the same one."""
    return finding.kind, finding.severity, finding.step, finding.where if finding.kind != "hang" else None


def findings_table(findings: list[Finding]) -> pa.Table:
    return pa.Table.from_pylist([vars(each) | {"evidence": json.dumps(each.evidence)} for each in findings], FINDINGS)
