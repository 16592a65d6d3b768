"""Who is the odd one out."""

from collections import defaultdict
from collections.abc import Hashable, Mapping


def camps(values: Mapping[int, Hashable]) -> list[list[int]]:
    """The ranks that agree, largest camp first."""
    by_value: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(values):
        by_value[values[rank]].append(rank)
    return sorted(by_value.values(), key=lambda camp: (-len(camp), camp))


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """All but the largest camp. Empty if there is no single largest one."""
    found = camps(values)
    if len(found) < 2 or len(found[0]) == len(found[1]):
        return []
    return sorted(rank for camp in found[1:] for rank in camp)


def proper_part(part: list[int], whole: Mapping[int, object]) -> list[int]:
    """`part`, unless it is everyone."""
    return sorted(part) if len(part) < len(whole) else []
