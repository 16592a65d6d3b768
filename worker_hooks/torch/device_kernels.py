"""Two ways to fill a page's rows on a device, neither of which makes the host wait: Triton, and plain operators."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from probe.storage.schema import SKETCH_SIZE

from ..kernels import blocks
from . import private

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


def _merged(sizes: Any, strides: Any) -> list[tuple[int, int]]:
    """Sizes and strides, with dims that step evenly made one."""
    dims: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if dims and size > 1 and dims[-1][1] == size * stride:
            dims[-1] = (dims[-1][0] * size, stride)
        elif size > 1:
            dims.append((size, stride))
    return dims or [(1, 1)]


class TritonKernels:
    def __init__(self) -> None:
        from . import triton_kernel

        self._module = triton_kernel
        self._shape = {
            "GROUPS": triton_kernel.GROUPS,
            "COUNT": triton_kernel.GROUPS_PER_PROGRAM // triton_kernel.GROUPS,
        }

    def can_take(self, piece: Piece) -> bool:
        tensor = piece.tensor
        positions = _merged(tensor.shape, piece.position_strides)
        is_simple = len(positions) == 1 or (len(positions) == 2 and positions[1][1] == 1)
        is_lazy = tensor.is_neg() or tensor.is_conj()
        is_known = str(tensor.dtype).removeprefix("torch.") in self._module.TYPES
        return is_known and is_simple and not is_lazy and len(_merged(tensor.shape, tensor.stride())) <= 4

    def add_one(self, rows: Rows, row: int, piece: Piece) -> None:
        tensor, positions = piece.tensor, _merged(piece.tensor.shape, piece.position_strides)
        runs = [(1, 0)] * (len(positions) == 1) + positions if positions[-1][1] == 1 else [*positions, (1, 1)]
        (num_runs, run_stride), (run_length, _) = runs
        is_aligned = piece.first_position % 16 == 0 and run_stride % 16 == 0
        slots_per_run = (run_length + (15 if is_aligned else 30)) // 16
        memory = _merged(tensor.shape, tensor.stride())
        sizes, strides = zip(*[(1, 0)] * (4 - len(memory)), *memory, strict=True)
        num_slots = num_runs * slots_per_run
        self._module.add_one[(math.ceil(num_slots / self._module.GROUPS_PER_PROGRAM),)](
            *(*rows, row, private.data_address(tensor), num_slots, slots_per_run, run_length),
            *(piece.first_position, run_stride, *sizes[1:], *strides),
            *self._types(tensor.dtype),
            not tensor.is_contiguous(),
            **self._shape,
        )

    def add_many(self, rows: Rows, pieces: list[tuple[int, Piece]]) -> None:
        """One launch per dtype for those that are contiguous."""
        lines = defaultdict(list)
        for row, piece in pieces:
            tensor = piece.tensor
            if tensor.is_contiguous() and _merged(tensor.shape, piece.position_strides) == [(tensor.numel(), 1)]:
                lines[tensor.dtype].append((row, private.data_address(tensor), tensor.numel(), piece.first_position, 0))
            else:
                self.add_one(rows, row, piece)
        for dtype, per_tensor in lines.items():
            table = np.array(per_tensor, np.int64)
            counts = -(-(table[:, 2] + table[:, 3] % 16) // self._module.ELEMENTS_PER_PROGRAM)
            table = table.repeat(counts, 0)
            table[:, 4] = (
                np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts)
            ) * self._module.GROUPS_PER_PROGRAM
            device, host = rows.floats.device, torch.from_numpy(table)
            on_device = host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)
            self._module.add_many[(len(table),)](*rows, on_device, *self._types(dtype), **self._shape)

    def _types(self, dtype: torch.dtype) -> tuple[Any, Any]:
        return self._module.TYPES[str(dtype).removeprefix("torch.")]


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
