"""The rows that a device fills with statistics, and how plain operators do it without making the host wait."""

import math
from typing import NamedTuple

import torch

from probe.storage.schema import SKETCH_SIZE

from ..kernels import blocks

# A row of floats holds min, max, sum, squares, scale and the sketch. Sums are of the values divided by the scale.
NUM_FLOATS = 5 + SKETCH_SIZE
# A row of integers holds the counts of NaN, +Inf, -Inf and zeros, and the hash.
NUM_INTEGERS = 5
# The operators' temporaries take about 100 bytes per element of a chunk.
CHUNK_NUMEL = 1 << 19

_MASK = 0xFFFFFFFF
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Piece(NamedTuple):
    """A real tensor, and where its elements sit in the whole."""

    tensor: torch.Tensor
    first_position: int
    position_strides: tuple[int, ...]


class Rows(NamedTuple):
    floats: torch.Tensor
    integers: torch.Tensor


def chunks(piece: Piece) -> list[Piece]:
    whole = blocks.Block(blocks.whole(piece.tensor.shape).box, piece.first_position, piece.position_strides)
    return [Piece(piece.tensor[each.box], *each[1:]) for each in blocks.split(whole, CHUNK_NUMEL)]


def add_with_operators(rows: Rows, row: int, chunk: Piece) -> None:
    """Needs no float64 unless the tensor is one: values are scaled by their largest, so that no sum overflows."""
    tensor, device = chunk.tensor.detach().resolve_conj().resolve_neg(), chunk.tensor.device
    position = torch.full((), chunk.first_position, dtype=torch.int64, device=device)
    for size, stride in zip(tensor.shape, chunk.position_strides, strict=True):
        position = position.unsqueeze(-1) + torch.arange(size, device=device) * stride
    position, tensor = position.reshape(-1), tensor.reshape(-1).contiguous()
    seed, lane = _mix(((position >> 4) + 0x7F4A7C15) & _MASK), position & 15
    key = (seed | 1) * (_mix(lane + 1) | 1) & _MASK
    word = tensor.view(_SIGNED[tensor.itemsize]).long()
    products = (word & min(_MASK, 256**tensor.itemsize - 1)) * key
    if tensor.itemsize == 8:
        products += (word >> 32 & _MASK) * (key * 0x9E3779B1 & _MASK)
    x = tensor.to(rows.floats.dtype)
    is_finite = x.isfinite()
    flags = (x.isnan(), x == math.inf, x == -math.inf, x == 0)
    rows.integers[row] = torch.stack([*(flag.sum() for flag in flags), products.sum()])
    low, high = x.where(is_finite, math.inf).amin(), x.where(is_finite, -math.inf).amax()
    x = x.where(is_finite, 0)
    scale = x.abs().amax().clamp(min=torch.finfo(x.dtype).tiny)
    x = x / scale
    signed, bucket = x.where(key >> 31 == 0, -x), (lane + seed) & 15
    sketch = [signed.where(bucket == each, 0).sum() for each in range(SKETCH_SIZE)]
    rows.floats[row] = torch.stack([low, high, x.sum(), x.square().sum(), scale, *sketch])


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & _MASK
    x = (x ^ x >> 13) * 0xC2B2AE35 & _MASK
    return x ^ x >> 16
