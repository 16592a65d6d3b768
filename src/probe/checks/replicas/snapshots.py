"""Each rank's copy of each parameter, and its hashes in one step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from probe.analysis.ingest.parameter_hashes import PARAMETER_ROLES
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record, detached
from probe.storage.events import Trainable
from probe.storage.schema import DUMPED

_FIRST_COLUMNS = ("step", "seq", "name", "module", "role", "shape", "placement", "min", "max", "num_inf", "hash")


@dataclass(eq=False, slots=True)
class ParameterCopy:
    """One parameter on one rank."""

    rank: int
    name: str
    # The record in which it was first seen.
    first: Record
    # At the end of the step `seen_at`.
    hash: int
    seen_at: int
    replicas: "ReplicaSet | None" = None
    is_trained: bool = False
    # It is known to differ between ranks by design.
    is_exempt: bool = False
    is_dtensor: bool = False

    @property
    def started_constant(self) -> bool:
        return self.first.min == self.first.max


@dataclass(eq=False)
class ReplicaSet:
    """Copies that must be equal. `basis` says why."""

    copies: list[ParameterCopy]
    basis: str
    was_equal: bool = False
    has_diverged: bool = False


@dataclass(eq=False, slots=True)
class Snapshot:
    """One copy's hashes in one step. None stands for what the step does not show."""

    copy: ParameterCopy
    step: RankStep
    is_new: bool
    # What the previous step left.
    previous: int | None
    # Before the update, of the applied gradient, of the update's result, and at the step's end.
    before: int | None
    grad: int | None
    updated: int | None
    after: int
    # In the step's summary. None if the step has no record of it.
    row: int | None
    # The copy's rank, and those that it stands for.
    ranks: Sequence[int]

    def seq(self, *roles: str) -> int | None:
        """Of its record in the first of these roles that it has one in."""
        if self.row is None:
            return None
        seqs = self.step.summary.parameters.seqs[self.row].tolist()
        for role in roles:
            seq = seqs[PARAMETER_ROLES.index(role)]
            if seq >= 0:
                return seq
        return None

    def record(self, *roles: str) -> Record | None:
        seq = self.seq(*roles)
        return None if seq is None else self.step.parameter_records.get(seq)


def share_a_set(copies: list[ParameterCopy]) -> bool:
    replicas = copies[0].replicas
    return replicas is not None and all(copy.replicas is replicas for copy in copies)


def are_on_distinct_ranks(copies: list[ParameterCopy]) -> bool:
    return len({copy.rank for copy in copies}) == len(copies)


def has_owners(snapshots: list[Snapshot]) -> bool:
    """Whether some ranks update it and the others never do, as with a sharded optimizer."""
    others = [snapshot for snapshot in snapshots if not snapshot.copy.is_trained]
    return 0 < len(others) < len(snapshots) and all(map(is_in_no_optimizer, others))


def is_in_no_optimizer(snapshot: Snapshot) -> bool:
    trainable = snapshot.step.rank.latest(Trainable)
    return trainable is not None and snapshot.copy.name in (trainable.unoptimized or ())


def compared_hashes(snapshots: list[Snapshot]) -> list[int | None]:
    """Those at the step's end. Where owners send their results on after that, those of the forward pass."""
    if has_owners(snapshots):
        return [snapshot.before for snapshot in snapshots]
    return [snapshot.after for snapshot in snapshots]


def num_versions(snapshots: list[Snapshot]) -> int:
    if len({snapshot.after for snapshot in snapshots}) == 1:
        return 1
    return len(set(compared_hashes(snapshots)) - {None})


class ParameterCopies:
    """All that have been seen, by rank and name."""

    def __init__(self) -> None:
        self.by_rank: dict[int, dict[str, ParameterCopy]] = defaultdict(dict)
        # Those seen only at their model's first forward. They may since have been replaced, as by DDP's broadcast.
        self._provisional: dict[int, set[str]] = defaultdict(set)
        self._without_snapshot: dict[int, set[str]] = defaultdict(set)

    def copy_ranks(self, sources: Mapping[int, int]) -> dict[ParameterCopy, list[ParameterCopy]]:
        """Returns the new copies, by the one that each is made from."""
        clones = defaultdict(list)
        for rank, source in sources.items():
            self._provisional[rank] = set(self._provisional[source])
            self._without_snapshot[rank] = set(self._without_snapshot[source])
            for name, original in self.by_rank[source].items():
                clone = self.by_rank[rank][name] = replace(original, rank=rank)
                clones[original].append(clone)
        return dict(clones)

    def take_snapshots(self, step: RankStep, ranks: Sequence[int]) -> list[Snapshot]:
        known = self.by_rank[step.rank.number]
        names, hashes, seqs = step.summary.parameters
        # Where an update went unread, a parameter that has no `updated` may have changed all the same.
        has_all_updates = "weights" in step.signals or step.ended_by == "discard"
        new = self._without_snapshot[step.rank.number]
        new |= self._add_new_copies(step)
        columns = hashes.T.astype(object)
        columns[seqs.T < 0] = None
        snapshots = []
        for row, (name, initial, before, grad, updated) in enumerate(zip(names, *columns.tolist(), strict=True)):
            if before is None:
                before = initial
            after = before if updated is None else updated
            copy = known.get(name)
            if after is None or copy is None or (updated is None and not has_all_updates):
                continue
            is_new = name in new
            if is_new:
                new.remove(name)
            previous = None
            if copy.seen_at == step.number - 1 and not is_new and step.ended_by != DUMPED:
                previous = copy.hash
            if before is None:
                before = previous
            snapshots.append(Snapshot(copy, step, is_new, previous, before, grad, updated, after, row, ranks))
            copy.hash = after
            copy.seen_at = step.number
            copy.is_trained |= updated is not None
        if step.ended_by == "discard" and step.has_records:
            snapshots += _unchanged(step, known, ranks)
        return snapshots

    def _add_new_copies(self, step: RankStep) -> set[str]:
        """Returns their names."""
        names, _, seqs = step.summary.parameters
        known = self.by_rank[step.rank.number]
        provisional = self._provisional[step.rank.number]
        if known.keys() >= set(names) and provisional.isdisjoint(names):
            return set()
        first_seqs = {}
        for name, (initial, parameter, _, updated) in zip(names, seqs.tolist(), strict=True):
            recorded = [seq for seq in (parameter, initial, updated) if seq >= 0]
            if (name not in known and recorded) or (name in provisional and parameter >= 0):
                first_seqs[name] = recorded[0]
        if not first_seqs:
            return set()
        for record in detached(step.having("seq", *first_seqs.values()), *_FIRST_COLUMNS):
            name = record.name
            if name not in known:
                known[name] = ParameterCopy(step.rank.number, name, record, record.hash, step.number)
            known[name].first = record
            if record.role == "initial":
                provisional.add(name)
            else:
                provisional.discard(name)
        return set(first_seqs)


def _unchanged(step: RankStep, known: dict[str, ParameterCopy], ranks: Sequence[int]) -> list[Snapshot]:
    """A step without an update reads no parameters, and leaves them as they were."""
    snapshots = []
    for copy in known.values():
        if copy.seen_at == step.number - 1:
            snapshots.append(Snapshot(copy, step, False, copy.hash, copy.hash, None, None, copy.hash, None, ranks))
            copy.seen_at = step.number
    return snapshots
