"""Compares one step: judges its pairs in order, and finds the differences that nothing before them explains."""

from collections.abc import Collection, Iterator

from probe.comparison.findings import root_causes, settings
from probe.comparison.findings.root_causes import RootCause
from probe.comparison.findings.settings import SettingChange
from probe.comparison.numerics import kinds
from probe.comparison.numerics.distance import has_mask_fill, measure
from probe.comparison.numerics.exact import exact_metrics
from probe.comparison.numerics.kinds import PairResult
from probe.comparison.numerics.limits import Limits
from probe.comparison.numerics.noise_floor import NoiseFloors
from probe.comparison.numerics.tolerance import Tolerance
from probe.comparison.pairing.operators import OperatorAlignment, OperatorOrigin
from probe.comparison.pairing.pairs import StepPairing, Unmatched
from probe.comparison.tensor import ACTIVATION_ROLES, FORWARD_ROLES, WEIGHT_ROLES, TensorPair

_BEFORE_BACKWARD_ROLES = (*WEIGHT_ROLES, *FORWARD_ROLES)
_BEFORE_GRADIENT_ROLES = (*WEIGHT_ROLES, *ACTIVATION_ROLES)


class StepComparison:
    """The verdicts on all pairs of one step, in `results`, causes before their effects."""

    def __init__(self, number: int, pairing: StepPairing, tolerance: Tolerance, noise_floors: NoiseFloors) -> None:
        self.number = number
        self.pairing = pairing
        self.results: list[PairResult] = []
        self._tolerance = tolerance
        # A loss scaler skips because backward has overflowed, which is no fault. Only forward is compared then.
        self._is_forward_only = pairing.run.skipped_update or pairing.reference.skipped_update
        for pairs in pairing.pairs():
            key = pairs[0].key
            if not self._is_forward_only or key.role in _BEFORE_BACKWARD_ROLES:
                self._judge(pairs, noise_floors.get(key))
        self._alignments = self._align_operators()

    def unmatched(self) -> set[Unmatched]:
        """The tensors and the operators that have no partner."""
        unmatched = set(self.pairing.unmatched)
        for alignment in self._alignments.values():
            unmatched.update(alignment.unmatched)
        return unmatched

    def operator_results(self) -> Iterator[PairResult]:
        """The verdicts on the operators' outputs. They are only for the table."""
        for alignment in self._alignments.values():
            for run, reference in alignment.matched:
                yield from map(self._judge_operator, alignment.pairs(run, reference, "output"))

    def new_root_causes(self, known_causes: Collection[str]) -> list[RootCause]:
        """The root causes that this step adds to those of earlier steps.

        After the first cause, all that differs is its consequence, except for data and hyperparameters. Nothing in the
        model changes those, so each is reported once more.
        """
        changes = []
        if root_causes.HYPERPARAMETERS not in known_causes and not self._is_forward_only:
            changes = settings.changed_hyperparameters(self.pairing.run, self.pairing.reference)

        causes = []
        if not known_causes:
            first_cause = self._first_cause(changes)
            if first_cause is not None:
                causes.append(first_cause)
        if root_causes.DATA not in known_causes:
            index = self._first_differing_data()
            if index is not None and not (causes and causes[0].index == index):
                cause = self._explain(index)
                if cause.cause == root_causes.DATA or not (known_causes or causes):
                    causes.append(cause)
        if changes:
            index = self._first_affected_by(changes)
            causes.append(root_causes.from_hyperparameters(self.pairing.run, self.number, index, changes))
        return causes

    def _judge(self, pairs: list[TensorPair], noise_floor: Limits | None) -> None:
        """All ranks' pairs of one key are judged before any is accepted, so that none widens another's limits."""
        results = [kinds.judge(pair, self._tolerance, noise_floor, exact_metrics(pair, self.pairing)) for pair in pairs]
        for result in results:
            if result.pair.run.joined_as == "inferred sum" and result.pair.key.role == "grad":
                # The optimizer has used it, so it is too late for a reduction.
                result.difference = kinds.VALUES
            if result.distance is not None and not result.differs:
                self._tolerance.accept(result.pair, result.distance, result.limits)
        self.results += results

    def _align_operators(self) -> dict[int, OperatorAlignment]:
        """By rank. Operators correspond only where both runs have the same layout."""
        if not self.pairing.is_rank_by_rank or self._is_forward_only:
            return {}
        run = self.pairing.run
        reference = self.pairing.reference
        alignments = {}
        for rank, tensors in run.ranks.items():
            if not tensors.has_only_operators:
                alignments[rank] = OperatorAlignment(
                    tensors, reference.ranks[rank], run.loss_scale, reference.loss_scale
                )
        return alignments

    def _judge_operator(self, pair: TensorPair, inherited: float | None = None) -> PairResult:
        distance = measure(pair.run, pair.reference)
        limits = self._tolerance.operator_limits(pair, distance, inherited)
        difference = kinds.MASK if has_mask_fill(pair.reference) else kinds.classify(pair, distance, limits)
        return PairResult(pair, difference, distance, limits, exact_metrics(pair, self.pairing))

    def _first_cause(self, changes: list[SettingChange]) -> RootCause | None:
        """The first tensor that differs, unless changed hyperparameters or a missing gradient come before it."""
        update_index = self._first_affected_by(changes)
        end = update_index if changes else len(self.results)
        for index, result in enumerate(self.results[:end]):
            if not result.differs:
                continue
            if result.pair.key.role in _BEFORE_GRADIENT_ROLES:
                return self._explain(index)
            return self._missing_gradients(index) or self._explain(index)
        return self._missing_gradients(update_index)

    def _first_affected_by(self, changes: list[SettingChange]) -> int:
        """The index of the first result that the optimizer, or a change of clipping, has a hand in."""
        roles = ["state", "updated"]
        if any(change.name == settings.CLIPPING for change in changes):
            roles.append("grad")
        for index, result in enumerate(self.results):
            if result.pair.key.role in roles:
                return index
        return len(self.results)

    def _first_differing_data(self) -> int | None:
        for index, result in enumerate(self.results):
            if result.differs and self.pairing.is_data(result.pair):
                return index
        return None

    def _explain(self, index: int) -> RootCause:
        operator = self._operator_origin(self.results[index])
        return root_causes.from_tensor(self.pairing, self.number, self.results, index, operator)

    def _operator_origin(self, result: PairResult) -> OperatorOrigin | None:
        alignment = self._alignments.get(result.pair.run.rank)
        if alignment is None or result.pair.key.role not in ACTIVATION_ROLES or self.pairing.is_data(result.pair):
            return None
        inherited = result.limits.inherited
        return alignment.trace_back(result.pair.run, lambda pair: self._judge_operator(pair, inherited).differs)

    def _missing_gradients(self, index: int) -> RootCause | None:
        """Parameters that both runs have, and that got a gradient in only one."""
        if self._is_forward_only:
            return None
        run = self.pairing.run
        reference = self.pairing.reference
        run_gradients = run.by_name("grad")
        reference_gradients = reference.by_name("grad")
        if run_gradients.keys().isdisjoint(reference_gradients):
            return None  # one optimizer holds flattened copies
        shared_parameters = run.by_name("parameter").keys() & reference.by_name("parameter").keys()
        for label, gradients, other_gradients in (
            ("run", run_gradients, reference_gradients),
            ("reference", reference_gradients, run_gradients),
        ):
            names = []
            for name, gradient in other_gradients.items():
                if name not in gradients and name in shared_parameters and gradient.magnitude:
                    names.append(gradient.name)
            if names:
                return root_causes.from_missing_gradients(run, self.number, index, names, label)
        return None
