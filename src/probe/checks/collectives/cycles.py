"""Names the ranks that are to blame for a cycle of waits."""

from collections import Counter
from collections.abc import Hashable

from probe.analysis.alignment.matching import absent_from
from probe.analysis.alignment.voting import minority
from probe.analysis.state.call_history import distance
from probe.analysis.state.collective_call import CollectiveCall, Match, first_step
from probe.analysis.state.rank import Rank


def blame(calls: Match, cycle: set[int], ranks: dict[int, Rank]) -> list[int]:
    """`calls` has what each rank waits in. The first rule that singles some ranks out decides."""
    return _changed(calls, cycle) or _with_wrong_peer(calls, cycle, ranks) or _unlike(calls, cycle, ranks)


def waiting_for_it(call: CollectiveCall, calls: Match) -> list[int]:
    """The ranks whose calls would fit this send or receive, if it named them as its peer."""
    if not call.is_p2p:
        return []
    return [
        other.rank
        for other in calls.values()
        if other.is_p2p and other.op != call.op and other.peer == call.rank and other.rank != call.peer
    ]


def _changed(calls: Match, cycle: set[int]) -> list[int]:
    """Those whose sequence of calls has just changed, or the few whose sequence has not."""
    step = first_step(calls)
    changed = {number for number, call in calls.items() if call.last_changed_step >= step}
    unusual = changed if 2 * len(changed) <= len(calls) else calls.keys() - changed
    unusual &= cycle
    return sorted(unusual) if unusual != cycle else []


def _with_wrong_peer(calls: Match, cycle: set[int], ranks: dict[int, Rank]) -> list[int]:
    """The rank whose call fits nobody's, while another waits for one like it.

    Its mistaken peer looks the same. What tells them apart is a distance between sender and receiver that no other
    rank has used.
    """
    awaited = {(call.peer, call.op) for call in calls.values() if call.is_p2p}
    num_users: Counter[int] = Counter()
    for rank in ranks.values():
        num_users.update(rank.history.distances)
    suspects = []
    for number in sorted(cycle):
        call = calls[number]
        is_awaited = (number, "recv" if call.op == "send" else "send") in awaited
        if not call.is_p2p or call.peer is None or not is_awaited:
            continue
        if num_users[distance(call.op, call.rank, call.peer)] == 1:
            suspects.append(call)
    return [suspects[0].rank] if len(suspects) == 1 and waiting_for_it(suspects[0], calls) else []


def _unlike(calls: Match, cycle: set[int], ranks: dict[int, Rank]) -> list[int]:
    shapes = {number: shape(call) for number, call in calls.items()}
    odd = [number for number in minority(shapes) if number in cycle]
    if len(odd) == 1 and _peer_left_it_out(calls[odd[0]], calls, ranks):
        return sorted(absent_from(calls[odd[0]]))
    return odd or sorted(cycle)


def shape(call: CollectiveCall) -> Hashable:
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
    is_elsewhere = all(number in calls and calls[number].source != call.source for number in absent)
    return len(absent) == 1 and num_made > 1 and is_elsewhere
