"""Decides which non-finite values are real damage, and reports where they were born."""

import bisect
import dataclasses
import itertools
from dataclasses import dataclass

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Finding, Severity, Suspect
from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import Step
from probe.analysis.state.records import Record, column
from probe.checks.nonfinite import explanation, imported
from probe.checks.nonfinite.backtrack import Birth, Routine, Tracer, nature_of
from probe.checks.nonfinite.saturation import Saturations
from probe.storage.schema import DUMPED
from probe.utils import formatting

MAX_FINDINGS = 5
# A scaler halves its scale at each skip: from 2**32, this many take it below 1.
MAX_SKIPS = 33
MIN_SKIPS_AT_END = 4
# Below this scale, float16 gradients of a sane model fit.
MIN_SCALE_STILL_SEARCHING = 1024.0


@dataclass
class Streak:
    """Steps in a row whose non-finite gradients were not applied."""

    first_step: int
    first_scale: float | None
    length: int = 0
    scale: float | None = None
    latest: Suspect | None = None
    is_unrelated_to_scale: bool = False


class Overflows:
    def __init__(self, ranks: dict[int, Rank]) -> None:
        self._ranks = ranks
        self._routine = Routine(ranks)
        self._saturations = Saturations()
        self._found: list[Suspect] = []
        self._in_doubt: Suspect | None = None
        self._is_damaged = False
        self._streak: Streak | None = None
        self._stuck_streak: Streak | None = None
        self._has_updated = False
        # By rank, the number of non-finite elements last seen in each parameter, state and buffer that has any.
        self._stored: dict[int, dict[tuple[str, str], int]] = {}
        self._names: dict[int, set[str]] = {}

    def check(self, steps: Round) -> None:
        damaged = (found for step in steps.values() if (found := self._first_damage(step)))
        # Damage that is known goes on, as a rule on every rank, and one of them is proof enough.
        damage = list(itertools.islice(damaged, 1 if self._is_damaged else None))
        unapplied = [] if damage else [found for step in steps.values() if (found := _unapplied_gradient(step))]
        saturated = self._saturations.first(steps)
        if saturated and not damage and not unapplied:
            is_skipped = steps[saturated[0].rank].ended_by in ("skip", "discard")
            damage, unapplied = ([], saturated) if is_skipped else (saturated, [])
        if damage and not self._is_damaged and len(self._found) < MAX_FINDINGS:
            stored = [each for each in damage if each.role == "parameter"]
            suspect = self._describe(self._trace(stored or damage, steps), damage, steps)
            if all(suspect.finding.where != earlier.finding.where for earlier in self._found):
                self._found.append(suspect)
        elif unapplied:
            self._extend_streak(unapplied, steps)
        if not damage and not self._found and any(step.ended_by == DUMPED for step in steps.values()):
            self._doubt(unapplied, steps)
        if any(step.has_records for step in steps.values()):
            self._is_damaged = bool(damage)
            if not damage and not unapplied:
                self._routine.learn(record for step in steps.values() for record in step.bad)
        if not unapplied and any(step.ended_by == "update" for step in steps.values()):
            self._streak, self._stuck_streak, self._has_updated = None, None, True

    def suspects(self, *, has_ended: bool) -> list[Suspect]:
        streak = self._stuck_streak or (self._streak if has_ended else None)
        if streak is None or streak.length < MIN_SKIPS_AT_END or streak.latest is None:
            return self._found or list(filter(None, [self._in_doubt]))
        return [*self._found, self._never_recovers(streak, streak.latest)]

    def _doubt(self, unapplied: list[Record], steps: Round) -> None:
        """In a dump, gradients count as skipped once a later step is finite."""
        loose = unapplied or [found for step in steps.values() if (found := imported.loose_end(step))]
        if not loose and any(step.backward_seq is not None for step in steps.values()):
            self._in_doubt = self._streak = None
        elif loose and self._in_doubt is None:
            finding = self._describe(self._trace(loose, steps), loose, steps).finding
            doubt = "whether a loss scaler skipped these gradients" if unapplied else "whether this did any damage"
            head, _, advice = finding.message.rpartition("\ntry: ")
            message = f"{head}\nthe dump does not show {doubt}\ntry: {advice}"
            self._in_doubt = Suspect(dataclasses.replace(finding, severity="warning", message=message))

    def _first_damage(self, step: Step) -> Record | None:
        grown = self._grown(step)
        if not step.bad:
            return None
        if stored := grown.get("parameter"):
            return stored
        loss = next((each for each in step.bad_as("loss") if not _is_scaled_too_far(each, step)), None)
        gradient = next(
            (each for each in step.bad_as("grad") if (step.call(each.call) or {}).get("kind") == "update"), None
        )
        is_healthy = not loss and not gradient and step.backward_seq is not None
        outputs = (each for each in step.bad_as("output") if _is_model_output(each, step))
        output = next((each for each in outputs if not (is_healthy and _was_trained_on(each, step))), None)
        found = filter(None, (*grown.values(), loss, gradient, output))
        dumped = imported.damage(step) if step.ended_by == DUMPED else None
        return min(found, key=lambda record: record.seq, default=dumped)

    def _grown(self, step: Step) -> dict[str, Record]:
        """By role, the first that is stored and has more non-finite elements than when last seen.

        Some hold infinities from the start.
        """
        number, roles = step.rank.number, ("initial", "parameter", "updated", "state", "buffer")
        before, names = self._stored.get(number, {}), self._names.setdefault(number, set())
        lines = zip(step.bad, *(column(step.bad, each) for each in ("role", "name", "slot", "num_bad")), strict=True)
        bad = [line for line in lines if line[1] in roles]
        first_seen: dict[tuple[str, str], int] = {}
        if any(line[2] not in names for line in bad) or (step.has_records and (not names or step.number < 2)):
            stored = step.having("role", *roles)
            for name, slot, seq in zip(*(column(stored, each) for each in ("name", "slot", "seq")), strict=True):
                if name not in names:
                    first_seen.setdefault((name, slot), seq)
            names.update(name for name, _ in first_seen)
        now: dict[tuple[str, str], int] = {}
        grown: dict[str, Record] = {}
        for record, role, name, slot, num_bad in bad:
            key = (name, slot)
            has_grown = role not in grown and num_bad > now.get(key, before.get(key, 0))
            if has_grown and (role in ("updated", "state") or first_seen.get(key) != record.seq):
                grown[role] = record
            now[key] = num_bad
        if step.ended_by in ("update", "skip") and step.has_records:
            before = {}
        self._stored[number] = before | now
        return grown

    def _trace(self, damage: list[Record], steps: Round) -> list[Birth]:
        if not damage[0].num_bad:  # saturated, so there is nothing to follow
            return [Birth(nature_of(each), [each.rank], [each]) for each in damage]
        vouched = []
        for step in steps.values():
            loss_seq = step.digest.loss_seq
            if step.bad and loss_seq is not None and not step.bad_as("loss"):
                early = step.bad[: bisect.bisect_left(column(step.bad, "seq"), loss_seq)]
                vouched += [each for each in early if each.kind != "collective"]
        self._routine.vouch(vouched)
        found = Tracer(self._ranks, self._routine).births(damage)
        return imported.first_births(found, self._ranks) if steps[damage[0].rank].ended_by == DUMPED else found

    def _describe(self, found: list[Birth], damage: list[Record], steps: Round) -> Suspect:
        culprits = sorted({number for birth in found for number in birth.ranks})
        lead = Birth(found[0].nature, culprits, found[0].path)
        record, rank = lead.record, self._ranks[lead.record.rank]
        told = (explanation.account if record.num_bad else explanation.saturation)(lead, rank, self._ranks)
        step = steps.get(record.rank) or next(iter(steps.values()))
        updated = step.having("role", "updated")
        counts = (sum(1 for each in updated if each.num_bad), len(updated))
        message = formatting.lines(
            f"overflow at step {record.step}, born on {formatting.ranks(culprits)} in {told.where}",
            *told.lines,
            explanation.spread(lead, self._ranks, damage, counts) if record.num_bad else None,
            _limits_line(rank, lead),
            f"try: {told.advice}",
        )
        evidence = {
            "born_in": lead.nature,
            "birth": explanation.summary(record),
            "inputs": [explanation.summary(each) for each in explanation.inputs_of(record, rank)[:8]],
            "path": explanation.path_summary(lead),
            "damaged_ranks": sorted(each.rank for each in damage),
            "damage_step": min(each.step for each in damage),
        }
        where = told.where.removeprefix("or before ")
        finding = Finding("overflow", "error", record.step, culprits, where, told.source, message, evidence)
        return Suspect(finding, {birth.record.rank: birth.record.seq for birth in reversed(found)})

    def _extend_streak(self, gradients: list[Record], steps: Round) -> None:
        step = steps[gradients[0].rank]
        scale = step.loss_scale
        streak = self._streak = self._streak or Streak(step.number, scale)
        streak.length, streak.scale = streak.length + 1, scale
        if self._stuck_streak is None and streak.length >= MIN_SKIPS_AT_END:
            # The latest birth is the telling one: the lower the scale, the less it has to do with it.
            found = self._trace(gradients, steps)
            streak.latest = self._describe(found, gradients, steps)
            streak.is_unrelated_to_scale = found[0].record.kind == "op" and found[0].record.dtype != "float16"
            if streak.length >= MAX_SKIPS or (scale is not None and scale < 1):
                self._stuck_streak = Streak(**vars(streak))

    def _never_recovers(self, streak: Streak, latest: Suspect) -> Suspect:
        is_searching = (streak.scale or 0) >= MIN_SCALE_STILL_SEARCHING and not self._has_updated
        is_searching |= self._in_doubt is not None and streak.length < MAX_SKIPS
        severity: Severity = "warning" if is_searching and not streak.is_unrelated_to_scale else "error"
        found, scales = latest.finding, f" while the loss scale fell from {streak.first_scale} to {streak.scale}"
        message = formatting.lines(
            f"overflow from step {streak.first_step} that never clears, "
            f"born on {formatting.ranks(found.ranks)} in {found.where}",
            f"{streak.length} updates in a row were skipped{scales if streak.scale else ''}",
            found.message.split("\n")[1],
            "try: run for longer, or start from a lower scale"
            if severity == "warning"
            else found.message.split("\n")[-1],
        )
        evidence = found.evidence | {"num_skipped": streak.length, "loss_scale": streak.scale}
        return Suspect(
            Finding("overflow", severity, streak.first_step, found.ranks, found.where, found.source, message, evidence)
        )


