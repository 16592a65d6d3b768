"""Compares replicas bit for bit, step by step, and reports the first parting with all that followed from it."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Finding, Severity, Suspect
from probe.analysis.state.rank_step import Step
from probe.checks.replicas.infer_sharding import judge
from probe.checks.replicas.replica_sets import Replicas
from probe.checks.replicas.root_cause import CAUSES, Parting, explain, update_call
from probe.checks.replicas.snapshots import Copies, Copy, ReplicaSet, Sighting
from probe.utils import formatting

# The distance is followed at each of this many steps, and from then on whenever their number has doubled.
NUM_DENSE_STEPS = 32
MAX_SETS_LISTED = 200
MAX_CANDIDATES_JUDGED = 500
# Sketches are stored to 21 bits.
SMALLEST_DISTANCE = 1e-6


@dataclass
class Divergence:
    severity: Severity
    lead: Parting
    step: int
    culprits: list[int]
    names: list[str]
    source: str | None
    seqs: dict[int, int]
    involved: set[int] = field(default_factory=set)
    parted: list[list[Copy]] = field(default_factory=list)
    listed: list[dict[str, Any]] = field(default_factory=list)
    distances: list[dict[str, Any]] = field(default_factory=list)
    num_rounds: int = 0
    is_apart: bool = True
    num_reunions: int = 0


class Divergences:
    def __init__(self) -> None:
        self._copies, self._replicas = Copies(), Replicas()
        self._found: list[Divergence] = []

    def check(self, steps: Round) -> None:
        if len(steps) < 2:
            return
        # A last step that was cut short may show one rank before its update and another after.
        whole = {number: step for number, step in steps.items() if step.ended_by not in ("exit", "cut", "inference")}
        sightings = {each.copy: each for step in whole.values() for each in self._copies.sight(step)}
        self._replicas.learn(steps, list(sightings.values()))
        partings: list[tuple[Severity, Parting]] = []
        for replicas in self._replicas.sets:
            if parting := self._compare(replicas, sightings, whole):
                partings.append(("error", parting))
        partings += self._judge_candidates(sightings, whole)
        partings.sort(key=lambda each: (each[0] != "error", CAUSES.index(each[1].cause)))
        fresh: list[Divergence] = []
        for severity, parting in partings:
            self._file(severity, parting, fresh)
        for divergence in self._found:
            _follow(divergence, sightings)

    def suspects(self) -> list[Suspect]:
        return [_describe(divergence) for divergence in self._found]

    def _compare(self, replicas: ReplicaSet, sightings: dict[Copy, Sighting], steps: Round) -> Parting | None:
        seen = [sightings[copy] for copy in replicas.copies if copy in sightings and not copy.is_exempt]
        if all(each.updated is None for each in seen):
            seen = [each for each in seen if each.seq("parameter") is not None]
        if len(seen) < 2 or replicas.has_parted:
            return None
        if len({each.after for each in seen}) == 1:
            replicas.was_equal = True
            return None
        replicas.has_parted = True
        return None if _has_overflowed(seen) else explain(seen, replicas.basis, replicas.was_equal, steps)

    def _judge_candidates(self, sightings: dict[Copy, Sighting], steps: Round) -> list[tuple[Severity, Parting]]:
        partings, undecided = [], []
        rank_sets = {frozenset(copy.rank for copy in each.copies) for each in self._replicas.sets if each.was_equal}
        num_judged = 0
        for copies in self._replicas.candidates:
            seen = [sightings[copy] for copy in copies if copy in sightings and sightings[copy].updated is not None]
            if len({copy.replicas or copy for copy in copies}) == 1 or any(copy.is_exempt for copy in copies):
                continue
            if len({each.after for each in seen}) < 2:
                undecided.append(copies)
                continue
            num_judged += 1
            if _has_overflowed(seen) or any(copy.replicas and copy.replicas.has_parted for copy in copies):
                continue
            # Among all these ranks they may be shards or stages, and yet replicas within a data-parallel group.
            for ranks in [None, *sorted(rank_sets, key=sorted)] if num_judged <= MAX_CANDIDATES_JUDGED else ():
                part = [each for each in seen if ranks is None or each.copy.rank in ranks]
                if len({each.after for each in part}) < 2 or (ranks and len(part) == len(seen)):
                    continue
                if verdict := judge([each.copy for each in part], steps, self._copies):
                    partings.append((verdict[0], explain(part, verdict[1], True, steps)))
                    if ranks is None and verdict[0] == "error":
                        break
        self._replicas.candidates = undecided
        return partings

    def _file(self, severity: Severity, parting: Parting, fresh: list[Divergence]) -> None:
        """Once some replicas have parted, others on the same ranks follow, and belong to the same finding."""
        ranks = {each.copy.rank for each in parting.sightings}
        same = next((each for each in fresh if (each.severity, each.lead.cause) == (severity, parting.cause)), None)
        if same:
            same.culprits = sorted({*same.culprits, *parting.culprits})
            same.names += [name for name in parting.names if name not in same.names]
        related = (
            each for each in self._found if each.involved & ranks and (each.severity == "error" or severity != "error")
        )
        divergence = same or next(related, None)
        if divergence is None:
            own = next(each for each in parting.sightings if each.copy.rank == parting.culprits[0])
            call = update_call(own)
            source = (
                own.step.rank.sources.get(call["stack"]) if call and parting.cause not in ("start", "outside") else None
            )
            is_early = parting.cause in ("start", "outside", "unrecorded")
            seqs = {
                each.copy.rank: -1 if is_early else (update_call(each) or {"seq": -1})["seq"]
                for each in parting.sightings
            }
            divergence = Divergence(severity, parting, parting.step, parting.culprits, parting.names, source, seqs)
            fresh.append(divergence)
            self._found.append(divergence)
        divergence.involved |= ranks
        divergence.parted.append([each.copy for each in parting.sightings])
        if len(divergence.listed) < MAX_SETS_LISTED:
            entry = {"parameters": parting.names, "step": parting.step, "versions": parting.versions}
            divergence.listed.append(entry | {"cause": parting.cause, "basis": parting.basis})


def _has_overflowed(sightings: list[Sighting]) -> bool:
    """NaN differs from NaN in its bits, and is a finding of its own."""
    names = {each.copy.name for each in sightings}
    return any(
        record.name in names and record.num_bad > each.copy.first.num_inf
        for each in sightings
        if each.step.digest.num_bad
        for record in each.step.bad_as("updated", "parameter")
    )


def _follow(divergence: Divergence, sightings: dict[Copy, Sighting]) -> None:
    sets = [
        seen
        for copies in divergence.parted
        if len(seen := [sightings[each] for each in copies if each in sightings]) > 1
    ]
    if not sets:
        return
    met_before = all(len({each.before for each in seen}) == 1 for seen in sets)
    is_apart = any(len({each.after for each in seen}) > 1 for seen in sets)
    if divergence.num_rounds and divergence.is_apart and (met_before or not is_apart):
        divergence.num_reunions += 1
    divergence.is_apart = is_apart
    divergence.num_rounds += 1
    if divergence.num_rounds <= NUM_DENSE_STEPS or divergence.num_rounds.bit_count() == 1:
        squares = norms = 0.0
        sketches = functools.cache(Step.sketches)
        for seen in sets:
            versions = list({each.after: each for each in seen if each.line is not None}.values())[:16]
            found = [sketches(each.step).get(each.seq("updated", "parameter")) for each in versions]
            pairs = [(norm, sketch) for norm, sketch in filter(None, found) if norm is not None and sketch]
            if len(pairs) > 1 and len({len(sketch) for _, sketch in pairs}) == 1:
                squares = math.hypot(squares, max(math.dist(pairs[0][1], sketch) for _, sketch in pairs))
                norms = math.hypot(norms, max(norm for norm, _ in pairs))
        if math.isfinite(squares) and math.isfinite(norms):
            relative = float(f"{squares / norms:.3g}") if norms else None if is_apart else 0.0
            divergence.distances.append({"step": sets[0][0].step.number, "relative_distance": relative})


def _distance_line(distances: list[dict[str, Any]]) -> str | None:
    def text(entry: dict[str, Any]) -> str:
        value = entry["relative_distance"]
        size = f"{value:.1e}" if value >= SMALLEST_DISTANCE else f"under {SMALLEST_DISTANCE:g}"
        return f"{size} at step {entry['step']}"

    known = [entry for entry in distances if entry["relative_distance"] is not None]
    return (
        f"their relative distance is {', and '.join(dict.fromkeys(map(text, known[:1] + known[-1:])))}"
        if known
        else None
    )


def _describe(divergence: Divergence) -> Suspect:
    lead, severity, advice = divergence.lead, divergence.severity, divergence.lead.advice
    where = formatting.place(formatting.some(divergence.names), lead.detail)
    reunions = None
    if divergence.num_reunions and lead.cause == "gradient":
        severity, reunions = "warning", "later they were made equal again, as local SGD does"
    if severity != "error":
        advice += "; if they differ by design, list them in not_replicas"
    versions = " | ".join(formatting.ranks(camp) for camp in lead.versions[:6]) + " | ..." * (len(lead.versions) > 6)
    num_later = len(divergence.parted) - sum(entry["step"] == divergence.step for entry in divergence.listed)
    message = formatting.lines(
        f"divergence at step {divergence.step}: replicas part on {formatting.ranks(divergence.culprits)} in {where}",
        lead.why,
        f"{len(lead.versions)} versions of {lead.names[0]}: {versions}",
        f"they are taken for replicas because {lead.basis}",
        _distance_line(divergence.distances),
        f"{formatting.count(num_later, 'more set')} of replicas parted later"
        if num_later > 0 and len(divergence.parted) <= MAX_SETS_LISTED
        else None,
        reunions,
        f"try: {advice}",
    )
    evidence = {"cause": lead.cause, "num_parted": len(divergence.parted)}
    evidence |= {"replicas": list(divergence.listed), "distances": list(divergence.distances)}
    finding = Finding(
        "divergence", severity, divergence.step, divergence.culprits, where, divergence.source, message, evidence
    )
    return Suspect(finding, divergence.seqs)
