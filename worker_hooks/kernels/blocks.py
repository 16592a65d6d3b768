"""Where a shard's elements sit in the whole tensor, and how to cut a tensor into bounded pieces.

An element's position is its row-major index in the whole, unsharded tensor. The hash and the sketch depend on it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# An expanded tensor with more elements than this, each repeated this often, is read without its repeats. See writer.h.
MAX_EXPANDED_NUMEL = 1 << 20
MIN_REPEATS = 4


class Block(NamedTuple):
    """A box of a local tensor whose positions in the whole tensor step evenly along each dim."""

    box: tuple[slice, ...]
    first_position: int
    position_strides: tuple[int, ...]


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def num_repeats_to_skip(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How often a large expanded tensor, such as a mask, repeats each element. 1 for any other."""
    if math.prod(shape) <= MAX_EXPANDED_NUMEL:
        return 1
    num_repeats = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride == 0)
    return num_repeats if num_repeats >= MIN_REPEATS else 1


def without_repeats(strides: Sequence[int]) -> tuple[slice, ...]:
    """The box of an expanded tensor that holds each of its elements once."""
    return tuple(slice(None) if stride else slice(0, 1) for stride in strides)


def whole(shape: Sequence[int]) -> Block:
    """The one block of a tensor that is not sharded."""
    return Block(tuple(slice(0, size) for size in shape), 0, row_major_strides(shape))


def shard_blocks(global_shape: Sequence[int], spans: Sequence[Sequence[tuple[int, int]]]) -> list[Block]:
    """The blocks of a shard that holds, along each dim, the given (start, length) spans of the whole."""
    strides = row_major_strides(global_shape)
    segments_by_dim = [_segments(dim_spans, stride) for dim_spans, stride in zip(spans, strides, strict=True)]
    blocks = []
    for segments in itertools.product(*segments_by_dim):
        box = tuple(index for index, _ in segments)
        first_position = sum(offset for _, offset in segments)
        blocks.append(Block(box, first_position, strides))
    return blocks


def _segments(spans: Sequence[tuple[int, int]], position_stride: int) -> list[tuple[slice, int]]:
    """For each span along one dim: its slice of the shard, and what its start adds to a position."""
    segments = []
    local_start = 0
    for start, length in spans:
        segments.append((slice(local_start, local_start + length), start * position_stride))
        local_start += length
    return segments


def split(block: Block, max_numel: int) -> Iterator[Block]:
    """Cut a block into ones of at most `max_numel` elements."""
    sizes = [index.stop - index.start for index in block.box]
    if math.prod(sizes) <= max_numel:
        yield block
        return
    dim = next(dim for dim, size in enumerate(sizes) if size > 1)
    length = max(1, max_numel // math.prod(sizes[dim + 1 :]))
    start, stop = block.box[dim].start, block.box[dim].stop
    for first in range(start, stop, length):
        index = (*block.box[:dim], slice(first, min(first + length, stop)), *block.box[dim + 1 :])
        position = block.first_position + (first - start) * block.position_strides[dim]
        yield from split(Block(index, position, block.position_strides), max_numel)
