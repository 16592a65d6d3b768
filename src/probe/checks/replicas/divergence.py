"""The check that compares replicas bit for bit, step by step."""

from collections.abc import Iterator, Mapping

from probe.analysis.cohort_check import CohortCheck
from probe.analysis.finding import Finding, Severity
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.checks.replicas.history import Divergence
from probe.checks.replicas.infer_sharding import infer_replicas
from probe.checks.replicas.replica_sets import ReplicaSets
from probe.checks.replicas.root_cause import CAUSE_ORDER, DivergedSet, find_root_cause
from probe.checks.replicas.snapshots import ParameterCopies, ParameterCopy, ReplicaSet, Snapshot, num_versions
from probe.storage.schema import MASTER_SUFFIX

# In one step. Telling replicas from shards takes a look through the forward pass.
MAX_CANDIDATES_JUDGED = 500

Snapshots = dict[ParameterCopy, Snapshot]
# With how sure it is that they are replicas.
Diverged = tuple[Severity, DivergedSet]


class Divergences(CohortCheck):
    """Finds the kind `divergence`: the first replicas that differ, with all that followed from it."""

    def __init__(self) -> None:
        self._copies = ParameterCopies()
        self._replicas = ReplicaSets()
        self._divergences: list[Divergence] = []

    def copy_ranks(self, sources: Mapping[int, int]) -> None:
        self._replicas.copy_ranks(sources, self._copies.copy_ranks(sources))

    def update(self, step: GlobalStep) -> None:
        if len(step.by_rank) < 2:
            return
        cohorts = self.world.cohorts
        steps = cohorts.representatives(step.by_rank)
        self._replicas.add_declarations(steps)
        # A last step that was cut short may show one rank before its update and another after.
        whole = {number: own for number, own in steps.items() if not own.is_last and own.ended_by != "inference"}
        if not whole:
            return
        step = GlobalStep(whole)
        snapshots: Snapshots = {}
        for number, own in whole.items():
            taken = self._copies.take_snapshots(own, cohorts.members(number))
            snapshots.update((snapshot.copy, snapshot) for snapshot in taken)
        self._replicas.learn(step, list(snapshots.values()))

        found: list[Diverged] = []
        everyone = cohorts.stand_ins(whole)
        for replicas in self._replicas.sets:
            if diverged := _compare(replicas, snapshots, everyone):
                found.append(("error", diverged))
        found += self._judge_candidates(snapshots, step)
        found.sort(key=lambda entry: (entry[0] != "error", CAUSE_ORDER.index(entry[1].cause.kind)))
        num_earlier = len(self._divergences)
        for severity, diverged in found:
            divergence = self._divergence_for(severity, diverged, self._divergences[num_earlier:])
            divergence.add(diverged)
            divergence.ranks |= self._receivers_of(diverged)
        for divergence in self._divergences:
            divergence.follow(snapshots)

    def provisional(self) -> list[Finding]:
        is_complete = self.world.is_complete
        real = [divergence for divergence in self._divergences if not divergence.is_synchronised(is_final=is_complete)]
        return [divergence.finding() for divergence in real]

    def _receivers_of(self, diverged: DivergedSet) -> set[int]:
        """The ranks that get their copy of a weight from these master weights, as under a sharded optimizer."""
        sets = set()
        for snapshot in diverged.snapshots:
            master = snapshot.copy
            copy = self._copies.by_rank[master.rank].get(master.name.removesuffix(MASTER_SUFFIX))
            if copy is not None and copy is not master and copy.replicas is not None:
                sets.add(copy.replicas)
        return {copy.rank for replicas in sets for copy in replicas.copies}

    def _judge_candidates(self, snapshots: Snapshots, step: GlobalStep) -> list[Diverged]:
        """Copies that started equal are judged once, when they first differ."""
        if not self._replicas.candidates:
            return []
        found: list[Diverged] = []
        undecided = []
        num_judged = 0
        groups = self._data_parallel_groups()
        for copies in self._replicas.candidates:
            if len({copy.replicas or copy for copy in copies}) == 1 or any(copy.is_exempt for copy in copies):
                continue
            seen = [snapshots[copy] for copy in copies if copy in snapshots and snapshots[copy].updated is not None]
            if num_versions(seen) < 2:
                undecided.append(copies)
                continue
            num_judged += 1
            is_explained = _has_overflowed(seen) or any(copy.replicas and copy.replicas.has_diverged for copy in copies)
            if not is_explained and num_judged <= MAX_CANDIDATES_JUDGED:
                found += self._judge_candidate(seen, groups, step)
        self._replicas.candidates = undecided
        return found

    def _data_parallel_groups(self) -> list[frozenset[int]]:
        """The ranks that are known to share some replicas."""
        groups = set()
        for replicas in self._replicas.sets:
            if replicas.was_equal:
                groups.add(frozenset(copy.rank for copy in replicas.copies))
        return sorted(groups, key=sorted)

    def _judge_candidate(
        self, seen: list[Snapshot], groups: list[frozenset[int]], step: GlobalStep
    ) -> Iterator[Diverged]:
        if diverged := self._infer(seen, step):
            yield diverged
            if diverged[0] == "error":
                return
        # Among all these ranks they may be shards or stages, and yet replicas within a data-parallel group.
        for ranks in groups:
            in_group = [snapshot for snapshot in seen if snapshot.copy.rank in ranks]
            if num_versions(in_group) > 1 and len(in_group) < len(seen) and (diverged := self._infer(in_group, step)):
                yield diverged

    def _infer(self, seen: list[Snapshot], step: GlobalStep) -> Diverged | None:
        inference = infer_replicas([snapshot.copy for snapshot in seen], step, self._copies)
        if inference is None:
            return None
        cause = find_root_cause(seen, self.world.cohorts.stand_ins(step.by_rank), was_equal=True)
        return inference.severity, DivergedSet(seen, inference.basis, cause)

    def _divergence_for(self, severity: Severity, diverged: DivergedSet, of_this_step: list[Divergence]) -> Divergence:
        for divergence in of_this_step:
            if divergence.severity == severity and divergence.cause.kind == diverged.cause.kind:
                divergence.share_blame(diverged)
                return divergence
        ranks = diverged.ranks
        for divergence in self._divergences:
            # An error is never filed under a warning.
            if divergence.ranks & ranks and (divergence.severity == "error" or severity != "error"):
                return divergence
        self._divergences.append(Divergence(severity, diverged))
        return self._divergences[-1]


def _compare(replicas: ReplicaSet, snapshots: Snapshots, everyone: dict[int, RankStep]) -> DivergedSet | None:
    if replicas.has_diverged:
        return None
    seen = [snapshots[copy] for copy in replicas.copies if copy in snapshots and not copy.is_exempt]
    if all(snapshot.updated is None for snapshot in seen):
        seen = [snapshot for snapshot in seen if snapshot.seq("parameter") is not None]
    if len(seen) < 2:
        return None
    if num_versions(seen) <= 1:
        replicas.was_equal = True
        return None
    replicas.has_diverged = True
    if _has_overflowed(seen):
        return None
    return DivergedSet(seen, replicas.basis, find_root_cause(seen, everyone, was_equal=replicas.was_equal))


def _has_overflowed(snapshots: list[Snapshot]) -> bool:
    """NaN differs from NaN in its bits, and is a finding of its own."""
    names = {snapshot.copy.name for snapshot in snapshots}
    for snapshot in snapshots:
        for record in snapshot.step.nonfinite_as("updated", "parameter"):
            if record.name in names and record.num_bad > snapshot.copy.first.num_inf:
                return True
    return False
