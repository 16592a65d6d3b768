"""How two stored tensors of one shape differ."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.comparison.numerics import exact
from probe.comparison.tensor import ROUNDING_ERROR
from probe.interop.checkpoints.stored_tensor import StoredTensor
from probe.storage.tensors import float_limits, numpy_dtype
from probe.worker_hooks.kernels import blocks


class Difference(NamedTuple):
    """`kind` is a value of the table's column `difference`. Identical tensors have no metrics."""

    kind: str
    metrics: exact.ExactMetrics | None = None

    @property
    def distance(self) -> float:
        """Relative to the larger norm."""
        if self.metrics is None or not self.metrics.error_norm:
            return 0.0
        return self.metrics.error_norm / (max(self.metrics.norm, self.metrics.reference_norm) or math.nan)

    @property
    def factor(self) -> float | None:
        if self.metrics is None or not self.metrics.reference_norm:
            return None
        return self.metrics.norm / self.metrics.reference_norm


class _Elements:
    """Looks at the chunks of both tensors as they go by, in double precision."""

    def __init__(self, dtypes: tuple[str, str]) -> None:
        self.is_within_rounding = True
        self.has_other_non_finite = False
        # Of the bits of all elements in any order, the run's less the reference's.
        self.checksum = 0
        floats = [dtype for dtype in dtypes if dtype in ROUNDING_ERROR]
        # One step from a value to the next in the lower precision.
        self._relative_step = 2 * max((ROUNDING_ERROR[dtype] for dtype in floats), default=0.0)
        limits = [float_limits(numpy_dtype(dtype)) for dtype in floats]
        self._least_step = max((float(own.smallest_subnormal) for own in limits), default=0.0)

    def watch(self, chunks: Iterator[exact.Chunks]) -> Iterator[exact.Chunks]:
        for stored in chunks:
            run, reference = exact.widened(stored)
            is_finite = np.isfinite(run) & np.isfinite(reference)
            self.has_other_non_finite |= not np.array_equal(run[~is_finite], reference[~is_finite], equal_nan=True)
            if self._relative_step:
                limit = self._relative_step * np.abs(reference) + self._least_step
                self.is_within_rounding &= bool((np.abs(run - reference) <= limit)[is_finite].all())
            else:  # a double does not hold every integer
                self.is_within_rounding &= np.array_equal(*stored)
            self.checksum = (self.checksum + _checksum(run) - _checksum(reference)) % 2**64
            yield run, reference


def measure(run: StoredTensor, reference: StoredTensor) -> Difference:
    if run.dtype == reference.dtype and all(one.tobytes() == other.tobytes() for one, other in _chunks(run, reference)):
        return Difference("identical")
    elements = _Elements((run.dtype, reference.dtype))
    metrics = exact.over_chunks(elements.watch(_chunks(run, reference)))
    if elements.has_other_non_finite:
        kind = "non-finite"
    elif elements.is_within_rounding:
        kind = "rounding" if run.dtype == reference.dtype else "dtype"
    elif not elements.checksum and metrics.error_norm:
        kind = "order"
    else:
        kind = "values"
    return Difference(kind, metrics)


def _chunks(run: StoredTensor, reference: StoredTensor) -> Iterator[exact.Chunks]:
    for block in blocks.split(blocks.whole(run.shape), exact.CHUNK_NUMEL):
        yield run.read(block.box).reshape(-1), reference.read(block.box).reshape(-1)


def _checksum(values: NDArray[Any]) -> int:
    words = values.view(np.uint64)
    mixed = (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return int((mixed ^ (mixed >> np.uint64(29))).sum(dtype=np.uint64))
