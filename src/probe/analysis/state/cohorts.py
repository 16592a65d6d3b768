"""Groups the ranks of a large world whose weights and gradients have been bit-equal in every step.

What follows from those hashes alone is the same for a whole cohort, so checks follow only its representatives.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

from probe.analysis.ingest.parameter_hashes import GRAD
from probe.analysis.state.rank_step import RankStep
from probe.storage.events import ReplicaDeclaration, Trainable
from probe.utils.ranges import Ranges

# In a smaller world, each rank stands for itself.
MIN_RANKS = 33
# With two, a check can see that the cohort's ranks are replicas.
NUM_REPRESENTATIVES = 2
# These are followed in any case, as is the last. Jobs log on the first or the last, and some checks sample ranks.
NUM_FIRST_RANKS = 8


@dataclass
class _Cohort:
    # In order.
    ranks: list[int]
    # Equal weights may be constants. Equal gradients show that the ranks are data-parallel.
    has_shared_gradients: bool = False


class Cohorts:
    """They only ever split. A rank that has become a representative stays one."""

    def __init__(self, min_ranks: int | None = None) -> None:
        self.min_ranks = MIN_RANKS if min_ranks is None else min_ranks
        # For each rank that is not a representative, the one that stands for it.
        self.leads: dict[int, int] = {}
        self._members: dict[int, list[int]] = {}
        # Only those in which some rank is represented. None before the first step.
        self._cohorts: list[_Cohort] | None = None

    def members(self, rank: int) -> list[int]:
        """A representative, and those that it stands for."""
        return self._members.get(rank) or [rank]

    def all_members(self, ranks: Iterable[int]) -> list[int]:
        return [member for rank in ranks for member in self.members(rank)]

    def representatives(self, steps: dict[int, RankStep]) -> dict[int, RankStep]:
        if not self.leads:
            return steps
        return {number: own for number, own in steps.items() if number not in self.leads}

    def stand_ins(self, steps: dict[int, RankStep]) -> dict[int, RankStep]:
        """For each rank, the step of its representative."""
        if not self.leads:
            return steps
        return {member: own for rank, own in self.representatives(steps).items() for member in self.members(rank)}

    def split(self, steps: Mapping[int, RankStep], ranks: Iterable[int]) -> dict[int, int]:
        """Take in a step of all ranks. Returns the new representatives, each with the one that has stood for it."""
        if self._cohorts is None:
            self._begin(sorted(ranks))
        if not self._cohorts:
            return {}
        before = self.leads
        keys = _Keys()
        parts = [part for cohort in self._cohorts for part in _split(cohort, steps, keys)]
        if len(parts) == len(self._cohorts):
            self._cohorts = parts
            return {}
        self._choose(parts, lambda rank: rank not in before)
        return {rank: lead for rank, lead in before.items() if rank not in self.leads}

    def _begin(self, ranks: list[int]) -> None:
        self._cohorts = []
        if len(ranks) >= self.min_ranks:
            always = {*ranks[:NUM_FIRST_RANKS], ranks[-1]}
            self._choose([_Cohort(ranks)], always.__contains__)

    def _choose(self, cohorts: list[_Cohort], is_representative: Callable[[int], bool]) -> None:
        self._cohorts = []
        self.leads = {}
        self._members = {}
        for cohort in cohorts:
            lead = cohort.ranks[0]
            represented = [rank for rank in cohort.ranks[NUM_REPRESENTATIVES:] if not is_representative(rank)]
            if represented:
                self._cohorts.append(cohort)
                self._members[lead] = [lead, *represented]
                self.leads |= dict.fromkeys(represented, lead)


def _split(cohort: _Cohort, steps: Mapping[int, RankStep], keys: "_Keys") -> list[_Cohort]:
    by_key: dict[Hashable, list[int]] = defaultdict(list)
    for rank in cohort.ranks:
        by_key[keys.of(steps[rank]) if rank in steps else None].append(rank)
    parts = []
    for ranks in by_key.values():
        step = steps.get(ranks[0])
        if step is None or not step.summary.parameters.names or step.ended_by == "inference":
            parts.append(_Cohort(ranks, cohort.has_shared_gradients))
        elif cohort.has_shared_gradients or step.summary.parameters.hashes[:, GRAD].any():
            parts.append(_Cohort(ranks, has_shared_gradients=True))
        else:
            parts += [_Cohort([rank]) for rank in ranks]
    return parts


class _Keys:
    """For one step. Two ranks have the same key if the checks that follow representatives can't tell them apart."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._numbers_by_id: dict[int, int] = {}
        # While an object lives, no other has its id.
        self._kept: list[Hashable] = []

    def of(self, step: RankStep) -> Hashable:
        rank = step.rank
        if rank.is_monitored:
            return rank.number
        names, hashes, seqs = step.summary.parameters
        return (
            step.number,
            step.ended_by,
            step.has_records,
            step.signals & {"weights", "gradients"},
            self._number(names),
            hashes.tobytes(),
            (seqs >= 0).tobytes(),
            self._number(rank.latest(Trainable)),
            tuple(map(self._number, step.events_of(ReplicaDeclaration))),
            tuple(rank.number in Ranges.parse(option["ranks"]) for option in rank.config.get("replicas", ())),
            tuple(rank.config.get("not_replicas", ())),
        )

    def _number(self, shared: Hashable) -> int:
        """Ranks share these objects, and hashing one takes long."""
        if id(shared) not in self._numbers_by_id:
            number = self._numbers.setdefault(shared, len(self._numbers))
            self._numbers_by_id[id(shared)] = number
            self._kept.append(shared)
        return self._numbers_by_id[id(shared)]
