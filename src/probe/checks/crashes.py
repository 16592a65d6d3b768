"""Ranks that raised or died, apart from those that only lost a peer."""

from probe.analysis.alignment.voting import camps
from probe.analysis.alignment.wait_graph import WaitGraph, failed_in
from probe.analysis.finding import Finding, Suspect
from probe.analysis.state.rank import Rank
from probe.checks.collectives.mismatches import disagreement
from probe.storage.manifest import Ending
from probe.utils import formatting

MAX_FINDINGS = 5
# Rows of a rank that died are ordered before nothing.
_LAST_SEQ = 1 << 62
_ADVICE = {
    None: "a process dies this way from the out-of-memory killer, a signal or a fault in native code: see its log",
    "host lost": "check that host's power, network and system log, and whether it was preempted",
    "terminated": "something asked it to end: a scheduler at its time limit, a launcher, or a person",
}


def crashes(graph: WaitGraph, *, waiting_is_explained: bool) -> list[Suspect]:
    """`waiting_is_explained`: a hang or a mismatch was found, so ranks that ended while waiting are its victims."""
    failed = {
        number: rank for number, rank in sorted(graph.ranks.items()) if rank.manifest.ending.state in ("raised", "died")
    }
    own = {number: rank for number, rank in failed.items() if _failed_by_itself(rank, graph)}
    # A launcher asks the other ranks to end when one has failed.
    own = {number: rank for number, rank in own.items() if rank.manifest.ending.cause != "terminated"} or own
    # A death with no time was found afterwards, and a launcher kills the rest when one rank fails.
    timed = {number: rank for number, rank in own.items() if _is_certain(rank.manifest.ending)}
    if waiting_is_explained:
        culprits = timed
    else:
        culprits = timed or own or {n: rank for n, rank in failed.items() if not failed_in(rank)} or failed
    kinds = {number: _kind(rank) for number, rank in culprits.items()}
    groups = sorted(camps(kinds), key=lambda camp: min(culprits[number].manifest.ending.time_ns for number in camp))
    victims = sorted((failed.keys() | graph.waits.keys()) - culprits.keys())
    return [_describe([culprits[number] for number in camp], victims, graph) for camp in groups[:MAX_FINDINGS]]


def _failed_by_itself(rank: Rank, graph: WaitGraph) -> bool:
    return rank.number not in graph.waits and not _in_mismatch(rank)


def _is_certain(ending: Ending) -> bool:
    return bool(ending.time_ns) or ending.cause == "host lost"


def _in_mismatch(rank: Rank) -> bool:
    """gloo aborts on a size mismatch, and sometimes in the innocent rank."""
    is_dead = rank.manifest.ending.state == "died"
    return is_dead and any(len(each.match) > 1 and disagreement(each.match) for each in rank.unfinished.values())


def _kind(rank: Rank) -> tuple[str, str | None, str]:
    ending = rank.manifest.ending
    return ending.state, ending.source, (ending.error or "").partition(":")[0]


def _describe(ranks: list[Rank], victims: list[int], graph: WaitGraph) -> Suspect:
    first, numbers = min(ranks, key=lambda rank: (rank.last_step, rank.number)), [rank.number for rank in ranks]
    ending, source, name = first.manifest.ending, first.manifest.ending.source, first.manifest.ending.where
    last = None
    if ending.state == "raised":
        what, advice = f"raised {ending.error}", "start from that rank's traceback, which is in this finding's evidence"
    else:
        what = f"died{f' ({ending.error})' if ending.error else ''}"
        advice = _ADVICE[ending.cause]
        last = next(
            (
                step.calls.slice(step.calls.num_rows - 1).to_pylist()[0]
                for step in reversed(first.steps())
                if step.calls.num_rows
            ),
            None,
        )
    where = formatting.place(name, formatting.line(source)) if name else formatting.line(source) or "unknown"
    if last:
        source = first.sources.get(last["stack"])
        where = f"after {formatting.place(last['name'], last['module'], formatting.line(source))}"
    waits = [graph.waits[number][0].operation for number in victims if number in graph.waits]
    message = formatting.lines(
        f"crash at step {first.last_step}: {formatting.ranks(numbers)} {what}",
        f"the last journalled call was {where.removeprefix('after ')}" if last else f"in {where}" if source else None,
        f"{formatting.ranks(each.rank for each in waits)} then waited in {waits[0].title}" if waits else None,
        f"try: {advice}",
    )
    evidence: dict[str, object] = {"error": ending.error, "traceback": ending.traceback, "victims": victims}
    evidence["hosts"] = sorted({rank.manifest.host for rank in ranks})
    finding = Finding("crash", "error", first.last_step, numbers, where, source, message, evidence)
    return Suspect(finding, dict.fromkeys(numbers, _LAST_SEQ))
