"""The check for buffers and working copies that ranks have kept equal while they changed, and that then differ."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probe.analysis.alignment.voting import group_by_value, minority
from probe.analysis.cohort_check import CohortCheck
from probe.analysis.finding import Finding
from probe.analysis.ingest.parameter_hashes import PARAMETER, UPDATED
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record
from probe.analysis.state.reduced_step import ReducedStep
from probe.checks.replicas.history import DivergedParameters, DivergenceEvidence
from probe.checks.replicas.replica_sets import is_telling
from probe.checks.replicas.root_cause import WORKING_COPIES_ADVICE, WORKING_COPIES_DIFFER
from probe.checks.silent.parallelism import pipelines_of
from probe.storage.events import Trainable
from probe.utils import formatting
from probe.utils.globs import matches

# Ranks that come by the same new bits so often don't do so by chance.
MIN_EQUAL_VALUES = 2
MAX_NAMES_LISTED = 200


@dataclass(slots=True)
class _Set:
    """The ranks that have held the same bits under one name in every step."""

    ranks: list[int]
    hash: int
    num_values: int = 1


@dataclass
class _Diverged:
    step: int
    name: str
    is_buffer: bool
    hashes: dict[int, int]
    was_made_equal: bool = False


class KeptEqual(CohortCheck):
    """Finds the kind `divergence` in what no optimizer updates. Running statistics differ from their first step on."""

    def __init__(self) -> None:
        # By name. Those whose copies all differ have an empty list.
        self._sets: dict[str, list[_Set]] = {}
        self._diverged: list[_Diverged] = []
        # Of the step in hand, once they are needed.
        self._pipelines: dict[int, int] | None = None

    def needs_all_ranks(self, step: ReducedStep) -> bool:
        return any(self._sets.get(name) != [] for name in step.unequal_buffers)

    def update(self, step: GlobalStep) -> None:
        steps = {number: own for number, own in step.by_rank.items() if own.ended_by == "update"}
        representatives = self.world.cohorts.representatives(steps).values()
        if len(steps) < 2 or any(own.nonfinite_as("loss", "grad") for own in representatives):
            return
        self._pipelines = None
        # Most ranks hold the same bits, and are unpacked once.
        unpacked: dict[tuple[object, ...], dict[str, int]] = {}
        by_step = {}
        for own in steps.values():
            names, hashes = _unoptimized(own)
            key = (names, hashes.tobytes())
            if key not in unpacked:
                unpacked[key] = dict(zip(names, hashes.tolist(), strict=True))
            by_step[own] = unpacked[key]
        if step.reduced:
            steps = self.world.cohorts.stand_ins(steps)
        by_rank = {number: by_step[own] for number, own in steps.items()}
        for name in {name: None for hashes in unpacked.values() for name in hashes}:
            values = {hashes.get(name) for hashes in unpacked.values()}
            if not self._is_unchanged(name, values):
                self._follow(name, {number: own[name] for number, own in by_rank.items() if name in own}, steps)
        for tensor in self._diverged:
            if step.reduced and tensor.name in step.reduced.unequal_buffers:
                continue
            now = [by_rank.get(number, {}).get(tensor.name) for number in tensor.hashes]
            tensor.was_made_equal |= len(set(now)) == 1 and None not in now

    def provisional(self) -> Iterator[Finding]:
        if not self._diverged:
            return
        first = self._diverged[0]
        for finding in self.world.findings:
            if finding.kind == "divergence" and finding.step is not None and finding.step <= first.step:
                return
        yield _describe(self._diverged)

    def _is_unchanged(self, name: str, values: set[int | None]) -> bool:
        """Whether a look at each rank would tell nothing new."""
        sets = self._sets.get(name)
        if sets is None:
            return False
        if len(values) > 1:
            return not sets
        return all(known.hash in values or known.num_values >= MIN_EQUAL_VALUES for known in sets)

    def _follow(self, name: str, hashes: dict[int, int], steps: dict[int, RankStep]) -> None:
        if name not in self._sets:
            self._sets[name] = [_Set(ranks, hashes[ranks[0]]) for ranks in group_by_value(hashes) if len(ranks) > 1]
            return
        sets = []
        for known in self._sets[name]:
            now = {rank: hashes[rank] for rank in known.ranks if rank in hashes}
            values = set(now.values())
            if len(values) > 1 and known.num_values >= MIN_EQUAL_VALUES and not self._are_stages(now, steps):
                self._note_divergence(name, now, steps)
            elif len(values) > 1:
                sets += [_Set(ranks, now[ranks[0]]) for ranks in group_by_value(now) if len(ranks) > 1]
            else:
                if len(now) == len(known.ranks) and known.hash not in values:
                    known.hash = values.pop()
                    known.num_values += 1
                sets.append(known)
        self._sets[name] = sets

    def _are_stages(self, hashes: dict[int, int], steps: dict[int, RankStep]) -> bool:
        """Whether two stages of one pipeline differ. They may number their layers alike, and Adam's first steps too."""
        if self._pipelines is None:
            self._pipelines = pipelines_of(steps)
        by_pipeline: dict[int, int] = {}
        for rank, value in hashes.items():
            if by_pipeline.setdefault(self._pipelines.get(rank, rank), value) != value:
                return True
        return False

    def _note_divergence(self, name: str, hashes: dict[int, int], steps: dict[int, RankStep]) -> None:
        own = steps[min(hashes)]
        if len(self._diverged) >= MAX_NAMES_LISTED:
            return
        if any(matches(glob, name) for glob in own.rank.config.get("not_replicas", ())):
            return
        representatives = {value: rank for rank, value in hashes.items()}
        records = [next(steps[rank].having("name", name, newest_first=True), None) for rank in representatives.values()]
        present = [record for record in records if record is not None]
        # Counts are equal by chance, a cache grows with each rank's own inputs, and a shard is no replica.
        if len(present) < len(records) or len({tuple(record.shape) for record in present}) > 1:
            return
        if any(map(_is_no_count, present)) and not any(record.num_bad or record.placement for record in present):
            self._diverged.append(_Diverged(own.number, name, name in own.summary.buffers.names, hashes))


