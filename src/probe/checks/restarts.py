"""Tells what ended the attempts before this one, so that a restart hides nothing."""

import contextlib
from collections import defaultdict
from typing import NamedTuple, TypedDict

import pydantic

from probe.analysis.finding import Finding, Severity, is_fault
from probe.checks import registry
from probe.storage import orders
from probe.storage.orders import Cause
from probe.storage.reader.stored_run import StoredRun
from probe.utils import formatting
from probe.utils.errors import ProbeError

MAX_ATTEMPTS = 20
MAX_CAUSES = 3
# A fault on more hosts than this says nothing about any of them.
MAX_HOSTS_BLAMED = 2


class RestartEvidence(TypedDict):
    """Of the kind `restart`."""

    attempt: int
    # Of its errors, the root cause first.
    kinds: list[str]
    steps: list[int | None]
    ranks: list[list[int]]
    hosts: list[str]


class _Ended(NamedTuple):
    attempt: int
    causes: list[Cause]
    # Those of the first cause's ranks, and all of the attempt's.
    blamed_hosts: set[str]
    hosts: set[str]
    states: set[str]


def findings(run: StoredRun, *, resumes: bool) -> list[Finding]:
    """Of the attempts since the last one that ran to its end. That one, and all before it, were other jobs."""
    ended = []
    for attempt in [number for number in reversed(run.attempts) if number < run.attempt][:MAX_ATTEMPTS]:
        try:
            earlier = StoredRun(run.store, attempt)
        except ProbeError:
            break
        states = {rank.manifest.ending.state for rank in earlier.ranks}
        if states == {"returned"}:
            break
        if states:
            ended.append(_ended(earlier, set(states), resumes))
    return [*_about_hosts(ended), *map(_describe, ended)]


def _ended(run: StoredRun, states: set[str], resumes: bool) -> _Ended:
    causes_by_world = _causes(run, resumes)
    blamed = set()
    for world, causes in causes_by_world.items():
        culprits = causes[0].ranks if causes else ()
        blamed |= {rank.manifest.host for rank in run.worlds[world] if rank.keys.rank in culprits}
    causes = [cause for own in causes_by_world.values() for cause in own][:MAX_CAUSES]
    return _Ended(run.attempt, causes, blamed, {rank.manifest.host for rank in run.ranks}, states)


def _causes(run: StoredRun, resumes: bool) -> dict[str, list[Cause]]:
    """By world. If the watcher has seen the attempt to its end, no row is read again."""
    stored = {world: orders.read(run.store, run.attempt, world) for world in run.worlds}
    final = {world: last.errors for world, last in stored.items() if last is not None and last.is_final}
    if len(final) == len(stored):
        return final
    verdicts = registry.judge_run(run, resumes=resumes)
    return {world: causes_of(verdict.findings) for world, verdict in verdicts.items()}


def causes_of(findings: list[Finding]) -> list[Cause]:
    """The first errors. A crash or a hang that followed from one is listed too, since that has ended the attempt."""
    causes = []
    for error in list(filter(is_fault, findings))[:MAX_CAUSES]:
        causes.append(Cause(kind=error.kind, step=error.step, ranks=error.ranks, headline=error.headline))
        consequences = error.evidence.get("consequences")
        for entry in consequences if isinstance(consequences, list) else ():
            # A pattern, since a user's check may put anything under this key.
            match entry:
                case {"kind": "crash" | "hang"}:
                    with contextlib.suppress(pydantic.ValidationError):
                        causes.append(Cause.model_validate(entry))
    return causes[:MAX_CAUSES]


def _describe(ended: _Ended) -> Finding:
    severity: Severity = "warning" if ended.causes else "info"
    if ended.causes:
        headline = f"attempt {ended.attempt} ended after {ended.causes[0].headline}"
    elif ended.states & {"interrupted", "stopped"}:
        headline = f"attempt {ended.attempt} was ended from outside, and had no error"
    else:
        headline = f"attempt {ended.attempt} has no error, and no known end"
    hosts = sorted(ended.blamed_hosts)
    return Finding.create(
        "restart",
        severity,
        headline,
        details=[f"then {cause.headline}" for cause in ended.causes[1:]],
        advice=f"for the whole verdict: probe check --attempt {ended.attempt}" if ended.causes else None,
        where=f"attempt {ended.attempt}",
        evidence=RestartEvidence(
            attempt=ended.attempt,
            kinds=[cause.kind for cause in ended.causes],
            steps=[cause.step for cause in ended.causes],
            ranks=[cause.ranks for cause in ended.causes],
            hosts=hosts,
        ),
    )


def _about_hosts(ended: list[_Ended]) -> list[Finding]:
    """On a single host, every fault is that host's."""
    attempts_by_host = defaultdict(list)
    telling = [own for own in ended if 0 < len(own.blamed_hosts) <= min(MAX_HOSTS_BLAMED, len(own.hosts) - 1)]
    for own in telling:
        for host in own.blamed_hosts:
            attempts_by_host[host].append(own.attempt)
    return [
        Finding.create(
            "suspect_host",
            "warning",
            f"host {host} had the ranks at fault in {len(attempts)} of {len(ended)} earlier attempts",
            details=[f"those are the attempts {formatting.numbers(attempts)}"],
            advice="leave that host out and test it, unless its ranks alone do something, such as saving checkpoints",
            where=host,
            evidence={"host": host, "attempts": sorted(attempts)},
        )
        for host, attempts in sorted(attempts_by_host.items())
        if len(attempts) > 1 and 2 * len(attempts) >= len(telling)
    ]
