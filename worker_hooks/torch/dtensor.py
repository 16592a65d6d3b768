"""Where a DTensor's local shard sits in the whole tensor."""

from collections.abc import Sequence
from typing import Any

from probe.worker_hooks.capture.placements import Mesh, Placement, Placements, Spans


class DTensorPlacements(Placements):
    def of(self, dtensor: Any) -> Placement:
        spec, local_shape = dtensor._spec, dtensor._local_tensor.shape
        key = (spec.mesh, spec.placements, spec.shape, local_shape, spec.shard_order)
        if known := self._known.get(key):
            return known
        own, spans = spec.mesh, _local_spans(spec)
        if spans is not None and [_length(dim) for dim in spans] != list(local_shape):
            spans = None
        mesh = Mesh(list(own.shape), own.mesh_dim_names and list(own.mesh_dim_names), own.mesh.flatten().tolist())
        return self._add(key, mesh, [_text(each) for each in spec.placements], list(spec.shape), spans)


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
