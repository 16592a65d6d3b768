"""What the names of parameters tell: which are the same in two models, and which an engine may fuse."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from probe.storage.weights.entries import Tensor

MAX_SIBLINGS = 8
MAX_FUSED = 4

# Indices of tensors whose values add up to those of one other.
Group = tuple[int, ...]


def fusable_groups(tensors: Sequence[Tensor]) -> list[Group]:
    """Such as the weights of `attn.q`, `attn.k` and `attn.v`, or the matrices of one module."""
    siblings = defaultdict(list)
    for index, tensor in enumerate(tensors):
        siblings[_without_layer(tensor.name), len(tensor.shape)].append(index)
        siblings[tensor.name.rpartition(".")[0] + ".", len(tensor.shape)].append(index)
    groups: list[Group] = []
    for indices in siblings.values():
        if len(indices) <= MAX_SIBLINGS:
            for size in range(2, MAX_FUSED + 1):
                groups += itertools.combinations(indices, size)
    return groups


class NameIndex:
    """Finds a trainer's tensors by a copy's name. Either name may have a prefix that the other lacks."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.groups = fusable_groups(tensors)
        self._singles = _SuffixIndex()
        self._fused = _SuffixIndex()
        for index, tensor in enumerate(tensors):
            self._singles.add(tensor.name, (index,))
        for group in self.groups:
            self._fused.add(_without_layer(tensors[group[0]].name), group)

    def same(self, name: str) -> list[Group]:
        return self._singles.find(name)

    def beside(self, name: str) -> list[Group]:
        """The groups that a fused tensor of this name could be made of."""
        return self._fused.find(_without_layer(name))


class _SuffixIndex:
    def __init__(self) -> None:
        self._by_name: dict[str, list[Group]] = defaultdict(list)
        self._by_suffix: dict[str, list[Group]] = defaultdict(list)

    def add(self, name: str, group: Group) -> None:
        self._by_name[name].append(group)
        for suffix in _suffixes(name):
            self._by_suffix[suffix].append(group)

    def find(self, name: str) -> list[Group]:
        if found := self._by_name.get(name) or self._by_suffix.get(name):
            return found
        return next(filter(None, map(self._by_name.get, _suffixes(name))), [])


def _suffixes(name: str) -> Iterator[str]:
    """The longest first. The last part alone says nothing."""
    parts = name.split(".")
    for start in range(1, len(parts) - 1):
        yield ".".join(parts[start:])


def _without_layer(name: str) -> str:
    """As in `layers.0.attn.*.weight`."""
    parts = name.split(".")
    return ".".join([*parts[:-2], "*", parts[-1]])
