"""The wait-for graph: who is blocked on whom, and who can never move again."""

from dataclasses import dataclass
from typing import NamedTuple

from probe.analysis.alignment.agreement import Disagreement, disagreement
from probe.analysis.alignment.matching import absent_from, was_refused
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank

_ROOTED = ("broadcast", "scatter", "reduce", "gather")


@dataclass
class Wait:
    """A rank is blocked in `call` until the ranks in `needs` make theirs."""

    call: CollectiveCall
    needs: set[int]
    # Whether any one of `needs` might be enough, or the back end's route decides.
    is_flexible: bool

    def is_hopeless(self, frozen: set[int]) -> bool:
        """If none of the ranks in `frozen` ever moves again."""
        if self.is_flexible:
            return bool(self.needs) and self.needs <= frozen
        return not self.needs.isdisjoint(frozen)


class WaitGraph:
    """Made from the ranks' latest state."""

    def __init__(self, ranks: dict[int, Rank]) -> None:
        self.ranks = ranks
        self._by_match: dict[int, tuple[set[int], Disagreement | None]] = {}
        self.waits: dict[int, list[Wait]] = {}
        self.ended: set[int] = set()
        for number, rank in sorted(ranks.items()):
            if calls := _awaited_by(rank):
                self.waits[number] = [self._wait_in(call) for call in calls]
            elif rank.state in ("returned", "raised", "died") and not rank.has_lost_collectives:
                self.ended.add(number)
        # The ranks that are proven to wait for ever.
        self.stuck = self._find_stuck()

    def first_waits(self) -> dict[int, Wait]:
        """One for each rank: if it can be, one that lacks a peer."""
        first = {}
        for number, waits in self.waits.items():
            first[number] = next((wait for wait in waits if wait.needs), waits[0])
        return first

    def _wait_in(self, call: CollectiveCall) -> Wait:
        match = call.match
        if id(match) not in self._by_match or call.is_p2p:  # a collective's ranks all miss the same ones
            self._by_match[id(match)] = (absent_from(call), disagreement(match) if len(match) > 1 else None)
        needs, found = self._by_match[id(match)]
        if call.op == "recv" and call.peer is None:
            return Wait(call, needs, is_flexible=True)
        if found and found.aspect != "reduce op":
            needs = needs | found.differing_from(call.rank)
        root = call.row["root"]
        if call.op in ("broadcast", "scatter") and root in needs:
            return Wait(call, needs if found else {root}, is_flexible=False)
        return Wait(call, needs, is_flexible=call.op in _ROOTED and root != call.rank)

    def _find_stuck(self) -> dict[int, Wait]:
        """The largest set of ranks that each wait on one of the set, or on a rank that has ended."""
        candidates = {number for number in self.waits if self._can_do_nothing_else(number)}
        while True:
            frozen = candidates | self.ended
            stuck: dict[int, Wait] = {}
            for number in sorted(candidates):
                for wait in self.waits[number]:
                    if wait.is_hopeless(frozen):
                        stuck.setdefault(number, wait)
            if len(stuck) == len(candidates):
                return stuck
            candidates = set(stuck)

    def _can_do_nothing_else(self, number: int) -> bool:
        """Another thread, or a host whose device alone is waiting, may yet make a call. That brings no peer back."""
        rank = self.ranks[number]
        if rank.has_lost_collectives:
            return False
        if rank.stall is None or not (rank.stall.other_threads or rank.stall.is_on_device):
            return True
        return any(wait.needs and wait.needs <= self.ended for wait in self.waits[number])


class WaitEnds(NamedTuple):
    """Where chains of waits lead. One of the two is empty."""

    # The ranks that wait for nobody.
    free: set[int]
    # The ranks on a cycle that no wait leaves.
    cycle: set[int]


def ends_of(waits: dict[int, Wait], starts: set[int]) -> WaitEnds:
    reached = _reachable(waits, starts)
    free = {number for number in reached if number not in waits or not waits[number].needs}
    if free:
        return WaitEnds(free, set())
    # Each pass moves to a rank that reaches fewer, until all that are reached lead back.
    start = min(reached)
    while True:
        ahead = _reachable(waits, {start})
        behind = {start}
        while more := {number for number in ahead - behind if waits[number].needs & behind}:
            behind |= more
        if behind == ahead:
            return WaitEnds(set(), ahead)
        start = min(ahead - behind)


def _reachable(waits: dict[int, Wait], starts: set[int]) -> set[int]:
    reached = set(starts)
    frontier = set(starts)
    while frontier:
        needed: set[int] = set()
        for number in frontier & waits.keys():
            needed |= waits[number].needs
        frontier = needed - reached
        reached |= frontier
    return reached


def failed_in(rank: Rank) -> CollectiveCall | None:
    """The call that the back end gave up on, if that is what the rank raised."""
    failed = rank.failed
    if failed is None or rank.state not in ("raised", "died"):
        return None
    if was_refused(failed) or failed.step + 1 < rank.last_step:
        return None
    return failed


def _awaited_by(rank: Rank) -> list[CollectiveCall]:
    if rank.state == "returned":
        return []
    if failed := failed_in(rank):
        return [failed]
    if rank.state == "raised" or rank.manifest.ending.cause == "host lost" or rank.stall is None:
        return []
    return [rank.unfinished[seq] for seq in rank.stall.blocked_in if seq in rank.unfinished]
