"""Deadlocks, and ranks that keep their peers waiting."""

from collections.abc import Iterable
from typing import Any

from probe.analysis.alignment.matching import Match, absent_from
from probe.analysis.alignment.voting import camps, minority
from probe.analysis.alignment.wait_graph import Wait, WaitGraph, ends_of, failed_in
from probe.analysis.finding import Finding, Severity, Suspect
from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.checks.collectives.mismatches import Mismatches, first_step, slip_line
from probe.storage.schema import P2P_OPS
from probe.utils import formatting

# A shorter wait is no news.
SLOW_AFTER_S = 8.0
# A rank that was killed after waiting this long was killed for the hang, by a watchdog or a person.
KILLED_FOR_HANG_AFTER_S = 60.0
DEFAULT_TIMEOUT_S = 1800.0
NUM_FRAMES_SHOWN = 4


def deadlock(graph: WaitGraph, mismatches: Mismatches) -> Suspect | None:
    """None also where a crash or a mismatch explains the waiting."""
    stuck = graph.stuck
    if not stuck or any(mismatches.has_mismatch(wait.operation.group) for wait in stuck.values()):
        return None
    frozen = stuck.keys() | graph.ended
    waits = {number: Wait(wait.operation, wait.needs & frozen, False) for number, wait in stuck.items()}
    gone, cycle = ends_of(waits, set(waits))
    if gone:
        lead = _earliest(wait.operation for wait in waits.values() if wait.needs & gone)
        failed = {number for number in gone if graph.ranks[number].manifest.ending.state != "returned"}
        # A rank that fails only in a later step has gone past the call, and that is the earlier fault.
        if any(graph.ranks[number].last_step <= lead.step or lead.row["phase"] != "backward" for number in failed):
            return None
        culprits = sorted(failed) or _blame_for_return(lead, gone)
        went = "went on" if failed else "returned"
        headline = (
            f"{formatting.ranks(failed or gone)} {went} while {formatting.verb(lead.match, 'waits', 'wait')} in {lead.place}"
            if set(culprits) & gone
            else f"{formatting.verb(culprits, 'waits', 'wait')} in {lead.place}, a call that {formatting.ranks(gone)} never made"
        )
        advice = "give every rank the same number of batches, or use join(); make no collective on some ranks only"
        if failed:
            advice = "use every parameter on every rank in each step, or set find_unused_parameters=True"
        involved = [lead]
    else:
        involved = [waits[number].operation for number in sorted(cycle)]
        culprits = _blame_in_cycle({number: wait.operation for number, wait in waits.items()}, cycle, graph.ranks)
        lead = _earliest(each for each in involved if each.rank in culprits) if cycle & set(culprits) else involved[0]
        expected = next((each for each in involved if each.rank not in culprits), None)
        headline = f"deadlock: {formatting.verb(culprits, 'waits', 'wait')} in {lead.place}"
        headline += f", while rank {expected.rank} waits in {expected.title}" if expected else ", each for another"
        advice = (
            "pair each send with a receive in the same order, or use batch_isend_irecv"
            if any(each.op in P2P_OPS for each in involved)
            else "make the calls in one order, and on one group, on every rank"
        )
    slip = mismatches.slip(lead.group, culprits)
    step = min(first_step(slip) if slip else lead.step, *(each.step for each in involved))
    others = dict.fromkeys(each.op for each in involved if each.op != lead.op)
    where = lead.place + (f", against {', '.join(others)}" if others else "")
    message = formatting.lines(
        f"hang at step {step}: {headline}",
        *_wait_lines(waits),
        *(f"rank {number} ended at step {graph.ranks[number].last_step}" for number in sorted(gone)[:3]),
        slip_line(slip),
        f"try: {advice}",
    )
    finding = Finding("hang", "error", step, culprits, where, lead.source, message, _evidence(waits, graph.ranks))
    return Suspect(finding, {number: wait.operation.seq for number, wait in waits.items()})


def _earliest(operations: Iterable[CollectiveCall]) -> CollectiveCall:
    return min(operations, key=lambda operation: (operation.step, operation.rank))


def _blame_for_return(waiting: CollectiveCall, gone: set[int]) -> list[int]:
    absent, present = absent_from(waiting) & gone, set(waiting.match)
    if len(present) < len(absent):
        return sorted(present)
    return sorted(absent | present if len(present) == len(absent) and waiting.is_novel else absent)


