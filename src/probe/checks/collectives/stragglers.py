"""The check for a rank that is steadily the last to reach collectives. It compares waits, so clocks need not agree."""

import statistics
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.analysis.state.global_step import GlobalStep

NUM_STEPS = 10
MIN_STEPS_LAST = 9
# Less than this is scheduling noise, or not worth a person's time.
MIN_LEAD_S = 0.05
MIN_SHARE_OF_STEP = 0.2


class StragglerEvidence(TypedDict):
    """Of the kind `straggler`."""

    lead_s: float
    step_s: float
    group: str


class _Wait(NamedTuple):
    duration_s: float
    call: CollectiveCall


class _Arrival(NamedTuple):
    """Of one group in one step."""

    # None unless the last rank was late enough to matter.
    late_rank: int | None
    step: int
    # How much longer than it all the others waited.
    lead_s: float


class Stragglers(Check):
    """Finds the kind `straggler`, once for each rank."""

    def __init__(self) -> None:
        self._reported: set[int] = set()
        self._last_end_ns: dict[int, int] = {}
        self._arrivals: dict[Group, deque[_Arrival]] = {}

    def update(self, step: GlobalStep) -> Iterator[Finding]:
        durations_s = self._step_durations_s(step)
        if not durations_s:
            return
        for group, waits in _longest_waits(step).items():
            if len(waits) == len(group.members) > 1:
                yield from self._judge(group, waits, statistics.median(durations_s))

    def _step_durations_s(self, step: GlobalStep) -> list[float]:
        durations_s = []
        for number, own in step.by_rank.items():
            if own.time_ns is None:
                continue
            if number in self._last_end_ns:
                durations_s.append((own.time_ns - self._last_end_ns[number]) / 1e9)
            self._last_end_ns[number] = own.time_ns
        return durations_s

    def _judge(self, group: Group, waits: dict[int, _Wait], step_s: float) -> Iterator[Finding]:
        # The last to arrive waits the least.
        shortest, next_shortest, *_ = sorted(waits.values(), key=lambda wait: wait.duration_s)
        last = shortest.call.rank
        lead_s = next_shortest.duration_s - shortest.duration_s
        is_late = lead_s >= max(MIN_LEAD_S, MIN_SHARE_OF_STEP * step_s)
        arrivals = self._arrivals.setdefault(group, deque(maxlen=NUM_STEPS))
        arrivals.append(_Arrival(last if is_late else None, shortest.call.step, lead_s))
        if not is_late or len(arrivals) < NUM_STEPS or last in self._reported:
            return
        leads_s = [arrival.lead_s for arrival in arrivals if arrival.late_rank == last]
        if len(leads_s) < MIN_STEPS_LAST:
            return
        self._reported.add(last)
        awaited = max(waits.values(), key=lambda wait: wait.duration_s).call
        typical_s = statistics.median(leads_s)
        yield Finding.create(
            "straggler",
            "warning",
            f"slow rank from step {arrivals[0].step}: rank {last} is steadily the last to reach {awaited.place}",
            details=[
                f"in {len(leads_s)} of {NUM_STEPS} steps its peers waited for it, "
                f"about {typical_s:.2g} s of a {step_s:.2g} s step"
            ],
            advice="compare its data loading, its share of the work, and its device and host with the others'",
            step=arrivals[0].step,
            ranks=[last],
            where=awaited.place,
            source=awaited.source,
            evidence=StragglerEvidence(lead_s=round(typical_s, 3), step_s=round(step_s, 3), group=group.name),
        )


def _longest_waits(step: GlobalStep) -> dict[Group, dict[int, _Wait]]:
    """By group and rank, among the collectives that began and ended in this step."""
    longest: dict[Group, dict[int, _Wait]] = defaultdict(dict)
    for number, own in step.by_rank.items():
        for call in own.collectives.values():
            if not call.row["group_seq"] or not call.completion or call.completion["step"] != own.number:
                continue
            duration_s = call.duration_s
            waits = longest[call.group]
            if number not in waits or duration_s > waits[number].duration_s:
                waits[number] = _Wait(duration_s, call)
    return longest