def _unoptimized(step: RankStep) -> tuple[tuple[str, ...], NDArray[np.uint64]]:
    """The names and hashes of the buffers, and of the trainable parameters that no optimizer holds."""
    buffers = step.summary.buffers
    trainable = step.rank.latest(Trainable)
    if trainable is None or not trainable.unoptimized:
        return buffers
    names, hashes, seqs = step.summary.parameters
    rows = np.flatnonzero((seqs[:, PARAMETER] >= 0) & (seqs[:, UPDATED] < 0)).tolist()
    rows = [row for row in rows if names[row] in trainable.unoptimized]
    return buffers.names + tuple(names[row] for row in rows), np.concatenate((buffers.hashes, hashes[rows, PARAMETER]))


def _is_no_count(record: Record) -> bool:
    return is_telling(record) and not (record.min.is_integer() and record.max.is_integer())


def _describe(diverged: list[_Diverged]) -> Finding:
    first = diverged[0]
    at_once = [tensor for tensor in diverged if tensor.step == first.step]
    culprits = sorted({rank for tensor in at_once for rank in minority(tensor.hashes) or tensor.hashes})
    where = formatting.some(list(dict.fromkeys(tensor.name for tensor in at_once)))
    basis = "they changed alike in the steps before"
    explanation = WORKING_COPIES_DIFFER
    advice = WORKING_COPIES_ADVICE
    if first.is_buffer:
        explanation = "a buffer that the ranks had kept equal was written differently"
        advice = "compute what is written to it from values that all ranks share, or broadcast it"
    versions = group_by_value(first.hashes)
    details = [
        explanation,
        f"{len(versions)} versions of {first.name}: {' | '.join(map(formatting.ranks, versions[:6]))}",
        f"they are taken for replicas because {basis}",
    ]
    is_passing = all(tensor.was_made_equal for tensor in at_once) and first.is_buffer
    if is_passing:
        details.append("later they were made equal again")
    listed = [
        DivergedParameters(
            parameters=[tensor.name],
            step=tensor.step,
            versions=group_by_value(tensor.hashes),
            cause="outside",
            basis=basis,
        )
        for tensor in diverged
    ]
    return Finding.create(
        "divergence",
        "warning" if is_passing else "error",
        f"divergence at step {first.step}: replicas diverge on {formatting.ranks(culprits)} in {where}",
        details=details,
        advice=f"{advice}; if they differ by design, list them in not_replicas",
        step=first.step,
        ranks=culprits,
        where=where,
        evidence=DivergenceEvidence(cause="outside", num_parted=len(diverged), replicas=listed, distances=[]),
    )