def _blame_in_cycle(calls: Match, cycle: set[int], ranks: dict[int, Rank]) -> list[int]:
    """The rank that left its habits. Failing that, the one whose call is unlike those of the other stuck ranks."""
    step = first_step(calls)
    novel = {number for number in calls if ranks[number].last_novel_step >= step}
    unusual = (novel if 2 * len(novel) <= len(calls) else calls.keys() - novel) & cycle
    if unusual and unusual != cycle:
        return sorted(unusual)

    def kind(operation: CollectiveCall) -> Any:
        distance = None if operation.peer is None else (operation.peer - operation.rank) % len(operation.group.members)
        return operation.op, operation.source, distance if operation.op in P2P_OPS else operation.group

    odd = [each for each in minority({number: kind(call) for number, call in calls.items()}) if each in cycle]
    if len(odd) == 1:
        # Others have been through this very call, so it is the peer that left it out.
        call, absent = calls[odd[0]], absent_from(calls[odd[0]])
        made = [number for number in calls if (call.op, call.source) in ranks[number].calls_made]
        if len(absent) == 1 and len(made) > 1 and not any(call.source == calls[each].source for each in absent):
            return sorted(absent)
    return odd or sorted(cycle)


def long_wait(graph: WaitGraph) -> Suspect | None:
    """Waits that are no proven deadlock: an error once they have timed out, and a warning before."""
    waits = graph.first_waits()
    waited_s = {number: _waited_s(graph.ranks[number], wait.operation) for number, wait in waits.items()}
    timed_out = {number for number in waits if _has_timed_out(graph.ranks[number], waits[number], waited_s[number])}
    starts = timed_out or {number for number in waits if waited_s[number] >= _slow_after_s(graph.ranks[number])}
    if not starts:
        return _standstill(graph)
    if graph.stuck.keys() >= starts:
        return None
    free, cycle = ends_of(waits, starts)
    if any(_has_crashed(graph.ranks.get(number)) for number in free):
        return None
    culprits = sorted(free - waits.keys() or free or cycle)
    direct = [wait.operation for wait in waits.values() if wait.needs & set(culprits)]
    lead = _earliest(direct or [waits[number].operation for number in starts])
    stall = graph.ranks[culprits[0]].stall if culprits[0] in graph.ranks else None
    severity: Severity = "error" if timed_out else "warning"
    finding = _late(lead, culprits, stall, max(waited_s[number] for number in starts), severity, is_over=False)
    if cycle or free <= waits.keys():
        threads = sorted(
            {name for number in cycle for name in (graph.ranks[number].stall or {}).get("other_threads", ())}
        )
        why = (
            f"the threads {formatting.some(threads)} could still make the calls"
            if threads
            else "a device is waiting, or the calls fit each other"
        )
        advice = "check those threads and the order of the calls" if threads else "check the network and the devices"
        headline = (
            f"hang at step {lead.step}: {formatting.verb(culprits, 'has', 'have')} long been waiting in {lead.place}"
        )
        message = formatting.lines(headline, *_wait_lines(waits), f"no deadlock is proven: {why}", f"try: {advice}")
        finding = Finding("hang", severity, lead.step, culprits, lead.place, lead.source, message)
    finding.evidence.update(_evidence(waits, graph.ranks))
    return Suspect(finding, {number: wait.operation.seq for number, wait in waits.items()})


def past_delays(after_stalls: list[CollectiveCall], ranks: dict[int, Rank]) -> list[Suspect]:
    """Ranks that came in the end, once per place."""
    found: dict[tuple[int, str | None], Suspect] = {}
    for late in sorted(after_stalls, key=lambda operation: (operation.step, operation.rank, operation.seq)):
        assert late.after_stall is not None
        waiting = max(late.match.values(), key=lambda operation: (operation.blocked_s, -operation.rank))
        if waiting is not late and waiting.blocked_s >= _slow_after_s(ranks[late.rank]):
            waited_s = max(waiting.blocked_s, late.after_stall["quiet_s"])
            finding = _late(waiting, [late.rank], late.after_stall, waited_s, "warning", is_over=True)
            found.setdefault((late.rank, finding.source), Suspect(finding))
    return list(found.values())


def _late(
    waiting: CollectiveCall,
    culprits: list[int],
    stall: Row | None,
    waited_s: float,
    severity: Severity,
    *,
    is_over: bool,
) -> Finding:
    source = stall and stall["source"]
    at = f" at {formatting.line(source)}" if source else ""
    state = (
        formatting.verb(culprits, "was", "were") + " busy"
        if is_over
        else formatting.verb(culprits, "is", "are") + " stuck"
    )
    message = formatting.lines(
        f"{'hang' if severity == 'error' else 'long wait'} at step {waiting.step}: {state} outside any collective{at}",
        f"rank {waiting.rank} waited for {waited_s:.0f} s or more in {waiting.place}",
        *_stack_lines(culprits[0], stall),
        "try: look at that line: a data loader, a lock, a file system. If it is only slow, raise hang_timeout",
    )
    frames = stall["frames"] if stall else []
    function = next((frame.rpartition(" in ")[2] for frame in frames if frame.startswith(f"{source} in ")), "")
    where = (
        f"{formatting.place(function, formatting.line(source))}, awaited in {waiting.place}"
        if source
        else waiting.place
    )
    evidence = {"stack": stall["frames"]} if stall else {}
    return Finding("hang", severity, waiting.step, culprits, where, source or waiting.source, message, evidence)


