"""The check for ranks that raised or died, apart from those that only lost a peer."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypedDict

from probe.analysis.alignment.agreement import disagreement
from probe.analysis.alignment.kills import failed_in
from probe.analysis.alignment.voting import group_by_value
from probe.analysis.check import Check
from probe.analysis.finding import Finding, is_fault
from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.rank import Rank
from probe.checks import device_health, memory_growth
from probe.utils import formatting

MAX_FINDINGS = 5
# A crash comes after all of its rank's rows.
_LAST_SEQ = 1 << 62
_FAULT_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
_ADVICE_BY_SIGNAL = {
    "SIGKILL": "look for the out-of-memory killer in that host's kernel log, and for a kill in the scheduler's",
    "SIGSEGV": "native code that this line calls has touched memory that is not its own: check its inputs and versions",
    "SIGBUS": "a mapped file has shrunk, or shared memory is full: check /dev/shm and the files that are read there",
    "SIGFPE": "native code that this line calls has divided an integer by zero: look for an empty tensor",
    "SIGILL": "a library was built for another processor: install a build for that host's",
    "SIGABRT": "native code has given up: its last words are in that rank's log",
}
_ADVICE_ON_DEATH = {
    None: "a process dies this way from the out-of-memory killer, a signal or a fault in native code: see its log",
    "host lost": "check that host's power, network and system log, and whether it was preempted",
    "terminated": "something asked it to end: a scheduler at its time limit, a launcher, or a person",
}


class CrashEvidence(TypedDict):
    """Of the kind `crash`."""

    error: str | None
    signal: str | None
    traceback: str | None
    # The ranks that failed or waited because of it.
    victims: list[int]
    hosts: list[str]


class _Place(NamedTuple):
    where: str
    source: str | None
    line: str | None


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
        if faulty := [rank for rank in failed if _has_own_fault(rank)]:
            return faulty
        by_themselves = [rank for rank in failed if rank.number not in waits and not _died_in_mismatch(rank)]
        if self._is_waiting_explained():
            by_themselves = [rank for rank in by_themselves if rank.manifest.ending.cause != "terminated"]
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
        growth = _growth(first)
        place = _place(first, growth.source)
        if ending.state == "raised":
            what = f"raised {ending.error}"
        else:
            what = f"died ({ending.error})" if ending.error else "died"
        doubt = None
        if ending.signal == "SIGKILL":
            doubt = "no handler ran, so it may also have been another signal, or a call of os._exit"
        advice = device_health.HARDWARE_ADVICE if device_health.has_failed(first) else growth.advice or _advice(first)
        hosts = sorted({rank.manifest.host for rank in ranks})
        return Finding.create(
            "crash",
            "error",
            f"crash at step {first.last_step}: {formatting.ranks(numbers)} {what}",
            details=[place.line, *growth.lines, *_device_lines(first), doubt, self._victims_line(victims)],
            advice=advice,
            step=first.last_step,
            ranks=numbers,
            where=place.where,
            source=place.source,
            evidence=CrashEvidence(
                error=ending.error, signal=ending.signal, traceback=ending.traceback, victims=victims, hosts=hosts
            ),
            seqs=dict.fromkeys(numbers, _LAST_SEQ),
        )

    def _victims_line(self, victims: list[int]) -> str | None:
        waits = self.world.wait_graph.waits
        waiting = [number for number in victims if number in waits]
        if not waiting:
            return None
        return f"{formatting.ranks(waiting)} then waited in {waits[waiting[0]][0].call.title}"


def _has_own_fault(rank: Rank) -> bool:
    """Its peers may well raise errors of their own over that."""
    return device_health.has_failed(rank) or rank.manifest.ending.signal in _FAULT_SIGNALS


def _place(rank: Rank, growth_source: str | None) -> _Place:
    """Where it ended. For a death without a stack, the last that is known."""
    ending = rank.manifest.ending
    if ending.state == "raised" or ending.source:
        line = formatting.line(ending.source)
        where = formatting.place(ending.where, line) if ending.where else line or "unknown"
        return _Place(where, ending.source, f"in {where}" if ending.source else None)
    if source := (rank.stall.source if rank.stall else None) or growth_source:
        return _Place(f"at {formatting.line(source)}", source, f"it was last seen at {formatting.line(source)}")
    if call := _last_call(rank):
        source = rank.source_of(call)
        place = formatting.place(call["name"], call["module"], formatting.line(source))
        return _Place(f"after {place}", source, f"the last journalled call was {place}")
    return _Place("unknown", None, None)


def _growth(rank: Rank) -> memory_growth.Growth:
    """Told if an error speaks of memory, or if the rank was killed without a word."""
    ending = rank.manifest.ending
    place = memory_growth.exhausted_place(ending.error)
    if ending.state == "died" and ending.cause is None and ending.signal in (None, "SIGKILL"):
        place = "host"
    return memory_growth.describe(rank, place) if place else memory_growth.Growth([])


def _advice(rank: Rank) -> str:
    ending = rank.manifest.ending
    if ending.state == "raised":
        return "start from that rank's traceback, which is in this finding's evidence"
    return _ADVICE_BY_SIGNAL.get(ending.signal or "") or _ADVICE_ON_DEATH[ending.cause]


def _device_lines(rank: Rank) -> list[str]:
    if device_health.is_device_error(rank.manifest.ending.error):
        return [device_health.line(rank)]
    return device_health.trouble_lines([rank])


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
    # SIGTERM finds each rank at another line.
    source = None if ending.cause == "terminated" else ending.source
    return ending.state, source, error_type


def _last_call(rank: Rank) -> Row | None:
    for step in reversed(rank.steps()):
        if call := step.last_call():
            return call
    return None
