"""The result of one pass over a tensor, and how results for its parts add up."""

import math
import struct
import sys
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from probe.storage.schema import SKETCH_SIZE

_PACKED = struct.Struct(f"<4d4qQ{SKETCH_SIZE}d")
_COUNTS = slice(32, 56)
_NO_COUNTS = bytes(24)


class Statistics(NamedTuple):
    """`min`, `max`, `mean` and `norm` cover the finite elements, and are NaN when there is none."""

    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    norm: float = math.nan
    num_nan: int = 0
    num_pos_inf: int = 0
    num_neg_inf: int = 0
    num_zero: int = 0
    hash: int = 0
    sketch: tuple[float, ...] = (0.0,) * SKETCH_SIZE

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        values = _PACKED.unpack(packed)
        return cls._make((*values[:-SKETCH_SIZE], values[-SKETCH_SIZE:]))

    def pack(self) -> bytes:
        return _PACKED.pack(*self[:-1], *self.sketch)


UNREAD = Statistics().pack()


class StatsFuture(bytes):
    """Stands in for statistics that a device is still computing. Until then it reads as finite."""

    _result: bytes | None
    _takers: list[Callable[[bytes], object]]
    _lock = threading.RLock()

    def __new__(cls) -> Self:
        future = super().__new__(cls, UNREAD)
        future._result, future._takers = None, []
        return future

    @property
    def result(self) -> bytes | None:
        return self._result

    def then(self, take: Callable[[bytes], object]) -> None:
        with self._lock:
            take(self._result) if self._result is not None else self._takers.append(take)

    def keep(self, result: bytes) -> None:
        with self._lock:
            self._result = result
            for take in self._takers:
                take(result)


class Measurement:
    """A tensor that is measured in several rows."""

    def __init__(self, future: StatsFuture, numels: list[int]) -> None:
        self._future, self._numels = future, numels
        self._parts: dict[int, bytes] = {}

    def keep(self, index: int, packed: bytes) -> None:
        self._parts[index] = packed
        if len(self._parts) == len(self._numels):
            self._future.keep(combine((self._parts[index], numel) for index, numel in enumerate(self._numels)))


def is_finite(packed: bytes) -> bool:
    return packed[_COUNTS] == _NO_COUNTS


def saturate(value: float) -> float:
    return max(-sys.float_info.max, min(sys.float_info.max, value))


def combine(parts: Iterable[tuple[bytes, int]]) -> bytes:
    """The statistics of a tensor, from those of its disjoint parts and their numbers of elements."""
    total, num_finite = Statistics(), 0
    for packed, numel in parts:
        part = Statistics.unpack(packed)
        added = numel - part.num_nan - part.num_pos_inf - part.num_neg_inf
        moments = total[:4]
        if added and num_finite:
            share = added / (added + num_finite)
            moments = (
                min(total.min, part.min),
                max(total.max, part.max),
                saturate(total.mean * (1 - share) + part.mean * share),
                saturate(math.hypot(total.norm, part.norm)),
            )
        elif added:
            moments = part[:4]
        num_finite += added
        total = Statistics(
            *moments,
            total.num_nan + part.num_nan,
            total.num_pos_inf + part.num_pos_inf,
            total.num_neg_inf + part.num_neg_inf,
            total.num_zero + part.num_zero,
            (total.hash + part.hash) % 2**64,
            tuple(saturate(a + b) for a, b in zip(total.sketch, part.sketch, strict=True)),
        )
    return total.pack()
