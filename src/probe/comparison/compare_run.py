"""Compares one world of the run with one of the reference, step by step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from probe.comparison import table
from probe.comparison.compare_step import StepComparison
from probe.comparison.findings.root_causes import RootCause
from probe.comparison.numerics import kinds
from probe.comparison.numerics.limits import MAX_USEFUL_DISTANCE
from probe.comparison.numerics.noise_floor import NoiseFloors, noise_floors
from probe.comparison.numerics.tolerance import ErrorHistory, Tolerance
from probe.comparison.pairing import readers
from probe.comparison.pairing.name_rules import NameRules
from probe.comparison.pairing.names import NameMatcher, Rename
from probe.comparison.pairing.pairs import StepPairing, Unmatched
from probe.comparison.pairing.rank_tensors import RankTensors
from probe.comparison.pairing.readers import RankSteps, RunReader
from probe.comparison.pairing.step_tensors import StepTensors
from probe.comparison.tensor import WEIGHT_ROLES, TensorPair
from probe.storage.reader.stored_run import StoredRank
from probe.utils.ranges import Ranges

MAX_ROWS = 1_000_000
# Past this many rows, a step that is bit-identical adds none.
MAX_IDENTICAL_ROWS = 100_000
# Of one rank, after a long step has been thinned out.
MAX_STEP_RECORDS = 1_000_000
# What a step is given. All else is computed by the training.
_GIVEN_ROLES = (*WEIGHT_ROLES, "input")


class EarlyStop(NamedTuple):
    """The step at which a comparison has ended early, and a message that says why."""

    step: int
    message: str


class RunComparison:
    """Reads both runs once, by `compare` or by `measure_noise`. After `compare`, its attributes hold the outcome."""

    def __init__(self, world: str, run: list[StoredRank], reference: list[StoredRank], rules: NameRules) -> None:
        self.world = world
        self.run = RunReader(run)
        self.reference = RunReader(reference)
        # One for each compared step.
        self.tables: list[pa.Table] = []
        self.root_causes: list[RootCause] = []

        # The steps that were compared, and those that were not.
        self.steps: list[int] = []
        self.steps_only_in_run: list[int] = []
        self.steps_only_in_reference: list[int] = []
        self.early_stop: EarlyStop | None = None
        # Long steps that were compared without some of their forward passes, and those that were too long even so.
        self.thinned_steps: list[int] = []
        self.overlong_steps: list[int] = []
        # The steps in which a fault could pass for noise, by the reason.
        self.inconclusive_steps: dict[str, list[int]] = defaultdict(list)

        # In how many steps each tensor had no partner.
        self.unmatched: Counter[Unmatched] = Counter()
        self.num_matched = 0
        self.num_matchable = 0
        # The compared tensors that are neither weights nor inputs.
        self.num_computed = 0
        self.first_dtype_difference: TensorPair | None = None
        self.splits_batch = False
        self.has_imported_stats = False

        self._names = NameMatcher(rules)
        self._history = ErrorHistory()
        self._has_other_bits = False
        self._num_rows = 0

    @property
    def is_identical(self) -> bool:
        return not self._has_other_bits and self.num_computed > 0

    def compare(self, selected: Ranges, floors_by_step: Mapping[int, NoiseFloors]) -> None:
        """Compare the selected steps. `floors_by_step` is empty, or comes from another run's `measure_noise`."""
        for number, run, reference in self._common_steps(selected):
            step = self._compare_step(number, run, reference, floors_by_step.get(number, {}))
            self.root_causes += step.new_root_causes({root_cause.cause for root_cause in self.root_causes})
            rows = self._table_rows(step)
            self._num_rows += len(rows)
            self.tables.append(table.from_rows(rows))
            self._add_to_totals(step)

    def measure_noise(self, selected: Ranges) -> dict[int, NoiseFloors]:
        """Take the run as healthy, and its distances from the reference as noise. Steps with none are left out."""
        floors_by_step = {}
        for number, run, reference in self._common_steps(selected):
            step = self._compare_step(number, run, reference, {})
            self._num_rows += len(step.results)
            floors = noise_floors(step.results)
            if floors:
                floors_by_step[number] = floors
        return floors_by_step

    def _common_steps(self, selected: Ranges) -> Iterator[tuple[int, RankSteps, RankSteps]]:
        """The number, the run's ranks and the reference's, of each step that must be compared tensor by tensor."""
        end = max(span.stop for span in selected.spans)
        while self.early_stop is None:
            number = min(self.run.next_step_numbers() | self.reference.next_step_numbers(), default=end)
            if number >= end:
                return
            run = self.run.pop(number)
            reference = self.reference.pop(number)
            if number not in selected:
                continue
            if not reference:
                if not _is_after_training(run):
                    self.steps_only_in_run.append(number)
            elif not run:
                if not _is_after_training(reference):
                    self.steps_only_in_reference.append(number)
            elif self._num_rows >= MAX_IDENTICAL_ROWS and _are_identical(run, reference):
                self.steps.append(number)
                self._history.last_step = number
            elif self._num_rows >= MAX_ROWS:
                reason = f"the limit of {MAX_ROWS:,} tensors was reached. Choose later ones with steps"
                self.early_stop = EarlyStop(number, f"nothing is compared from step {number} on: {reason}")
            elif self._fit_into_memory(number, run, reference):
                yield number, run, reference

    def _fit_into_memory(self, number: int, run: RankSteps, reference: RankSteps) -> bool:
        """Thins out a long step, alike in both runs. Returns whether it can then be compared."""
        steps = [*run.values(), *reference.values()]
        if not any(step.is_long for step in steps):
            return True
        # Runs with different numbers of passes are compared only in those that train.
        num_first = 0
        if _num_passes(run) == _num_passes(reference):
            num_first = _num_passes(run) * readers.MAX_RECORDS_HELD // max(step.num_records for step in steps)
        fits = all(step.thin_out(num_first, MAX_STEP_RECORDS) for step in steps)
        is_whole = fits and not any(step.forward_passes.num_left_out(num_first) for step in steps)
        if is_whole:
            return True
        if not _are_identical(run, reference):
            self._has_other_bits = True
            (self.thinned_steps if fits else self.overlong_steps).append(number)
        elif not fits:
            self.steps.append(number)
        return fits

    def _compare_step(self, number: int, run: RankSteps, reference: RankSteps, floors: NoiseFloors) -> StepComparison:
        self._names.update(run, reference)
        pairing = StepPairing(_step_tensors(run, self._names.run), _step_tensors(reference, self._names.reference))
        is_first_step = number in (self.run.first_step, self.reference.first_step)
        tolerance = Tolerance(pairing, self._history, number, is_first_step=is_first_step)
        step = StepComparison(number, pairing, tolerance, floors)

        if tolerance.forward_error >= MAX_USEFUL_DISTANCE:
            self.inconclusive_steps["the runs have drifted far apart"].append(number)
        elif tolerance.has_rerouted:
            self.inconclusive_steps["rounding has changed a choice, such as a token's expert"].append(number)
        if pairing.run.skipped_update != pairing.reference.skipped_update:
            label = "run" if pairing.run.skipped_update else "reference"
            reason = f"the {label}'s loss scaler skipped its update, and the other's didn't. Start at a lower scale"
            message = f"nothing is compared after the forward pass of step {number}: {reason}"
            self.early_stop = EarlyStop(number, message)
        return step

    def _table_rows(self, step: StepComparison) -> list[tuple[Any, ...]]:
        """Give each result its status. Consequences are also counted, on the first root cause."""
        step_causes = [root_cause for root_cause in self.root_causes if root_cause.step == step.number]
        cause_keys = {root_cause.key for root_cause in step_causes}
        if len(self.root_causes) > len(step_causes):
            first_consequence = 0
        else:
            first_consequence = min((root_cause.index for root_cause in step_causes), default=len(step.results))

        rows = []
        for index, result in enumerate(step.results):
            status = "ok"
            if result.differs and result.pair.key in cause_keys:
                status = "cause"
            elif index >= first_consequence and (result.differs or result.difference == kinds.INHERITED):
                status = "consequence"
                self.root_causes[0].add_consequence(result.pair)
            rows.append(table.row(self.world, step.number, result, status))
        for result in step.operator_results():
            status = "unjudged" if result.differs else "ok"
            rows.append(table.row(self.world, step.number, result, status))
        return rows

    def _add_to_totals(self, step: StepComparison) -> None:
        pairing = step.pairing
        self.steps.append(step.number)
        self.unmatched.update(step.unmatched())
        self.num_matched += pairing.num_matched
        self.num_matchable += pairing.num_matchable
        self.splits_batch |= pairing.splits_batch
        has_dump = pairing.has_dump
        for result in step.results:
            pair = result.pair
            if pair.key.role not in _GIVEN_ROLES:
                self.num_computed += 1
            if result.difference != kinds.IDENTICAL:
                self._has_other_bits = True
            if result.difference == kinds.DTYPE and self.first_dtype_difference is None:
                self.first_dtype_difference = pair
            if has_dump and not self.has_imported_stats:
                self.has_imported_stats = pair.run.has_imported_stats or pair.reference.has_imported_stats


def _step_tensors(steps: RankSteps, renamers: Mapping[int, Rename]) -> StepTensors:
    return StepTensors({rank: RankTensors(step, renamers[rank]) for rank, step in steps.items()})


def _num_passes(steps: RankSteps) -> int:
    return max(len(step.forward_passes) for step in steps.values())


def _is_after_training(steps: RankSteps) -> bool:
    """Whether it only holds what ran between the last update and the exit."""
    return all(step.ended_by == "exit" for step in steps.values())


def _are_identical(run: RankSteps, reference: RankSteps) -> bool:
    if run.keys() != reference.keys():
        return False
    return all(run[rank].fingerprint == reference[rank].fingerprint for rank in run)
