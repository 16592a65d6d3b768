"""Pairs up the ranks' calls: collectives by group and number, sends and receives by pair, tag and order."""

from collections import defaultdict, deque
from collections.abc import Iterator

from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.storage.schema import P2P_OPS, REFUSED

Match = dict[int, CollectiveCall]

# Calls that wait for a rank whose rows never come are let go past this count.
MAX_OPEN = 200_000


class Matcher:
    def __init__(self) -> None:
        self._collectives: dict[tuple[Group, int | None], Match] = {}
        self._transfers: dict[tuple[Group, int, int, int | None], deque[CollectiveCall]] = defaultdict(deque)

    def add(self, issued: list[CollectiveCall], completed: list[CollectiveCall]) -> Iterator[Match]:
        """Yield each match that now has all its calls."""
        from_anyone = [each for each in completed if each.op == "recv" and each.row["peer"] is None]
        for operation in sorted({*issued, *from_anyone}, key=lambda each: each.seq):
            operation.match = {operation.rank: operation}
            is_refused = ((operation.completion and operation.completion["error"]) or "").startswith(REFUSED)
            if operation.group.members and not (is_refused and operation.op in P2P_OPS):
                match = self._add_transfer(operation) if operation.op in P2P_OPS else self._add_collective(operation)
                if match:
                    yield match

    def open_matches(self) -> list[Match]:
        transfers = [each.match for waiting in self._transfers.values() for each in waiting]
        return [*self._collectives.values(), *transfers]

    def _add_collective(self, operation: CollectiveCall) -> Match | None:
        key = (operation.group, operation.row["group_seq"])
        operation.match = match = self._collectives.setdefault(key, {})
        match[operation.rank] = operation
        if len(match) == len(operation.group.members):
            return self._collectives.pop(key)
        if len(self._collectives) > MAX_OPEN:
            del self._collectives[next(iter(self._collectives))]
        return None

    def _add_transfer(self, operation: CollectiveCall) -> Match | None:
        if operation.peer is None:
            return None
        pair = (operation.rank, operation.peer) if operation.op == "send" else (operation.peer, operation.rank)
        key = (operation.group, *pair, operation.row["tag"])
        waiting = self._transfers[key]
        if not waiting or waiting[0].op == operation.op:
            waiting.append(operation)
            if len(waiting) > MAX_OPEN:
                waiting.popleft()
            return None
        other = waiting.popleft()
        if not waiting:
            del self._transfers[key]
        operation.match = other.match
        operation.match[operation.rank] = operation
        return operation.match


def absent_from(operation: CollectiveCall) -> set[int]:
    """The ranks that have not made their call."""
    if operation.op in P2P_OPS and operation.peer is not None:
        return {operation.peer} - operation.match.keys()
    return set(operation.group.member_set.difference(operation.match))
