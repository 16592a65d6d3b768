"""Compares one world of the run with one of the reference, step by step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from probe.storage.numbers import Numbers
from probe.storage.reader import StoredRank

from . import table
from .keys import ACTIVATION_ROLES, Keyed
from .kinds import DTYPE, IDENTICAL, INHERITED, Judged
from .names import NameMap, Renaming, parameters_of
from .pairing import Pairing, Unmatched
from .recorded import RankStep, RecordedWorld
from .side import Side
from .step import ComparedStep
from .suspects import Suspect
from .tensor import Key
from .tolerance import TOO_FAR, History, Limits, Tolerance

MAX_ROWS = 1_000_000
# Past this many rows, a step that is bit-identical adds none.
MAX_IDENTICAL_ROWS = 100_000
MAX_CONSEQUENCES_NAMED = 20
# Two draws of the noise, each measured by a sketch, can be this many times apart.
NOISE_MARGIN = 4.0
_INDEPENDENT_CAUSES = ("data", "hyperparameters")

Floors = dict[tuple[int, Key], Limits]


@dataclass
class Stop:
    """Why the steps from this one on were not judged."""

    step: int
    reason: str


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
        self.differences: Counter[str] = Counter()
        self.num_matched = self.num_matchable = self.num_computed = 0
        self.first_cast: Judged | None = None
        self.splits_batch = False
        self.stop: Stop | None = None
        self.too_far_from: int | None = None
        self._names, self._floors = names, floors
        self._renamings: dict[tuple[bool, int], Renaming] = {}
        self._history = History()

    def compare(self, selected: Numbers) -> None:
        for step in self._compared_steps(selected):
            self._note(step)

    def noise_floors(self, selected: Numbers) -> Floors:
        """This run is a healthy one, so whatever it shows is noise."""
        floors: Floors = {}
        for step in self._compared_steps(selected):
            apart = scale = 0.0
            self.differences["noise"] += len(step.judged)
            for each in step.judged:
                if each.distance is not None:
                    own = max(apart, each.distance.apart), max(scale, each.distance.scale)
                    apart, scale = own if each.pair.key.role in ACTIVATION_ROLES else (apart, scale)
                    own = (each.distance.apart,) * 2 if each.pair.key.role in ("parameter", "buffer") else own
                    known = floors.get(key := (step.number, each.pair.key), Limits(0.0, 0.0))
                    floors[key] = Limits(*(max(NOISE_MARGIN * a, b) for a, b in zip(own, known, strict=False)))
        return floors

    def _compared_steps(self, selected: Numbers) -> Iterator[ComparedStep]:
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
            elif self.differences.total() >= MAX_IDENTICAL_ROWS and _are_identical(own, others):
                self.steps.append(number)
                self._history.step = number
            elif self.differences.total() >= MAX_ROWS:
                self.stop = Stop(number, f"the limit of {MAX_ROWS:,} tensors was reached. Choose later ones with steps")
            else:
                yield self._compare_step(number, own, others)

    def _compare_step(self, number: int, own: dict[int, RankStep], others: dict[int, RankStep]) -> ComparedStep:
        pairing = Pairing(self._side(own, others, is_run=True), self._side(others, own, is_run=False))
        is_start = number in (self.run.first_step, self.reference.first_step)
        tolerance = Tolerance(pairing, self._history, number, is_start=is_start)
        step = ComparedStep(number, pairing, tolerance, lambda key: self._floors.get((number, key)))
        if tolerance.forward >= TOO_FAR and self.too_far_from is None and not self.suspects:
            self.too_far_from = number
        if len(step.skipped_by) == 1:
            who = "run" if step.skipped_by[0] is pairing.run else "reference"
            fix = "Start it at a lower scale to compare more"
            self.stop = Stop(
                number, f"the {who}'s loss scaler skipped this step's update, and the other did not. {fix}"
            )
        return step

    def _side(self, steps: dict[int, RankStep], others: dict[int, RankStep], *, is_run: bool) -> Side:
        """Names are the reference's, except that its own pipeline stages take the run's."""
        fresh = [rank for rank in steps if (is_run, rank) not in self._renamings]
        if fresh:
            theirs = {each.name: each for step in others.values() for each in parameters_of(step)}
            mine = {rank: parameters_of(steps[rank]) for rank in fresh}
            num_theirs = max(len(parameters_of(step)) for step in list(others.values())[:1])
            for rank in fresh:
                renaming = self._renamings[is_run, rank] = Renaming(self._names if is_run else str)
                is_stage = len(steps) > 1 and len(mine[rank]) < num_theirs
                if is_run:
                    renaming.learn(mine[rank], theirs, is_stage=is_stage)
                elif is_stage:
                    renamed = self._renamings[True, next(iter(others))]
                    renaming.learn(mine[rank], {renamed(name): each for name, each in theirs.items()}, is_stage=True)
        return Side({rank: Keyed(step, self._renamings[is_run, rank]) for rank, step in steps.items()})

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
        self.differences.update(each.difference for each in step.judged)
        for each in step.judged_operators():
            rows.append(table.row(self.name, step.number, each, "unjudged" if each.differs else "ok"))
            self.differences["operator"] += 1
        self.tables.append(table.table(rows))
        self.steps.append(step.number)
        self.unmatched.update(
            {*pairing.unmatched, *(left for each in step.alignments.values() for left in each.unmatched)}
        )
        self.num_matched += pairing.num_matched
        self.num_matchable += min(pairing.num_keys)
        self.num_computed += sum(each.pair.key.role not in ("parameter", "buffer", "input") for each in step.judged)
        self.splits_batch |= pairing.splits_batch
        self.first_cast = self.first_cast or next((each for each in step.judged if each.difference == DTYPE), None)

    def _follow(self, judged: Judged) -> None:
        first = self.suspects[0]
        first.num_consequences += 1
        if len(first.consequences) < MAX_CONSEQUENCES_NAMED:
            first.consequences.append(f"{judged.pair.key.role} of {judged.pair.run.name}")

    @property
    def is_identical(self) -> bool:
        return self.differences.keys() <= {IDENTICAL, "operator"} and self.num_computed > 0


def _are_identical(own: dict[int, RankStep], others: dict[int, RankStep]) -> bool:
    return own.keys() == others.keys() and all(own[rank].fingerprint() == others[rank].fingerprint() for rank in own)
