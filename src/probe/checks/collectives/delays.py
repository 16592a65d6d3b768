"""The check for a rank that kept its peers waiting for long, and came in the end."""

from collections.abc import Iterable

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.global_step import GlobalStep
from probe.checks.collectives import waiting

MAX_LATE_CALLS = 1000


class Delays(Check):
    """Finds remarks of the kind `hang`, one for each rank and line. An evaluation or a checkpoint is no fault."""

    def __init__(self) -> None:
        self._late_calls: list[CollectiveCall] = []

    def update(self, step: GlobalStep) -> None:
        for own in step.by_rank.values():
            late = [call for call in own.collectives.values() if call.after_stall]
            room = MAX_LATE_CALLS - len(self._late_calls)
            self._late_calls += late[:room]

    def provisional(self) -> Iterable[Finding]:
        """Only now, since a peer that counts its steps differently may tell of its wait later."""
        findings: dict[tuple[int, str | None], Finding] = {}
        for late in sorted(self._late_calls, key=lambda call: (call.step, call.rank, call.seq)):
            assert late.after_stall is not None
            longest = max(late.match.values(), key=lambda call: (call.blocked_s, -call.rank))
            if longest is late or longest.blocked_s < waiting.slow_after_s(self.world.ranks[late.rank]):
                continue
            waited_s = max(longest.blocked_s, late.after_stall.quiet_s)
            finding = waiting.describe_late_ranks(longest, [late.rank], late.after_stall, waited_s, "info")
            findings.setdefault((late.rank, finding.source), finding)
        return findings.values()
