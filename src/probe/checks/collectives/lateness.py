"""Which ranks of a group were late in one step, and what took their time."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from probe.analysis.state.collective_call import Group
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.timings import Timing

Cause = Literal["garbage collection", "data loading", "longer inputs", "compute"]

# A cause must account for this share of the lead.
MIN_SHARE_OF_LEAD = 0.5
MIN_LONGER = 1.05


class _Wording(NamedTuple):
    finding: str | None
    advice: str


CAUSES: dict[Cause | None, _Wording] = {
    "garbage collection": _Wording(
        "the time goes into Python's garbage collection",
        "call gc.freeze() after set-up, or gc.disable() and collect at the same steps on every rank",
    ),
    "data loading": _Wording(
        "the time goes into data loading, or whatever else runs before the model is called",
        "give the loader more workers, check its storage, and move logging and saving off that path",
    ),
    "longer inputs": _Wording(
        "its inputs are longer than the others' in those steps",
        "balance the batches by their number of tokens, or pack them",
    ),
    "compute": _Wording(
        "the time goes into compute, on inputs of no greater size",
        "check that device's clocks and temperature, what else runs on its host, and work that depends on the data",
    ),
    None: _Wording(None, "compare its data loading, its share of the work, and its device and host with the others'"),
}


class Lateness(NamedTuple):
    # How much longer than it a typical peer waited.
    lead_s: float
    cause: Cause | None


def peers_by_group(steps: Iterable[RankStep]) -> dict[Group, list[list[int]]]:
    """Only ranks with the same parameters are compared, since the stages of a pipeline differ by design."""
    by_group: dict[Group, dict[tuple[str, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for own in steps:
        for group in own.counts:
            by_group[group][own.summary.parameters.names].append(own.rank.number)
    peers = {}
    for group, by_role in by_group.items():
        if sum(map(len, by_role.values())) == len(group.members) > 1:
            peers[group] = [ranks for ranks in by_role.values() if len(ranks) > 1]
    return peers


def late_by_timings(timings: dict[int, Timing], min_lead_s: float) -> dict[int, Lateness]:
    """Of peers."""
    leads_s = _leads_s({rank: timing.waited_s for rank, timing in timings.items()}, min_lead_s)
    if not leads_s:
        return {}
    punctual = [timing for rank, timing in timings.items() if rank not in leads_s]
    usual = Timing(*map(statistics.median, zip(*punctual, strict=True)))
    return {rank: Lateness(lead_s, _cause(timings[rank], usual, lead_s)) for rank, lead_s in leads_s.items()}


def late_by_waits(waits_s: dict[int, float], min_lead_s: float) -> dict[int, Lateness]:
    """For a run without the table `timings`."""
    return {rank: Lateness(lead_s, None) for rank, lead_s in _leads_s(waits_s, min_lead_s).items()}


def longest_waits_s(step: GlobalStep) -> dict[int, float]:
    """By rank."""
    if step.reduced:
        return dict(zip(step.reduced.end_times_ns, (step.reduced.longest_waits_ns / 1e9).tolist(), strict=True))
    return {number: _longest_wait_s(own) for number, own in step.by_rank.items()}


def _leads_s(waits_s: dict[int, float], min_lead_s: float) -> dict[int, float]:
    """The last to arrive waits the least."""
    typical_s = max(waits_s.values()) if len(waits_s) == 2 else statistics.median_low(waits_s.values())
    return {rank: typical_s - own_s for rank, own_s in waits_s.items() if typical_s - own_s >= min_lead_s}


def _cause(own: Timing, usual: Timing, lead_s: float) -> Cause:
    """A collection may run anywhere, so it is asked for first."""
    if own.gc_s - usual.gc_s >= MIN_SHARE_OF_LEAD * lead_s:
        return "garbage collection"
    if own.between_passes_s - usual.between_passes_s >= MIN_SHARE_OF_LEAD * lead_s:
        return "data loading"
    if own.input_numel > MIN_LONGER * usual.input_numel > 0:
        return "longer inputs"
    return "compute"


def _longest_wait_s(own: RankStep) -> float:
    calls = (call for call in own.collectives.values() if call.completion and call.completion["step"] == own.number)
    return max((call.duration_s for call in calls if call.row["group_seq"]), default=0.0)
