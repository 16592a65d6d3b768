"""Numbers and journals the ways in which a rank's tensors sit in their wholes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from probe.storage.schema import DECLARED_AXIS
from probe.worker_hooks.framework import Split
from probe.worker_hooks.kernels.blocks import Block, shard_blocks

MAX_BLOCKS = 4096
MAX_CACHED = 10_000

# (start, length) pieces of one dim of the whole tensor, in the order in which the shard holds them.
Spans = list[tuple[int, int]]


class Placement(NamedTuple):
    number: int
    blocks: list[Block] | None


class Mesh(NamedTuple):
    shape: list[int]
    axes: list[str] | None
    ranks: list[int]


class Placements:
    def __init__(self, journal_row: Callable[..., int]) -> None:
        self._row = journal_row
        self._numbers = itertools.count(1)
        self._known: dict[Any, Placement] = {}

    def of_piece(self, shape: Sequence[int], split: Split) -> Placement:
        if known := self._known.get(key := (shape, split)):
            return known
        dim = split.dim % len(shape)
        whole = [size * len(split.ranks) if index == dim else size for index, size in enumerate(shape)]
        spans = [[(size * split.piece if index == dim else 0, size)] for index, size in enumerate(shape)]
        return self._add(
            key, Mesh([len(split.ranks)], [DECLARED_AXIS], list(split.ranks)), [f"Shard({dim})"], whole, spans
        )

    def _add(self, key: Any, mesh: Mesh, kinds: list[str], whole: list[int], spans: list[Spans] | None) -> Placement:
        if len(self._known) >= MAX_CACHED:
            self._known.clear()
        known = self._known[key] = Placement(next(self._numbers), _blocks_of(whole, spans))
        self._row(
            "placements",
            placement=known.number,
            mesh_shape=mesh.shape,
            mesh_axes=mesh.axes,
            mesh_ranks=mesh.ranks,
            placements=kinds,
            global_shape=whole,
            offset=spans and [dim[0][0] if dim else size for dim, size in zip(spans, whole, strict=True)],
        )
        return known


def _blocks_of(shape: Sequence[int], spans: list[Spans] | None) -> list[Block] | None:
    count = 1
    for dim in spans or ():
        count *= len(dim)
    return shard_blocks(shape, spans) if spans is not None and count <= MAX_BLOCKS else None
