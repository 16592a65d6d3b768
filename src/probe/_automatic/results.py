"""Counts the NaNs in a value that a Ray worker returns. It imports nothing, and looks at a bounded part."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_DEPTH = 3
MAX_ITEMS = 64
MAX_NUMEL = 1 << 18


class Counts(NamedTuple):
    """Of the first array that has a NaN."""

    num_nan: int = 0
    numel: int = 0


def count_nan(value: Any) -> Counts:
    """A lone number inside a dict is left out: that is how a metric without a value is reported."""
    if type(value) is float:
        return Counts(int(value != value), 1)
    room = MAX_NUMEL
    for item in itertools.islice(_items(value, MAX_DEPTH), MAX_ITEMS):
        counts = _count(item, room)
        if counts.num_nan:
            return counts
        room -= counts.numel
    return Counts()


def _items(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and type(value) in (dict, list, tuple) and not _is_list_of_floats(value):
        for item in itertools.islice(value.values() if type(value) is dict else value, MAX_ITEMS):
            yield from _items(item, depth - 1)


def _count(item: Any, room: int) -> Counts:
    numpy = sys.modules.get("numpy")
    torch = sys.modules.get("torch")
    if _is_list_of_floats(item) and len(item) <= room:
        return Counts(sum(number != number for number in item if type(number) is float), len(item))
    if numpy and type(item) is numpy.ndarray and item.dtype.kind == "f" and item.ndim and item.size <= room:
        return Counts(int(numpy.count_nonzero(numpy.isnan(item))), item.size)
    is_on_host = torch and type(item) is torch.Tensor and item.is_cpu and item.layout == torch.strided
    if is_on_host and item.is_floating_point() and item.ndim and item.numel() <= room:
        return Counts(int(item.isnan().count_nonzero()), item.numel())
    return Counts()


def _is_list_of_floats(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is float
