"""Compares one world of the run with one of the reference, step by step."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from probe.comparison import table
from probe.comparison.compare_step import ComparedStep
from probe.comparison.findings.root_causes import Suspect
from probe.comparison.numerics.kinds import DTYPE, IDENTICAL, INHERITED, Judged
from probe.comparison.numerics.limits import TOO_FAR, Limits
from probe.comparison.numerics.tolerance import History, Tolerance
from probe.comparison.pairing.names import NameMap, Namer
from probe.comparison.pairing.pairs import Pairing, Unmatched
from probe.comparison.pairing.rank_tensors import ACTIVATION_ROLES, WEIGHT_ROLES, Keyed
from probe.comparison.pairing.readers import RankStep, RecordedWorld
from probe.comparison.pairing.step_tensors import StepTensors
from probe.comparison.tensor import Key
from probe.storage.reader.stored_run import StoredRank
from probe.utils.ranges import Ranges

MAX_ROWS = 1_000_000
# Past this many rows, a step that is bit-identical adds none.
MAX_IDENTICAL_ROWS = 100_000
MAX_CONSEQUENCES_NAMED = 20
# Two draws of the noise, each measured by a sketch, can be this many times apart.
NOISE_MARGIN = 4.0
_INDEPENDENT_CAUSES = ("data", "hyperparameters")

Floors = dict[tuple[int, Key], Limits]


class ComparedWorld:
    def __init__(
        self, name: str, run: list[StoredRank], reference: list[StoredRank], names: NameMap, floors: Floors
    ) -> None:
        self.name, self.run, self.reference = name, RecordedWorld(run), RecordedWorld(reference)
        self.tables: list[pa.Table] = []
        self.suspects: list[Suspect] = []
        self.unmatched: Counter[Unmatched] = Counter()
        self.steps: list[int] = []
        # Those that only the run has, and only the reference.
        self.lone_steps: tuple[list[int], list[int]] = ([], [])
        self.num_matched = self.num_matchable = self.num_computed = 0
        self.first_cast: Judged | None = None
        self.splits_batch = self.has_summaries = False
        # The step at which the comparison ended early, and why.
        self.stop: tuple[int, str] | None = None
        # The steps in which a fault could pass for noise, by the reason.
        self.blurred: dict[str, list[int]] = {}
        self._namer, self._floors = Namer(names), floors
        self._history = History()
        self._num_rows, self._has_differed = 0, False

    def compare(self, selected: Ranges) -> None:
        for step in self._compared_steps(selected):
            self._note(step)

    def noise_floors(self, selected: Ranges) -> Floors:
        """This run is a healthy one, so whatever it shows is noise."""
        floors: Floors = {}
        for step in self._compared_steps(selected):
            # One draw of the noise may be near zero, so the largest so far counts. Weights have only their own.
            apart = scale = 0.0
            self._num_rows += len(step.judged)
            for key, distance in ((each.pair.key, each.distance) for each in step.judged if each.distance):
                own = (distance.apart,) * 2
                if key.role not in WEIGHT_ROLES:
                    own = (max(apart, distance.apart), max(scale, distance.scale))
                if key.role in ACTIVATION_ROLES:
                    apart, scale = own
                known = floors.get((step.number, key), Limits(0.0, 0.0))
                limits = max(known.apart, NOISE_MARGIN * own[0]), max(known.scale, NOISE_MARGIN * own[1])
                floors[step.number, key] = Limits(*limits)
        return floors

    def _compared_steps(self, selected: Ranges) -> Iterator[ComparedStep]:
        last = max(span.stop for span in selected.spans)
        while self.stop is None:
            number = min(
                (n for world in (self.run, self.reference) if (n := world.next_number()) is not None), default=last
            )
            if number >= last:
                return
            own, others = self.run.take(number), self.reference.take(number)
            if number not in selected:
                continue
            if not own or not others:
                if any(each.ended_by != "exit" for each in (own or others).values()):
                    self.lone_steps[not own].append(number)
            elif self._num_rows >= MAX_IDENTICAL_ROWS and _are_identical(own, others):
                self.steps.append(number)
                self._history.step = number
            elif self._num_rows >= MAX_ROWS:
                reason = f"the limit of {MAX_ROWS:,} tensors was reached. Choose later ones with steps"
                self.stop = (number, f"nothing is compared from step {number} on: {reason}")
            else:
                yield self._compare_step(number, own, others)

    def _compare_step(self, number: int, own: dict[int, RankStep], others: dict[int, RankStep]) -> ComparedStep:
        sides = zip((own, others), self._namer.renamings(own, others), strict=True)
        pairing = Pairing(
            *(StepTensors({n: Keyed(step, names[n]) for n, step in steps.items()}) for steps, names in sides)
        )
        is_start = number in (self.run.first_step, self.reference.first_step)
        tolerance = Tolerance(pairing, self._history, number, is_start=is_start)
        step = ComparedStep(number, pairing, tolerance, lambda key: self._floors.get((number, key)))
        if tolerance.forward >= TOO_FAR:
            self.blurred.setdefault("the runs have drifted far apart", []).append(number)
        elif tolerance.has_rerouted:
            self.blurred.setdefault("rounding has changed a choice, such as a token's expert", []).append(number)
        if len(step.skipped_by) == 1:
            who = "run" if step.skipped_by[0] is pairing.run else "reference"
            reason = f"the {who}'s loss scaler skipped its update, and the other's didn't. Start at a lower scale"
            self.stop = (number, f"nothing is compared after the forward pass of step {number}: {reason}")
        return step

    def _note(self, step: ComparedStep) -> None:
        pairing, causes = step.pairing, {}
        for index, suspect in step.suspects():
            is_new = suspect.cause in _INDEPENDENT_CAUSES and all(each.cause != suspect.cause for each in self.suspects)
            if not self.suspects or is_new:
                self.suspects.append(suspect)
                causes[index] = suspect
        blamed = {
            step.judged[index].pair.key
            for index, each in causes.items()
            if each.cause not in ("hyperparameters", "missing")
        }
        rows = []
        for index, each in enumerate(step.judged):
            is_after = bool(self.suspects) and (self.suspects[0].step < step.number or index >= min(causes))
            status = "ok"
            if each.differs and each.pair.key in blamed:
                status = "cause"
            elif is_after and (each.differs or each.difference == INHERITED):
                status = "consequence"
                self._follow(each)
            rows.append(table.row(self.name, step.number, each, status))
        self._has_differed |= any(each.difference != IDENTICAL for each in step.judged)
        for each in step.judged_operators():
            rows.append(table.row(self.name, step.number, each, "unjudged" if each.differs else "ok"))
        self._num_rows += len(rows)
        self.tables.append(table.table(rows))
        self.steps.append(step.number)
        self.unmatched.update(
            {*pairing.unmatched, *(left for each in step.alignments.values() for left in each.unmatched)}
        )
        self.num_matched += pairing.num_matched
        self.num_matchable += pairing.num_matchable
        self.num_computed += sum(each.pair.key.role not in (*WEIGHT_ROLES, "input") for each in step.judged)
        self.splits_batch |= pairing.splits_batch
        if pairing.run.is_dump or pairing.reference.is_dump:
            self.has_summaries |= any(
                each.pair.run.is_summary or each.pair.reference.is_summary for each in step.judged
            )
        self.first_cast = self.first_cast or next((each for each in step.judged if each.difference == DTYPE), None)

    def _follow(self, judged: Judged) -> None:
        first = self.suspects[0]
        first.num_consequences += 1
        if len(first.consequences) < MAX_CONSEQUENCES_NAMED:
            first.consequences.append(f"{judged.pair.key.role} of {judged.pair.run.name}")

    @property
    def is_identical(self) -> bool:
        return not self._has_differed and self.num_computed > 0


def _are_identical(own: dict[int, RankStep], others: dict[int, RankStep]) -> bool:
    return own.keys() == others.keys() and all(own[rank].fingerprint() == others[rank].fingerprint() for rank in own)
