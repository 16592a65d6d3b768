"""Each rank's copy of each parameter, as one step shows it."""

from dataclasses import dataclass

from probe.analysis.ingest.rank_updates import PARAMETER_ROLES
from probe.analysis.state.rank_step import Step
from probe.analysis.state.records import Record, detached
from probe.storage.schema import DUMPED

_FIRST_COLUMNS = ("step", "seq", "name", "module", "role", "shape", "placement", "min", "max", "num_inf", "hash")


@dataclass(eq=False, slots=True)
class Copy:
    rank: int
    name: str
    # The record in which it was first seen.
    first: Record
    hash: int
    seen_at: int
    replicas: "ReplicaSet | None" = None
    is_trained: bool = False
    is_exempt: bool = False
    is_dtensor: bool = False

    @property
    def started_constant(self) -> bool:
        return self.first.min == self.first.max


@dataclass(eq=False)
class ReplicaSet:
    """Copies that must be equal, and why."""

    copies: list[Copy]
    basis: str
    was_equal: bool = False
    has_parted: bool = False


@dataclass(eq=False, slots=True)
class Sighting:
    """Hashes before the update, of the applied gradient, of the update's result, and at the step's end."""

    copy: Copy
    step: Step
    is_new: bool
    # The hash that the previous step left, if that step was recorded.
    previous: int | None
    before: int | None
    grad: int | None
    updated: int | None
    after: int
    # Its line in the step's digest. None if the step has no record of it.
    line: int | None

    def seq(self, *roles: str) -> int | None:
        """Of its record in the first of these roles that it has one in."""
        seqs = [] if self.line is None else self.step.digest.parameters.seqs[self.line].tolist()
        return next((seq for role in roles if seqs and (seq := seqs[PARAMETER_ROLES.index(role)]) >= 0), None)

    def record(self, *roles: str) -> Record | None:
        seq = self.seq(*roles)
        return None if seq is None else self.step.parameter_records.get(seq)


class Copies:
    def __init__(self) -> None:
        self.by_rank: dict[int, dict[str, Copy]] = {}
        self._provisional: dict[int, set[str]] = {}

    def sight(self, step: Step) -> list[Sighting]:
        known, number = self.by_rank.setdefault(step.rank.number, {}), step.number
        names, hashes, seqs = step.digest.parameters
        columns = hashes.T.astype(object)
        columns[seqs.T < 0] = None
        sightings, new = [], self._meet(step, known)
        for line, (name, initial, before, grad, updated) in enumerate(zip(names, *columns.tolist(), strict=True)):
            before = initial if before is None else before
            after = before if updated is None else updated
            if after is not None and (copy := known.get(name)) is not None:
                is_new = name in new
                is_next = copy.seen_at == number - 1 and not is_new and step.ended_by != DUMPED
                previous = copy.hash if is_next else None
                before = previous if before is None else before
                sightings.append(Sighting(copy, step, is_new, previous, before, grad, updated, after, line))
                copy.hash, copy.seen_at = after, number
                copy.is_trained |= updated is not None
        if step.ended_by == "discard" and step.has_records:
            for copy in known.values():
                if copy.seen_at == number - 1:
                    sightings.append(Sighting(copy, step, False, copy.hash, copy.hash, None, None, copy.hash, None))
                    copy.seen_at = number
        return sightings

    def _meet(self, step: Step, known: dict[str, Copy]) -> set[str]:
        """What a model held at its first forward may since have been replaced, as by DDP's broadcast."""
        names, _, seqs = step.digest.parameters
        provisional = self._provisional.setdefault(step.rank.number, set())
        if known.keys() >= set(names) and provisional.isdisjoint(names):
            return set()
        firsts = {}
        for name, (initial, parameter, _, updated) in zip(names, seqs.tolist(), strict=True):
            if (name not in known and max(initial, parameter, updated) >= 0) or (
                name in provisional and parameter >= 0
            ):
                firsts[name] = next(seq for seq in (parameter, initial, updated) if seq >= 0)
        for record in detached(step.having("seq", *firsts.values()), *_FIRST_COLUMNS) if firsts else ():
            name = record.name
            known.setdefault(name, Copy(step.rank.number, name, record, record.hash, step.number)).first = record
            provisional.add(name) if record.role == "initial" else provisional.discard(name)
        return set(firsts)
