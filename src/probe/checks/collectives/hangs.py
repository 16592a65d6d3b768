"""The check for a job that no longer moves: a deadlock, a long wait, or a standstill of all ranks."""

from collections.abc import Iterator

from probe.analysis.alignment.kills import failed_in, was_aborted
from probe.analysis.alignment.wait_graph import Wait, WaitGraph, ends_of
from probe.analysis.check import Check
from probe.analysis.finding import Finding, Severity, revised
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.checks import device_health
from probe.checks.collectives import caught_exceptions, waiting
from probe.checks.collectives.deadlocks import find_deadlock, in_cycle
from probe.checks.collectives.delays import came_too_late
from probe.utils import formatting

# A rank that was killed after waiting this long was killed for the hang, by a watchdog or a person.
KILLED_FOR_HANG_AFTER_S = 60.0


class Hangs(Check):
    """Finds the kind `hang`, from where the ranks stand now."""

    def provisional(self) -> Iterator[Finding]:
        graph = self.world.wait_graph
        if finding := find_deadlock(self.world) or came_too_late(graph) or _long_wait(graph):
            yield finding


def _long_wait(graph: WaitGraph) -> Finding | None:
    """Waits that are no proven deadlock: an error once they have timed out, and a warning before."""
    ranks = graph.ranks
    waits = graph.first_waits()
    overdue = {number for number, wait in waits.items() if _has_timed_out(ranks[number], wait)}
    slow = {number for number, wait in waits.items() if _waited_s(wait.call) >= waiting.slow_after_s(ranks[number])}
    starts = overdue or slow
    if not starts:
        return _standstill(graph)
    if graph.stuck.keys() >= starts:
        return None
    free, cycle = ends_of(waits, starts)
    if any(ranks[number].state in ("raised", "died") for number in (free & ranks.keys()) - _victims(graph)):
        return None
    outside = free - waits.keys()
    culprits = sorted(outside or free or cycle)
    on_culprits = [wait.call for wait in waits.values() if wait.needs.intersection(culprits)]
    call = waiting.earliest(on_culprits or [waits[number].call for number in starts])
    severity: Severity = "error" if overdue else "warning"
    if outside:
        stall = ranks[culprits[0]].stall if culprits[0] in ranks else None
        waited_s = max(_waited_s(waits[number].call) for number in starts)
        advice = waiting.stall_advice(stall, ranks[call.rank])
        finding = waiting.describe_late_ranks(call, culprits, stall, waited_s, severity, advice)
    elif cycle:
        finding = _in_unproven_cycle(waits, cycle, ranks, severity)
    else:
        finding = _in_fitting_calls(call, culprits, waits, severity)
    known = [ranks[number] for number in finding.ranks if number in ranks]
    return revised(
        finding,
        details=[
            *finding.details,
            *filter(None, map(_device_line, known[:1])),
            *device_health.trouble_lines(known),
            _ending_line(graph),
        ],
        evidence={**finding.evidence, **waiting.hang_evidence(waits, ranks)},
        seqs=waiting.wait_seqs(waits),
    )


def _victims(graph: WaitGraph) -> set[int]:
    """However these ranks have ended, it was for the hang."""
    return graph.killed_while_stuck | {number for number in graph.waits if not failed_in(graph.ranks[number])}


def _device_line(rank: Rank) -> str | None:
    device = rank.stall.device if rank.stall else None
    if device is None or device.waits_in:
        return None
    return f"rank {rank.number} has issued the call, and its device has not got to it: an earlier kernel has not ended"


def _ending_line(graph: WaitGraph) -> str | None:
    if aborted := [number for number in graph.waits if was_aborted(graph.ranks[number])]:
        return f"then the back end's watchdog aborted {formatting.ranks(aborted)}"
    if any(rank.manifest.ending.cause == "terminated" for rank in graph.ranks.values()):
        return "then the job was ended with SIGTERM"
    return None


def _other_threads(numbers: set[int], ranks: dict[int, Rank]) -> list[str]:
    threads: set[str] = set()
    for number in numbers:
        if stall := ranks[number].stall:
            threads.update(stall.other_threads)
    return sorted(threads)


def _in_unproven_cycle(waits: dict[int, Wait], cycle: set[int], ranks: dict[int, Rank], severity: Severity) -> Finding:
    found = in_cycle(waits, cycle, ranks)
    if threads := _other_threads(cycle, ranks):
        why = f"the threads {formatting.some(threads)} could still make the calls"
    else:
        why = "a host whose device is waiting could still make its call"
    finding = Finding.create(
        "hang",
        severity,
        f"hang at step {found.call.step}: probable {found.summary}",
        details=[*waiting.wait_lines(waits), f"no deadlock is proven: {why}"],
        advice=found.advice,
        step=found.call.step,
        ranks=found.culprits,
        where=found.call.place,
        source=found.call.source,
    )
    return caught_exceptions.traced_back(finding, waits.keys(), ranks)


def _in_fitting_calls(call: CollectiveCall, culprits: list[int], waits: dict[int, Wait], severity: Severity) -> Finding:
    """Every rank that is waited for is in a call that all of its peers have made."""
    advice = "check the network and the devices"
    if call.is_p2p:
        advice += ", and use batch_isend_irecv on both sides or on neither"
    return Finding.create(
        "hang",
        severity,
        f"hang at step {call.step}: {formatting.verb(culprits, 'has', 'have')} long been waiting in {call.place}",
        details=[*waiting.wait_lines(waits), "no deadlock is proven: the calls fit each other"],
        advice=advice,
        step=call.step,
        ranks=culprits,
        where=call.place,
        source=call.source,
    )


def _standstill(graph: WaitGraph) -> Finding | None:
    """Nobody waits for anybody, and nobody moves."""
    live = sorted(graph.ranks.keys() - graph.ended)
    if not live or not all(_is_still(graph.ranks[number]) for number in live):
        return None
    rank = graph.ranks[live[0]]
    stall = rank.stall
    assert stall is not None
    return Finding.create(
        "hang",
        "error",
        f"hang at step {rank.stall_step}: {formatting.verb(live, 'has', 'have')} not moved for {stall.still_s:.0f} s",
        details=waiting.stack_lines(rank.number, stall),
        advice=waiting.stall_advice(stall, rank),
        step=rank.stall_step,
        ranks=live,
        where=formatting.line(stall.source) or "unknown",
        source=stall.source,
        evidence=waiting.hang_evidence({}, graph.ranks),
    )


def _is_still(rank: Rank) -> bool:
    limit_s = waiting.timeout_s(rank)
    if rank.state == "died":
        limit_s = min(limit_s, KILLED_FOR_HANG_AFTER_S)
    return rank.stall is not None and rank.stall.still_s >= limit_s


def _waited_s(call: CollectiveCall) -> float:
    if call.completion:
        return (call.completion["time_ns"] - call.row["time_ns"]) / 1e9
    return call.blocked_s


def _has_timed_out(rank: Rank, wait: Wait) -> bool:
    if failed_in(rank):
        return bool(wait.needs)
    if was_aborted(rank):
        return True
    limit_s = waiting.timeout_s(rank)
    if rank.manifest.ending.cause == "terminated":
        # A time limit may also strike during an evaluation, like those that the job has come through.
        limit_s = min(limit_s, max(waiting.SLOW_AFTER_S, 2 * rank.longest_wait_s))
    elif rank.state in ("died", "interrupted"):
        limit_s = min(limit_s, KILLED_FOR_HANG_AFTER_S)
    return _waited_s(wait.call) >= limit_s
