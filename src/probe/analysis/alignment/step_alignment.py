"""Lines up the ranks' steps. Step numbers alone would not do: `join()` or a private loop shifts one rank's."""

from probe.analysis.state.collective_call import Group
from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import Step

# With this many rows of one rank, or of all, waiting for a rank that ends no steps, the others go on without it.
MAX_WAITING_ROWS = 4_000_000
MAX_WAITING_ROWS_IN_ALL = 32_000_000
# However many ranks there are, each may be a few segments ahead.
MIN_WAITING_ROWS = 100_000
MAX_WAITING_STEPS = 5_000

Round = dict[int, Step]


class Rounds:
    def __init__(self, ranks: dict[int, Rank]) -> None:
        self.all_are_known = False
        self._ranks = ranks
        self._awaited: set[int] = set()
        self._overfull: set[int] = set()

    def note(self, rank: Rank) -> None:
        """After a rank's queue has changed."""
        queue = rank.queue
        max_rows = min(MAX_WAITING_ROWS, max(MIN_WAITING_ROWS, MAX_WAITING_ROWS_IN_ALL // len(self._ranks)))
        is_overfull = len(queue) >= MAX_WAITING_STEPS or (
            len(queue) > 2 and len(queue) * queue[-1].num_rows >= max_rows
        )
        for numbers, is_in in ((self._awaited, not queue and not rank.is_exhausted), (self._overfull, is_overfull)):
            numbers.add(rank.number) if is_in else numbers.discard(rank.number)

    def next(self) -> Round:
        """Take the steps that belong together off the queues, if they have all come."""
        if (self._awaited or not self.all_are_known) and not self._overfull:
            return {}
        chosen = _choose(self._ranks)
        for step in chosen.values():
            step.rank.pass_step()
            self.note(step.rank)
        return chosen


def _choose(ranks: dict[int, Rank]) -> Round:
    heads = {number: rank.queue[0] for number, rank in sorted(ranks.items()) if rank.queue}
    reached: dict[Group, int] = {}
    return {number: step for number, step in heads.items() if not _is_ahead(step, heads, reached)} or heads


def _is_ahead(step: Step, heads: Round, reached: dict[Group, int]) -> bool:
    """Whether this step exchanges gradients in a collective that a peer reaches only in a later step of its own."""
    if not step.operations or step.backward_seq is None:
        return False
    seen = set()
    for operation in step.operations.values():
        is_exchange = operation.row["phase"] == "backward" or step.ended_by in ("update", "skip")
        group = operation.group
        if is_exchange and operation.seq > step.backward_seq and operation.row["group_seq"] and group not in seen:
            seen.add(group)
            if group not in reached:
                peers = [heads[member] for member in group.members if member in heads]
                going_on = [peer for peer in peers if peer.ended_by not in ("exit", "cut")]
                counts = [peer.counts_at_end[group] for peer in going_on if not peer.rank.has_lost_operations]
                reached[group] = min(counts, default=1 << 62)
            if reached[group] < operation.row["group_seq"]:
                return True
    return False
