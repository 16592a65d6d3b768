"""The check for NaNs and infinities. It starts from real damage, and reports where the value first appeared."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from probe.analysis.cohort_check import CohortCheck
from probe.analysis.finding import Finding, revised
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record, column
from probe.analysis.world import World
from probe.checks.nonfinite import findings, imported
from probe.checks.nonfinite.alike import alike_ranks, without_suspects
from probe.checks.nonfinite.backtrack import Backtracker
from probe.checks.nonfinite.damage import DamageDetector, unapplied_gradient
from probe.checks.nonfinite.dropped import DroppedUpdates, is_dropped
from probe.checks.nonfinite.expected import ExpectedNonFinite
from probe.checks.nonfinite.growth import ParameterGrowth
from probe.checks.nonfinite.origin import Origin, origin_kind
from probe.checks.nonfinite.saturation import Saturations
from probe.storage.events import Replay
from probe.storage.schema import DUMPED

MAX_FINDINGS = 5
# A scaler halves its scale at each skip: from 2**32, this many take it below 1.
MAX_SKIPS = 33
MIN_SKIPS_AT_END = 4
# Below this scale, float16 gradients of a sane model fit.
MIN_SCALE_STILL_SEARCHING = 1024.0


@dataclass
class SkipStreak:
    """Steps in a row whose non-finite gradients were not applied."""

    first_step: int
    first_scale: float | None
    length: int = 0
    scale: float | None = None
    # About the latest of these steps: the lower the scale, the less the origin has to do with it.
    finding: Finding | None = None
    # The first of them that was replayed.
    replayed: Finding | None = None
    is_unrelated_to_scale: bool = False


class Overflows(CohortCheck):
    """Finds the kind `overflow`: damage at once, and a loss scaler that never recovers once that is certain."""

    def start(self, world: World) -> None:
        super().start(world)
        self._expected = ExpectedNonFinite(world.ranks)
        self._detectors: dict[int, DamageDetector] = defaultdict(DamageDetector)
        self._saturations = Saturations()
        self._growth = ParameterGrowth()
        self._dropped = DroppedUpdates()
        self._reported_places: set[str] = set()
        self._is_damaged = False
        self._has_updated = False
        self._streak: SkipStreak | None = None
        # The streak as it was when it became certain that the scaler can't recover.
        self._hopeless_streak: SkipStreak | None = None
        # What an imported dump can neither prove nor clear.
        self._doubtful: Finding | None = None
        self._has_told_of_sample = False
        # In the step in hand: the ranks that are not looked into, each with the one that it is like.
        self._alike: dict[int, int] = {}

    def copy_ranks(self, sources: Mapping[int, int]) -> None:
        for rank, source in sources.items():
            if rank not in self._detectors and source in self._detectors:
                self._detectors[rank] = self._detectors[source].copy()

    def update(self, step: GlobalStep) -> Iterator[Finding]:
        for own in self.world.cohorts.representatives(step.by_rank).values():
            self._growth.learn(own)
        followed = self._followed(step)
        self._alike = self._harmless_alike(step, followed)
        damage, unapplied = self._classify(step, followed)
        if damage and not self._is_damaged and len(self._reported_places) < MAX_FINDINGS:
            stored = [record for record in damage if record.role == "parameter"]
            finding = findings.describe(
                self._origins(stored or damage, step), damage, step, self.world.ranks, self._growth
            )
            if finding.where not in self._reported_places:
                self._reported_places.add(finding.where)
                yield finding
        elif unapplied:
            self._extend_streak(unapplied, step)
            self._note_if_dropped(unapplied, step)
        endings = {own.ended_by for own in step.by_rank.values()}
        if DUMPED in endings and not damage and not self._reported_places:
            self._update_doubt(unapplied, step)
        if not damage and not self._has_told_of_sample and (notice := findings.about_sample(step)):
            self._has_told_of_sample = True
            yield notice
        if damage:
            self._is_damaged = True
        elif _is_fully_recorded(step):
            # Only such a step proves that the damage is over, or that its non-finite values do no harm.
            self._is_damaged = False
            if not unapplied:
                self._expected.add_healthy_step(record for own in self._unlike(step) for record in own.nonfinite)
        if "update" in endings and not unapplied:
            self._streak = None
            self._hopeless_streak = None
            self._has_updated = True
            self._dropped.note_applied()

    def provisional(self) -> Iterator[Finding]:
        streak = self._hopeless_streak
        if streak is None and self.world.has_returned:
            streak = self._streak
        if streak is not None and streak.finding is not None:
            yield self._never_recovers(streak, streak.replayed or streak.finding)
        elif self._doubtful is not None and not self._reported_places:
            yield self._doubtful
        else:
            yield from self._dropped.findings()

    def _classify(self, step: GlobalStep, followed: list[RankStep]) -> tuple[list[Record], list[Record]]:
        """The ranks' first damage, or else their non-finite gradients that were not applied."""
        unlike = [own for own in followed if own.rank.number not in self._alike]
        damaged = filter(None, (self._detectors[own.rank.number].first_damage(own) for own in unlike))
        # Damage that is known goes on, as a rule on every rank, and one of them is proof enough.
        damage = list(itertools.islice(damaged, 1 if self._is_damaged else None))
        self._detectors |= {number: self._detectors[other].copy() for number, other in self._alike.items()}
        saturated = self._saturations.first(step.by_rank.values())
        if damage:
            return self._with_alike(damage), []
        if unapplied := list(filter(None, map(unapplied_gradient, self._unlike(step)))):
            return [], self._with_alike(unapplied)
        if saturated and step.by_rank[saturated[0].rank].ended_by in ("skip", "discard"):
            return [], saturated
        return saturated, []

    def _followed(self, step: GlobalStep) -> list[RankStep]:
        """A rank that another stands for is followed from its first non-finite value on."""
        leads = self.world.cohorts.leads
        nonfinite = {number for number, own in step.by_rank.items() if own.summary.num_nonfinite}
        self.copy_ranks({number: leads[number] for number in nonfinite & leads.keys()})
        return [
            own
            for number, own in step.by_rank.items()
            if number not in leads or number in nonfinite or number in self._detectors
        ]

    def _harmless_alike(self, step: GlobalStep, followed: list[RankStep]) -> dict[int, int]:
        """A first search, which changes no detector, shows which of the alike ranks have only been reached."""
        self._alike = alike_ranks(step, self.world)
        if not self._alike or self._is_damaged:
            return self._alike
        unlike = [own for own in followed if own.rank.number not in self._alike]
        records = [self._detectors[own.rank.number].copy().first_damage(own) for own in unlike]
        found = list(filter(None, records)) or list(filter(None, map(unapplied_gradient, unlike)))
        return without_suspects(self._alike, self._origins(found, step) if found else [])

    def _unlike(self, step: GlobalStep) -> list[RankStep]:
        return [own for number, own in step.by_rank.items() if number not in self._alike]

    def _with_alike(self, records: list[Record]) -> list[Record]:
        by_rank = {record.rank: record for record in records}
        return records + [by_rank[other].on_rank(number) for number, other in self._alike.items() if other in by_rank]

    def _origins(self, damage: list[Record], step: GlobalStep) -> list[Origin]:
        if not damage[0].num_bad:  # saturated, so there is nothing to follow
            return [Origin(origin_kind(record), [record.rank], [record]) for record in damage]
        self._expected.set_healthy_peers(itertools.chain.from_iterable(map(_before_finite_loss, self._unlike(step))))
        own_damage = [record for record in damage if record.rank not in self._alike]
        origins = Backtracker(self.world.ranks, self._expected, self._alike).origins(own_damage)
        if step.by_rank[damage[0].rank].ended_by == DUMPED:
            return imported.first_origins(origins, self.world.ranks)
        return origins

    def _update_doubt(self, unapplied: list[Record], step: GlobalStep) -> None:
        """In a dump, gradients count as skipped once a later step is finite."""
        steps = step.by_rank.values()
        records = unapplied or list(filter(None, map(imported.possible_damage, steps)))
        if not records and any(own.backward_seq is not None for own in steps):
            self._doubtful = None
            self._streak = None
        elif records and self._doubtful is None:
            finding = findings.describe(self._origins(records, step), records, step, self.world.ranks, self._growth)
            doubt = "whether a loss scaler skipped these gradients" if unapplied else "whether this did any damage"
            details = [*finding.details, f"the dump does not show {doubt}"]
            self._doubtful = revised(finding, severity="warning", details=details, seqs=None)

    def _note_if_dropped(self, gradients: list[Record], step: GlobalStep) -> None:
        def describe() -> Finding:
            return findings.describe(self._origins(gradients, step), gradients, step, self.world.ranks, self._growth)

        own = step.by_rank[gradients[0].rank]
        if gradients[0].num_bad and is_dropped(own):
            self._dropped.add(own.number, describe)

    def _extend_streak(self, gradients: list[Record], step: GlobalStep) -> None:
        own = step.by_rank[gradients[0].rank]
        if self._streak is None:
            self._streak = SkipStreak(own.number, own.loss_scale)
        streak = self._streak
        streak.length += 1
        streak.scale = own.loss_scale
        is_replayed = any(own.events_of(Replay))
        if self._hopeless_streak is not None or (streak.length < MIN_SKIPS_AT_END and not is_replayed):
            return
        origins = self._origins(gradients, step)
        streak.finding = findings.describe(origins, gradients, step, self.world.ranks, self._growth)
        if streak.replayed is None and "replay" in streak.finding.evidence:
            streak.replayed = streak.finding
        streak.is_unrelated_to_scale = origins[0].record.kind == "op" and origins[0].record.dtype != "float16"
        if streak.length < MIN_SKIPS_AT_END:
            streak.finding = None
        elif streak.length >= MAX_SKIPS or (streak.scale is not None and streak.scale < 1):
            self._hopeless_streak = replace(streak)

    def _never_recovers(self, streak: SkipStreak, latest: Finding) -> Finding:
        is_searching = (streak.scale or 0) >= MIN_SCALE_STILL_SEARCHING and not self._has_updated
        is_doubtful = self._doubtful is not None and streak.length < MAX_SKIPS
        may_yet_recover = (is_searching or is_doubtful) and not streak.is_unrelated_to_scale
        skipped = f"{streak.length} updates in a row were skipped"
        if streak.scale:
            skipped += f" while the loss scale fell from {streak.first_scale} to {streak.scale}"
        evidence = latest.evidence | {"num_skipped": streak.length, "loss_scale": streak.scale}
        finding = revised(
            latest,
            headline=findings.headline(streak.first_step, latest.ranks, latest.where, evidence),
            details=[skipped, latest.details[0]],
            step=streak.first_step,
            evidence=evidence,
            seqs=None,
        )
        if may_yet_recover:
            return revised(finding, severity="warning", advice="run for longer, or start from a lower scale")
        return finding


def _is_fully_recorded(step: GlobalStep) -> bool:
    """On the ranks that read any values, of which there must be one."""
    recorded = [own for own in step.by_rank.values() if own.has_records]
    return bool(recorded) and not any(own.skipped_signals for own in recorded)


def _before_finite_loss(step: RankStep) -> list[Record]:
    """The non-finite records that did this rank's loss no harm."""
    loss_seq = step.summary.loss_seq
    if not step.nonfinite or loss_seq is None or step.nonfinite_as("loss"):
        return []
    num_before = bisect.bisect_left(column(step.nonfinite, "seq"), loss_seq)
    return [record for record in step.nonfinite[:num_before] if record.kind != "collective"]
