"""Tells from a step's collectives which ranks work on one batch together, and which average their gradients."""

from collections import defaultdict
from typing import NamedTuple

from probe.analysis.state.collective_call import Group
from probe.analysis.state.rank_step import RankStep

# A smaller tensor is a loss, a count or a norm.
MIN_NUMEL = 4
_REDUCING = ("all_reduce", "reduce_scatter")


class Groups(NamedTuple):
    """Of one rank."""

    # Over these it exchanges activations, as in tensor, pipeline and context parallelism.
    model_parallel: set[Group]
    data_parallel: set[Group]


def groups_of(step: RankStep) -> Groups:
    """Buffers are broadcast in a forward pass. FSDP gathers weights in it, and scatters their gradients later."""
    first_pass = min((call.seq for call in step.summary.passes.calls), default=0)
    in_forward: dict[Group, set[str]] = defaultdict(set)
    later: dict[Group, set[str]] = defaultdict(set)
    for call in step.collectives.values():
        numel = max(sum(call.row["input_numels"] or ()), sum(call.row["output_numels"] or ()))
        if "float" not in (call.row["dtype"] or "") or numel < MIN_NUMEL or call.op == "broadcast":
            continue
        is_before_backward = first_pass < call.seq < (step.backward_seq or 0)
        if call.is_p2p or is_before_backward or call.row["phase"] in ("forward", "recompute"):
            in_forward[call.group].add(call.op)
        elif call.seq > (step.backward_seq or 0):
            later[call.group].add(call.op)
    sharded = {group for group, ops in in_forward.items() if ops == {"all_gather"} and "reduce_scatter" in later[group]}
    model_parallel = in_forward.keys() - sharded
    reducing = {group for group, ops in later.items() if not ops.isdisjoint(_REDUCING)}
    return Groups(model_parallel, reducing - model_parallel)


def pipelines_of(steps: dict[int, RankStep]) -> dict[int, int]:
    """For each rank that sends or receives between its modules' calls, the lowest rank of its pipeline."""
    peers: dict[int, set[int]] = defaultdict(set)
    for own in dict.fromkeys(steps.values()):
        for call in own.collectives.values():
            if call.is_p2p and call.peer is not None and call.row["phase"] == "user":
                peers[call.rank].add(call.peer)
                peers[call.peer].add(call.rank)
    pipelines: dict[int, int] = {}
    for lowest in sorted(peers):
        unvisited = [lowest]
        while unvisited:
            rank = unvisited.pop()
            if rank not in pipelines:
                pipelines[rank] = lowest
                unvisited += peers[rank]
    return pipelines


def ranks_by_batch(steps: dict[int, RankStep]) -> dict[int, list[int]]:
    """By the hash of the first batch that they train on, where more than one rank has it."""
    found = defaultdict(list)
    for number, step in steps.items():
        batches = step.summary.passes.batches
        if batches and batches[0].inputs:
            found[batches[0].inputs].append(number)
    return {batch: ranks for batch, ranks in found.items() if len(ranks) > 1}
