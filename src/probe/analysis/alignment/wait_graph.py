"""The wait-for graph: who is blocked on whom, and who can never move again."""

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from probe.analysis.alignment.agreement import Disagreement, disagreement
from probe.analysis.alignment.kills import failed_in, killed_while_stuck
from probe.analysis.alignment.matching import absent_from
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.analysis.state.rank import Rank
from probe.storage.events import Stall

_ROOTED = ("broadcast", "scatter", "reduce", "gather")
# A host that has not moved for this long is taken to start no call from a new stream.
MIN_STILL_S = 2.0
_NOBODY: frozenset[int] = frozenset()
_NO_STALL = Stall(0.0, 0.0, [])


@dataclass
class Wait:
    """A rank, or only its device, is blocked in `call` until the ranks in `needs` make theirs."""

    call: CollectiveCall
    needs: set[int]
    # Whether any one of `needs` might be enough, or the back end's route decides.
    is_flexible: bool
    # The call has been launched, so it needs its peers' devices, and not only their hosts.
    is_on_device: bool = False
    # Those of `needs` that have issued their call, but whose device can't start it yet.
    queued: Set[int] = _NOBODY


class _Peers(NamedTuple):
    """A collective's ranks all miss the same ones, so their waits share these sets."""

    absent: set[int]
    queued: set[int]
    absent_or_queued: set[int]
    disagreement: Disagreement | None


class _Frozen:
    """The ranks that are supposed never to move again."""

    def __init__(self, ranks: dict[int, Rank], ended: set[int], hosts: set[int], devices: set[int]) -> None:
        self._ranks = ranks
        self._devices = devices
        # Another thread may yet make a call.
        self._without_calls = ended | {number for number in hosts if not _stall_of(ranks[number]).other_threads}
        self._without_launches: dict[Group, set[int]] = {}

    def doom(self, wait: Wait) -> bool:
        """Whether the wait would then never end."""
        frozen = self._on_device(wait.call.group) if wait.is_on_device else self._without_calls
        if wait.is_flexible:
            return bool(wait.needs) and wait.needs - (wait.queued & self._devices) <= frozen
        return not wait.needs.isdisjoint(frozen) or not wait.queued.isdisjoint(self._devices)

    def _on_device(self, group: Group) -> set[int]:
        if group not in self._without_launches:
            held = {number for number in group.members if number in self._devices and self._is_held(number, group)}
            self._without_launches[group] = held | (self._without_calls & group.member_set)
        return self._without_launches[group]

    def _is_held(self, number: int, group: Group) -> bool:
        """Whatever its host may yet issue on the group would be queued behind the call that is stuck."""
        stall = _stall_of(self._ranks[number])
        if stall.device is None or stall.other_threads or stall.still_s < MIN_STILL_S:
            return False
        return stall.device.holds_default_stream and group.name not in stall.device.side_groups


