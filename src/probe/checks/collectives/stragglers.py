"""A rank that is steadily the last to reach collectives. Waits are compared, so clocks need not agree."""

import statistics
from collections import Counter, deque

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Finding, Suspect
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.utils import formatting

NUM_STEPS = 10
MIN_STEPS_LAST = 9
# Less than this is scheduling noise, or not worth a person's time.
MIN_LEAD_S = 0.05
MIN_SHARE_OF_STEP = 0.2


class Stragglers:
    def __init__(self) -> None:
        self.suspects: dict[int, Suspect] = {}
        self._ended_ns: dict[int, int] = {}
        self._history: dict[Group, deque[tuple[int | None, int, float]]] = {}

    def check(self, steps: Round) -> None:
        longest: dict[Group, dict[int, tuple[float, CollectiveCall]]] = {}
        durations_s = []
        for number, step in steps.items():
            if step.time_ns is not None:
                if number in self._ended_ns:
                    durations_s.append((step.time_ns - self._ended_ns[number]) / 1e9)
                self._ended_ns[number] = step.time_ns
            for operation in step.operations.values():
                completion = operation.completion
                if operation.row["group_seq"] and completion and completion["step"] == step.number:
                    took_s = (completion["time_ns"] - operation.row["time_ns"]) / 1e9
                    known = longest.setdefault(operation.group, {})
                    if number not in known or took_s > known[number][0]:
                        known[number] = (took_s, operation)
        for group, waits in longest.items():
            if len(waits) == len(group.members) > 1 and durations_s:
                self._judge(group, waits, statistics.median(durations_s))

    def _judge(self, group: Group, waits: dict[int, tuple[float, CollectiveCall]], step_s: float) -> None:
        last = min(waits, key=lambda number: waits[number][0])
        lead_s = min(took_s for number, (took_s, _) in waits.items() if number != last) - waits[last][0]
        history = self._history.setdefault(group, deque(maxlen=NUM_STEPS))
        is_late = lead_s >= max(MIN_LEAD_S, MIN_SHARE_OF_STEP * step_s)
        history.append((last if is_late else None, waits[last][1].step, lead_s))
        times = Counter(number for number, _, _ in history)[last]
        if len(history) == NUM_STEPS and times >= MIN_STEPS_LAST and is_late and last not in self.suspects:
            awaited = max(waits.values(), key=lambda wait: wait[0])[1]
            typical_s = statistics.median(lead for number, _, lead in history if number == last)
            message = formatting.lines(
                f"slow rank from step {history[0][1]}: rank {last} is steadily the last to reach {awaited.place}",
                f"in {times} of {NUM_STEPS} steps its peers waited for it, "
                f"about {typical_s:.2g} s of a {step_s:.2g} s step",
                "try: compare its data loading, its share of the work, and its device and host with the others'",
            )
            evidence = {"lead_s": round(typical_s, 3), "step_s": round(step_s, 3), "group": group.name}
            finding = Finding(
                "straggler", "warning", history[0][1], [last], awaited.place, awaited.source, message, evidence
            )
            self.suspects[last] = Suspect(finding)
