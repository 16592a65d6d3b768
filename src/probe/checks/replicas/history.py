"""One divergence over time: the sets that it takes in, how far apart they get, and its finding."""

import functools
import math
from typing import TypedDict

from probe.analysis.finding import Finding, Severity
from probe.analysis.state.rank_step import RankStep
from probe.checks.replicas.root_cause import CauseKind, DivergedSet, per_rank, update_call
from probe.checks.replicas.snapshots import ParameterCopy, Snapshot, num_versions
from probe.utils import formatting

# The distance is followed at each of this many steps, and from then on whenever their number has doubled.
NUM_DENSE_STEPS = 32
MAX_SETS_LISTED = 200
MAX_VERSIONS_SHOWN = 6
MAX_VERSIONS_MEASURED = 16
# Sketches are stored to 21 bits.
SMALLEST_DISTANCE = 1e-6
_BEFORE_THE_UPDATE = ("start", "outside", "unrecorded")


class DivergedParameters(TypedDict):
    """One set of replicas. `versions` lists the ranks that hold the same bits."""

    parameters: list[str]
    step: int
    versions: list[list[int]]
    cause: CauseKind
    basis: str


class Distance(TypedDict):
    """Between the versions, relative to their norm. None where they differ and have no norm."""

    step: int
    relative_distance: float | None


class DivergenceEvidence(TypedDict):
    """Of the kind `divergence`."""

    cause: CauseKind
    num_parted: int
    replicas: list[DivergedParameters]
    distances: list[Distance]


