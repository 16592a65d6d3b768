"""What the checks about waiting ranks share: their time limits, evidence and lines of text."""

from collections.abc import Iterable

from typing_extensions import NotRequired, TypedDict

from probe.analysis.alignment.matching import absent_from
from probe.analysis.alignment.voting import group_by_value
from probe.analysis.alignment.wait_graph import Wait
from probe.analysis.finding import Finding, Severity
from probe.analysis.ingest.rank_updates import function_at
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.checks.collectives.stuck_stacks import activity_of, telling_frames
from probe.storage.events import Stall
from probe.utils import formatting

# A shorter wait is no news.
SLOW_AFTER_S = 8.0
DEFAULT_TIMEOUT_S = 1800.0
MAX_WAITS_SHOWN = 6
MAX_ERRORS_LISTED = 20

# Ranks that wait alike: `in` which call, and `for` which ranks.
WaitingRanks = TypedDict("WaitingRanks", {"ranks": list[int], "in": str, "source": str | None, "for": list[int]})


class RankStack(TypedDict):
    """Ranks that stand at the same place."""

    ranks: list[int]
    frames: list[str]


class RankError(TypedDict):
    """Ranks that ended at the same place, with an error of the same type. The texts are the first one's."""

    ranks: list[int]
    error: str
    traceback: str | None


class HangEvidence(TypedDict):
    """Of the kind `hang`. A wait that is over has only `stack`."""

    waits: NotRequired[list[WaitingRanks]]
    stacks: NotRequired[list[RankStack]]
    # What the ranks raised or died of in the end, such as the back end's timeout.
    errors: NotRequired[list[RankError]]
    # Of the first culprit, where it is busy outside any collective.
    stack: NotRequired[list[str]]


def timeout_s(rank: Rank) -> float:
    return rank.manifest.hang_timeout_s or DEFAULT_TIMEOUT_S


def slow_after_s(rank: Rank) -> float:
    return min(SLOW_AFTER_S, timeout_s(rank) / 4)


def earliest(calls: Iterable[CollectiveCall]) -> CollectiveCall:
    return min(calls, key=lambda call: (call.step, call.rank))


def blame_for_return(waiting: CollectiveCall, returned: set[int]) -> list[int]:
    """Those that made the call or those that returned without it, whichever are fewer."""
    absent = absent_from(waiting) & returned
    present = set(waiting.match)
    if len(present) < len(absent):
        return sorted(present)
    if len(present) == len(absent) and waiting.is_novel:
        return sorted(absent | present)
    return sorted(absent)


def thread_advice(calls: Iterable[CollectiveCall]) -> str | None:
    thread = next((call.thread for call in calls if call.thread), None)
    return thread and f"give the thread {thread} a process group of its own, for two threads take turns at random"


def stall_advice(stall: Stall | None, rank: Rank) -> str:
    """`hang_timeout` is named only to those who have it."""
    activity = activity_of(stall) if stall else None
    advice = activity.advice if activity else "look at that line: a data loader, a lock, a file system"
    timeout = "hang_timeout" if rank.manifest.hang_timeout_s else "the process group's timeout"
    return f"{advice}. If it is only slow, raise {timeout}"


def describe_late_ranks(
    waiting: CollectiveCall,
    culprits: list[int],
    stall: Stall | None,
    waited_s: float,
    severity: Severity,
    advice: str | None = None,
) -> Finding:
    """The culprits are busy outside any collective, or with the severity `info` were. `stall` is the first one's."""
    if severity == "info":
        state = f"{formatting.verb(culprits, 'was', 'were')} busy outside any collective"
    else:
        state = f"{formatting.verb(culprits, 'is', 'are')} stuck outside any collective"
    where = waiting.place
    source = waiting.source
    if stall and stall.source:
        source = stall.source
        line = formatting.line(source)
        state += f" at {line}"
        where = f"{formatting.place(function_at(source, stall.frames) or '', line)}, awaited in {waiting.place}"
    activity = activity_of(stall) if stall else None
    if activity:
        state += f", {activity.name}"
    label = "hang" if severity == "error" else "long wait"
    return Finding.create(
        "hang",
        severity,
        f"{label} at step {waiting.step}: {state}",
        details=[
            f"rank {waiting.rank} waited for {waited_s:.0f} s or more in {waiting.place}",
            *stack_lines(culprits[0], stall),
        ],
        advice=advice,
        step=waiting.step,
        ranks=culprits,
        where=where,
        source=source,
        evidence=HangEvidence(stack=stall.frames) if stall else None,
    )


def wait_lines(waits: dict[int, Wait]) -> list[str]:
    texts = {}
    for number, wait in waits.items():
        texts[number] = wait.call.place
        if wait.needs:
            texts[number] += f" for {formatting.ranks(wait.needs)}"
    groups = group_by_value(texts)[:MAX_WAITS_SHOWN]
    return [f"{formatting.verb(ranks, 'waits', 'wait')} in {texts[ranks[0]]}" for ranks in groups]


def stack_lines(number: int, stall: Stall | None) -> list[str]:
    if stall is None:
        return [f"rank {number} reported no stack: it is not recorded, or holds the interpreter's lock in native code"]
    frames = [f"  {frame}" for frame in telling_frames(stall)]
    return [f"rank {number}'s stack, innermost last:", *frames]


def hang_evidence(waits: dict[int, Wait], ranks: dict[int, Rank]) -> HangEvidence:
    calls = {number: (wait.call.title, wait.call.source, frozenset(wait.needs)) for number, wait in waits.items()}
    waiting: list[WaitingRanks] = []
    for group in group_by_value(calls):
        title, source, needs = calls[group[0]]
        waiting.append({"ranks": group, "in": title, "source": source, "for": sorted(needs)})
    frames = {number: tuple(rank.stall.frames) for number, rank in ranks.items() if rank.stall}
    stacks = [RankStack(ranks=group, frames=list(frames[group[0]])) for group in group_by_value(frames)]
    evidence = HangEvidence(waits=waiting, stacks=stacks)
    if errors := _errors(ranks):
        evidence["errors"] = errors
    return evidence


def _errors(ranks: dict[int, Rank]) -> list[RankError]:
    """A rank that has raised is no longer stalled, so its traceback is all that is left of its stack."""
    manners = {}
    for number, rank in ranks.items():
        ending = rank.manifest.ending
        if ending.error:
            manners[number] = (ending.source, ending.error.partition(":")[0])
    errors = []
    for group in group_by_value(manners)[:MAX_ERRORS_LISTED]:
        ending = ranks[group[0]].manifest.ending
        errors.append(RankError(ranks=group, error=ending.error or "", traceback=ending.traceback))
    return errors


def wait_seqs(waits: dict[int, Wait]) -> dict[int, int]:
    return {number: wait.call.seq for number, wait in waits.items()}
