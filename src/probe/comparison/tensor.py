"""The comparison's basic types: a recorded tensor, its key, its roles, and a pair of tensors from the two runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

FORWARD_ROLES = ("input", "output", "value", "loss")
BACKWARD_ROLES = ("grad_output", "grad_input", "gradient")
ACTIVATION_ROLES = (*FORWARD_ROLES, *BACKWARD_ROLES)
WEIGHT_ROLES = ("parameter", "buffer")

# The largest relative error of rounding to each type.
ROUNDING_ERROR = {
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

# How several records make one tensor:
#   "shards": they are shards with known positions.
#   "pool": they are shards with unknown positions, so only their statistics are joined.
#   "sum": they are added up, as their placement says.
#   "inferred sum": they are plain tensors that differ between ranks, and are taken to be partial sums.
JoinedAs = Literal["shards", "pool", "sum", "inferred sum"]


class TensorKey(NamedTuple):
    """Identifies a tensor within a step, in the same way in both runs."""

    name: str
    role: str
    # Which of the step's calls of the model it belongs to. An evaluation counts as one too.
    microbatch: int
    # Which call of the module, within that microbatch.
    occurrence: int
    slot: str


@dataclass(slots=True, eq=False)
class RecordedTensor:
    """The statistics of a tensor: one row of the table `records`, or several rows that are joined."""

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
    # Null where the positions of the elements in the full tensor are not known.
    sketch: list[float] | None
    # The tensors that it is joined from.
    parts: Sequence["RecordedTensor"] = ()
    joined_as: JoinedAs | None = None
    # What its values have been multiplied by, to undo a loss scale or clipping.
    scaled_by: float = 1.0

    @property
    def numel(self) -> int:
        """A complex element counts as two."""
        if self.dtype.startswith("complex"):
            return 2 * math.prod(self.shape)
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in ROUNDING_ERROR

    @property
    def magnitude(self) -> float:
        """The norm, or an estimate of it where it is unknown, as for a sum of partial sums."""
        if self.norm is not None:
            return self.norm
        if self.sketch:
            return math.hypot(*self.sketch)
        return self.abs_max

    @property
    def rms(self) -> float:
        return self.magnitude / math.sqrt(self.numel or 1)

    @property
    def abs_max(self) -> float:
        return max(abs(self.min or 0.0), abs(self.max or 0.0))

    @property
    def has_imported_stats(self) -> bool:
        """Whether another tool has computed its statistics, in the tensor's own dtype and with no sketch."""
        if self.sketch is not None:
            return False
        return all(record.sketch is None and record.hash is not None for record in self.records)

    @property
    def has_only_checksum(self) -> bool:
        has_statistics = self.min is not None or self.max is not None or self.num_nan or self.num_inf
        return not has_statistics and self.has_imported_stats

    @property
    def records(self) -> list["RecordedTensor"]:
        """The single rows that it is made of."""
        if not self.parts:
            return [self]
        records = []
        for part in self.parts:
            records += part.records
        return records

    @property
    def ranks(self) -> list[int]:
        return sorted({record.rank for record in self.records})

    def scaled(self, factor: float) -> "RecordedTensor":
        """The statistics of this tensor times a positive factor."""
        if factor == 1:
            return self
        return replace(
            self,
            min=self.min and self.min * factor,
            max=self.max and self.max * factor,
            mean=self.mean and self.mean * factor,
            norm=self.norm and self.norm * factor,
            sketch=self.sketch and [value * factor for value in self.sketch],
            scaled_by=self.scaled_by * factor,
        )


@dataclass(slots=True, eq=False)
class TensorPair:
    """The same tensor in the run and in the reference."""

    key: TensorKey
    run: RecordedTensor
    reference: RecordedTensor
    # The ranks that hold it in the run.
    ranks: list[int]

    @property
    def rms(self) -> float:
        return max(self.run.rms, self.reference.rms)


def sketch_distance(first: RecordedTensor, second: RecordedTensor) -> float:
    """An estimate of the norm of their difference. Infinite if either has no sketch."""
    if first.sketch and second.sketch:
        return math.dist(first.sketch, second.sketch)
    return math.inf
