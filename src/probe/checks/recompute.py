"""The check that compares what activation checkpointing computes again with what the forward pass had computed."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record
from probe.checks.silent.warning import warning
from probe.utils import formatting

# Some kernels never repeat bit for bit. So a rank is judged only once it has, in this many steps.
MIN_EQUAL_STEPS = 2
MAX_FINDINGS = 5
# Relative to the tensor's size. Rounding in another order stays far below this.
MIN_DISTANCE = 0.05


class RecomputeEvidence(TypedDict):
    """Of the kind `silent_corruption`."""

    # Of the record that the recompute has made.
    seq: int
    num_equal_steps: int


class Recomputes(Check):
    """Finds the kind `silent_corruption` once for each rank, and `recompute_differs` where the two never were equal."""

    def __init__(self) -> None:
        self._num_equal_steps: Counter[int] = Counter()
        self._has_differed: set[int] = set()
        self._num_findings = 0
        # By rank: the step, the record's name and role, and the distance.
        self._never_equal: dict[int, tuple[int, str, str, float]] = {}

    def update(self, step: GlobalStep) -> Iterator[Finding]:
        if step.reduced:
            self._count_represented(step)
        for number, own in step.by_rank.items():
            recomputes = own.summary.recomputes
            if not recomputes.num_read or number in self._has_differed or "activations" not in own.signals:
                continue
            different = _first_different(own) if recomputes.num_unmatched else None
            if different is None:
                self._num_equal_steps[number] += 1
                continue
            self._has_differed.add(number)
            if self._num_equal_steps[number] >= MIN_EQUAL_STEPS and self._num_findings < MAX_FINDINGS:
                self._num_findings += 1
                yield _describe(different, own, self._num_equal_steps[number])
            elif self._num_equal_steps[number] < MIN_EQUAL_STEPS and recomputes.distance > MIN_DISTANCE:
                self._never_equal[number] = (own.number, different.name, different.role, recomputes.distance)

    def _count_represented(self, step: GlobalStep) -> None:
        """A rank whose rows were not fetched has recomputed if its representative has, and with the same result."""
        cohorts = self.world.cohorts
        for number, own in cohorts.representatives(step.by_rank).items():
            if own.summary.recomputes.num_read and "activations" in own.signals:
                self._num_equal_steps.update(rank for rank in cohorts.members(number) if rank not in step.by_rank)

    def provisional(self) -> Iterator[Finding]:
        if not self._never_equal:
            return
        step, name, role, distance = min(self._never_equal.values())
        yield warning(
            "recompute_differs",
            f"the recompute differs from its forward pass in or before {name}",
            seen=f"activation checkpointing has computed its {role} again, and the two are {distance:.0%} apart",
            why="the gradient belongs to another network than the one that made the loss",
            fix="keep preserve_rng_state=True, draw only from torch's own generators, and change no state in the block",
            step=step,
            ranks=self._never_equal,
            where=name,
            evidence={"distance": distance},
        )


def _first_different(step: RankStep) -> Record | None:
    """A step may have several forward passes, and any of them will do. A NaN is another check's."""
    forward: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    num_recomputed: Counter[tuple[str, str, str]] = Counter()
    different = []
    for record in step.having("kind", "module"):
        if record.unread is not None:
            continue
        if record.num_nan:
            return None
        key = (record.name, record.role, record.slot)
        if record.phase == "forward":
            forward[key].append(record.hash)
        elif record.phase == "recompute":
            num_recomputed[key] += 1
            if record.hash not in forward[key]:
                different.append((key, record))
    return next((record for key, record in different if num_recomputed[key] <= len(forward[key])), None)


def _describe(record: Record, step: RankStep, num_equal_steps: int) -> Finding:
    source = step.rank.source_of_module(record.name)
    where = formatting.place(record.name, formatting.line(source))
    return Finding.create(
        "silent_corruption",
        "warning",
        f"a recompute differs from its forward pass at step {step.number} on rank {record.rank}, in or before {where}",
        details=[
            f"activation checkpointing has computed its {record.role} again, with other bits",
            f"in the {formatting.count(num_equal_steps, 'step')} that were compared before, the two were equal",
        ],
        advice="test this rank's device; also look for a kernel that is not deterministic, and for state that changes "
        "between the forward and the backward pass",
        step=step.number,
        ranks=[record.rank],
        where=where,
        source=source,
        evidence=RecomputeEvidence(seq=record.seq, num_equal_steps=num_equal_steps),
    )
