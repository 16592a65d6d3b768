"""Level `op`: aligns the operators within each module call, skipping those that only one run has.

Two implementations of a module may agree and have no operator in common, so operators raise no error by themselves.
They tell where a difference that a module's tensor has shown begins.
"""

import difflib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from probe.analysis.ingest.rank_updates import Row
from probe.comparison.pairing.pairs import ONLY_IN_REFERENCE, ONLY_IN_RUN, Unmatched
from probe.comparison.pairing.rank_tensors import RankTensors
from probe.comparison.tensor import RecordedTensor, TensorKey, TensorPair
from probe.utils import formatting

# Aligning takes time in the square of this. Longer sequences of operators are matched only as far as they are the same.
MAX_OPERATORS_IN_CALL = 2000


class Operator(NamedTuple):
    """One call of an operator, and its tensors by role and slot."""

    call: Row
    tensors: dict[tuple[str, str], RecordedTensor]

    @property
    def signature(self) -> Hashable:
        """Its name and the shapes of its outputs. Only operators with equal signatures are matched."""
        shapes = [tuple(tensor.shape) for tensor in self.tensors.values() if tensor.role == "output"]
        return self.call["name"], *shapes


class OperatorOrigin(NamedTuple):
    """The operator at which a difference begins."""

    call: Row
    is_in_reference: bool


class OperatorAlignment:
    """Matches the operators of one rank's step with those of the same rank in the reference."""

    def __init__(self, run: RankTensors, reference: RankTensors, run_scale: float, reference_scale: float) -> None:
        """The scales are the two runs' loss scales."""
        # Each of the run's operators with the reference's, in the run's order.
        self.matched: list[tuple[Operator, Operator]] = []
        self.unmatched: list[Unmatched] = []
        self._rank = run.step.reader.rank
        self._run_scale = run_scale
        self._reference_scale = reference_scale
        self._run_operators: list[Operator] = []

        run_groups = _group_by_module_call(run)
        reference_groups = _group_by_module_call(reference)
        if not run_groups or not reference_groups:
            return
        for group in dict.fromkeys([*run_groups, *reference_groups]):
            self._align(run_groups.get(group, []), reference_groups.get(group, []))
        self.matched.sort(key=lambda operators: operators[0].call["seq"])
        self._run_operators.sort(key=lambda operator: operator.call["seq"])

    def pairs(self, run: Operator, reference: Operator, role: str) -> Iterator[TensorPair]:
        """The inputs or the outputs of two matched operators, with the loss scale undone."""
        is_backward = run.call["phase"] == "backward"
        for (tensor_role, slot), tensor in run.tensors.items():
            if tensor_role != role:
                continue
            other = reference.tensors.get((role, slot))
            if other is None or not tensor.numel == other.numel > 0:
                continue
            if is_backward:
                tensor = tensor.scaled(1 / self._run_scale)
                other = other.scaled(1 / self._reference_scale)
            yield TensorPair(TensorKey(tensor.name, role, 0, 0, slot), tensor, other, [self._rank])

    def trace_back(self, tensor: RecordedTensor, differs: Callable[[TensorPair], bool]) -> OperatorOrigin | None:
        """Follow differing inputs back from a tensor of the run, to the first operator that has none."""
        partners = {run.call["seq"]: reference for run, reference in self.matched}
        origin = None
        operator = self._producer(tensor)
        while operator is not None:
            partner = partners.get(operator.call["seq"])
            origin = OperatorOrigin(operator.call, is_in_reference=partner is not None)
            if partner is None:
                operator = self._producer_that_differs(operator, partners, differs)
            else:
                operator = self._producer_of_differing_input(operator, partner, differs)
        return origin

    def _producer_of_differing_input(
        self, operator: Operator, partner: Operator, differs: Callable[[TensorPair], bool]
    ) -> Operator | None:
        for pair in self.pairs(operator, partner, "input"):
            if differs(pair):
                return self._producer(pair.run)
        return None

    def _producer_that_differs(
        self, operator: Operator, partners: dict[int, Operator], differs: Callable[[TensorPair], bool]
    ) -> Operator | None:
        """An operator with no partner has no inputs to compare, so the outputs of their producers are compared."""
        for tensor in operator.tensors.values():
            if tensor.role != "input":
                continue
            producer = self._producer(tensor)
            if producer is None or producer.call["seq"] not in partners:
                continue
            outputs = self.pairs(producer, partners[producer.call["seq"]], "output")
            if any(map(differs, outputs)):
                return producer
        return None

    def _producer(self, tensor: RecordedTensor) -> Operator | None:
        """The last operator before a record that returned its bits. One that was also given them is only a view."""
        for operator in reversed(self._run_operators):
            if operator.call["seq"] >= tensor.seq or operator.call["seq"] == tensor.call:
                continue
            roles = {other.role for other in operator.tensors.values() if other.hash == tensor.hash}
            if "output" in roles and "input" not in roles:
                return operator
        return None

    def _align(self, run: list[Operator], reference: list[Operator]) -> None:
        self._run_operators += run
        matches = _match_indices(run, reference)
        for run_index, reference_index in matches.items():
            self.matched.append((run[run_index], reference[reference_index]))
        self._add_unmatched(run, set(matches), ONLY_IN_RUN)
        self._add_unmatched(reference, set(matches.values()), ONLY_IN_REFERENCE)

    def _add_unmatched(self, operators: list[Operator], matched_indices: set[int], reason: str) -> None:
        for index, operator in enumerate(operators):
            if index not in matched_indices:
                name = formatting.place(operator.call["name"], operator.call["module"])
                self.unmatched.append(Unmatched(name, "output", "", reason))


def _match_indices(run: list[Operator], reference: list[Operator]) -> dict[int, int]:
    """For each of the run's operators that has a partner, the partner's index."""
    run_signatures = [operator.signature for operator in run]
    reference_signatures = [operator.signature for operator in reference]
    matches = {}
    if run_signatures == reference_signatures or max(len(run), len(reference)) > MAX_OPERATORS_IN_CALL:
        for index in range(min(len(run), len(reference))):
            if run_signatures[index] != reference_signatures[index]:
                break
            matches[index] = index
        return matches
    matcher = difflib.SequenceMatcher(None, run_signatures, reference_signatures, autojunk=False)
    for run_start, reference_start, length in matcher.get_matching_blocks():
        for offset in range(length):
            matches[run_start + offset] = reference_start + offset
    return matches


def _group_by_module_call(rank_tensors: RankTensors) -> dict[Hashable, list[Operator]]:
    """By phase and enclosing module call. An operator of backward belongs to the module call that made its node."""
    tensors_by_call: dict[int, dict[tuple[str, str], RecordedTensor]] = defaultdict(dict)
    for tensor in rank_tensors.step.tensors:
        if tensor.kind == "op":
            tensors_by_call[tensor.call][tensor.role, tensor.slot] = tensor
    if not tensors_by_call:
        return {}

    groups: dict[Hashable, list[Operator]] = defaultdict(list)
    for seq, call in rank_tensors.step.calls.items():
        if call["kind"] != "op" or call["phase"] not in ("forward", "backward", "user"):
            continue
        forward_seq = call["forward_call"] if call["phase"] == "backward" else seq
        module_call = rank_tensors.enclosing_module_call(forward_seq)
        module_key = None
        if module_call is not None:
            module_key = rank_tensors.call_keys.get(module_call["seq"])
        groups[call["phase"], module_key].append(Operator(call, tensors_by_call[seq]))
    return groups
