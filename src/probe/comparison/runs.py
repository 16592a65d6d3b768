"""Compares two stored runs."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from probe.analysis import offline
from probe.analysis.finding import Finding, by_severity, in_world
from probe.comparison import table
from probe.comparison.compare_run import ComparedWorld
from probe.comparison.findings.caveats import caveats
from probe.comparison.pairing.names import NameMap
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.utils import formatting
from probe.utils.errors import ProbeError
from probe.utils.ranges import Ranges


@dataclass
class Compared:
    findings: list[Finding]
    table: pa.Table
    unmatched: pa.Table
    steps: list[int]
    is_identical: bool


def compare(
    run: StoredRun, reference: StoredRun, noise: StoredRun | None, names: Mapping[str, str], steps: Ranges
) -> Compared:
    name_map, worlds, findings = NameMap(names), [], []
    for name, own, others in _worlds(run, reference):
        floors, (own, others, left_out) = {}, _dumped_in_both(own, others)
        if left_out:
            message = f"nothing is compared on {formatting.ranks(left_out)}, which only one of the two has"
            findings.append(Finding("not_compared", "warning", None, left_out, "ranks", None, message))
        try:
            if noise is not None:
                healthy = ComparedWorld(name, _partner(noise, name), others, NameMap(names), {})
                if not (floors := healthy.noise_floors(steps)):
                    raise ProbeError(f"{noise.store} has nothing in common with the reference. Give a rerun as noise.")
            worlds.append(world := ComparedWorld(name, own, others, name_map, floors))
            world.compare(steps)
        except ProbeError:
            raise
        except Exception as error:  # the files may be anyone's, and hold values that no recorder writes
            problem = formatting.error_summary(error)
            raise ProbeError(f"the rows make no sense ({problem}). Run probe check on both runs.") from error
        found = [*(each.finding() for each in world.suspects), *caveats(world)]
        findings += [in_world(each, name) for each in found] if len(run.worlds) > 1 else found
    findings += [*offline.about_files(run), *offline.about_files(reference), *_lone_worlds(run, reference)]
    for rule in sorted(name_map.unused):
        message = f"the rule for {rule!r} in names matched nothing in the run"
        findings.append(Finding("unmatched_pattern", "warning", None, [], "names", None, message))
    unmatched = [(world.name, *left, count) for world in worlds for left, count in sorted(world.unmatched.items())]
    return Compared(
        by_severity(findings),
        pa.concat_tables([table.table([]), *(rows for world in worlds for rows in world.tables)]),
        table.table(unmatched, table.UNMATCHED),
        sorted({step for world in worlds for step in world.steps}),
        all(world.is_identical for world in worlds),
    )


def _worlds(run: StoredRun, reference: StoredRun) -> list[tuple[str, list[StoredRank], list[StoredRank]]]:
    for each in (run, reference):
        if not each.ranks:
            raise ProbeError(f"no rank has recorded anything in {each.store}. Give a run that has.")
    if len(run.worlds) == len(reference.worlds) == 1:
        return [(next(iter(run.worlds)), run.ranks, reference.ranks)]
    found = [(name, ranks, reference.worlds[name]) for name, ranks in run.worlds.items() if name in reference.worlds]
    if not found:
        own, others = (", ".join(each.worlds) for each in (run, reference))
        raise ProbeError(f"the run has the worlds {own}, and the reference {others}. Name them alike in attach.")
    return found


def _dumped_in_both(
    own: list[StoredRank], others: list[StoredRank]
) -> tuple[list[StoredRank], list[StoredRank], list[int]]:
    """And the ranks left out. A dump of some ranks is not a job with fewer."""
    numbers = [{rank.keys.rank for rank in ranks} for ranks in (own, others)]
    is_partial = any(
        ranks[0].manifest.may_have_peers and (len(ranks) == 1 or len(ranks) < ranks[0].manifest.world_size)
        for ranks in (own, others)
    )
    if not is_partial or not (common := numbers[0] & numbers[1]):
        return own, others, []
    own, others = ([rank for rank in ranks if rank.keys.rank in common] for ranks in (own, others))
    return own, others, sorted(numbers[0] ^ numbers[1])


def _partner(noise: StoredRun, name: str) -> list[StoredRank]:
    return noise.ranks if len(noise.worlds) == 1 else noise.worlds.get(name, [])


def _lone_worlds(run: StoredRun, reference: StoredRun) -> list[Finding]:
    names = (run.worlds.keys() ^ reference.worlds.keys()) if max(len(run.worlds), len(reference.worlds)) > 1 else set()
    message = "world {} is in only one of the runs"
    return [
        Finding("not_compared", "warning", None, [], "worlds", None, message.format(each)) for each in sorted(names)
    ]
