"""The check for a rank that kept its peers waiting for long, and came in the end."""

from collections.abc import Iterable

from probe.analysis.alignment.kills import timed_out
from probe.analysis.alignment.wait_graph import WaitGraph
from probe.analysis.check import Check
from probe.analysis.finding import Finding, revised
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.global_step import GlobalStep
from probe.checks.collectives import waiting
from probe.utils import formatting

MAX_LATE_CALLS = 1000
_CLOCK_SLACK_NS = 10**9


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
            if timed_out(longest):
                continue
            waited_s = max(longest.blocked_s, late.after_stall.quiet_s)
            finding = waiting.describe_late_ranks(longest, [late.rank], late.after_stall, waited_s, "info")
            findings.setdefault((late.rank, finding.source), finding)
        return findings.values()


def came_too_late(graph: WaitGraph) -> Finding | None:
    """The error of ranks that were busy until their peers had timed out, and then failed in the same call."""
    waits = graph.first_waits()
    given_up = [wait.call for wait in waits.values() if not wait.needs and timed_out(wait.call)]
    if not given_up:
        return None
    call = min(given_up, key=lambda own: (own.step, _busy_s(own), own.rank))
    culprits = sorted(number for number, own in call.match.items() if _was_busy_during(own, call))
    if not culprits or not waits.keys() >= set(culprits):
        return None
    stall = call.match[culprits[0]].after_stall
    advice = waiting.stall_advice(stall, graph.ranks[call.rank])
    finding = waiting.describe_late_ranks(call, culprits, stall, call.duration_s, "error", advice)
    return revised(
        finding,
        details=[*finding.details, f"{formatting.ranks(culprits)} came in the end, after the call had timed out"],
        evidence={**finding.evidence, **waiting.hang_evidence(waits, graph.ranks)},
        seqs=waiting.wait_seqs(waits),
    )


def _busy_s(call: CollectiveCall) -> float:
    return call.after_stall.quiet_s if call.after_stall else 0.0


def _was_busy_during(own: CollectiveCall, of_peer: CollectiveCall) -> bool:
    """A stall is told of each time that it has doubled, so it may have lasted twice as long as is known."""
    assert of_peer.completion is not None
    is_later = own.row["time_ns"] + _CLOCK_SLACK_NS >= of_peer.completion["time_ns"]
    return is_later and own.after_stall is not None and 2 * _busy_s(own) >= _busy_s(of_peer) + of_peer.duration_s
