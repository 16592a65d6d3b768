"""Which ranks of a group were late in one step, and what took their time."""

import statistics
from collections import defaultdict
from typing import Literal, NamedTuple

from probe.analysis.state.rank_step import RankStep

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


def late_ranks(members: list[RankStep], min_lead_s: float) -> dict[int, Lateness]:
    """Only ranks with the same parameters are compared, since the stages of a pipeline differ by design."""
    by_role: dict[tuple[str, ...], list[RankStep]] = defaultdict(list)
    for own in members:
        by_role[own.summary.parameters.names].append(own)
    late: dict[int, Lateness] = {}
    for peers in by_role.values():
        if len(peers) > 1:
            late |= _late_among(peers, min_lead_s)
    return late


def _late_among(peers: list[RankStep], min_lead_s: float) -> dict[int, Lateness]:
    """The last to arrive waits the least."""
    timings = [own.timing for own in peers if own.timing]
    is_timed = len(timings) == len(peers)
    waits_s = [timing["waited_s"] or 0.0 for timing in timings] if is_timed else list(map(_longest_wait_s, peers))
    typical_s = max(waits_s) if len(peers) == 2 else statistics.median_low(waits_s)
    leads_s = {index: typical_s - own_s for index, own_s in enumerate(waits_s) if typical_s - own_s >= min_lead_s}
    if not leads_s or not is_timed:
        return {peers[index].rank.number: Lateness(lead_s, None) for index, lead_s in leads_s.items()}
    punctual = [timing for index, timing in enumerate(timings) if index not in leads_s]
    usual = {
        column: statistics.median(timing[column] or 0 for timing in punctual)
        for column in ("gc_s", "between_passes_s", "input_numel")
    }
    late = {}
    for index, lead_s in leads_s.items():
        own = {column: timings[index][column] or 0 for column in usual}
        late[peers[index].rank.number] = Lateness(lead_s, _cause(own, usual, lead_s))
    return late


def _cause(own: dict[str, float], usual: dict[str, float], lead_s: float) -> Cause:
    """A collection may run anywhere, so it is asked for first."""
    if own["gc_s"] - usual["gc_s"] >= MIN_SHARE_OF_LEAD * lead_s:
        return "garbage collection"
    if own["between_passes_s"] - usual["between_passes_s"] >= MIN_SHARE_OF_LEAD * lead_s:
        return "data loading"
    if own["input_numel"] > MIN_LONGER * usual["input_numel"] > 0:
        return "longer inputs"
    return "compute"


def _longest_wait_s(own: RankStep) -> float:
    """For a run without the table `timings`."""
    calls = (call for call in own.collectives.values() if call.completion and call.completion["step"] == own.number)
    return max((call.duration_s for call in calls if call.row["group_seq"]), default=0.0)
