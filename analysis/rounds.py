"""Lines up the ranks' steps. Step numbers alone would not do: `join()` or a private loop shifts one rank's."""

from .rank import Group, Rank, Step

# With this many rows waiting for a rank that ends no steps, the others go on without it.
MAX_WAITING_ROWS = 4_000_000
MAX_WAITING_STEPS = 5_000

Round = dict[int, Step]


def next_round(ranks: dict[int, Rank], *, all_are_known: bool) -> Round | None:
    """Take the steps that belong together off the queues, if they have all come."""
    if not all_are_known or any(not rank.queue and not rank.is_exhausted for rank in ranks.values()):
        longest = max((rank.queue for rank in ranks.values()), key=len, default=None)
        if not longest or (len(longest) < MAX_WAITING_STEPS and len(longest) * longest[0].num_rows < MAX_WAITING_ROWS):
            return None
    heads = {number: rank.queue[0] for number, rank in sorted(ranks.items()) if rank.queue}
    reached: dict[Group, int] = {}
    chosen = {number: step for number, step in heads.items() if not _is_ahead(step, heads, reached)} or heads
    for number, step in chosen.items():
        ranks[number].queue.popleft()
        ranks[number].past.append(step)
    return chosen or None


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
