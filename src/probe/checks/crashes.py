"""The check for ranks that raised or died, apart from those that only lost a peer."""

from collections.abc import Hashable, Iterator
from typing import TypedDict

from probe.analysis.alignment.agreement import disagreement
from probe.analysis.alignment.voting import group_by_value
from probe.analysis.alignment.wait_graph import failed_in
from probe.analysis.check import Check
from probe.analysis.finding import Finding, is_fault
from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.rank import Rank
from probe.utils import formatting

MAX_FINDINGS = 5
# A crash comes after all of its rank's rows.
_LAST_SEQ = 1 << 62
_ADVICE_ON_DEATH = {
    None: "a process dies this way from the out-of-memory killer, a signal or a fault in native code: see its log",
    "host lost": "check that host's power, network and system log, and whether it was preempted",
    "terminated": "something asked it to end: a scheduler at its time limit, a launcher, or a person",
}


class CrashEvidence(TypedDict):
    """Of the kind `crash`."""

    error: str | None
    traceback: str | None
    # The ranks that failed or waited because of it.
    victims: list[int]
    hosts: list[str]


class Crashes(Check):
    """Finds the kind `crash`, once for all ranks that failed alike."""

    def provisional(self) -> Iterator[Finding]:
        ranks = self.world.ranks
        failed = [rank for _, rank in sorted(ranks.items()) if rank.state in ("raised", "died")]
        if not failed:
            return
        culprits = {rank.number: _manner(rank) for rank in self._culprits(failed)}
        affected = self.world.wait_graph.waits.keys() | {rank.number for rank in failed}
        victims = sorted(affected - culprits.keys())
        groups = [[ranks[number] for number in numbers] for numbers in group_by_value(culprits)]
        groups.sort(key=lambda group: min(rank.manifest.ending.time_ns for rank in group))
        for group in groups[:MAX_FINDINGS]:
            yield self._describe(group, victims)

    def _culprits(self, failed: list[Rank]) -> list[Rank]:
        waits = self.world.wait_graph.waits
        by_themselves = [rank for rank in failed if rank.number not in waits and not _died_in_mismatch(rank)]
        # A launcher asks the other ranks to end when one has failed.
        by_themselves = [rank for rank in by_themselves if rank.manifest.ending.cause != "terminated"] or by_themselves
        # A death with no time was found afterwards, and a launcher kills the rest when one rank fails.
        certain = list(filter(_is_certain, by_themselves))
        if certain or self._is_waiting_explained():
            return certain
        return by_themselves or [rank for rank in failed if not failed_in(rank)] or failed

    def _is_waiting_explained(self) -> bool:
        """After a hang or a mismatch, ranks that ended while waiting are its victims."""
        faults = filter(is_fault, self.world.findings)
        return any(finding.kind in ("hang", "collective_mismatch") for finding in faults)

    def _describe(self, ranks: list[Rank], victims: list[int]) -> Finding:
        numbers = [rank.number for rank in ranks]
        first = min(ranks, key=lambda rank: (rank.last_step, rank.number))
        ending = first.manifest.ending
        source = ending.source
        where = formatting.line(source) or "unknown"
        if ending.where:
            where = formatting.place(ending.where, formatting.line(source))
        location = f"in {where}" if source else None
        if ending.state == "raised":
            what = f"raised {ending.error}"
            advice = "start from that rank's traceback, which is in this finding's evidence"
        else:
            what = f"died ({ending.error})" if ending.error else "died"
            advice = _ADVICE_ON_DEATH[ending.cause]
            if call := _last_call(first):
                source = first.source_of(call)
                place = formatting.place(call["name"], call["module"], formatting.line(source))
                where = f"after {place}"
                location = f"the last journalled call was {place}"
        hosts = sorted({rank.manifest.host for rank in ranks})
        return Finding.create(
            "crash",
            "error",
            f"crash at step {first.last_step}: {formatting.ranks(numbers)} {what}",
            details=[location, self._victims_line(victims)],
            advice=advice,
            step=first.last_step,
            ranks=numbers,
            where=where,
            source=source,
            evidence=CrashEvidence(error=ending.error, traceback=ending.traceback, victims=victims, hosts=hosts),
            seqs=dict.fromkeys(numbers, _LAST_SEQ),
        )

    def _victims_line(self, victims: list[int]) -> str | None:
        waits = self.world.wait_graph.waits
        waiting = [number for number in victims if number in waits]
        if not waiting:
            return None
        return f"{formatting.ranks(waiting)} then waited in {waits[waiting[0]][0].call.title}"


def _is_certain(rank: Rank) -> bool:
    ending = rank.manifest.ending
    return bool(ending.time_ns) or ending.cause == "host lost"


def _died_in_mismatch(rank: Rank) -> bool:
    """gloo aborts on a size mismatch, and sometimes in the innocent rank."""
    if rank.state != "died":
        return False
    return any(len(call.match) > 1 and disagreement(call.match) for call in rank.unfinished.values())


def _manner(rank: Rank) -> Hashable:
    """Equal for ranks that failed alike. An ending's `error` is `Type: text`."""
    ending = rank.manifest.ending
    error_type = (ending.error or "").partition(":")[0]
    return ending.state, ending.source, error_type


def _last_call(rank: Rank) -> Row | None:
    for step in reversed(rank.steps()):
        if call := step.last_call():
            return call
    return None
