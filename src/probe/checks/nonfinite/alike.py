"""Finds the ranks of a large world whose non-finite records are those of another, so that few have to be unpacked."""

from collections import defaultdict
from collections.abc import Hashable

from probe.analysis.state.global_step import GlobalStep
from probe.analysis.world import World
from probe.checks.nonfinite.origin import Origin

# A value is expected if a healthy peer has it too, so one is not enough.
NUM_FOLLOWED = 2


def alike_ranks(step: GlobalStep, world: World) -> dict[int, int]:
    """Each with a rank of its cohort that has the same bits in the same places, and has had as many before."""
    leads = world.cohorts.leads
    if not leads:
        return {}
    by_pattern: dict[Hashable, list[int]] = defaultdict(list)
    for number, own in step.by_rank.items():
        if number in leads and own.summary.nonfinite_digest:
            before = tuple(earlier.summary.num_nonfinite for earlier in world.ranks[number].judged)
            by_pattern[leads[number], own.summary.nonfinite_digest, own.ended_by, before].append(number)
    return {number: ranks[0] for ranks in by_pattern.values() for number in ranks[NUM_FOLLOWED:]}


def without_suspects(alike: dict[int, int], origins: list[Origin]) -> dict[int, int]:
    """`origins` have been found without these ranks. Those that are like a culprit must be looked into after all."""
    suspects = {number for origin in origins for number in (origin.record.rank, *origin.ranks)}
    return {number: other for number, other in alike.items() if suspects.isdisjoint((number, other))}
