"""Proven deadlocks: a cycle of waits, or a wait on a rank that has ended."""

from collections.abc import Hashable
from typing import NamedTuple

from probe.analysis.alignment.matching import absent_from
from probe.analysis.alignment.voting import minority
from probe.analysis.alignment.wait_graph import Wait, ends_of
from probe.analysis.finding import Finding
from probe.analysis.state.collective_call import CollectiveCall, Match, first_step
from probe.analysis.state.rank import Rank
from probe.analysis.world import World
from probe.checks.collectives import waiting
from probe.checks.collectives.mismatches import desync_line
from probe.utils import formatting

MAX_ENDED_SHOWN = 3


class _Deadlock(NamedTuple):
    culprits: list[int]
    # The call that the finding names, and all that take part.
    call: CollectiveCall
    involved: list[CollectiveCall]
    summary: str
    advice: str


def find_deadlock(world: World) -> Finding | None:
    """None also where a crash or a mismatch explains the waiting."""
    graph = world.wait_graph
    if not graph.stuck or any(wait.call.group in world.agreement.mismatches for wait in graph.stuck.values()):
        return None
    frozen = graph.stuck.keys() | graph.ended
    waits = {number: Wait(wait.call, wait.needs & frozen, is_flexible=False) for number, wait in graph.stuck.items()}
    ended, cycle = ends_of(waits, set(waits))
    found = _on_ended_ranks(waits, ended, world.ranks) if ended else _in_cycle(waits, cycle, world.ranks)
    if found is None:
        return None
    call = found.call
    desync = world.agreement.desync(call.group, found.culprits)
    step = first_step(desync) if desync else call.step
    step = min(step, *(other.step for other in found.involved))
    where = call.place
    if other_ops := dict.fromkeys(other.op for other in found.involved if other.op != call.op):
        where += f", against {', '.join(other_ops)}"
    details = waiting.wait_lines(waits)
    for number in sorted(ended)[:MAX_ENDED_SHOWN]:
        details.append(f"rank {number} ended at step {world.ranks[number].last_step}")
    return Finding.create(
        "hang",
        "error",
        f"hang at step {step}: {found.summary}",
        details=[*details, desync_line(desync)],
        advice=found.advice,
        step=step,
        ranks=found.culprits,
        where=where,
        source=call.source,
        evidence=waiting.hang_evidence(waits, world.ranks),
        seqs=waiting.wait_seqs(waits),
    )


def _on_ended_ranks(waits: dict[int, Wait], ended: set[int], ranks: dict[int, Rank]) -> _Deadlock | None:
    call = waiting.earliest(wait.call for wait in waits.values() if wait.needs & ended)
    others_wait = f"while {formatting.verb(call.match, 'waits', 'wait')} in {call.place}"
    if failed := sorted(number for number in ended if ranks[number].state != "returned"):
        # A rank that fails only in a later step has gone past the call, and that is the earlier fault.
        if call.row["phase"] != "backward" or any(ranks[number].last_step <= call.step for number in failed):
            return None
        advice = "use every parameter on every rank in each step, or set find_unused_parameters=True"
        return _Deadlock(failed, call, [call], f"{formatting.ranks(failed)} went on {others_wait}", advice)
    culprits = waiting.blame_for_return(call, ended)
    if ended.intersection(culprits):
        summary = f"{formatting.ranks(ended)} returned {others_wait}"
    else:
        summary = f"{formatting.verb(culprits, 'waits', 'wait')} in {call.place}"
        summary += f", a call that {formatting.ranks(ended)} never made"
    advice = "give every rank the same number of batches, or use join(); make no collective on some ranks only"
    return _Deadlock(culprits, call, [call], summary, advice)


def _in_cycle(waits: dict[int, Wait], cycle: set[int], ranks: dict[int, Rank]) -> _Deadlock:
    involved = [waits[number].call for number in sorted(cycle)]
    culprits = _blame_in_cycle({number: wait.call for number, wait in waits.items()}, cycle, ranks)
    of_culprits = [call for call in involved if call.rank in culprits]
    of_others = [call for call in involved if call.rank not in culprits]
    call = waiting.earliest(of_culprits) if of_culprits else involved[0]
    summary = f"deadlock: {formatting.verb(culprits, 'waits', 'wait')} in {call.place}"
    if of_others:
        summary += f", while rank {of_others[0].rank} waits in {of_others[0].title}"
    else:
        summary += ", each for another"
    advice = "make the calls in one order, and on one group, on every rank"
    if any(other.is_p2p for other in involved):
        advice = "pair each send with a receive in the same order, or use batch_isend_irecv"
    return _Deadlock(culprits, call, involved, summary, advice)


def _blame_in_cycle(calls: Match, cycle: set[int], ranks: dict[int, Rank]) -> list[int]:
    """The rank whose sequence of collectives changed. Failing that, the one whose call is unlike the others'."""
    step = first_step(calls)
    changed = {number for number in calls if ranks[number].history.last_changed_step >= step}
    unusual = changed if 2 * len(changed) <= len(calls) else calls.keys() - changed
    unusual &= cycle
    if unusual and unusual != cycle:
        return sorted(unusual)
    shapes = {number: _shape(call) for number, call in calls.items()}
    odd = [number for number in minority(shapes) if number in cycle]
    if len(odd) == 1 and _peer_left_it_out(calls[odd[0]], calls, ranks):
        return sorted(absent_from(calls[odd[0]]))
    return odd or sorted(cycle)


def _shape(call: CollectiveCall) -> Hashable:
    """What is equal for ranks that run the same code: in a ring, each has another peer at the same distance."""
    if not call.is_p2p:
        return call.op, call.source, call.group
    if call.peer is None:
        return call.op, call.source, None
    return call.op, call.source, (call.peer - call.rank) % len(call.group.members)


def _peer_left_it_out(call: CollectiveCall, calls: Match, ranks: dict[int, Rank]) -> bool:
    """Others have been through this very call, and its one absent peer is somewhere else."""
    absent = absent_from(call)
    num_made = sum((call.op, call.source) in ranks[number].history.call_sites for number in calls)
    return len(absent) == 1 and num_made > 1 and all(calls[number].source != call.source for number in absent)
