"""Numbers and journals placements: where a rank's shard lies in the global tensor."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from probe.storage.schema import DECLARED_AXIS, FLAT_SHARD
from probe.worker_hooks.framework import Split
from probe.worker_hooks.kernels.blocks import Block, shard_blocks

MAX_BLOCKS = 4096
MAX_CACHED = 10_000

# (start, length) pieces of one dim of the whole tensor, in the order in which the shard holds them.
Spans = list[tuple[int, int]]


class Placement(NamedTuple):
    """A row of the table `placements`. `blocks` is None if the shard's position is unknown or too scattered."""

    number: int
    blocks: list[Block] | None


class Mesh(NamedTuple):
    """A device mesh: its shape, the names of its axes, and its ranks as a flat list."""

    shape: list[int]
    axes: list[str] | None
    ranks: list[int]


class FlatRange(NamedTuple):
    """`numel` elements of a flattened tensor, from `start` on. `ranks` hold all of its ranges."""

    start: int
    numel: int
    whole_shape: tuple[int, ...]
    ranks: tuple[int, ...]


class Placements:
    """Journals each distinct placement once. An adapter's subclass adds its framework's distributed tensors."""

    def __init__(self, journal_row: Callable[..., int]) -> None:
        self._row = journal_row
        self._numbers = itertools.count(1)
        self._known: dict[Any, Placement] = {}
        # Those whose ids are in keys, so that no other object gets one of them.
        self._rank_lists: dict[int, tuple[int, ...]] = {}

    def of_piece(self, shape: Sequence[int], split: Split) -> Placement:
        """The placement of a plain tensor that the option `shards` declares to be split."""
        key = (shape, split)
        if known := self._known.get(key):
            return known
        dim = split.dim % len(shape)
        num_pieces = len(split.ranks)
        global_shape = list(shape)
        global_shape[dim] *= num_pieces
        spans = [[(0, size)] for size in shape]
        spans[dim] = [(shape[dim] * split.piece, shape[dim])]
        mesh = Mesh([num_pieces], [DECLARED_AXIS], list(split.ranks))
        return self._add(key, mesh, [f"Shard({dim})"], global_shape, spans)

    def of_flat_range(self, held: FlatRange) -> Placement:
        """Its `offset` is one number, which counts the elements of the flattened whole."""
        # Hashing the ranks of a large world for each record would take long.
        key = (held.start, held.numel, held.whole_shape, id(held.ranks))
        if known := self._known.get(key):
            return known
        self._rank_lists[id(held.ranks)] = held.ranks
        mesh = Mesh([len(held.ranks)], None, list(held.ranks))
        return self._add(key, mesh, [FLAT_SHARD], list(held.whole_shape), [[(held.start, held.numel)]])

    def _add(self, key: Any, mesh: Mesh, kinds: list[str], whole: list[int], spans: list[Spans] | None) -> Placement:
        """`kinds` has a text for each mesh axis, as in "Shard(0)". `whole` is the global shape."""
        if len(self._known) >= MAX_CACHED:
            self._known.clear()
        spanned = [math.prod(whole)] if kinds == [FLAT_SHARD] else whole
        placement = Placement(next(self._numbers), _blocks_of(spanned, spans))
        self._known[key] = placement
        self._row(
            "placements",
            placement=placement.number,
            mesh_shape=mesh.shape,
            mesh_axes=mesh.axes,
            mesh_ranks=mesh.ranks,
            placements=kinds,
            global_shape=whole,
            offset=_offset_of(spanned, spans),
        )
        return placement


def _offset_of(shape: Sequence[int], spans: list[Spans] | None) -> list[int] | None:
    """Where the shard starts in each dim. An empty shard starts at the end."""
    if spans is None:
        return None
    offset = []
    for dim_spans, size in zip(spans, shape, strict=True):
        if dim_spans:
            first_start, _ = dim_spans[0]
            offset.append(first_start)
        else:
            offset.append(size)
    return offset


def _blocks_of(shape: Sequence[int], spans: list[Spans] | None) -> list[Block] | None:
    if spans is None or math.prod(map(len, spans)) > MAX_BLOCKS:
        return None
    return shard_blocks(shape, spans)
