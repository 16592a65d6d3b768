"""Traces a deadlock or a mismatch back to an exception that only some ranks have had, and have gone on from."""

from collections import defaultdict
from collections.abc import Collection

from probe.analysis.finding import Finding, revised
from probe.analysis.state.rank import RaisedInPass, Rank
from probe.utils import formatting


def traced_back(finding: Finding, involved: Collection[int], ranks: dict[int, Rank]) -> Finding:
    """An exception counts if it came just before the fault, or if the ranks that had it are blamed anyway."""
    assert finding.step is not None
    by_step: dict[int, dict[int, RaisedInPass]] = defaultdict(dict)
    for number in ranks.keys() & involved:
        for raised in ranks[number].raised:
            if _was_caught(raised, ranks[number]) and not _was_followed_by_vote(raised):
                by_step[raised.step][number] = raised
    for step, caught in sorted(by_step.items(), reverse=True):
        is_near = abs(step - finding.step) <= 1
        if len(caught) < len(involved) and (is_near or (step < finding.step and caught.keys() <= set(finding.ranks))):
            return _describe(finding, step, caught)
    return finding


def _was_caught(raised: RaisedInPass, rank: Rank) -> bool:
    return raised.next_call is not None or rank.state == "returned"


def _was_followed_by_vote(raised: RaisedInPass) -> bool:
    """The loop's own collective, which its peers have made at the same line, keeps the ranks in step."""
    call = raised.next_call
    if call is None or call.row["phase"] != "user" or not call.has_succeeded:
        return False
    return all(other.source == call.source and other.step == call.step for other in call.match.values())


def _describe(finding: Finding, step: int, caught: dict[int, RaisedInPass]) -> Finding:
    event = caught[min(caught)].event
    where = formatting.place(event.where, formatting.line(event.source))
    label = finding.kind.replace("_", " ")
    return revised(
        finding,
        headline=f"{label} from step {step}: {formatting.ranks(caught)} caught {event.error} and went on alone",
        details=[f"it was raised in {where}", f"it showed as a {finding.headline}", *finding.details],
        advice="skip a batch on all ranks or on none: all-reduce a flag after the pass, or don't catch the error",
        step=step,
        ranks=sorted(caught),
        where=f"{where}, then {finding.where}",
        source=event.source or finding.source,
        evidence=finding.evidence | {"caught": event.error, "damage_step": finding.step},
    )