class WaitGraph:
    """Made from the ranks' latest state."""

    def __init__(self, ranks: dict[int, Rank]) -> None:
        self.ranks = ranks
        self._queued = {number: _queued_by(rank) for number, rank in ranks.items()}
        self._by_match: dict[int, _Peers] = {}
        self._of_hosts: dict[int, list[Wait]] = {}
        self._of_devices: dict[int, list[Wait]] = {}
        self.waits: dict[int, list[Wait]] = {}
        for number, rank in sorted(ranks.items()):
            if rank.stall is None and rank.failed is None:
                continue
            of_host, of_device = _awaited_by(rank)
            launched = {call.seq for call in of_device} | self._queued[number]
            self._of_hosts[number] = [self._wait_in(call, call.seq in launched) for call in of_host]
            self._of_devices[number] = [self._wait_in(call, True) for call in of_device]
            if of_host or of_device:
                self.waits[number] = self._of_devices[number] + self._of_hosts[number]
        # Those that were stuck outside any collective, until they were killed for that.
        self.killed_while_stuck = killed_while_stuck(ranks, [ranks[number] for number in self.waits])
        self.ended = {
            number
            for number in ranks.keys() - self.waits.keys() - self.killed_while_stuck
            if ranks[number].state in ("returned", "raised", "died") and not ranks[number].has_lost_collectives
        }
        # The ranks that are proven to wait for ever.
        self.stuck = self._find_stuck()

    def first_waits(self) -> dict[int, Wait]:
        """One for each rank: if it can be, one that lacks a peer."""
        first = {}
        for number, waits in self.waits.items():
            first[number] = next((wait for wait in waits if wait.needs), waits[0])
        return first

    def _wait_in(self, call: CollectiveCall, is_on_device: bool) -> Wait:
        peers = self._peers_of(call)
        found = peers.disagreement
        needs = peers.absent
        queued: Set[int] = _NOBODY
        if is_on_device:
            needs = peers.absent_or_queued
            queued = peers.queued
            if call.rank in queued:
                queued = queued - {call.rank}
                needs = peers.absent | queued
        if call.op == "recv" and call.peer is None:
            return Wait(call, needs, is_flexible=True)
        if found and found.aspect != "reduce op":
            needs = needs | found.differing_from(call.rank)
        root = call.row["root"]
        if call.op in ("broadcast", "scatter") and root in needs:
            return Wait(call, needs if found else {root}, False, is_on_device, queued & {root})
        return Wait(call, needs, call.op in _ROOTED and root != call.rank, is_on_device, queued)

    def _peers_of(self, call: CollectiveCall) -> _Peers:
        match = call.match
        if id(match) not in self._by_match or call.is_p2p:
            absent = absent_from(call)
            queued = {number for number, other in match.items() if other.seq in self._queued[number]}
            found = disagreement(match) if len(match) > 1 else None
            self._by_match[id(match)] = _Peers(absent, queued, absent | queued, found)
        return self._by_match[id(match)]

    def _find_stuck(self) -> dict[int, Wait]:
        """The largest sets of hosts and devices that each wait on one of them, or on a rank that has ended."""
        candidates = {number for number in self.waits if not self.ranks[number].has_lost_collectives}
        hosts = {number: self.waits[number][0] for number in candidates}
        devices = dict(hosts)
        while True:
            frozen = _Frozen(self.ranks, self.ended, set(hosts), set(devices))
            num_before = len(hosts) + len(devices)
            devices = {number: wait for number in devices if (wait := self._device_doom(number, frozen))}
            hosts = {number: wait for number in hosts if (wait := self._host_doom(number, frozen, devices.get(number)))}
            if len(hosts) + len(devices) == num_before:
                return dict(sorted((hosts | devices).items()))

    def _device_doom(self, number: int, frozen: _Frozen) -> Wait | None:
        """A small send may have gone out with no receiver, so in a batch it counts only if all else is stuck too."""
        open_waits = [wait for wait in self._of_devices[number] if wait.needs]
        doomed = list(filter(frozen.doom, open_waits))
        certain = doomed if len(doomed) == len(open_waits) else [wait for wait in doomed if wait.call.op != "send"]
        return next(iter(certain), None)

    def _host_doom(self, number: int, frozen: _Frozen, of_device: Wait | None) -> Wait | None:
        waits = self._of_hosts[number]
        device = _stall_of(self.ranks[number]).device
        awaits_device = (device is not None and device.is_host_waiting) or any(wait.is_on_device for wait in waits)
        if of_device is not None and awaits_device:
            return of_device
        return next(filter(frozen.doom, waits), None)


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


def _stall_of(rank: Rank) -> Stall:
    return rank.stall or _NO_STALL


def _queued_by(rank: Rank) -> set[int]:
    device = _stall_of(rank).device
    return set(device.queued if device else ())


def _awaited_by(rank: Rank) -> tuple[list[CollectiveCall], list[CollectiveCall]]:
    """The calls that its host is blocked in, and those that its device is."""
    if rank.state == "returned":
        return [], []
    if failed := failed_in(rank):
        return [failed], []
    stall = rank.stall
    if rank.state == "raised" or rank.manifest.ending.cause == "host lost" or stall is None:
        return [], []
    of_host = [] if stall.is_on_device else stall.blocked_in
    of_device = stall.device.waits_in if stall.device else stall.blocked_in if stall.is_on_device else []
    unfinished = rank.unfinished
    return (
        [unfinished[seq] for seq in of_host if seq in unfinished],
        [unfinished[seq] for seq in of_device if seq in unfinished],
    )
