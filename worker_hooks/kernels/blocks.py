"""Where a tensor's elements sit in the whole, and how to cut it into bounded pieces."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Block(NamedTuple):
    """A box of a local tensor whose positions in the whole tensor step evenly along each dim."""

    box: tuple[slice, ...]
    first_position: int
    position_strides: tuple[int, ...]


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def whole(shape: Sequence[int]) -> Block:
    return Block(tuple(slice(0, size) for size in shape), 0, row_major_strides(shape))


def shard_blocks(global_shape: Sequence[int], spans: Sequence[Sequence[tuple[int, int]]]) -> list[Block]:
    """The blocks of a shard that holds, along each dim, the given (start, length) spans of the whole."""
    strides = row_major_strides(global_shape)
    per_dim = []
    for dim_spans, stride in zip(spans, strides, strict=True):
        ends = itertools.accumulate(length for _, length in dim_spans)
        per_dim.append(
            [(slice(end - length, end), start * stride) for (start, length), end in zip(dim_spans, ends, strict=True)]
        )
    return [
        Block(tuple(index for index, _ in box), sum(position for _, position in box), strides)
        for box in itertools.product(*per_dim)
    ]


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
