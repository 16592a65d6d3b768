"""A tensor as a comparison knows it: one record, or several that are joined into a whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

# The largest relative error of rounding to each type.
ROUNDING = {
    "float64": 2.0**-53,
    "complex128": 2.0**-53,
    "float32": 2.0**-24,
    "complex64": 2.0**-24,
    "tf32": 2.0**-11,
    "float16": 2.0**-11,
    "complex32": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float8_e4m3fn": 2.0**-4,
    "float8_e4m3fnuz": 2.0**-4,
    "float8_e5m2": 2.0**-3,
    "float8_e5m2fnuz": 2.0**-3,
}


class Key(NamedTuple):
    """What the same tensor is called in both runs. `turn` counts the step's calls of its model."""

    name: str
    role: str
    turn: int
    occurrence: int
    slot: str


@dataclass(slots=True, eq=False)
class Tensor:
    rank: int
    seq: int
    call: int
    phase: str
    kind: str
    name: str
    module: str | None
    role: str
    slot: str
    dtype: str
    shape: list[int]
    placement: int | None
    global_positions: bool
    # Null where no element is finite.
    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    num_nan: int
    num_inf: int
    num_zero: int
    hash: int | None
    # Null where the positions of the elements in the whole are not known.
    sketch: list[float] | None
    # The records that it is made of, and how: as "shards", a "sum", or a "pool" of pieces with no positions.
    parts: Sequence["Tensor"] = ()
    joined_as: str | None = None
    # What its values have been multiplied by, to undo a loss scale or clipping.
    factor: float = 1.0

    @property
    def numel(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype.startswith("complex") else 1)

    @property
    def is_float(self) -> bool:
        return self.dtype in ROUNDING

    @property
    def size(self) -> float:
        """The norm. That of a sum of parts is known only roughly."""
        return self.norm if self.norm is not None else math.hypot(*self.sketch) if self.sketch else self.peak

    @property
    def is_summary(self) -> bool:
        """Another tool has taken its statistics, in its own dtype."""
        return self.sketch is None and all(each.sketch is None and each.hash is not None for each in self.records)

    @property
    def has_only_checksum(self) -> bool:
        return self.is_summary and self.min is self.max is None and not (self.num_nan or self.num_inf)

    @property
    def rms(self) -> float:
        return self.size / math.sqrt(self.numel or 1)

    @property
    def peak(self) -> float:
        return max(abs(self.min or 0.0), abs(self.max or 0.0))

    @property
    def records(self) -> list["Tensor"]:
        return [record for part in self.parts for record in part.records] if self.parts else [self]

    @property
    def ranks(self) -> list[int]:
        return sorted({record.rank for record in self.records})

    def scaled(self, factor: float) -> "Tensor":
        """`factor` is positive."""
        if factor == 1:
            return self
        low, high, mean, norm = (None if x is None else x * factor for x in (self.min, self.max, self.mean, self.norm))
        sketch = self.sketch and [value * factor for value in self.sketch]
        return replace(self, min=low, max=high, mean=mean, norm=norm, sketch=sketch, factor=self.factor * factor)


@dataclass(slots=True, eq=False)
class Pair:
    key: Key
    run: Tensor
    reference: Tensor
    # The ranks that hold it in the run.
    ranks: list[int]

    @property
    def rms(self) -> float:
        return max(self.run.rms, self.reference.rms)


def sketch_distance(one: Tensor, other: Tensor) -> float:
    return math.dist(one.sketch, other.sketch) if one.sketch and other.sketch else math.inf
