"""What probe has to say about a run."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import pyarrow as pa

from probe.storage.schema import FINDINGS

Severity = Literal["error", "warning", "info"]
# The gravest first.
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
CHECK_FAILED = "check_failed"


class _Parts(NamedTuple):
    """What a finding's message is made from, and where the finding stands among each rank's rows."""

    headline: str
    details: tuple[str, ...]
    advice: str | None
    seqs: Mapping[int, int]


class _HasParts:
    """A slot keeps the parts out of `vars`, `asdict` and `==`, which show a finding's eight fields and no more."""

    __slots__ = ("_parts",)
    _parts: _Parts


@dataclass(frozen=True)
class Finding(_HasParts):
    """One cause. Its consequences are in `evidence`.

    `ranks` are the culprits, or all involved where none stands out. `where` is one line with the operator or
    collective and the module or parameter. `source` is `file:line`.

    `message` is for people. `Finding.create` makes it from `headline`, `details` and `advice`, which programs read.
    Of a message that is given whole, the first line is the headline and the others are the details.
    """

    kind: str
    severity: Severity
    step: int | None
    ranks: list[int]
    where: str
    source: str | None
    message: str
    evidence: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        headline, *details = str(self.message).split("\n")
        self._set_parts(_Parts(headline, tuple(details), None, {}))

    @classmethod
    def create(
        cls,
        kind: str,
        severity: Severity,
        headline: str,
        *,
        details: Iterable[str | None] = (),
        advice: str | None = None,
        step: int | None = None,
        ranks: Iterable[int] = (),
        where: str = "",
        source: str | None = None,
        evidence: Mapping[str, Any] | None = None,
        seqs: Mapping[int, int] | None = None,
    ) -> "Finding":
        """Make a finding, and its message, from parts.

        Args:
            headline: one line that can stand alone.
            details: more lines. Empty ones are left out.
            advice: what to try.
            evidence: values that JSON can hold.
            seqs: by rank, the `seq` of the row at fault. It decides which of two errors in one step came first.
        """
        given = [details] if isinstance(details, str) else details
        parts = _Parts(headline, tuple(line for line in given if line), advice, seqs or {})
        lines = [headline, *parts.details]
        if advice:
            lines.append(f"try: {advice}")
        finding = cls(kind, severity, step, list(ranks), where, source, "\n".join(lines), dict(evidence or {}))
        finding._set_parts(parts)
        return finding

    @property
    def headline(self) -> str:
        return self._parts.headline

    @property
    def details(self) -> tuple[str, ...]:
        return self._parts.details

    @property
    def advice(self) -> str | None:
        return self._parts.advice

    def __str__(self) -> str:
        return self.message.replace("\n", "\n  ")

    def __getstate__(self) -> tuple[dict[str, Any], _Parts]:
        return vars(self), self._parts

    def __setstate__(self, state: tuple[dict[str, Any], _Parts]) -> None:
        vars(self).update(state[0])
        self._set_parts(state[1])

    def _set_parts(self, parts: _Parts) -> None:
        object.__setattr__(self, "_parts", parts)


def arguments_of(finding: Finding) -> dict[str, Any]:
    """What `Finding.create` would make this finding from."""
    fields = {name: value for name, value in vars(finding).items() if name != "message"}
    return fields | finding._parts._asdict()


def revised(finding: Finding, **changes: Any) -> Finding:
    """A copy with other values for some arguments of `Finding.create`."""
    return Finding.create(**arguments_of(finding) | changes)


def seqs_of(finding: Finding) -> Mapping[int, int]:
    return finding._parts.seqs


def is_fault(finding: Finding) -> bool:
    """Whether it is an error of the job. A check that has failed is an error too, but no reason to stop the job."""
    return finding.severity == "error" and finding.kind != CHECK_FAILED


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def is_news(finding: Finding) -> bool:
    """Whether to tell of it while the job runs, when records may only be late."""
    return finding.severity != "info" and finding.kind != "missing_records"


def take_new(findings: Iterable[Finding], seen: set[Hashable]) -> list[Finding]:
    """Of all current findings, those that no earlier call with this set has returned.

    More ranks and more evidence may join a finding, and it is still the same one. Two in one list never are.
    """
    counts: Counter[Hashable] = Counter()
    new = []
    for finding in findings:
        where = None if finding.kind == "hang" else finding.where
        identity = (finding.kind, finding.severity, finding.step, where)
        counts[identity] += 1
        if (identity, counts[identity]) not in seen:
            seen.add((identity, counts[identity]))
            new.append(finding)
    return new


def in_world(finding: Finding, name: str) -> Finding:
    """For a run that has several worlds."""
    return revised(finding, headline=f"world {name}: {finding.headline}", evidence=finding.evidence | {"world": name})


def findings_table(findings: list[Finding]) -> pa.Table:
    rows = [vars(finding) | {"evidence": json.dumps(finding.evidence)} for finding in findings]
    return pa.Table.from_pylist(rows, FINDINGS)
