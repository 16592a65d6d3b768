"""Runs one check so that its failure costs nothing but its own findings."""

import json
import operator
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from probe.analysis.check import Check, name_of
from probe.analysis.cohort_check import CohortCheck
from probe.analysis.finding import CHECK_FAILED, SEVERITIES, Finding, revised
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.reduced_step import ReducedStep
from probe.analysis.world import World
from probe.storage.manifest import redact
from probe.utils import formatting

# Of each severity. A rule that fires at every step of a week must not fill the memory.
MAX_FINDINGS = 100
MAX_TRACEBACK_LENGTH = 4000


class CheckRunner:
    """Holds a check, and what it has found."""

    def __init__(self, check: Check, world: World, *, is_built_in: bool) -> None:
        self.name = name_of(check)
        self.is_built_in = is_built_in
        self._check = check
        self._final: list[Finding] = []
        self._num_final: Counter[str] = Counter()
        self._provisional: list[Finding] = []
        self._failure: Finding | None = None
        self._has_finished = False
        self._has_seen_step = False
        self._call(lambda: check.start(world), None)

    def update(self, step: GlobalStep) -> None:
        if self._failure is None:
            self._call(lambda: self._update(step), step.number, self._keep)

    def copy_ranks(self, sources: Mapping[int, int]) -> None:
        check = self._check
        if self._failure is None and isinstance(check, CohortCheck):
            self._call(lambda: check.copy_ranks(sources), None)

    def needs_all_ranks(self, step: ReducedStep) -> bool:
        if self._failure is not None:
            return False
        return not self.is_built_in or (isinstance(self._check, CohortCheck) and self._check.needs_all_ranks(step))

    def findings(self, *, is_complete: bool) -> list[Finding]:
        """All that it has to say by now."""
        if self._failure is None and not self._has_finished:
            self._ask(is_complete)
        findings = [*self._final, *self._provisional, *self._about_dropped()]
        if self._failure is not None:
            findings.append(self._failure)
        return findings

    def _update(self, step: GlobalStep) -> Iterable[Finding] | None:
        covered = step.with_signals(self._check.signals)
        if covered is None:
            return None
        self._has_seen_step = True
        return self._check.update(covered)

    def _ask(self, is_complete: bool) -> None:
        self._provisional = []
        if not is_complete:
            self._call(self._check.provisional, None, self._provisional.append)
            return
        self._has_finished = True
        self._call(self._check.finish, None, self._keep)
        if self._check.signals and not self._has_seen_step and not self.is_built_in:
            self._keep(self._about_signals())

    def _call(
        self, method: Callable[[], Any], step: int | None, take: Callable[[Finding], None] = lambda finding: None
    ) -> None:
        try:
            result = method()
            if isinstance(result, Finding):
                result = [result]
            for finding in result or ():
                take(finding if self.is_built_in else validated(finding))
        except (Exception, SystemExit) as error:
            self._failure = failure(f"the check {self.name}", self.name, error, step)

    def _keep(self, finding: Finding) -> None:
        self._num_final[finding.severity] += 1
        if self._num_final[finding.severity] <= MAX_FINDINGS:
            self._final.append(finding)

    def _about_dropped(self) -> list[Finding]:
        num_dropped = self._num_final.total() - len(self._final)
        if not num_dropped:
            return []
        headline = f"{self.name} made {formatting.count(num_dropped, 'more finding')}, which are not listed"
        return [Finding.create("more_findings", "info", headline, where=self.name, evidence={"count": num_dropped})]

    def _about_signals(self) -> Finding:
        return Finding.create(
            "missing_records",
            "warning",
            f"missing records: the check {self.name} saw no step, since none took {', '.join(self._check.signals)}",
            advice="record at a level that takes them, and outside probe.pause()",
            where=self.name,
        )


def failure(subject: str, where: str, error: BaseException, step: int | None = None) -> Finding:
    """An error, since a run that was not judged in full must not pass as clean."""
    when = "" if step is None else f" at step {step}"
    summary = redact(formatting.error_summary(error))
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    return Finding.create(
        CHECK_FAILED,
        "error",
        f"{subject} failed{when} ({summary}), so the run was not judged in full",
        details=["this is no fault of the training, but a fault may have gone unseen"],
        advice="start from the traceback, which is in this finding's evidence",
        step=step,
        where=where,
        source=f"{innermost.filename}:{innermost.lineno}",
        evidence={
            "error": summary,
            "traceback": redact("".join(traceback.format_exception(error))[-MAX_TRACEBACK_LENGTH:]),
        },
    )


def validated(finding: object) -> Finding:
    """A user's finding with plain values, so that it can be ranked, sent and stored like any other."""
    if not isinstance(finding, Finding):
        raise TypeError(f"a check must yield probe.Finding objects, not {type(finding).__name__}")
    if finding.severity not in SEVERITIES:
        raise ValueError(f"a finding's severity must be one of {', '.join(SEVERITIES)}, not {finding.severity!r}")
    return revised(
        finding,
        kind=_text(finding.kind),
        headline=_text(finding.headline),
        details=map(_text, finding.details),
        advice=finding.advice and _text(finding.advice),
        step=None if finding.step is None else _whole_number(finding.step, "step"),
        ranks=[_whole_number(rank, "ranks") for rank in finding.ranks],
        where=_text(finding.where or ""),
        source=finding.source and _text(finding.source),
        # JSON has no NaN, so that becomes text.
        evidence=json.loads(json.dumps(dict(finding.evidence), default=_plain), parse_constant=str),
        seqs=None,
    )


def _text(value: object) -> str:
    """Parquet can't hold a lone surrogate."""
    return str(value).encode(errors="backslashreplace").decode()


def _whole_number(value: Any, field: str) -> int:
    number = operator.index(_plain(value) if hasattr(value, "as_py") else value)
    if not 0 <= number < 1 << 62:
        raise ValueError(f"a finding's {field} can't be {number}")
    return number


def _plain(value: Any) -> Any:
    """For the values of pyarrow and numpy, which checks compute with."""
    for method in ("as_py", "to_pylist", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return repr(value)
