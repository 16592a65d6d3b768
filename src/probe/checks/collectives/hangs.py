"""The check for a job that no longer moves: a deadlock, a long wait, or a standstill of all ranks."""

from collections.abc import Iterator

from probe.analysis.alignment.wait_graph import Wait, WaitGraph, ends_of, failed_in
from probe.analysis.check import Check
from probe.analysis.finding import Finding, Severity, revised
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.checks.collectives import waiting
from probe.checks.collectives.deadlocks import find_deadlock
from probe.utils import formatting

# A rank that was killed after waiting this long was killed for the hang, by a watchdog or a person.
KILLED_FOR_HANG_AFTER_S = 60.0


class Hangs(Check):
    """Finds the kind `hang`, from where the ranks stand now."""

    def provisional(self) -> Iterator[Finding]:
        if finding := find_deadlock(self.world) or _long_wait(self.world.wait_graph):
            yield finding


def _long_wait(graph: WaitGraph) -> Finding | None:
    """Waits that are no proven deadlock: an error once they have timed out, and a warning before."""
    ranks = graph.ranks
    waits = graph.first_waits()
    timed_out = {number for number, wait in waits.items() if _has_timed_out(ranks[number], wait)}
    slow = {number for number, wait in waits.items() if _waited_s(wait.call) >= waiting.slow_after_s(ranks[number])}
    starts = timed_out or slow
    if not starts:
        return _standstill(graph)
    if graph.stuck.keys() >= starts:
        return None
    free, cycle = ends_of(waits, starts)
    if any(_has_crashed(ranks[number]) for number in free & ranks.keys()):
        return None
    outside = free - waits.keys()
    culprits = sorted(outside or free or cycle)
    on_culprits = [wait.call for wait in waits.values() if wait.needs.intersection(culprits)]
    call = waiting.earliest(on_culprits or [waits[number].call for number in starts])
    severity: Severity = "error" if timed_out else "warning"
    if outside:
        stall = ranks[culprits[0]].stall if culprits[0] in ranks else None
        waited_s = max(_waited_s(waits[number].call) for number in starts)
        finding = waiting.describe_late_ranks(call, culprits, stall, waited_s, severity, is_over=False)
    else:
        finding = _unproven(call, culprits, waits, _other_threads(cycle, ranks), severity)
    evidence = {**finding.evidence, **waiting.hang_evidence(waits, ranks)}
    return revised(finding, evidence=evidence, seqs=waiting.wait_seqs(waits))


def _other_threads(numbers: set[int], ranks: dict[int, Rank]) -> list[str]:
    threads: set[str] = set()
    for number in numbers:
        if stall := ranks[number].stall:
            threads.update(stall.other_threads)
    return sorted(threads)


def _unproven(
    call: CollectiveCall, culprits: list[int], waits: dict[int, Wait], threads: list[str], severity: Severity
) -> Finding:
    """Every rank that is waited for is itself in a collective."""
    if threads:
        why = f"the threads {formatting.some(threads)} could still make the calls"
        advice = "check those threads and the order of the calls"
    else:
        why = "a device is waiting, or the calls fit each other"
        advice = "check the network and the devices"
    return Finding.create(
        "hang",
        severity,
        f"hang at step {call.step}: {formatting.verb(culprits, 'has', 'have')} long been waiting in {call.place}",
        details=[*waiting.wait_lines(waits), f"no deadlock is proven: {why}"],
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
        advice=waiting.STALL_ADVICE,
        step=rank.stall_step,
        ranks=live,
        where=formatting.line(stall.source) or "unknown",
        source=stall.source,
        evidence=waiting.hang_evidence({}, graph.ranks),
    )


def _is_still(rank: Rank) -> bool:
    return rank.stall is not None and rank.stall.still_s >= waiting.timeout_s(rank)


def _waited_s(call: CollectiveCall) -> float:
    if call.completion:
        return (call.completion["time_ns"] - call.row["time_ns"]) / 1e9
    return call.blocked_s


def _has_timed_out(rank: Rank, wait: Wait) -> bool:
    if failed_in(rank):
        return bool(wait.needs)
    limit_s = waiting.timeout_s(rank)
    if rank.state in ("died", "interrupted"):
        limit_s = min(limit_s, KILLED_FOR_HANG_AFTER_S)
    return _waited_s(wait.call) >= limit_s


def _has_crashed(rank: Rank) -> bool:
    """A rank that was long stuck before it died was killed for that."""
    if rank.state != "died":
        return rank.state == "raised"
    was_stuck = rank.stall is not None and rank.stall.quiet_s >= waiting.SLOW_AFTER_S
    return not was_stuck or bool(rank.manifest.ending.time_ns)
