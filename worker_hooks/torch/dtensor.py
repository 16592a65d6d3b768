"""Where a DTensor's local shard sits in the whole tensor."""

from collections.abc import Sequence
from typing import Any

from probe.worker_hooks.capture.placements import Mesh, Placement, Placements, Spans
from probe.worker_hooks.torch.flat_shards import FlatShard


class DTensorPlacements(Placements):
    """Numbers and journals the placements of DTensors and flat shards."""

    def of(self, dtensor: Any) -> Placement:
        """The placement of this rank's shard. It is journalled when it is first seen."""
        if type(dtensor) is FlatShard:
            return self.of_flat_range(dtensor.range)
        spec = dtensor._spec
        local_shape = dtensor._local_tensor.shape
        key = (spec.mesh, spec.placements, spec.shape, local_shape, _shard_order(spec))
        if known := self._known.get(key):
            return known
        spans = _local_spans(spec)
        if spans is not None and [_length(dim) for dim in spans] != list(local_shape):
            spans = None
        kinds = [_text(placement) for placement in spec.placements]
        return self._add(key, _describe_mesh(spec.mesh), kinds, list(spec.shape), spans)


def _describe_mesh(mesh: Any) -> Mesh:
    axes = mesh.mesh_dim_names and list(mesh.mesh_dim_names)
    return Mesh(list(mesh.shape), axes, mesh.mesh.flatten().tolist())


def _is_strided_shard(placement: Any) -> bool:
    return hasattr(placement, "split_factor")


def _text(placement: Any) -> str:
    if _is_strided_shard(placement):
        return f"StridedShard({placement.dim}, {placement.split_factor})"
    if placement.is_partial():
        if hasattr(placement, "norm_type"):
            return f"Partial(norm {placement.norm_type:g})"
        if hasattr(placement, "mask_buffer"):
            return "Partial(masked)"
        return f"Partial({placement.reduce_op})"
    if placement.is_shard():
        return f"Shard({placement.dim})"
    return type(placement).__name__


def _local_spans(spec: Any) -> list[Spans] | None:
    """By dim, the parts of the whole tensor that this rank holds. None if they are unknown."""
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return None
    spans = [_whole_dim(size) for size in spec.shape]
    for axis in _sharding_order(spec):
        placement = spec.placements[axis]
        if placement.is_shard() or _is_strided_shard(placement):
            split_factor = getattr(placement, "split_factor", 1)
            spans[placement.dim] = _shard(spans[placement.dim], split_factor, spec.mesh.size(axis), coordinate[axis])
        elif not (placement.is_replicate() or placement.is_partial()):
            return None
    return spans


def _whole_dim(size: int) -> Spans:
    return [(0, size)] if size else []


def _shard_order(spec: Any) -> Any:
    """Older versions of torch always cut in the order of the mesh's axes."""
    return getattr(spec, "shard_order", None)


def _sharding_order(spec: Any) -> Sequence[int]:
    """The axes of the mesh, in the order in which they cut the tensor."""
    if not _shard_order(spec) or any(map(_is_strided_shard, spec.placements)):
        return range(len(spec.placements))
    axes: list[int] = []
    for entry in spec.shard_order:
        axes.extend(entry.mesh_dims)
    return axes


def _shard(spans: Spans, split_factor: int, count: int, index: int) -> Spans:
    """Cut the spans into `split_factor` pieces, and keep the same chunk of each."""
    shard: Spans = []
    for piece in range(split_factor):
        shard += _chunk(_chunk(spans, split_factor, piece), count, index)
    return shard


def _length(spans: Spans) -> int:
    return sum(length for _, length in spans)


def _chunk(spans: Spans, count: int, index: int) -> Spans:
    """As `torch.chunk` cuts: full chunks first, so that the last ones may be short or empty."""
    size = -(-_length(spans) // count)
    first = index * size
    stop = first + size
    passed = 0
    chunk = []
    for start, length in spans:
        low = max(first - passed, 0)
        high = min(stop - passed, length)
        if low < high:
            chunk.append((start + low, high - low))
        passed += length
    return chunk
