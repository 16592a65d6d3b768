"""Finds out which of a trainer's tensors each tensor of a copy holds. Values decide, and names break ties."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.checks.weight_sync.names import Group, NameIndex, fusable_groups
from probe.checks.weight_sync.versions import TrainedModel, Version
from probe.storage.weights.entries import Tensor

NUM_VERSIONS_SEARCHED = 3
_MASK = (1 << 64) - 1


class Part(NamedTuple):
    """A tensor of one of a copy's ranks."""

    rank: int
    tensor: Tensor


@dataclass(eq=False)
class Link:
    """The fingerprints of some parts of the copy add up to those of some columns of the trainer."""

    name: str
    parts: Group
    columns: Group
    numel: int
    # Until their values have been equal once, only the names say that they should be.
    is_confirmed: bool
    # An adapter that is merged into it has changed it.
    is_excused: bool = False
    was_in_order: bool = False


class ValueIndex:
    """Finds the columns, or fused groups of them, that have had a fingerprint in some versions."""

    def __init__(self, trained: TrainedModel, versions: Sequence[Version], groups: Sequence[Group]) -> None:
        self._numels = trained.whole_numels.tolist()
        self._fingerprints: list[list[int]] = []
        self._groups: dict[int, set[Group]] = defaultdict(set)
        for version in versions:
            is_whole = version.numels == trained.whole_numels
            fingerprints = np.where(is_whole, version.values["fingerprint"], 0).tolist()
            self._fingerprints.append(fingerprints)
            # Zeros add nothing, so they could be part of anything.
            for group in (*((column,) for column in range(len(fingerprints))), *groups):
                if all(fingerprints[column] for column in group):
                    self._groups[sum(fingerprints[column] for column in group) & _MASK].add(group)

    def find(self, fingerprint: int, numel: int) -> list[Group]:
        """A copy may be padded with zeros."""
        found = self._groups.get(fingerprint, ())
        return sorted(group for group in found if self.numel(group) <= numel)

    def are_tied(self, groups: list[Group]) -> bool:
        """Whether they are single tensors that have moved together, as two stages' copies of an embedding do."""
        if any(len(group) > 1 for group in groups):
            return False
        histories = [tuple(own[column] for (column,) in groups) for own in self._fingerprints]
        known = [history for history in histories if all(history)]
        return len(set(known)) > 1 and all(len(set(history)) == 1 for history in known)

    def numel(self, group: Group) -> int:
        return sum(self._numels[column] for column in group)


class Linker:
    """One search, for the tensors that have no confirmed link yet."""

    def __init__(self, trained: TrainedModel, parts: Sequence[Part], values: NDArray[np.void]) -> None:
        self._trained = trained
        self._parts = parts
        self._fingerprints: list[int] = values["fingerprint"].tolist()
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index, part in enumerate(parts):
            if part.tensor.numel:
                self._by_name[part.tensor.name].append(index)
        self._names = NameIndex(trained.tensors)
        self._values = ValueIndex(trained, self._likely_versions(), self._names.groups)
        self._named_columns = {group[0] for name in self._by_name for group in self._names.same(name)}

    def links(self, known: Sequence[Link]) -> list[Link]:
        """With those of `known` that stay."""
        links = [link for link in known if link.is_confirmed]
        linked = {self._parts[index].tensor.name for link in links for index in link.parts}
        left_over = []
        for name, indices in self._by_name.items():
            if name not in linked:
                found = self._links_of(name, indices)
                links += found
                left_over += [] if found else [name]
        links += self._links_of_unfused(left_over)
        former = {(link.parts, link.columns): link for link in known}
        for link in links:
            former.setdefault((link.parts, link.columns), link).is_confirmed |= link.is_confirmed
        return [former[link.parts, link.columns] for link in links]

    def _links_of(self, name: str, indices: list[int]) -> list[Link]:
        """Each rank holds all of the tensor, or else they hold it together."""
        by_shard = {self._parts[index].tensor.shard: index for index in indices}
        if "" not in by_shard:
            return list(filter(None, [self._link(name, tuple(by_shard.values()))]))
        alone = list(filter(None, (self._link(name, (index,)) for index in indices)))
        together = self._link(name, tuple(indices)) if len(indices) > 1 else None
        if together is not None and (together.is_confirmed or not alone):
            return [together]
        if not alone:
            return []
        best = max(alone, key=lambda link: link.is_confirmed)
        return [Link(name, (index,), best.columns, best.numel, best.is_confirmed) for index in indices]

    def _link(self, name: str, parts: Group) -> Link | None:
        numel = self._numel(parts)
        by_value = self._values.find(self._fingerprint(parts), numel)
        named = self._names.same(name) or [
            group for group in self._names.beside(name) if self._named_columns.isdisjoint(group)
        ]
        if both := [group for group in named if group in by_value]:
            return Link(name, parts, both[0], numel, True) if len(both) == 1 else None
        named = [group for group in named if self._values.numel(group) == numel]
        if len(named) == 1 and can_hold(self._parts[parts[0]].tensor, self._trained.tensors[named[0][0]]):
            return Link(name, parts, named[0], numel, False)
        if len(by_value) == 1 or (by_value and self._values.are_tied(by_value)):
            return Link(name, parts, by_value[0], numel, True)
        return None

    def _links_of_unfused(self, names: list[str]) -> list[Link]:
        """The trainer may be the one that fuses."""
        links = []
        for group in fusable_groups([self._parts[self._by_name[name][0]].tensor for name in names]):
            parts = tuple(index for member in group for index in self._by_name[names[member]])
            found = self._values.find(self._fingerprint(parts), self._numel(parts))
            if len(found) == 1 and len(found[0]) == 1 and all(self._fingerprints[index] for index in parts):
                name = " + ".join(names[member] for member in group)
                links.append(Link(name, parts, found[0], self._numel(parts), True))
        return links

    def _likely_versions(self) -> list[Version]:
        """The first, the last, and those in which most tensors are found as they are."""
        versions = self._trained.versions
        own = [*self._fingerprints, *(self._fingerprint(tuple(indices)) for indices in self._by_name.values())]
        held = np.stack([version.values["fingerprint"] for version in versions])
        num_found = np.isin(held, np.array(own, np.uint64)).sum(axis=1)
        best = np.argsort(num_found, kind="stable")[-NUM_VERSIONS_SEARCHED:].tolist()
        return [versions[index] for index in {0, *best, max(0, len(versions) - 2), len(versions) - 1}]

    def _fingerprint(self, parts: Group) -> int:
        return sum(self._fingerprints[index] for index in parts) & _MASK

    def _numel(self, parts: Group) -> int:
        return sum(self._parts[index].tensor.numel for index in parts)


def can_hold(copy: Tensor, trained: Tensor) -> bool:
    """Whether the copy's dtype keeps the fingerprint. Rounding to float16 first changes it."""
    return copy.dtype in (trained.dtype, "bfloat16", "float32", "float64")
