"""Compares two stored runs: matches their worlds and ranks, compares each world, and gathers the outcome."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from probe.analysis import offline
from probe.analysis.finding import Finding, by_severity, in_world
from probe.comparison import table
from probe.comparison.compare_run import RunComparison
from probe.comparison.findings.caveats import caveats
from probe.comparison.numerics.noise_floor import NoiseFloors
from probe.comparison.pairing.name_rules import NameRules
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.utils import formatting
from probe.utils.errors import ProbeError
from probe.utils.ranges import Ranges


@dataclass
class Compared:
    """The outcome of comparing two runs."""

    # Errors first.
    findings: list[Finding]
    # One row for each matched tensor, and one for each that has no partner.
    table: pa.Table
    unmatched: pa.Table
    # The steps that were compared.
    steps: list[int]
    # Whether all that was compared has the same bits.
    is_identical: bool


class _MatchedWorld(NamedTuple):
    """The ranks of one world, in both runs."""

    name: str
    run: list[StoredRank]
    reference: list[StoredRank]
    # The ranks that are left out, because only one of the two has dumped them.
    skipped_ranks: list[int]


def compare(
    run: StoredRun, reference: StoredRun, noise: StoredRun | None, names: Mapping[str, str], steps: Ranges
) -> Compared:
    """The arguments are those of `probe.compare`. A comparison that fails raises ProbeError, and gives no verdict."""
    rules = NameRules(names)
    comparisons = []
    findings = []
    for world in _match_worlds(run, reference):
        if world.skipped_ranks:
            findings.append(_skipped_ranks_finding(world.skipped_ranks))
        try:
            floors_by_step = _measure_noise(noise, world, names, steps)
            comparison = RunComparison(world.name, world.run, world.reference, rules)
            comparison.compare(steps, floors_by_step)
            findings += _findings_of(comparison, names_world=len(run.worlds) > 1)
        except ProbeError:
            raise
        except Exception as error:  # the files may be anyone's, and hold values that no recorder writes
            problem = formatting.error_summary(error)
            raise ProbeError(f"the rows make no sense ({problem}). Run probe check on both runs.") from error
        comparisons.append(comparison)

    findings += offline.about_damage(run.damage)
    findings += offline.about_damage(reference.damage)
    findings += _unmatched_world_findings(run, reference)
    findings += unused_rule_findings(rules)
    return _gather(comparisons, findings)


def unused_rule_findings(rules: NameRules) -> list[Finding]:
    findings = []
    for rule in sorted(rules.unused):
        headline = f"the rule for {rule!r} in names matched nothing in the run"
        findings.append(Finding.create("unmatched_pattern", "warning", headline, where="names"))
    return findings


def _match_worlds(run: StoredRun, reference: StoredRun) -> list[_MatchedWorld]:
    """By name, unless each run has only one."""
    for stored in (run, reference):
        if not stored.ranks:
            raise ProbeError(f"no rank has recorded anything in {stored.store}. Give a run that has.")
    if len(run.worlds) == len(reference.worlds) == 1:
        (name,) = run.worlds
        return [_match_ranks(name, run.ranks, reference.ranks)]
    common = [name for name in run.worlds if name in reference.worlds]
    if not common:
        raise ProbeError(
            f"the run has the worlds {', '.join(run.worlds)}, and the reference {', '.join(reference.worlds)}. "
            "Name them alike in attach."
        )
    return [_match_ranks(name, run.worlds[name], reference.worlds[name]) for name in common]


def _match_ranks(name: str, run: list[StoredRank], reference: list[StoredRank]) -> _MatchedWorld:
    """A dump of some ranks is not a job with fewer ranks, so only the ranks that both have are compared."""
    run_numbers = {rank.keys.rank for rank in run}
    reference_numbers = {rank.keys.rank for rank in reference}
    common = run_numbers & reference_numbers
    if not common or not (_may_lack_ranks(run) or _may_lack_ranks(reference)):
        return _MatchedWorld(name, run, reference, skipped_ranks=[])
    return _MatchedWorld(
        name,
        run=[rank for rank in run if rank.keys.rank in common],
        reference=[rank for rank in reference if rank.keys.rank in common],
        skipped_ranks=sorted(run_numbers ^ reference_numbers),
    )


def _may_lack_ranks(ranks: list[StoredRank]) -> bool:
    manifest = ranks[0].manifest
    return manifest.may_have_peers and (len(ranks) == 1 or len(ranks) < manifest.world_size)


def _measure_noise(
    noise: StoredRun | None, world: _MatchedWorld, names: Mapping[str, str], steps: Ranges
) -> dict[int, NoiseFloors]:
    if noise is None:
        return {}
    ranks = noise.ranks if len(noise.worlds) == 1 else noise.worlds.get(world.name, [])
    # Rules of its own, so that a rule which matches only here is still reported as unused.
    floors_by_step = RunComparison(world.name, ranks, world.reference, NameRules(names)).measure_noise(steps)
    if not floors_by_step:
        raise ProbeError(f"{noise.store} has nothing in common with the reference. Give a rerun as noise.")
    return floors_by_step


def _findings_of(comparison: RunComparison, *, names_world: bool) -> list[Finding]:
    findings = [root_cause.finding() for root_cause in comparison.root_causes]
    findings += caveats(comparison)
    if names_world:
        return [in_world(finding, comparison.world) for finding in findings]
    return findings


def _skipped_ranks_finding(ranks: list[int]) -> Finding:
    headline = f"nothing is compared on {formatting.ranks(ranks)}, which only one of the two has"
    return Finding.create("not_compared", "warning", headline, ranks=ranks, where="ranks")


def _unmatched_world_findings(run: StoredRun, reference: StoredRun) -> list[Finding]:
    if len(run.worlds) == len(reference.worlds) == 1:
        return []
    findings = []
    for name in sorted(run.worlds.keys() ^ reference.worlds.keys()):
        headline = f"world {name} is in only one of the runs"
        findings.append(Finding.create("not_compared", "warning", headline, where="worlds"))
    return findings


def _gather(comparisons: list[RunComparison], findings: list[Finding]) -> Compared:
    tables = [table.SCHEMA.empty_table()]
    unmatched_rows = []
    steps: set[int] = set()
    for comparison in comparisons:
        tables += comparison.tables
        steps.update(comparison.steps)
        for tensor, num_steps in sorted(comparison.unmatched.items()):
            unmatched_rows.append((comparison.world, *tensor, num_steps))
    return Compared(
        findings=by_severity(findings),
        table=pa.concat_tables(tables),
        unmatched=table.from_rows(unmatched_rows, table.UNMATCHED_SCHEMA),
        steps=sorted(steps),
        is_identical=all(comparison.is_identical for comparison in comparisons),
    )
