"""The kernel in plain numpy: the reference for the C kernel, and its fallback where no compiler exists."""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probe.storage.schema import SKETCH_SIZE
from probe.storage.tensors import numpy_dtype
from probe.worker_hooks.kernels import blocks
from probe.worker_hooks.kernels.dtypes import NAMES
from probe.worker_hooks.kernels.statistics import Statistics, combine, saturate

HIGH_WORD_KEY = 0x9E3779B1
GROUP_OFFSET = 0x7F4A7C15
_CHUNK_NUMEL = 1 << 16


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


LANE_KEYS = _mix(np.arange(1, SKETCH_SIZE + 1, dtype=np.uint32)) | np.uint32(1)


def measure(
    dtype: int,
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    first_position: int = 0,
    position_strides: tuple[int, ...] | None = None,
    /,
) -> bytes:
    """Packed statistics of the elements at `address`. Strides count elements."""
    if not math.prod(shape):
        return Statistics().pack()
    array = _view(numpy_dtype(NAMES[dtype]), address, shape or (1,), strides or (1,))
    block = blocks.whole(array.shape)
    block = block._replace(first_position=first_position, position_strides=position_strides or block.position_strides)
    parts = []
    # The caller's numpy settings must not turn a NaN that we only count into an exception.
    with np.errstate(all="ignore"):
        for chunk in blocks.split(block, _CHUNK_NUMEL):
            values = array[chunk.box]
            parts.append((_measure_chunk(values, chunk).pack(), values.size))
        return combine(parts)


def _view(dtype: np.dtype[Any], address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[Any]:
    """An array over the memory at `address`. With negative strides, some of that lies before the address."""
    byte_strides = [stride * dtype.itemsize for stride in strides]
    before = after = 0
    for size, stride in zip(shape, byte_strides, strict=True):
        extent = (size - 1) * stride
        if extent < 0:
            before -= extent
        else:
            after += extent
    memory = (ctypes.c_char * (before + after + dtype.itemsize)).from_address(address - before)
    return np.ndarray(shape, dtype, memoryview(memory), before, byte_strides)


def _measure_chunk(chunk: NDArray[Any], block: blocks.Block) -> Statistics:
    indices = np.indices(chunk.shape).reshape(chunk.ndim, -1)
    positions = block.first_position + np.array(block.position_strides) @ indices
    seeds = _mix((positions // SKETCH_SIZE).astype(np.uint32) + np.uint32(GROUP_OFFSET))
    lanes = positions % SKETCH_SIZE
    keys = (seeds | np.uint32(1)) * LANE_KEYS[lanes]

    flat = chunk.flatten()
    words = flat.view(f"u{flat.itemsize}").astype(np.uint64)
    low_words = words & np.uint64(0xFFFFFFFF)
    high_words = words >> np.uint64(32)
    terms = low_words * keys + high_words * (keys * np.uint32(HIGH_WORD_KEY))
    values = flat.astype(np.float64)
    counts = Statistics(
        num_nan=int(np.isnan(values).sum()),
        num_pos_inf=int(np.isposinf(values).sum()),
        num_neg_inf=int(np.isneginf(values).sum()),
        num_zero=int((values == 0).sum()),
        hash=int(terms.sum(dtype=np.uint64)),
    )
    finite = np.isfinite(values)
    if not finite.any():
        return counts

    values = values[finite]
    keys = keys[finite]
    buckets = ((lanes + seeds) % SKETCH_SIZE)[finite]
    # Dividing by a power of two is exact, and keeps sums and squares in range.
    scale = 2.0 ** (math.frexp(np.abs(values).max())[1] - 1)
    scaled = values / scale
    sketch = np.bincount(buckets, np.where(keys >> np.uint32(31), -scaled, scaled), SKETCH_SIZE)
    return counts._replace(
        min=float(values.min()),
        max=float(values.max()),
        mean=saturate(float(scaled.mean()) * scale),
        norm=saturate(math.sqrt(np.square(scaled).sum()) * scale),
        sketch=tuple(saturate(float(value) * scale) for value in sketch),
    )