def _standstill(graph: WaitGraph) -> Suspect | None:
    """Nobody waits for anybody, and nobody moves."""
    live = {number: rank for number, rank in sorted(graph.ranks.items()) if number not in graph.ended}
    stalls = {number: rank.stall for number, rank in live.items() if rank.stall}
    if not live or len(stalls) < len(live) or any(stalls[each]["still_s"] < _timeout_s(live[each]) for each in live):
        return None
    number, stall = next(iter(stalls.items()))
    message = formatting.lines(
        f"hang at step {stall['step']}: {formatting.verb(live, 'has', 'have')} not moved for {stall['still_s']:.0f} s",
        *_stack_lines(number, stall),
        "try: look at that line: a data loader, a lock, a file system. If it is only slow, raise hang_timeout",
    )
    where, evidence = formatting.line(stall["source"]) or "unknown", _evidence({}, graph.ranks)
    return Suspect(Finding("hang", "error", stall["step"], list(live), where, stall["source"], message, evidence))


def never_joined(matches: list[Match], ranks: dict[int, Rank]) -> list[Suspect]:
    """Calls that nobody waited for, and whose peers returned without making theirs."""
    for match in sorted(matches, key=first_step):
        call = _earliest(match.values())
        absent = absent_from(call)
        involved = [ranks.get(number) for number in (*absent, *match)]
        if all(rank and rank.manifest.ending.state == "returned" and not rank.has_lost_operations for rank in involved):
            if any(operation.completion for operation in match.values()):
                continue
            message = formatting.lines(
                f"unmatched call at step {call.step}: {formatting.ranks(absent)} never joined {call.place}",
                "nobody waited for it, so the job ended, but it delivered nothing",
                "try: make the call on every rank that it names, and wait for it",
            )
            culprits = _blame_for_return(call, absent)
            return [
                Suspect(
                    Finding("collective_mismatch", "warning", call.step, culprits, call.place, call.source, message)
                )
            ]
    return []


def _timeout_s(rank: Rank) -> float:
    return rank.manifest.hang_timeout_s or DEFAULT_TIMEOUT_S


def _slow_after_s(rank: Rank) -> float:
    return min(SLOW_AFTER_S, _timeout_s(rank) / 4)


def _waited_s(rank: Rank, operation: CollectiveCall) -> float:
    if operation.completion:
        return (operation.completion["time_ns"] - operation.row["time_ns"]) / 1e9
    return operation.blocked_s


def _has_timed_out(rank: Rank, wait: Wait, waited_s: float) -> bool:
    if failed_in(rank):
        return bool(wait.needs)
    is_killed = rank.manifest.ending.state in ("died", "interrupted")
    return waited_s >= min(_timeout_s(rank), KILLED_FOR_HANG_AFTER_S if is_killed else _timeout_s(rank))


def _has_crashed(rank: Rank | None) -> bool:
    """A rank that was long stuck before it died was killed for that."""
    if rank is None or rank.manifest.ending.state not in ("raised", "died"):
        return False
    was_stuck = rank.stall is not None and rank.stall["quiet_s"] >= SLOW_AFTER_S
    return not (rank.manifest.ending.state == "died" and was_stuck and not rank.manifest.ending.time_ns)


def _wait_lines(waits: dict[int, Wait]) -> list[str]:
    texts = {
        number: wait.operation.place + (f" for {formatting.ranks(wait.needs)}" if wait.needs else "")
        for number, wait in waits.items()
    }
    return [f"{formatting.verb(camp, 'waits', 'wait')} in {texts[camp[0]]}" for camp in camps(texts)[:6]]


def _stack_lines(number: int, stall: Row | None) -> list[str]:
    if stall is None:
        return [f"rank {number} reported no stack: it is not recorded, or holds the interpreter's lock in native code"]
    return [f"rank {number}'s stack, innermost last:", *(f"  {frame}" for frame in stall["frames"][-NUM_FRAMES_SHOWN:])]


def _evidence(waits: dict[int, Wait], ranks: dict[int, Rank]) -> dict[str, Any]:
    stacks = {number: tuple(rank.stall["frames"]) for number, rank in ranks.items() if rank.stall}
    calls = {
        number: (wait.operation.title, wait.operation.source, *sorted(wait.needs)) for number, wait in waits.items()
    }
    return {
        "waits": [
            {"ranks": camp, "in": calls[camp[0]][0], "source": calls[camp[0]][1], "for": list(calls[camp[0]][2:])}
            for camp in camps(calls)
        ],
        "stacks": [{"ranks": camp, "frames": list(stacks[camp[0]])} for camp in camps(stacks)],
    }
