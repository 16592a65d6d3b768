"""Infers which ranks of a dump hold replicas. DDP's collectives are never dumped, so the first weights must tell."""

import itertools
from typing import NamedTuple

from probe.interop.msprobe import entries
from probe.interop.msprobe.calls import model_name
from probe.interop.msprobe.entries import Entry
from probe.storage.events import ReplicaDeclaration

_STATISTICS = ("Max", "Min", "Mean", "Norm", "md5")


class Weights(NamedTuple):
    """One rank's parameters in the first step of a dump."""

    # By name, a text that is equal where the statistics are.
    values: dict[str, str]
    # The names of those that are not constant. Ones and zeros are equal on ranks that are no replicas too.
    distinctive: list[str]
    is_under_ddp: bool


def weights_of(listed: list[Entry], stack_text: str) -> Weights:
    """From a step's entries, and all the frames of its stacks as one text."""
    model = model_name(listed)
    values = {}
    distinctive = []
    for entry in listed:
        if entry.kind != "module" or type(entry.content) is not dict:
            continue
        for key, tensor in entries.tensors(entry.content.get("parameters")):
            if "placements" in tensor:
                continue  # a DTensor's placements say where its replicas are
            name = ".".join(filter(None, (model, entry.name, key)))
            values[name] = repr(list(map(tensor.get, _STATISTICS)))
            if "Max" not in tensor or tensor["Max"] != tensor.get("Min"):
                distinctive.append(name)
    is_under_ddp = "parallel/distributed.py" in stack_text.replace("\\", "/")
    return Weights(values, distinctive, is_under_ddp)


def declarations(ranks: dict[int, Weights]) -> dict[int, ReplicaDeclaration]:
    """By rank, the replicas that it belongs to. A rank with none is left out."""
    groups = _group_similar_ranks(ranks)
    grouped = list(itertools.chain(*groups))
    is_under_ddp = all(ranks[rank].is_under_ddp for rank in grouped)
    groups = [group for group in groups if len(group) > 1]
    have_same_names = len({tuple(ranks[rank].values) for rank in grouped}) == 1
    # Several groups are those of hand-made tensor or pipeline parallelism. Ranks left over from one have diverged.
    if is_under_ddp and have_same_names and len(groups) <= 1 and len(grouped) > 1:
        groups = [grouped]
    by_rank: dict[int, ReplicaDeclaration] = {}
    for group in groups:
        by_rank |= dict.fromkeys(group, _declaration(group, ranks, is_under_ddp))
    return by_rank


def _group_similar_ranks(ranks: dict[int, Weights]) -> list[list[int]]:
    groups: list[list[int]] = []
    for rank, weights in ranks.items():
        if not weights.distinctive:
            continue
        for group in groups:
            if _mostly_equal(weights, ranks[group[0]]):
                group.append(rank)
                break
        else:
            groups.append([rank])
    return groups


def _mostly_equal(own: Weights, other: Weights) -> bool:
    num_equal = sum(own.values[name] == other.values.get(name) for name in own.distinctive)
    return 2 * num_equal >= len(own.distinctive)


def _declaration(group: list[int], ranks: dict[int, Weights], is_under_ddp: bool) -> ReplicaDeclaration:
    first = ranks[group[0]].values
    if is_under_ddp:
        return ReplicaDeclaration(members=tuple(group), equal=tuple(first))
    equal = []
    for name, value in first.items():
        # Experts may be cloned from one layer, and are then meant to diverge.
        if "expert" not in name.lower() and all(ranks[rank].values.get(name) == value for rank in group):
            equal.append(name)
    by = "they began the dump equal, as where data parallelism"
    return ReplicaDeclaration(members=tuple(group), equal=tuple(equal), by=by)
