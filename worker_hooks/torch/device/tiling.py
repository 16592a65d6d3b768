"""Cuts a tensor into tiles, the units of work of the GPU kernel.

An element's position is its row-major index in the whole, unsharded tensor. A row is a run of elements with adjacent
positions, and a tile is the part of a row that lies in one group of 16 positions. The tiles form a box of four dims,
the first of which varies fastest in memory, so that loads coalesce.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_TILES = (1 << 31) - (1 << 20)


class Dim(NamedTuple):
    """One dimension: its size, and how far a step along it goes in memory and among the positions."""

    size: int
    stride: int
    position_stride: int


class Tiling(NamedTuple):
    """How one tensor is cut into tiles."""

    num_tiles: int
    # This many of the first tiles have all 16 elements.
    num_full: int
    first_position: int
    row_length: int
    # The dim of the box that goes along a row.
    row_dim: int
    box: tuple[Dim, ...]
    # One row, with no gaps in memory.
    is_dense: bool
    # Each tile is adjacent in memory and starts at a multiple of 16 bytes, if the tensor does.
    is_packed: bool


class LaunchPlan(NamedTuple):
    """The part of a kernel launch that is common to all tensors of one geometry."""

    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    # The key of the compiled kernel.
    variant: str
    can_share_launch: bool
    numel: int
    first_position: int
    position_strides: tuple[int, ...]


def tile(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, first_position: int, position_strides: Sequence[int]
) -> Tiling | None:
    """The tiling of a tensor, or None if it has too many dims or tiles to fit in a box."""
    outer = _merged_dims(shape, strides, position_strides)
    row = Dim(1, 1, 1)
    if outer and outer[-1].position_stride == 1:
        row = outer.pop()

    is_aligned = first_position % 16 == 0 and all(dim.position_stride % 16 == 0 for dim in outer)
    # A row that is not aligned may start up to 15 positions into its first group.
    max_lead = 0 if is_aligned else 15
    along_row = Dim((max_lead + row.size + 15) // 16, 16 * row.stride, 16)
    num_tiles = along_row.size * math.prod(dim.size for dim in outer)
    if len(outer) > 3 or num_tiles > MAX_TILES:
        return None

    if is_aligned and row.size % 16 == 0:
        num_full = num_tiles
    elif is_aligned and not outer:
        num_full = row.size // 16
    else:
        num_full = 0

    def memory_order(dim: Dim) -> float:
        stride = row.stride if dim is along_row else dim.stride
        return stride or math.inf  # a broadcast dim goes last

    box = sorted([along_row, *outer], key=memory_order)
    row_dim = next(index for index, dim in enumerate(box) if dim is along_row)
    box += [Dim(1, 0, 0)] * (4 - len(box))
    is_packed = is_aligned and row.stride == 1 and all(dim.stride * itemsize % 16 == 0 for dim in outer)
    is_dense = row.stride == 1 and not outer
    return Tiling(num_tiles, num_full, first_position, row.size, row_dim, tuple(box), is_dense, is_packed)


def _merged_dims(shape: Sequence[int], strides: Sequence[int], position_strides: Sequence[int]) -> list[Dim]:
    """Drop the dims of size 1, and merge neighbours that are contiguous both in memory and among the positions."""
    dims: list[Dim] = []
    for dim in map(Dim, shape, strides, position_strides):
        if dim.size <= 1:
            continue
        if dims and _is_contiguous(dims[-1], dim):
            dims[-1] = dim._replace(size=dims[-1].size * dim.size)
        else:
            dims.append(dim)
    return dims


def _is_contiguous(outer: Dim, inner: Dim) -> bool:
    return outer.stride == inner.size * inner.stride and outer.position_stride == inner.size * inner.position_stride
