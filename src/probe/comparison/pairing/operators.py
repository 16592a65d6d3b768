"""Level `op`: lines up the operators within each module call, past those that only one run has.

Two implementations of a module may agree and have no operator in common, so operators raise no error by themselves.
They tell where a difference that a module's tensor has shown begins.
"""

import difflib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from probe.analysis.ingest.rank_updates import Row
from probe.comparison.pairing.pairs import ONLY_IN_REFERENCE, ONLY_IN_RUN, Unmatched
from probe.comparison.pairing.rank_tensors import Keyed
from probe.comparison.tensor import Key, Pair, Tensor
from probe.utils import formatting

# Lining up takes time in the square of this. Longer runs of operators are matched only as far as they are the same.
MAX_OPERATORS_IN_CALL = 2000


class Operator(NamedTuple):
    call: Row
    tensors: dict[tuple[str, str], Tensor]

    @property
    def token(self) -> Hashable:
        return self.call["name"], *(tuple(each.shape) for (role, _), each in self.tensors.items() if role == "output")


class Alignment:
    """Of one rank in each run."""

    def __init__(self, run: Keyed, reference: Keyed, scales: tuple[float, float]) -> None:
        self._rank, self._scales = run.step.rank.number, scales
        self.matched: list[tuple[Operator, Operator]] = []
        self.unmatched: list[Unmatched] = []
        self._own: list[Operator] = []
        own, others = _by_place(run), _by_place(reference)
        for place in dict.fromkeys([*own, *others]) if own and others else ():
            self._line_up(own.get(place, []), others.get(place, []))
        self.matched.sort(key=lambda both: both[0].call["seq"])
        self._own.sort(key=lambda operator: operator.call["seq"])

    def pairs(self, one: Operator, other: Operator, role: str) -> Iterator[Pair]:
        factors = [1 / scale if one.call["phase"] == "backward" else 1.0 for scale in self._scales]
        for port, tensor in one.tensors.items():
            if port[0] == role and port in other.tensors and tensor.numel == other.tensors[port].numel > 0:
                key = Key(tensor.name, role, 0, 0, port[1])
                yield Pair(key, tensor.scaled(factors[0]), other.tensors[port].scaled(factors[1]), [self._rank])

    def origin(self, bad: Tensor, differs: Callable[[Pair], bool]) -> tuple[Row, bool] | None:
        """Follows differing inputs back from a tensor. Returns an operator's call, and whether both runs have it."""
        partners = {one.call["seq"]: other for one, other in self.matched}
        operator, found = self._producer(bad), None
        while operator is not None:
            partner = partners.get(operator.call["seq"])
            found = (operator.call, partner is not None)
            if partner is None:
                makers = (self._producer(each) for (role, _), each in operator.tensors.items() if role == "input")
                suspects = [
                    maker
                    for maker in makers
                    if maker
                    and (other := partners.get(maker.call["seq"]))
                    and any(map(differs, self.pairs(maker, other, "output")))
                ]
                operator = suspects[0] if suspects else None
            else:
                wrong = next(filter(differs, self.pairs(operator, partner, "input")), None)
                operator = self._producer(wrong.run) if wrong else None
        return found

    def _producer(self, tensor: Tensor) -> Operator | None:
        """The last operator before a record that gave out its bits without having been given them, as a view is."""
        for operator in reversed(self._own):
            if operator.call["seq"] < tensor.seq and operator.call["seq"] != tensor.call:
                roles = {role for (role, _), each in operator.tensors.items() if each.hash == tensor.hash}
                if "output" in roles and "input" not in roles:
                    return operator
        return None

    def _line_up(self, own: list[Operator], others: list[Operator]) -> None:
        self._own += own
        mine, theirs = [each.token for each in own], [each.token for each in others]
        if mine == theirs or max(len(mine), len(theirs)) > MAX_OPERATORS_IN_CALL:
            length = next((i for i, (a, b) in enumerate(zip(mine, theirs, strict=False)) if a != b), None)
            blocks = [(0, 0, min(len(mine), len(theirs)) if length is None else length)]
        else:
            blocks = list(difflib.SequenceMatcher(None, mine, theirs, autojunk=False).get_matching_blocks())
        indices = [(first + i, second + i) for first, second, length in blocks for i in range(length)]
        self.matched += [(own[first], others[second]) for first, second in indices]
        for side, operators, reason in ((0, own, ONLY_IN_RUN), (1, others, ONLY_IN_REFERENCE)):
            taken = {both[side] for both in indices}
            left = (each.call for index, each in enumerate(operators) if index not in taken)
            self.unmatched += [
                Unmatched(formatting.place(call["name"], call["module"]), "output", "", reason) for call in left
            ]


def _by_place(keyed: Keyed) -> dict[Hashable, list[Operator]]:
    """An operator of backward belongs to the module call that made its node."""
    calls = keyed.step.calls
    tensors: dict[int, dict[tuple[str, str], Tensor]] = defaultdict(dict)
    for tensor in keyed.step.tensors:
        if tensor.kind == "op":
            tensors[tensor.call][tensor.role, tensor.slot] = tensor
    found: dict[Hashable, list[Operator]] = defaultdict(list)
    for seq, call in calls.items() if tensors else ():
        if call["kind"] == "op" and call["phase"] in ("forward", "backward", "user"):
            outer = keyed.enclosing(call["forward_call"] if call["phase"] == "backward" else seq)
            found[call["phase"], keyed.places.get(outer["seq"]) if outer else None].append(Operator(call, tensors[seq]))
    return found
