"""Lines up the ranks' steps. Step numbers alone would not do: `join()` or a private loop shifts one rank's."""

from probe.analysis.state.collective_call import Group
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import RankStep

# With this many rows of one rank, or of all, waiting for a rank that ends no steps, the others go on without it.
MAX_WAITING_ROWS = 4_000_000
MAX_WAITING_ROWS_IN_ALL = 32_000_000
# However many ranks there are, each may be a few segments ahead.
MIN_WAITING_ROWS = 100_000
MAX_WAITING_STEPS = 5_000
_NO_LIMIT = 1 << 62


class StepAligner:
    """Takes steps off the ranks' queues once all that belong together have come."""

    def __init__(self, ranks: dict[int, Rank]) -> None:
        self._ranks = ranks
        self._awaited: set[int] = set()
        self._overfull: set[int] = set()

    @property
    def awaits_all(self) -> bool:
        """No step is queued, and every rank may send another."""
        return len(self._awaited) == len(self._ranks)

    def queue_changed(self, rank: Rank) -> None:
        self._awaited.discard(rank.number)
        self._overfull.discard(rank.number)
        if not rank.queued and not rank.is_exhausted:
            self._awaited.add(rank.number)
        if self._is_overfull(rank):
            self._overfull.add(rank.number)

    def next(self, *, has_all_ranks: bool) -> GlobalStep | None:
        must_wait = self._awaited or not has_all_ranks
        if must_wait and not self._overfull:
            return None
        chosen = self._choose()
        if not chosen:
            return None
        for number in chosen:
            self._ranks[number].start_judging()
            self.queue_changed(self._ranks[number])
        return GlobalStep(chosen)

    def _is_overfull(self, rank: Rank) -> bool:
        queue = rank.queued
        if len(queue) >= MAX_WAITING_STEPS:
            return True
        share = max(MIN_WAITING_ROWS, MAX_WAITING_ROWS_IN_ALL // len(self._ranks))
        return len(queue) > 2 and len(queue) * queue[-1].num_rows >= min(MAX_WAITING_ROWS, share)

    def _choose(self) -> dict[int, RankStep]:
        heads = {number: rank.queued[0] for number, rank in sorted(self._ranks.items()) if rank.queued}
        reached: dict[Group, int] = {}
        in_line = {number: step for number, step in heads.items() if not _is_ahead(step, heads, reached)}
        return in_line or heads


def _is_ahead(step: RankStep, heads: dict[int, RankStep], reached: dict[Group, int]) -> bool:
    """Whether this step exchanges gradients in a collective that a peer reaches only in a later step of its own."""
    if not step.collectives or step.backward_seq is None:
        return False
    seen = set()
    for call in step.collectives.values():
        group = call.group
        if group in seen or call.seq <= step.backward_seq or not call.row["group_seq"]:
            continue
        if call.row["phase"] != "backward" and step.ended_by not in ("update", "skip"):
            continue
        seen.add(group)
        if group not in reached:
            reached[group] = _reached_by_all(group, heads)
        if reached[group] < call.row["group_seq"]:
            return True
    return False


def _reached_by_all(group: Group, heads: dict[int, RankStep]) -> int:
    """The number of the last collective that every member has made by the end of its next step."""
    reached = _NO_LIMIT
    for member in group.members:
        step = heads.get(member)
        if step is not None and not step.is_last and not step.rank.has_lost_collectives:
            reached = min(reached, step.counts_at_end[group])
    return reached