class Divergence:
    """Once some replicas have diverged, others on the same ranks follow. All of them are one finding."""

    def __init__(self, severity: Severity, first: DivergedSet) -> None:
        self.severity = severity
        self.cause = first.cause
        # All that hold any of its copies.
        self.ranks: set[int] = set()
        self._basis = first.basis
        self._versions = first.versions
        self._step = first.step
        self._culprits = first.culprits
        self._names = first.names
        self._source = None
        if self.cause.kind not in ("start", "outside"):
            self._source = first.of_culprit.step.rank.source_of(update_call(first.of_culprit))
        self._seqs = per_rank(first.snapshots, self._seq_of_cause)
        self._sets: list[list[ParameterCopy]] = []
        self._listed: list[DivergedParameters] = []
        self._distances: list[Distance] = []
        self._num_steps = 0
        self._is_apart = True
        self._was_made_equal = False
        self._has_run_apart = False
        self._is_first_step = first.step == first.of_culprit.step.rank.first_step

    def share_blame(self, diverged: DivergedSet) -> None:
        """With a set that diverged in the same step, for the same cause."""
        self._culprits = sorted({*self._culprits, *diverged.culprits})
        self._names += [name for name in diverged.names if name not in self._names]

    def add(self, diverged: DivergedSet) -> None:
        copies = [snapshot.copy for snapshot in diverged.snapshots]
        self.ranks |= diverged.ranks
        self._sets.append(copies)
        if len(self._listed) < MAX_SETS_LISTED:
            self._listed.append(
                DivergedParameters(
                    parameters=diverged.names,
                    step=diverged.step,
                    versions=diverged.versions,
                    cause=diverged.cause.kind,
                    basis=diverged.basis,
                )
            )

    def follow(self, snapshots: dict[ParameterCopy, Snapshot]) -> None:
        """Take in one more step."""
        sets = []
        for copies in self._sets:
            seen = [snapshots[copy] for copy in copies if copy in snapshots]
            if len(seen) > 1:
                sets.append(seen)
        if not sets:
            return
        is_apart = any(num_versions(seen) > 1 for seen in sets)
        if self._num_steps and self._is_apart and (not is_apart or all(map(_began_equal, sets))):
            self._was_made_equal = True
        self._has_run_apart |= self._num_steps > 0 and not all(map(_began_equal, sets))
        self._is_apart = is_apart
        self._num_steps += 1
        if self._num_steps <= NUM_DENSE_STEPS or self._num_steps.bit_count() == 1:
            self._measure(sets)

    def is_synchronised(self, *, is_final: bool) -> bool:
        """Whether the loop makes the weights equal after each update, so that no forward pass has seen them apart.

        Such a loop shows this in its second step, so until then nothing is said.
        """
        if self.cause.kind != "gradient" or self._has_run_apart:
            return False
        return self._num_steps > 1 or (self._is_first_step and not is_final)

    def finding(self) -> Finding:
        cause = self.cause
        where = formatting.place(formatting.some(self._names), cause.detail)
        versions = " | ".join(map(formatting.ranks, self._versions[:MAX_VERSIONS_SHOWN]))
        if len(self._versions) > MAX_VERSIONS_SHOWN:
            versions += " | ..."
        details = [
            cause.explanation,
            f"{len(self._versions)} versions of {self._names[0]}: {versions}",
            f"they are taken for replicas because {self._basis}",
            self._distance_line(),
        ]
        num_later = len(self._sets) - sum(entry["step"] == self._step for entry in self._listed)
        if num_later > 0 and len(self._sets) <= MAX_SETS_LISTED:
            details.append(f"{formatting.count(num_later, 'more set')} of replicas diverged later")
        severity = self.severity
        if self._was_made_equal and cause.kind == "gradient":
            severity = "warning"
            details.append("later they were made equal again, as local SGD does")
        advice = cause.advice
        if severity != "error":
            advice += "; if they differ by design, list them in not_replicas"
        return Finding.create(
            "divergence",
            severity,
            f"divergence at step {self._step}: replicas diverge on {formatting.ranks(self._culprits)} in {where}",
            details=details,
            advice=advice,
            step=self._step,
            ranks=self._culprits,
            where=where,
            source=self._source,
            evidence=DivergenceEvidence(
                cause=cause.kind,
                num_parted=len(self._sets),
                replicas=list(self._listed),
                distances=list(self._distances),
            ),
            seqs=self._seqs,
        )

    def _seq_of_cause(self, snapshot: Snapshot) -> int:
        if self.cause.kind in _BEFORE_THE_UPDATE:
            return -1
        call = update_call(snapshot)
        return call["seq"] if call else -1

    def _measure(self, sets: list[list[Snapshot]]) -> None:
        distance = norm = 0.0
        sketches_of = functools.cache(RankStep.sketches)
        for seen in sets:
            one_per_version = {snapshot.after: snapshot for snapshot in seen if snapshot.row is not None}
            norms = []
            sketches = []
            for snapshot in list(one_per_version.values())[:MAX_VERSIONS_MEASURED]:
                sketch = sketches_of(snapshot.step).get(snapshot.seq("updated", "parameter"))
                if sketch and sketch.norm is not None and sketch.values:
                    norms.append(sketch.norm)
                    sketches.append(sketch.values)
            if len(sketches) > 1 and len(set(map(len, sketches))) == 1:
                distance = math.hypot(distance, max(math.dist(sketches[0], other) for other in sketches))
                norm = math.hypot(norm, max(norms))
        if not math.isfinite(distance) or not math.isfinite(norm):
            return
        relative = None if self._is_apart else 0.0
        if norm:
            relative = float(f"{distance / norm:.3g}")
        self._distances.append(Distance(step=sets[0][0].step.number, relative_distance=relative))

    def _distance_line(self) -> str | None:
        """The first and the last that is known."""
        known = [(entry["relative_distance"], entry["step"]) for entry in self._distances]
        texts = [_distance_text(value, step) for value, step in known if value is not None]
        if not texts:
            return None
        return f"their relative distance is {', and '.join(dict.fromkeys((texts[0], texts[-1])))}"


def _began_equal(snapshots: list[Snapshot]) -> bool:
    return len({snapshot.before for snapshot in snapshots}) == 1


def _distance_text(value: float, step: int) -> str:
    size = f"{value:.1e}" if value >= SMALLEST_DISTANCE else f"under {SMALLEST_DISTANCE:g}"
    return f"{size} at step {step}"
