"""Where a DTensor's local shard, or a declared one, sits in the whole tensor."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from probe.storage.schema import DECLARED_AXIS

from ..framework import Split
from ..kernels.blocks import Block, shard_blocks

MAX_BLOCKS = 4096
MAX_CACHED = 10_000

# (start, length) pieces of one dim of the whole tensor, in the order in which the shard holds them.
Spans = list[tuple[int, int]]


class Placement(NamedTuple):
    number: int
    blocks: list[Block] | None


class Placements:
    def __init__(self, journal_row: Callable[..., int]) -> None:
        self._row = journal_row
        self._numbers = itertools.count(1)
        self._known: dict[Any, Placement] = {}

    def of(self, dtensor: Any) -> Placement:
        spec, local_shape = dtensor._spec, dtensor._local_tensor.shape
        key = (spec.mesh, spec.placements, spec.shape, local_shape, spec.shard_order)
        known = self._known.get(key)
        if known is None:
            if len(self._known) >= MAX_CACHED:
                self._known.clear()
            mesh, spans = spec.mesh, _local_spans(spec)
            if spans is not None and [_length(dim) for dim in spans] != list(local_shape):
                spans = None
            known = self._known[key] = Placement(next(self._numbers), _blocks(spec.shape, spans))
            self._row(
                "placements",
                placement=known.number,
                mesh_shape=list(mesh.shape),
                mesh_axes=mesh.mesh_dim_names and list(mesh.mesh_dim_names),
                mesh_ranks=mesh.mesh.flatten().tolist(),
                placements=[_text(placement) for placement in spec.placements],
                global_shape=list(spec.shape),
                offset=spans and [dim[0][0] if dim else size for dim, size in zip(spans, spec.shape, strict=True)],
            )
        return known

    def of_piece(self, shape: Sequence[int], split: Split) -> Placement:
        known = self._known.get(key := (shape, split))
        if known is None:
            if len(self._known) >= MAX_CACHED:
                self._known.clear()
            dim = split.dim % len(shape)
            whole = [size * len(split.ranks) if index == dim else size for index, size in enumerate(shape)]
            offset = [size * split.piece if index == dim else 0 for index, size in enumerate(shape)]
            spans = [[span] for span in zip(offset, shape, strict=True)]
            known = self._known[key] = Placement(next(self._numbers), _blocks(whole, spans))
            self._row(
                "placements",
                placement=known.number,
                mesh_shape=[len(split.ranks)],
                mesh_axes=[DECLARED_AXIS],
                mesh_ranks=list(split.ranks),
                placements=[f"Shard({dim})"],
                global_shape=whole,
                offset=offset,
            )
        return known


def _blocks(shape: Sequence[int], spans: list[Spans] | None) -> list[Block] | None:
    count = 1
    for dim in spans or ():
        count *= len(dim)
    return shard_blocks(shape, spans) if spans is not None and count <= MAX_BLOCKS else None


def _text(placement: Any) -> str:
    if hasattr(placement, "split_factor"):
        return f"StridedShard({placement.dim}, {placement.split_factor})"
    if placement.is_partial():
        if hasattr(placement, "norm_type"):
            return f"Partial(norm {placement.norm_type:g})"
        return "Partial(masked)" if hasattr(placement, "mask_buffer") else f"Partial({placement.reduce_op})"
    return f"Shard({placement.dim})" if placement.is_shard() else type(placement).__name__


def _local_spans(spec: Any) -> list[Spans] | None:
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return None
    spans = [[(0, size)] if size else [] for size in spec.shape]
    axes: Sequence[int] = range(len(spec.placements))
    if spec.shard_order and not any(hasattr(placement, "split_factor") for placement in spec.placements):
        axes = [axis for entry in spec.shard_order for axis in entry.mesh_dims]
    for axis in axes:
        placement, count, index = spec.placements[axis], spec.mesh.size(axis), coordinate[axis]
        if placement.is_shard() or hasattr(placement, "split_factor"):
            factor = getattr(placement, "split_factor", 1)
            pieces = (_chunk(spans[placement.dim], factor, piece) for piece in range(factor))
            spans[placement.dim] = [span for piece in pieces for span in _chunk(piece, count, index)]
        elif not (placement.is_replicate() or placement.is_partial()):
            return None
    return spans


def _length(spans: Spans) -> int:
    return sum(length for _, length in spans)


def _chunk(spans: Spans, count: int, index: int) -> Spans:
    """As `torch.chunk` cuts: full chunks first, so that the last ones may be short or empty."""
    size = -(-_length(spans) // count)
    first, stop, passed, chunk = index * size, (index + 1) * size, 0, []
    for start, length in spans:
        low, high = max(first - passed, 0), min(stop - passed, length)
        if low < high:
            chunk.append((start + low, high - low))
        passed += length
    return chunk