def _unapplied_gradient(step: Step) -> Record | None:
    if step.ended_by == DUMPED:
        return imported.gradient(step)
    if step.ended_by not in ("skip", "discard", "update"):
        return None
    roles = ("grad", "local_grad", "grad_input", "grad_output") if step.ended_by != "update" else ()
    gradients = [record for record in step.bad if record.role in roles]
    return next((each for each in gradients if each.role == "grad"), gradients[-1] if gradients else None)


def _is_scaled_too_far(loss: Record, step: Step) -> bool:
    """A float16 loss times its scale can overflow by itself, and the scaler then backs off."""
    is_alone = not any(
        each.seq < loss.seq and each.kind == "module" and not each.is_only_negative_infinity for each in step.bad
    )
    return loss.dtype == "float16" and not loss.num_nan and step.ended_by in ("skip", "discard") and is_alone


def _is_model_output(record: Record, step: Step) -> bool:
    is_broken = record.num_nan or (record.dtype == "float16" and not record.is_only_negative_infinity)
    if record.kind != "module" or record.role != "output" or record.phase != "forward" or not is_broken:
        return False
    call, prefix = step.call(record.call), f"{record.name}."
    parent = call and step.call(call["parent"]) if call and call["parent"] is not None else None
    has_parameters = any(row["parameters"] and f"{name}.".startswith(prefix) for name, row in step.rank.modules.items())
    has_parameters |= step.ended_by == DUMPED and "." not in record.name  # a monitor's files name no parameter
    return has_parameters and (parent is None or parent["kind"] != "module")


def _was_trained_on(output: Record, step: Step) -> bool:
    """Then a finite loss and finite gradients show that the non-finite part was left out."""
    if step.rank.manifest.config.get("direction") == "forward":
        return True
    return any(record.role == "grad_output" for record in step.having("call", output.call))


def _limits_line(rank: Rank, birth: Birth) -> str | None:
    config = rank.manifest.config
    has_before = rank.step(birth.record.step - 1) is not None or birth.record.step == 0
    is_inside = has_before and birth.nature == "code" and "." in (birth.record.module or "")
    if rank.manifest.imported_from and birth.nature in ("code", "stored") and not is_inside:
        unseen = "updates and DDP's all-reduce" if has_before else "the step before"
        return f"the dump does not have {unseen}, so it may have begun earlier, or on another rank"
    filters = [key for key in ("include", "exclude", "scope") if config.get(key)]
    filters += [key for key in ("direction", "side") if config.get(key, "both") != "both"]
    return (
        f"only part of each step was recorded ({', '.join(filters)}), so it may have begun earlier" if filters else None
    )
