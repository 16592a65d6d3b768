"""The result of one pass over a tensor, and how results for its parts add up."""

import math
import struct
import sys
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from typing_extensions import Self

from probe.storage.schema import SKETCH_SIZE

_PACKED = struct.Struct(f"<4d4qQ{SKETCH_SIZE}d")
_NON_FINITE_COUNTS = slice(32, 56)
_NO_COUNTS = bytes(24)


class Statistics(NamedTuple):
    """What is recorded of a tensor's values. Hot paths hand it on packed, as bytes.

    `min`, `max`, `mean` and `norm` cover the finite elements, and are NaN when there is none.
    """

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
    _callbacks: list[Callable[[bytes], object]]
    _lock = threading.RLock()

    def __new__(cls) -> Self:
        future = super().__new__(cls, UNREAD)
        future._result = None
        future._callbacks = []
        return future

    @property
    def result(self) -> bytes | None:
        """The packed statistics, or None until they have arrived."""
        return self._result

    def then(self, callback: Callable[[bytes], object]) -> None:
        """Call `callback` with the packed statistics, now or when they arrive."""
        with self._lock:
            if self._result is None:
                self._callbacks.append(callback)
            else:
                callback(self._result)

    def set_result(self, result: bytes) -> None:
        with self._lock:
            self._result = result
            for callback in self._callbacks:
                callback(result)


class Measurement:
    """Collects the statistics of a tensor's parts, and completes a future once all have arrived."""

    def __init__(self, future: StatsFuture, numels: list[int]) -> None:
        self._future = future
        self._numels = numels
        self._parts: dict[int, bytes] = {}

    def set_part(self, index: int, packed: bytes) -> None:
        """Take the statistics of one part."""
        self._parts[index] = packed
        if len(self._parts) == len(self._numels):
            parts = ((self._parts[part], numel) for part, numel in enumerate(self._numels))
            self._future.set_result(combine(parts))


def is_finite(packed: bytes) -> bool:
    """Whether packed statistics count no NaN and no infinity."""
    return packed[_NON_FINITE_COUNTS] == _NO_COUNTS


def repeated(packed: bytes, times: int) -> bytes:
    """The statistics of a tensor that holds each element so many times. It keeps the hash, and has no sketch."""
    if isinstance(packed, StatsFuture):
        future = StatsFuture()
        packed.then(lambda result: future.set_result(repeated(result, times)))
        return future
    once = Statistics.unpack(packed)
    counts = (count * times for count in (once.num_nan, once.num_pos_inf, once.num_neg_inf, once.num_zero))
    norm = once.norm if math.isnan(once.norm) else saturate(once.norm * math.sqrt(times))
    return _PACKED.pack(once.min, once.max, once.mean, norm, *counts, once.hash, *(math.nan,) * SKETCH_SIZE)


def saturate(value: float) -> float:
    """Clamp a value to the finite range of a double."""
    return max(-sys.float_info.max, min(sys.float_info.max, value))


def combine(parts: Iterable[tuple[bytes, int]]) -> bytes:
    """The statistics of a tensor, from those of its disjoint parts and their numbers of elements."""
    total = Statistics()
    num_finite = 0
    for packed, numel in parts:
        part = Statistics.unpack(packed)
        part_num_finite = numel - part.num_nan - part.num_pos_inf - part.num_neg_inf
        moments = total[:4]  # min, max, mean and norm
        if part_num_finite and num_finite:
            share = part_num_finite / (part_num_finite + num_finite)
            moments = (
                min(total.min, part.min),
                max(total.max, part.max),
                saturate(total.mean * (1 - share) + part.mean * share),
                saturate(math.hypot(total.norm, part.norm)),
            )
        elif part_num_finite:
            moments = part[:4]
        num_finite += part_num_finite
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
