"""Calls that belong together and disagree."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from probe.analysis.alignment.matching import Match
from probe.analysis.alignment.voting import camps, minority, proper_part
from probe.analysis.finding import Finding, Suspect
from probe.analysis.state.collective_call import CollectiveCall, Group
from probe.storage.schema import P2P_OPS
from probe.utils import formatting

# The side whose sizes all members must agree on.
_SIZED_BY = {"all_gather": "output_numels", "scatter": "output_numels", "recv": "output_numels"}
_ADVICE = {
    "operation": "make every rank of the group take the same path: look for a branch on the rank or on local data",
    "size": "pad to a size that all ranks agree on, or exchange the sizes first",
    "dtype": "cast to one dtype on every rank before the call",
    "reduce op": "pass the same op on every rank, and make the calls in one order: sort the keys of a dict or set",
    "root": "pass the same global rank as the root on every rank",
    "splits": "exchange the split sizes first, so that each rank expects what is sent to it",
}


def _sizes(operation: CollectiveCall) -> Hashable:
    if operation.op == "all_to_all":
        return None
    return tuple(operation.row[_SIZED_BY.get(operation.op, "input_numels")] or ())


_ASPECTS: dict[str, Callable[[CollectiveCall], Hashable]] = {
    "operation": lambda operation: "transfer" if operation.op in P2P_OPS else operation.op,
    "size": _sizes,
    "dtype": lambda operation: operation.row["dtype"],
    "reduce op": lambda operation: operation.row["reduce_op"],
    "root": lambda operation: operation.row["root"],
}


@dataclass
class Disagreement:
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
    if next(iter(match.values())).op == "all_gather" and _gathers_evenly(match):
        # A list of tensors and one flat tensor may gather the same.
        aspects = aspects | {"size": lambda operation: sum(operation.row["output_numels"] or ())}
    for aspect, value_of in aspects.items():
        values = {rank: value_of(operation) for rank, operation in match.items()}
        if len(set(values.values())) > 1:
            return Disagreement(aspect, values, minority(values) or _novel(match) or sorted(match))
    return _split_disagreement(match)


def _gathers_evenly(match: Match) -> bool:
    return len({tuple(operation.row["input_numels"] or ()) for operation in match.values()}) == 1


def _novel(match: Match) -> list[int]:
    return proper_part([rank for rank, operation in match.items() if operation.is_novel], match)


def _split_disagreement(match: Match) -> Disagreement | None:
    first = next(iter(match.values()))
    members = first.group.members
    sides = [operation.row[side] for operation in match.values() for side in ("input_splits", "output_splits")]
    if first.op != "all_to_all" or any(len(splits or ()) != len(members) for splits in sides):
        return None
    index = {rank: position for position, rank in enumerate(members)}
    blame = Counter(
        rank
        for sender, sent in match.items()
        for receiver, received in match.items()
        if sent.row["input_splits"][index[receiver]] != received.row["output_splits"][index[sender]]
        for rank in (sender, receiver)
    )
    if not blame:
        return None
    culprits = sorted(rank for rank, count in blame.items() if count == max(blame.values()))
    return Disagreement("splits", {rank: rank for rank in blame}, culprits)


def summary(operation: CollectiveCall) -> str:
    row = operation.row
    if operation.op == "all_to_all":
        what = f"sending {row['input_splits']} and expecting {row['output_splits']} of {row['dtype']}"
    elif row["dtype"]:
        what = f"of {sum(row['input_numels'] or row['output_numels'] or ()):,} x {row['dtype']}"
    else:
        what = None
    root = None if row["root"] is None else f"root {row['root']}"
    call = " ".join(filter(None, (operation.op, what)))
    return formatting.place(call, row["reduce_op"], root, row["module"], formatting.line(operation.source))


class Mismatches:
    """Only a group's first counts: after it, its ranks are out of step."""

    def __init__(self) -> None:
        self._first: dict[Group, tuple[Match, Disagreement, Match | None]] = {}
        self._slips: dict[Group, Match] = {}
        self._in_step: set[Group] = set()

    def check(self, match: Match) -> None:
        first = next(iter(match.values()))
        group = first.group
        if group in self._first and _order(self._first[group][0]) <= _order(match):
            return
        if found := disagreement(match):
            self._first[group] = (match, found, self._slips.get(group))
        elif first.row["group_seq"] and len(set(_positions(match).values())) == 1:
            self._in_step.add(group)
            self._slips.pop(group, None)
        elif first.row["group_seq"] and group in self._in_step:
            self._slips.setdefault(group, match)

    def check_unfinished(self, match: Match) -> None:
        """Some calls never came, but those that did may disagree."""
        if len(match) > 1 and disagreement(match):
            self.check(match)

    def slip(self, group: Group, culprits: list[int]) -> Match | None:
        return _slip_by(self._slips.get(group), culprits)

    def has_mismatch(self, group: Group) -> bool:
        return group in self._first

    def suspects(self) -> list[Suspect]:
        return [_describe(match, found, _slip_by(slip, found.culprits)) for match, found, slip in self._first.values()]


def _order(match: Match) -> tuple[int, int]:
    return min((operation.step, operation.row["group_seq"] or 0) for operation in match.values())


def _positions(match: Match) -> dict[int, Hashable]:
    return {rank: (operation.step, operation.source) for rank, operation in match.items()}


def _slip_by(slip: Match | None, culprits: list[int]) -> Match | None:
    """The call since which the culprits have been at another step than their peers, though the calls fitted."""
    if (
        slip is None
        or len({operation.step for operation in slip.values()}) == len({each.source for each in slip.values()}) == 1
    ):
        return None
    return slip if (minority(_positions(slip)) or sorted(slip)) == culprits else None


def slip_line(slip: Match | None) -> str | None:
    if slip is None:
        return None
    parts = [
        f"{formatting.ranks(camp)} at step {slip[camp[0]].step} ({formatting.line(slip[camp[0]].source)})"
        for camp in camps(_positions(slip))[:3]
    ]
    return f"they fell out of step at {slip[min(slip)].title}, which paired {' with '.join(parts)}"


def first_step(*matches: Match | None) -> int:
    return min(operation.step for match in matches if match for operation in match.values())


def _describe(match: Match, found: Disagreement, slip: Match | None) -> Suspect:
    odd, step = match[found.culprits[0]], first_step(match, slip)
    sides = camps(found.values)
    ops = " against ".join(dict.fromkeys([odd.op, *(match[camp[0]].op for camp in sides)]))
    where = odd.place if found.aspect != "operation" else f"{odd.place}: {ops}"
    is_silent = all(each.completion and not each.completion["error"] for each in match.values())
    message = formatting.lines(
        f"collective mismatch at step {step}: {formatting.verb(found.culprits, 'differs', 'differ')} "
        f"in the {found.aspect} of {odd.place}",
        *(f"{formatting.ranks(camp)} called {summary(match[camp[0]])}" for camp in sides[:4]),
        slip_line(slip),
        "the call completed without an error, so its result is wrong" if is_silent else None,
        f"try: {_ADVICE[found.aspect]}",
    )
    calls = [{"ranks": camp, "call": summary(match[camp[0]]), "source": match[camp[0]].source} for camp in sides]
    evidence = {"differs_in": found.aspect, "group": odd.group.name, "members": list(odd.group.members), "calls": calls}
    finding = Finding("collective_mismatch", "error", step, found.culprits, where, odd.source, message, evidence)
    return Suspect(finding, {rank: operation.seq for rank, operation in (slip or match).items()})
