"""The wait-for graph: who is blocked on whom, and who can never move again."""

from dataclasses import dataclass

from probe.analysis.alignment.matching import absent_from
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.checks.collectives.mismatches import Disagreement, disagreement
from probe.storage.schema import P2P_OPS, REFUSED

_ROOTED = ("broadcast", "scatter", "reduce", "gather")


@dataclass
class Wait:
    operation: CollectiveCall
    needs: set[int]
    # Whether any one of `needs` might be enough, or the back end's route decides.
    is_flexible: bool


class WaitGraph:
    def __init__(self, ranks: dict[int, Rank]) -> None:
        self.ranks = ranks
        self._needs: dict[int, tuple[set[int], Disagreement | None]] = {}
        self.waits = {
            number: [self._wait_in(each) for each in operations]
            for number, rank in sorted(ranks.items())
            if (operations := _awaited_by(rank))
        }
        self.ended = {
            number
            for number, rank in ranks.items()
            if rank.manifest.ending.state in ("returned", "raised", "died")
            and number not in self.waits
            and not rank.has_lost_operations
        }
        self.stuck = self._find_stuck()

    def _wait_in(self, operation: CollectiveCall) -> Wait:
        match = operation.match
        if id(match) not in self._needs or operation.op in P2P_OPS:  # a collective's ranks all miss the same ones
            self._needs[id(match)] = (absent_from(operation), disagreement(match) if len(match) > 1 else None)
        needs, found = self._needs[id(match)]
        if operation.op == "recv" and operation.peer is None:
            return Wait(operation, needs, True)
        if found and found.aspect != "reduce op":
            needs = needs | found.differing_from(operation.rank)
        root = operation.row["root"]
        if operation.op in ("broadcast", "scatter") and root in needs:
            return Wait(operation, needs if found else {root}, False)
        return Wait(operation, needs, operation.op in _ROOTED and root != operation.rank)

    def _find_stuck(self) -> dict[int, Wait]:
        """The largest set of ranks that each wait on one of the set, or on a rank that has ended."""
        candidates = {
            number for number in self.waits if _can_do_nothing_else(self.ranks[number], self.waits[number], self.ended)
        }
        while True:
            frozen = candidates | self.ended
            stuck: dict[int, Wait] = {}
            for number in sorted(candidates):
                for wait in self.waits[number]:
                    if wait.needs and (wait.needs <= frozen if wait.is_flexible else wait.needs & frozen):
                        stuck.setdefault(number, wait)
            if len(stuck) == len(candidates):
                return stuck
            candidates = set(stuck)

    def first_waits(self) -> dict[int, Wait]:
        return {number: next((each for each in waits if each.needs), waits[0]) for number, waits in self.waits.items()}


def _can_do_nothing_else(rank: Rank, waits: list[Wait], ended: set[int]) -> bool:
    """Another thread, or a host whose device alone is waiting, may yet make a call. That can't bring a peer back."""
    stall = rank.stall or {}
    is_free = stall.get("other_threads") or stall.get("is_on_device")
    is_in_vain = any(wait.needs and wait.needs <= ended for wait in waits)
    return not rank.has_lost_operations and (not is_free or is_in_vain)


def ends_of(waits: dict[int, Wait], starts: set[int]) -> tuple[set[int], set[int]]:
    """Where the waits lead: the ranks that wait for nobody, or else those on a cycle that none leaves."""
    reached = _reachable(waits, starts)
    free = {number for number in reached if number not in waits or not waits[number].needs}
    if free:
        return free, set()
    # Each pass moves to a rank that reaches fewer, until all that are reached lead back.
    start = min(reached)
    while True:
        ahead = _reachable(waits, {start})
        behind = {start}
        while grown := {number for number in ahead - behind if waits[number].needs & behind}:
            behind |= grown
        if behind == ahead:
            return set(), ahead
        start = min(ahead - behind)


def _reachable(waits: dict[int, Wait], starts: set[int]) -> set[int]:
    reached, frontier = set(starts), set(starts)
    while frontier:
        frontier = set().union(*(waits[number].needs for number in frontier if number in waits)) - reached
        reached |= frontier
    return reached


def failed_in(rank: Rank) -> CollectiveCall | None:
    """The operation that the back end gave up on, if that is what the rank raised."""
    failed = rank.failed
    if failed is None or failed.completion is None or rank.manifest.ending.state not in ("raised", "died"):
        return None
    return None if failed.completion["error"].startswith(REFUSED) or failed.step + 1 < rank.last_step else failed


def _awaited_by(rank: Rank) -> list[CollectiveCall]:
    if rank.manifest.ending.state == "returned":
        return []
    if failed := failed_in(rank):
        return [failed]
    if rank.manifest.ending.state == "raised" or rank.manifest.ending.cause == "host lost":
        return []
    return [rank.unfinished[seq] for seq in (rank.stall or {}).get("blocked_in", ()) if seq in rank.unfinished]
