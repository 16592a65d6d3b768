"""The rows of the table of a run's attempts."""

import datetime
from collections import Counter
from typing import NamedTuple

from probe.analysis.finding import Finding, is_fault
from probe.checks.restarts import MAX_ATTEMPTS
from probe.report.overview.world import last_step
from probe.storage.reader.stored_run import StoredRun
from probe.utils import formatting
from probe.utils.errors import ProbeError


class Attempt(NamedTuple):
    """One start of the job."""

    number: int
    num_ranks: int = 0
    num_hosts: int = 0
    # Of its first rank.
    last_step: int | None = None
    # When a rank was last heard of.
    last_sign: str = ""
    endings: str = ""
    cause: str = ""


def of_run(run: StoredRun, findings: list[Finding]) -> list[Attempt]:
    """The run's own attempt and the latest others, newest first. None if it has only one."""
    if len(run.attempts) < 2:
        return []
    causes = {finding.where: finding.headline for finding in findings if finding.kind == "restart"}
    own_cause = next((finding.headline for finding in findings if is_fault(finding)), "")
    attempts = []
    for number in sorted({*run.attempts[-MAX_ATTEMPTS:], run.attempt}, reverse=True):
        cause = own_cause if number == run.attempt else causes.get(f"attempt {number}", "")
        try:
            attempts.append(_describe(run if number == run.attempt else StoredRun(run.store, number), cause))
        except (ProbeError, OSError) as error:
            attempts.append(Attempt(number, cause=f"it can't be read ({formatting.error_summary(error)})"))
    return attempts


def _describe(run: StoredRun, cause: str) -> Attempt:
    if not run.ranks:
        return Attempt(run.attempt, cause=cause)
    manifests = [rank.manifest for rank in run.ranks]
    states = Counter(manifest.ending.state for manifest in manifests)
    last_sign_s = max(manifest.last_sign_ns for manifest in manifests) / 1e9
    last_sign = datetime.datetime.fromtimestamp(last_sign_s, datetime.timezone.utc)
    return Attempt(
        run.attempt,
        num_ranks=len(manifests),
        num_hosts=len({manifest.host for manifest in manifests}),
        last_step=last_step(run.ranks[0]),
        last_sign=f"{last_sign:%Y-%m-%d %H:%M:%S}" if last_sign_s else "",
        endings=", ".join(f"{count:,} {state}" for state, count in states.most_common()),
        cause=formatting.printable(cause),
    )
