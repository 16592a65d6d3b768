"""The check for ranks that keep their peers waiting in step after step. It compares waits, so clocks need not agree."""

import functools
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.timings import Timing
from probe.checks import device_health
from probe.checks.collectives.lateness import (
    CAUSES,
    Cause,
    Lateness,
    late_by_timings,
    late_by_waits,
    longest_waits_s,
    peers_by_group,
)
from probe.utils import formatting

# A device's times come this many steps late at most.
MAX_LAG = 4


class _Rule(NamedTuple):
    num_steps: int
    min_steps_late: int
    # Less than this is scheduling noise, or not worth a person's time.
    min_lead_s: float
    min_share_of_step: float

    def late_in(self, arrival: "_Arrival") -> dict[int, Lateness]:
        least_s = max(self.min_lead_s, self.min_share_of_step * arrival.step_s)
        return {rank: lateness for rank, lateness in arrival.late.items() if lateness.lead_s >= least_s}


_FAR_BEHIND = _Rule(10, 9, 0.05, 0.2)
# Waits are noisy, so a steady lead need reach its full size only in half of the steps.
_BEHIND = _Rule(30, 21, 0.01, 0.025)
_TYPICALLY_BEHIND = _Rule(30, 15, 0.01, 0.05)
_IN_TURNS = _Rule(30, 24, 0.02, 0.05)
# Ranks that share cores take turns at being late too, and that reads as compute.
MIN_COMPUTE_IN_TURNS_S = 0.05


class StragglerEvidence(TypedDict):
    """Of the kind `straggler`."""

    lead_s: float
    step_s: float
    group: str
    cause: Cause | None
    rotates: bool


class _Arrival(NamedTuple):
    """Of one group in one step."""

    step: int
    step_s: float
    late: dict[int, Lateness]


class Stragglers(Check):
    """Finds the kind `straggler`, once for each rank, and once for ranks that take turns."""

    def __init__(self) -> None:
        self._reported: set[int] = set()
        self._has_reported_turns = False
        self._last_end_ns: dict[int, int] = {}
        self._untimed: deque[GlobalStep] = deque()
        self._arrivals: dict[Group, deque[_Arrival]] = defaultdict(functools.partial(deque, maxlen=_BEHIND.num_steps))
        # Of the last step that had all ranks. A reduced one is taken to use the same groups.
        self._peers: dict[Group, list[list[int]]] = {}
        self._longest_calls: dict[Group, CollectiveCall] = {}

    def update(self, step: GlobalStep) -> Iterator[Finding]:
        untimed = self._untimed
        untimed.append(step)
        while len(untimed) > MAX_LAG or (untimed and self._is_timed(untimed[0])):
            yield from self._judge_step(untimed.popleft())

    def finish(self) -> Iterator[Finding]:
        while self._untimed:
            yield from self._judge_step(self._untimed.popleft())

    def _is_timed(self, step: GlobalStep) -> bool:
        return len(self._timings(step)) == len(step.reduced.end_times_ns if step.reduced else step.by_rank)

    def _timings(self, step: GlobalStep) -> dict[int, Timing]:
        of_step = self.world.timings.of_step
        if step.reduced:
            return of_step(step.number)
        return {rank: timing for rank, own in step.by_rank.items() if (timing := of_step(own.number).get(rank))}

    def _judge_step(self, step: GlobalStep) -> Iterator[Finding]:
        if step.reduced is None:
            self._peers = peers_by_group(step.by_rank.values())
            self._longest_calls = {}
        self._longest_calls |= _longest_calls(step)
        step_s = self._duration_s(step)
        if step_s is None:
            return
        timings = self._timings(step)
        waits_s = {} if self._is_timed(step) else longest_waits_s(step)
        for group, all_peers in self._peers.items():
            late: dict[int, Lateness] = {}
            for peers in all_peers:
                late |= _late_among(peers, timings, waits_s)
            self._arrivals[group].append(_Arrival(step.number, step_s, late))
            if late:
                yield from self._judge_group(group)

    def _duration_s(self, step: GlobalStep) -> float | None:
        ends_ns = {number: own.time_ns for number, own in step.by_rank.items() if own.time_ns is not None}
        if step.reduced:
            ends_ns = step.reduced.end_times_ns
        last_ns = self._last_end_ns
        durations_ns = [end_ns - last_ns[number] for number, end_ns in ends_ns.items() if number in last_ns]
        last_ns |= ends_ns
        return statistics.median(durations_ns) / 1e9 if durations_ns else None

    def _judge_group(self, group: Group) -> Iterator[Finding]:
        arrivals = list(self._arrivals[group])
        for rule in (_FAR_BEHIND, _BEHIND):
            window = _window(arrivals, rule)
            steady = _often_late(window, rule)
            if steady and rule is _BEHIND:
                steady &= _often_late(_window(arrivals, _TYPICALLY_BEHIND), _TYPICALLY_BEHIND)
            if culprits := steady - self._reported:
                self._reported |= culprits
                yield self._describe(group, window, culprits, rotates=False)
        window = _window(arrivals, _IN_TURNS)
        culprits = {rank for arrival in window for rank in arrival.late}
        if not self._has_reported_turns and culprits.isdisjoint(self._reported) and _take_turns(window):
            self._has_reported_turns = True
            yield self._describe(group, window, culprits, rotates=True)

    def _describe(self, group: Group, window: list[_Arrival], culprits: set[int], *, rotates: bool) -> Finding:
        late_steps = [arrival for arrival in window if not culprits.isdisjoint(arrival.late)]
        seen = [lateness for arrival in late_steps for rank, lateness in arrival.late.items() if rank in culprits]
        lead_s = statistics.median(lateness.lead_s for lateness in seen)
        step_s = statistics.median(arrival.step_s for arrival in late_steps)
        cause = _main_cause(seen)
        awaited = self._longest_calls[group]
        if rotates:
            who = f"{formatting.ranks(culprits)} take turns at being the last"
        else:
            who = f"{formatting.verb(culprits, 'is', 'are')} steadily the last"
        whom = "it" if len(culprits) == 1 else "one of them"
        first = late_steps[0].step
        return Finding.create(
            "straggler",
            "warning",
            f"slow rank from step {first}: {who} to reach {awaited.place}",
            details=[
                f"in {len(late_steps)} of {len(window)} steps its peers waited for {whom}, "
                f"about {lead_s:.2g} s of a {step_s:.2g} s step",
                CAUSES[cause].finding,
                *device_health.trouble_lines(self.world.ranks[number] for number in sorted(culprits)),
            ],
            advice=CAUSES[cause].advice,
            step=first,
            ranks=sorted(culprits),
            where=awaited.place,
            source=awaited.source,
            evidence=StragglerEvidence(
                lead_s=round(lead_s, 3), step_s=round(step_s, 3), group=group.name, cause=cause, rotates=rotates
            ),
        )


