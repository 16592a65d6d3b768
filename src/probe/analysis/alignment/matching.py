"""Pairs up the ranks' calls: collectives by group and number, sends and receives by pair, tag and order."""

from collections import defaultdict, deque
from collections.abc import Iterator

from probe.analysis.state.collective_call import CollectiveCall, Group, Match
from probe.analysis.state.rank import NewCalls
from probe.storage.schema import REFUSED

# Calls that wait for a rank whose rows never come are let go past this count.
MAX_OPEN = 200_000


class Matcher:
    """Sets each call's `match`, and holds the matches that still lack a rank."""

    def __init__(self) -> None:
        self._collectives: dict[tuple[Group, int | None], Match] = {}
        # By group, sender, receiver and tag.
        self._transfers: dict[tuple[Group, int, int, int | None], deque[CollectiveCall]] = defaultdict(deque)

    def add(self, new_calls: NewCalls) -> Iterator[Match]:
        """Yield each match that now has all its calls."""
        from_anyone = [call for call in new_calls.completed if call.op == "recv" and call.row["peer"] is None]
        for call in sorted({*new_calls.issued, *from_anyone}, key=lambda call: call.seq):
            call.match = {call.rank: call}
            if not call.group.members:
                continue
            match = self._add_transfer(call) if call.is_p2p else self._add_collective(call)
            if match:
                yield match

    @property
    def has_open_transfers(self) -> bool:
        return bool(self._transfers)

    def open_matches(self) -> list[Match]:
        matches = list(self._collectives.values())
        for waiting in self._transfers.values():
            matches += [call.match for call in waiting]
        return matches

    def _add_collective(self, call: CollectiveCall) -> Match | None:
        key = (call.group, call.row["group_seq"])
        call.match = self._collectives.setdefault(key, {})
        call.match[call.rank] = call
        if len(call.match) == len(call.group.members):
            return self._collectives.pop(key)
        if len(self._collectives) > MAX_OPEN:
            del self._collectives[next(iter(self._collectives))]
        return None

    def _add_transfer(self, call: CollectiveCall) -> Match | None:
        if call.peer is None or was_refused(call):
            return None
        if call.op == "send":
            key = (call.group, call.rank, call.peer, call.row["tag"])
        else:
            key = (call.group, call.peer, call.rank, call.row["tag"])
        waiting = self._transfers[key]
        if not waiting or waiting[0].op == call.op:
            waiting.append(call)
            if len(waiting) > MAX_OPEN:
                waiting.popleft()
            return None
        other = waiting.popleft()
        if not waiting:
            del self._transfers[key]
        call.match = other.match
        call.match[call.rank] = call
        return call.match


def was_refused(call: CollectiveCall) -> bool:
    """Whether the back end raised before the call began."""
    return call.completion is not None and (call.completion["error"] or "").startswith(REFUSED)


def absent_from(call: CollectiveCall) -> set[int]:
    """The ranks that have not made their call."""
    if call.is_p2p and call.peer is not None:
        return {call.peer} - call.match.keys()
    return set(call.group.member_set.difference(call.match))
