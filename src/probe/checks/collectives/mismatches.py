"""The check for calls that belong together and disagree."""

from collections.abc import Iterator
from typing import TypedDict

from probe.analysis.alignment.agreement import Mismatch, positions
from probe.analysis.alignment.voting import group_by_value
from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.collective_call import CollectiveCall, Match, first_step
from probe.checks.collectives import caught_exceptions, waiting
from probe.utils import formatting

MAX_VERSIONS_SHOWN = 4
MAX_POSITIONS_SHOWN = 3
_ADVICE = {
    "operation": "make every rank of the group take the same path: look for a branch on the rank or on local data",
    "size": "pad to a size that all ranks agree on, or exchange the sizes first",
    "dtype": "cast to one dtype on every rank before the call",
    "reduce op": "pass the same op on every rank, and make the calls in one order: sort the keys of a dict or set",
    "root": "pass the same global rank as the root on every rank",
    "splits": "exchange the split sizes first, so that each rank expects what is sent to it",
}


class CallVersion(TypedDict):
    """The call as some of the ranks made it."""

    ranks: list[int]
    call: str
    source: str | None


class MismatchEvidence(TypedDict):
    """Of the kind `collective_mismatch`."""

    differs_in: str
    group: str
    members: list[int]
    calls: list[CallVersion]


class Mismatches(Check):
    """Finds the kind `collective_mismatch`. It needs no finished step, since a mismatch often keeps one from ending."""

    def provisional(self) -> Iterator[Finding]:
        for mismatch in self.world.agreement.mismatches.values():
            yield caught_exceptions.traced_back(_describe(mismatch), mismatch.match.keys(), self.world.ranks)


def desync_line(desync: Match | None) -> str | None:
    if desync is None:
        return None
    sides = []
    for ranks in group_by_value(positions(desync))[:MAX_POSITIONS_SHOWN]:
        call = desync[ranks[0]]
        sides.append(f"{formatting.ranks(ranks)} at step {call.step} ({formatting.line(call.source)})")
    return f"they fell out of step at {desync[min(desync)].title}, which paired {' with '.join(sides)}"


def _describe(mismatch: Mismatch) -> Finding:
    match, found, desync = mismatch
    odd = match[found.culprits[0]]
    step = first_step(match, desync)
    versions = []
    operations = [odd.op]
    for ranks in group_by_value(found.values):
        call = match[ranks[0]]
        versions.append(CallVersion(ranks=ranks, call=_summary(call), source=call.source))
        operations.append(call.op)
    where = odd.place
    if found.aspect == "operation":
        where += f": {' against '.join(dict.fromkeys(operations))}"
    details: list[str | None] = []
    for version in versions[:MAX_VERSIONS_SHOWN]:
        details.append(f"{formatting.ranks(version['ranks'])} called {version['call']}")
    details.append(desync_line(desync))
    if all(call.has_succeeded for call in match.values()):
        details.append("the call completed without an error, so its result is wrong")
    who = formatting.verb(found.culprits, "differs", "differ")
    return Finding.create(
        "collective_mismatch",
        "error",
        f"collective mismatch at step {step}: {who} in the {found.aspect} of {odd.place}",
        details=details,
        advice=waiting.thread_advice(match.values()) or _ADVICE[found.aspect],
        step=step,
        ranks=found.culprits,
        where=where,
        source=odd.source,
        evidence=MismatchEvidence(
            differs_in=found.aspect, group=odd.group.name, members=list(odd.group.members), calls=versions
        ),
        seqs={rank: call.seq for rank, call in (desync or match).items()},
    )


def _summary(call: CollectiveCall) -> str:
    row = call.row
    text = call.op
    if call.op == "all_to_all":
        text += f" sending {row['input_splits']} and expecting {row['output_splits']} of {row['dtype']}"
    elif row["dtype"]:
        text += f" of {sum(row['input_numels'] or row['output_numels'] or ()):,} x {row['dtype']}"
    root = None if row["root"] is None else f"root {row['root']}"
    return formatting.place(text, row["reduce_op"], root, *call.origin)
