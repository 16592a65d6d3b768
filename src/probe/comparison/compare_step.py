"""Compares one step: judges its pairs in order, and finds the differences that nothing before them explains."""

from collections.abc import Callable, Iterator

from probe.comparison.findings import root_causes, settings
from probe.comparison.findings.root_causes import Scene, Suspect
from probe.comparison.numerics import kinds
from probe.comparison.numerics.distance import measure
from probe.comparison.numerics.exact import exact_metrics
from probe.comparison.numerics.kinds import Judged
from probe.comparison.numerics.limits import Limits
from probe.comparison.numerics.tolerance import Tolerance
from probe.comparison.pairing.operators import Alignment
from probe.comparison.pairing.pairs import Pairing
from probe.comparison.pairing.rank_tensors import ACTIVATION_ROLES, FORWARD_ROLES, WEIGHT_ROLES
from probe.comparison.tensor import Key, Pair

_OF_UPDATE = ("state", "updated")


class ComparedStep:
    def __init__(
        self, number: int, pairing: Pairing, tolerance: Tolerance, floor: Callable[[Key], Limits | None]
    ) -> None:
        self.number, self.pairing, self._tolerance = number, pairing, tolerance
        self.judged: list[Judged] = []
        sides = (pairing.run, pairing.reference)
        self.skipped_by = [side for side in sides if any(each.step.ended_by == "skip" for each in side.ranks.values())]
        for pairs in pairing.pairs():
            # A loss scaler skips because backward has overflowed, which is no fault.
            if not self.skipped_by or pairs[0].key.role in (*WEIGHT_ROLES, *FORWARD_ROLES):
                self._judge(pairs, floor(pairs[0].key))
        self.alignments = {
            rank: Alignment(
                keyed, pairing.reference.ranks[rank], (pairing.run.loss_scale, pairing.reference.loss_scale)
            )
            for rank, keyed in pairing.run.ranks.items()
            if pairing.is_rank_by_rank and not self.skipped_by and not keyed.has_only_operators
        }

    def suspects(self) -> Iterator[tuple[int, Suspect]]:
        """Each with the index of its pair. Weights, data and hyperparameters are causes of their own."""
        changes = [] if self.skipped_by else settings.hyperparameters(self.pairing.run, self.pairing.reference)
        set_by_them = (*_OF_UPDATE, "grad") if any(each.name == "clipping" for each in changes) else _OF_UPDATE
        differing = [index for index, each in enumerate(self.judged) if each.differs]
        changed_at = next(
            (i for i, each in enumerate(self.judged) if each.pair.key.role in set_by_them), len(self.judged)
        )
        first = next((index for index in differing if not changes or index < changed_at), None)
        data = next((index for index in differing if self.pairing.is_data(self.judged[index].pair)), None)
        missing = self._missing_gradients()
        if missing and (first is None or self.judged[first].pair.key.role not in (*WEIGHT_ROLES, *ACTIVATION_ROLES)):
            yield changed_at if first is None else first, missing
        for index in dict.fromkeys(each for each in (first, data) if each is not None):
            scene = Scene(self.pairing, self.number, self.judged, index)
            yield index, root_causes.of_tensor(scene, self._operator_behind(self.judged[index]))
        if changes:
            yield changed_at, root_causes.of_hyperparameters(self.pairing.run, self.number, changes)

    def judged_operators(self) -> Iterator[Judged]:
        """Their outputs, for the table."""
        for alignment in self.alignments.values():
            for one, other in alignment.matched:
                yield from map(self._judge_operator, alignment.pairs(one, other, "output"))

    def _judge(self, pairs: list[Pair], floor: Limits | None) -> None:
        judged = [kinds.judge(pair, self._tolerance, floor, exact_metrics(pair, self.pairing)) for pair in pairs]
        for each in judged:
            if each.pair.run.joined_as == "terms" and each.pair.key.role == "grad":
                each.difference = kinds.VALUES
            if each.distance is not None and not each.differs:
                self._tolerance.accept(each.pair, each.distance, each.limits)
        self.judged += judged

    def _judge_operator(self, pair: Pair, inherited: float | None = None) -> Judged:
        distance = measure(pair.run, pair.reference)
        limits = self._tolerance.of_operator(pair, distance, inherited)
        difference = kinds.MASK if kinds.is_masked(pair.reference) else kinds.kind_of(pair, distance, limits)
        return Judged(pair, difference, distance, limits, exact_metrics(pair, self.pairing))

    def _operator_behind(self, bad: Judged) -> tuple[dict[str, object], bool] | None:
        alignment = self.alignments.get(bad.pair.run.rank)
        if alignment is None or bad.pair.key.role not in ACTIVATION_ROLES or self.pairing.is_data(bad.pair):
            return None
        return alignment.origin(bad.pair.run, lambda pair: self._judge_operator(pair, bad.limits.inherited).differs)

    def _missing_gradients(self) -> Suspect | None:
        """If no gradient at all has a partner, one optimizer holds flattened copies."""
        run, reference = self.pairing.run, self.pairing.reference
        held = run.named("parameter").keys() & reference.named("parameter").keys()
        gradients = {"run": run.named("grad"), "reference": reference.named("grad")}
        for (lacking, own), others in zip(gradients.items(), reversed(gradients.values()), strict=True):
            names = [each.name for name, each in others.items() if name not in own and each.size and name in held]
            if names and own.keys() & others.keys() and not self.skipped_by:
                return root_causes.of_missing_gradients(run, self.number, names, lacking)
        return None
