"""The kernel in a framework's plain operators, for any device. It needs no float64, and never makes the host wait."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.storage.schema import SKETCH_SIZE

# A row of floats holds min, max, sum, squares, scale and the sketch. Sums are of the values divided by the scale.
NUM_FLOATS = 5 + SKETCH_SIZE
# A row of integers holds the counts of NaN, +Inf, -Inf and zeros, and the hash.
NUM_INTEGERS = 5
# The operators' temporaries take about 100 bytes per element of a chunk.
CHUNK_NUMEL = 1 << 19
_MASK = 0xFFFFFFFF


class FrameworkOps(NamedTuple):
    """The operators that `measure` needs and that differ between frameworks."""

    arange: Callable[[int], Any]
    stack: Callable[[list[Any]], Any]
    shift_right: Callable[[Any, int], Any]
    # Each element's bits, as an int64.
    words: Callable[[Any], Any]


def measure(
    tensor: Any, first_position: int, position_strides: tuple[int, ...], float_type: Any, spelling: FrameworkOps
) -> tuple[Any, Any]:
    """A row of floats and one of integers. Values are scaled by their largest, so that no sum overflows."""
    arange, stack, shift, words = spelling

    def mix(x: Any) -> Any:
        x = (x ^ shift(x, 16)) * 0x85EBCA6B & _MASK
        x = (x ^ shift(x, 13)) * 0xC2B2AE35 & _MASK
        return x ^ shift(x, 16)

    # Each element's key depends only on its position, as in reference.py.
    position = arange(1) + first_position
    for size, stride in zip(tensor.shape, position_strides, strict=True):
        position = (position.reshape(-1, 1) + arange(size) * stride).reshape(-1)
    tensor = tensor.reshape(-1).contiguous()
    seed = mix((shift(position, 4) + 0x7F4A7C15) & _MASK)
    lane = position & 15
    key = (seed | 1) * (mix(lane + 1) | 1) & _MASK

    # The hash and the counts.
    word = words(tensor)
    products = (word & min(_MASK, 256**tensor.itemsize - 1)) * key
    if tensor.itemsize == 8:
        products = products + (shift(word, 32) & _MASK) * (key * 0x9E3779B1 & _MASK)
    x = tensor.to(float_type)
    is_finite = x.isfinite()
    masks = (x.isnan(), x == math.inf, x == -math.inf, x == 0)
    # MindSpore adds integers as doubles, in which a chunk's sums of 32 bits are still exact.
    hash_sum = (products & _MASK).sum() + shift(products, 32).sum() * (1 << 32)
    integers = stack([*(mask.long().sum() for mask in masks), hash_sum])

    # The statistics and the sketch, of the finite elements.
    low = x.where(is_finite, math.inf).amin()
    high = x.where(is_finite, -math.inf).amax()
    x = x.where(is_finite, 0.0)
    smallest_normal = sys.float_info.min if x.itemsize == 8 else float(np.finfo(np.float32).tiny)
    scale = x.abs().amax().clamp(min=smallest_normal)
    x = x / scale
    signed = x.where(shift(key, 31) == 0, -x)
    bucket = (lane + seed) & 15
    sketch = [signed.where(bucket == index, 0.0).sum() for index in range(SKETCH_SIZE)]
    return stack([low, high, x.sum(), x.square().sum(), scale, *sketch]), integers


def packed_rows(floats: NDArray[Any], integers: NDArray[np.int64], numels: list[int]) -> NDArray[np.int64]:
    """Finish on the host the rows that a device has filled. The bytes of each returned row are packed `Statistics`."""
    floats = floats.astype(np.float64)
    num_finite = np.array(numels) - integers[:, :3].sum(1)
    scale = floats[:, 4:5]
    with np.errstate(all="ignore"):
        mean = floats[:, 2] / num_finite
        norm = np.sqrt(floats[:, 3])
        sums = np.column_stack((mean, norm, floats[:, 5:])) * scale
    sums = np.nan_to_num(sums, nan=0.0, posinf=sys.float_info.max, neginf=-sys.float_info.max)
    moments = np.column_stack((floats[:, :2], sums[:, :2]))
    moments[num_finite == 0] = math.nan
    sketch = np.ascontiguousarray(sums[:, 2:])
    return np.column_stack((moments.view(np.int64), integers, sketch.view(np.int64)))
