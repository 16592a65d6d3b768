"""Proven deadlocks: a cycle of waits, or a wait on a rank that has ended."""

from typing import NamedTuple

from probe.analysis.alignment.wait_graph import Wait, ends_of
from probe.analysis.finding import Finding
from probe.analysis.state.collective_call import CollectiveCall, first_step
from probe.analysis.state.rank import Rank
from probe.analysis.world import World
from probe.checks.collectives import caught_exceptions, cycles, waiting
from probe.checks.collectives.mismatches import desync_line
from probe.utils import formatting

MAX_ENDED_SHOWN = 3


class Deadlock(NamedTuple):
    """Who is to blame, in words too."""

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
    found = _on_ended_ranks(waits, ended, world.ranks) if ended else in_cycle(waits, cycle, world.ranks)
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
    finding = Finding.create(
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
    return caught_exceptions.traced_back(finding, frozen, world.ranks)


def _on_ended_ranks(waits: dict[int, Wait], ended: set[int], ranks: dict[int, Rank]) -> Deadlock | None:
    call = waiting.earliest(wait.call for wait in waits.values() if wait.needs & ended)
    others_wait = f"while {formatting.verb(call.match, 'waits', 'wait')} in {call.place}"
    if failed := sorted(number for number in ended if ranks[number].state != "returned"):
        # A rank that fails only in a later step has gone past the call, and that is the earlier fault.
        if call.row["phase"] != "backward" or any(ranks[number].last_step <= call.step for number in failed):
            return None
        advice = "use every parameter on every rank in each step, or set find_unused_parameters=True"
        return Deadlock(failed, call, [call], f"{formatting.ranks(failed)} went on {others_wait}", advice)
    culprits = waiting.blame_for_return(call, ended)
    if ended.intersection(culprits):
        summary = f"{formatting.ranks(ended)} returned {others_wait}"
    else:
        summary = f"{formatting.verb(culprits, 'waits', 'wait')} in {call.place}"
        summary += f", a call that {formatting.ranks(ended)} never made"
    advice = "give every rank the same number of batches, or use join(); make no collective on some ranks only"
    return Deadlock(culprits, call, [call], summary, advice)


def in_cycle(waits: dict[int, Wait], cycle: set[int], ranks: dict[int, Rank]) -> Deadlock:
    calls = {number: wait.call for number, wait in waits.items()}
    involved = [calls[number] for number in sorted(cycle)]
    culprits = cycles.blame(calls, cycle, ranks)
    of_culprits = [call for call in involved if call.rank in culprits]
    of_others = [call for call in involved if call.rank not in culprits]
    call = waiting.earliest(of_culprits) if of_culprits else involved[0]
    summary = f"deadlock: {formatting.verb(culprits, 'waits', 'wait')} in {call.place}"
    advice = "make the calls in one order, and on one group, on every rank"
    if any(other.is_p2p for other in involved):
        advice = "pair each send with a receive in the same order, or use batch_isend_irecv"
    if len(culprits) == 1 and (meant := cycles.waiting_for_it(call, calls)):
        summary += f", which fits nobody's call, while {formatting.verb(meant, 'waits', 'wait')} for it"
        advice = f"check which peer that call names, and the order of the calls of {formatting.ranks(culprits)}"
    elif len({(other.op, other.source, other.group) for other in of_culprits}) > 1:
        summary = f"deadlock: {formatting.ranks(culprits)} wait for each other, in different calls"
    elif of_others:
        summary += f", while rank {of_others[0].rank} waits in {of_others[0].title}"
    else:
        summary += ", each for another"
    return Deadlock(culprits, call, involved, summary, waiting.thread_advice(involved) or advice)
