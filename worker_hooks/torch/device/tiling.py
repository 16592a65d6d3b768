"""Lays a tensor out in slots for the GPU kernel.

A row is a run of elements with adjacent positions, and a slot is the part of a row that lies in one group of 16
positions. The slots form a box of four dims, the first of which varies fastest in memory, so that loads coalesce.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_SLOTS = (1 << 31) - (1 << 20)


class Dim(NamedTuple):
    size: int
    stride: int
    position_stride: int


class Tiling(NamedTuple):
    num_slots: int
    # This many of the first slots have all 16 elements.
    num_whole: int
    first_position: int
    row_length: int
    # The dim that goes along a row.
    row_dim: int
    box: tuple[Dim, ...]
    # One row, with no gaps in memory.
    is_dense: bool
    # Each slot is adjacent in memory and starts at a multiple of 16 bytes, if the tensor does.
    is_packed: bool


def lay_out(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, first_position: int, position_strides: Sequence[int]
) -> Tiling | None:
    """None if the tensor does not fit in a box."""
    dims: list[Dim] = []
    for dim in map(Dim, shape, strides, position_strides):
        if dims and dim.size > 1 and dims[-1][1:] == (dim.size * dim.stride, dim.size * dim.position_stride):
            dims[-1] = dim._replace(size=dims[-1].size * dim.size)
        elif dim.size > 1:
            dims.append(dim)
    row = dims.pop() if dims and dims[-1].position_stride == 1 else Dim(1, 1, 1)
    is_aligned = first_position % 16 == 0 and all(dim.position_stride % 16 == 0 for dim in dims)
    along = Dim((row.size + (15 if is_aligned else 30)) // 16, 16 * row.stride, 16)
    num_slots = along.size * math.prod(dim.size for dim in dims)
    if len(dims) > 3 or num_slots > MAX_SLOTS:
        return None
    num_whole = 0 if not is_aligned else num_slots if row.size % 16 == 0 else 0 if dims else row.size // 16
    box = sorted([along, *dims], key=lambda dim: (row.stride if dim is along else dim.stride) or math.inf)
    row_dim = next(index for index, dim in enumerate(box) if dim is along)
    box += [Dim(1, 0, 0)] * (4 - len(box))
    is_packed = is_aligned and row.stride == 1 and all(dim.stride * itemsize % 16 == 0 for dim in dims)
    is_dense = row.stride == 1 and not dims
    return Tiling(num_slots, num_whole, first_position, row.size, row_dim, tuple(box), is_dense, is_packed)
