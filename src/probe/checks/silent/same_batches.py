"""The check for data-parallel ranks that train on the same batches."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypedDict

from probe.analysis.cohort_check import CohortCheck
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.reduced_step import ReducedStep
from probe.checks.silent import parallelism
from probe.checks.silent.warning import warning
from probe.utils import formatting

# With another batch in each. An input that never changes is a graph or a grid, and the ranks differ in what they ask.
MIN_STEPS = 4
MAX_SETS = 100_000


class SameBatchesEvidence(TypedDict):
    """Of the kind `same_batches`."""

    # The ranks that have the same batches as each other.
    sets: list[list[int]]


@dataclass
class _Run:
    """The steps in a row in which one set of ranks has had one batch."""

    first_step: int
    model: str = ""
    batches: set[int] = field(default_factory=set)


class SameBatches(CohortCheck):
    """Ranks that exchange activations rightly share a batch."""

    def __init__(self) -> None:
        self._runs: dict[tuple[int, ...], _Run] = {}
        # For the sets that have been judged: their run if it is a fault, and otherwise None.
        self._judged: dict[tuple[int, ...], _Run | None] = {}

    def needs_all_ranks(self, step: ReducedStep) -> bool:
        """In the step in which a set is judged."""
        for batch, numbers in step.ranks_by_batch.items():
            run = self._runs.get(tuple(numbers))
            if run and tuple(numbers) not in self._judged and len({batch, *run.batches}) >= MIN_STEPS:
                return True
        return False

    def update(self, step: GlobalStep) -> None:
        if len(step.by_rank) < 2 or not any(own.summary.passes.trained for own in step.by_rank.values()):
            return
        runs = {}
        by_batch = step.reduced.ranks_by_batch if step.reduced else parallelism.ranks_by_batch(step.by_rank)
        for batch, numbers in by_batch.items():
            ranks = tuple(numbers)
            if ranks in self._judged or len(self._judged) >= MAX_SETS:
                continue
            run = runs[ranks] = self._runs.get(ranks) or _Run(step.number)
            run.batches.add(batch)
            if len(run.batches) >= MIN_STEPS:
                run.model = step.by_rank[ranks[0]].summary.passes.batches[0].name
                self._judged[ranks] = run if _are_data_parallel(ranks, step) else None
        self._runs = runs

    def provisional(self) -> Iterator[Finding]:
        runs = {ranks: run for ranks, run in self._judged.items() if run is not None}
        if not runs:
            return
        first_ranks, first = next(iter(runs.items()))
        yield warning(
            "same_batches",
            f"data-parallel ranks train {first.model} on the same batches",
            seen=f"{formatting.ranks(first_ranks)} average their gradients, and have identical inputs in every step",
            why="they do one rank's work, and the global batch is that many copies of the same samples",
            fix="give the loader a DistributedSampler, or shard or seed the data by rank",
            step=first.first_step,
            ranks={rank for ranks in runs for rank in ranks},
            where=f"the input of {first.model}",
            evidence=SameBatchesEvidence(sets=[list(ranks) for ranks in runs]),
        )


def _are_data_parallel(ranks: tuple[int, ...], step: GlobalStep) -> bool:
    """Whether the first averages its gradients with another of them that does the same work."""
    own = step.by_rank[ranks[0]]
    groups = parallelism.groups_of(own)
    peers = {rank for group in groups.data_parallel for rank in group.members if rank != ranks[0]}
    peers.intersection_update(ranks)
    peers.difference_update(*(group.members for group in groups.model_parallel))
    return any(_does_same_work(own, step.by_rank[peer]) for peer in peers)


def _does_same_work(step: RankStep, other: RankStep) -> bool:
    """Ranks may gather a batch and each take the loss of its own part. Only dropout explains other losses."""
    if _paths(step) != _paths(other):
        return False
    first, second = (own.summary.passes.batches[0] for own in (step, other))
    if first.random_state == second.random_state:
        return _first_loss(step) == _first_loss(other)
    return not any(call.op == "all_gather" and call.seq < first.seq for call in step.collectives.values())


def _first_loss(step: RankStep) -> int | None:
    return next((record.hash for record in step.having("role", "loss")), None)


def _paths(step: RankStep) -> set[str]:
    return {formatting.without_model(name) for name in step.rank.modules if "." in name}
