"""Finds the ranks that differ from the majority."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping


def group_by_value(values: Mapping[int, Hashable]) -> list[list[int]]:
    """The ranks that agree with each other, largest group first."""
    by_value: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(values):
        by_value[values[rank]].append(rank)
    return sorted(by_value.values(), key=lambda ranks: (-len(ranks), ranks))


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """All but the largest group. Empty if there is no single largest one."""
    groups = group_by_value(values)
    if len(groups) < 2 or len(groups[0]) == len(groups[1]):
        return []
    return sorted(values.keys() - groups[0])


def unless_all(ranks: list[int], everyone: Collection[int]) -> list[int]:
    """Evidence that points to every rank points to none."""
    return sorted(ranks) if len(ranks) < len(everyone) else []
