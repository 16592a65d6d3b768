"""Whether the calls of a match agree. Who waits for whom depends on that, and so do several checks."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from probe.analysis.alignment.voting import minority, unless_all
from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.collective_call import CollectiveCall, Group, Match

# For these, it is the output whose size all members must agree on.
_SIZED_BY_OUTPUT = ("all_gather", "scatter", "recv")


def _operation(call: CollectiveCall) -> Hashable:
    return "transfer" if call.is_p2p else call.op


def agreed_sizes(row: Row) -> Hashable:
    """Those of a call that its peers' calls must have too."""
    if row["op"] == "all_to_all":
        return None
    column = "output_numels" if row["op"] in _SIZED_BY_OUTPUT else "input_numels"
    return tuple(row[column] or ())


def _gathered_size(call: CollectiveCall) -> Hashable:
    return sum(call.row["output_numels"] or ())


_ASPECTS: dict[str, Callable[[CollectiveCall], Hashable]] = {
    "operation": _operation,
    "size": lambda call: agreed_sizes(call.row),
    "dtype": lambda call: call.row["dtype"],
    "reduce op": lambda call: call.row["reduce_op"],
    "root": lambda call: call.row["root"],
}


@dataclass
class Disagreement:
    """The first aspect in which the calls of a match differ, with each rank's value."""

    aspect: str
    values: dict[int, Hashable]
    culprits: list[int]
    _others: dict[Hashable, set[int]] = field(default_factory=dict)

    def differing_from(self, rank: int) -> set[int]:
        own = self.values.get(rank)
        if own not in self._others:
            self._others[own] = {other for other, value in self.values.items() if value != own}
        return self._others[own]


def disagreement(match: Match) -> Disagreement | None:
    aspects = _ASPECTS
    if _gathers_evenly(match):
        # A list of tensors and one flat tensor may gather the same.
        aspects = aspects | {"size": _gathered_size}
    for aspect, value_of in aspects.items():
        values = {rank: value_of(call) for rank, call in match.items()}
        if aspect == "reduce op":  # an older torch does not always tell it
            values = {rank: value for rank, value in values.items() if value is not None}
        if len(set(values.values())) > 1:
            novel = [rank for rank, call in match.items() if call.is_novel]
            return Disagreement(aspect, values, minority(values) or unless_all(novel, match) or sorted(match))
    return _split_disagreement(match)


def _gathers_evenly(match: Match) -> bool:
    if next(iter(match.values())).op != "all_gather":
        return False
    return len({tuple(call.row["input_numels"] or ()) for call in match.values()}) == 1


def _split_disagreement(match: Match) -> Disagreement | None:
    first = next(iter(match.values()))
    members = first.group.members
    if first.op != "all_to_all":
        return None
    for call in match.values():
        if not len(call.row["input_splits"] or ()) == len(call.row["output_splits"] or ()) == len(members):
            return None
    index = {rank: position for position, rank in enumerate(members)}
    blame: Counter[int] = Counter()
    for sender, sent in match.items():
        for receiver, received in match.items():
            if sent.row["input_splits"][index[receiver]] != received.row["output_splits"][index[sender]]:
                blame.update((sender, receiver))
    if not blame:
        return None
    most = max(blame.values())
    culprits = sorted(rank for rank, count in blame.items() if count == most)
    return Disagreement("splits", {rank: rank for rank in blame}, culprits)


class Mismatch(NamedTuple):
    """A match whose calls disagree."""

    match: Match
    disagreement: Disagreement
    # An earlier one that fitted, though it paired different steps or lines.
    desync: Match | None


class AgreementTracker:
    """Keeps each group's first mismatch. After that one, its ranks are out of step anyway."""

    def __init__(self) -> None:
        self.mismatches: dict[Group, Mismatch] = {}
        self._desyncs: dict[Group, Match] = {}
        self._was_in_step: set[Group] = set()

    @property
    def is_clear(self) -> bool:
        return not self.mismatches and not self._desyncs

    def add(self, match: Match) -> None:
        first = next(iter(match.values()))
        group = first.group
        if group in self.mismatches and _order(self.mismatches[group].match) <= _order(match):
            return
        if found := disagreement(match):
            self.mismatches[group] = Mismatch(match, found, _desync_by(self._desyncs.get(group), found.culprits))
        elif not first.row["group_seq"]:
            return
        elif len(set(positions(match).values())) == 1:
            self._was_in_step.add(group)
            self._desyncs.pop(group, None)
        elif group in self._was_in_step:
            self._desyncs.setdefault(group, match)

    def add_unfinished(self, match: Match) -> None:
        """Some calls never came, but those that did may disagree."""
        if len(match) > 1 and disagreement(match):
            self.add(match)

    def desync(self, group: Group, culprits: list[int]) -> Match | None:
        """The call since which the culprits have been at another step than their peers, though the calls fitted."""
        return _desync_by(self._desyncs.get(group), culprits)


def positions(match: Match) -> dict[int, Hashable]:
    """Where in its program each rank made the call."""
    return {rank: (call.step, call.source) for rank, call in match.items()}


def _order(match: Match) -> tuple[int, int]:
    return min((call.step, call.row["group_seq"] or 0) for call in match.values())


def _desync_by(desync: Match | None, culprits: list[int]) -> Match | None:
    if desync is None:
        return None
    blamed = minority(positions(desync)) or sorted(desync)
    return desync if blamed == culprits else None