def _window(arrivals: list[_Arrival], rule: _Rule) -> list[_Arrival]:
    """The rule's last steps, with only the ranks that it takes for late. Empty until there are enough."""
    if len(arrivals) < rule.num_steps:
        return []
    return [arrival._replace(late=rule.late_in(arrival)) for arrival in arrivals[-rule.num_steps :]]


def _often_late(window: list[_Arrival], rule: _Rule) -> set[int]:
    counts = Counter(rank for arrival in window for rank in arrival.late)
    return {rank for rank, count in counts.items() if count >= rule.min_steps_late}


def _take_turns(window: list[_Arrival]) -> bool:
    latest = [max(arrival.late.values(), key=lambda late: late.lead_s) for arrival in window if arrival.late]
    if len(latest) < _IN_TURNS.min_steps_late:
        return False
    has_clear_cause = _main_cause(latest) not in ("compute", None)
    return has_clear_cause or statistics.median(late.lead_s for late in latest) >= MIN_COMPUTE_IN_TURNS_S


def _main_cause(seen: Sequence[Lateness]) -> Cause | None:
    """That of most steps, if there is one."""
    ((cause, count),) = Counter(lateness.cause for lateness in seen).most_common(1)
    return cause if 2 * count > len(seen) else None


def _late_among(peers: list[int], timings: dict[int, Timing], waits_s: dict[int, float]) -> dict[int, Lateness]:
    own = {rank: timings[rank] for rank in peers if rank in timings}
    if len(own) == len(peers):
        return late_by_timings(own, _BEHIND.min_lead_s)
    return late_by_waits({rank: waits_s[rank] for rank in peers}, _BEHIND.min_lead_s)


def _longest_calls(step: GlobalStep) -> dict[Group, CollectiveCall]:
    longest: dict[Group, CollectiveCall] = {}
    for own in step.by_rank.values():
        for call in own.collectives.values():
            if not call.is_p2p and call.duration_s > longest.setdefault(call.group, call).duration_s:
                longest[call.group] = call
    return longest
