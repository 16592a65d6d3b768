"""Joins the statistics that several ranks or microbatches have of one tensor into those of the full tensor."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from probe.analysis.ingest.rank_updates import Row
from probe.comparison.pairing.readers import RankReader
from probe.comparison.tensor import RecordedTensor

# A record and the microbatch that it belongs to.
MicrobatchRecord = tuple[RecordedTensor, int]


def assemble(records: Iterable[MicrobatchRecord], readers: Mapping[int, RankReader]) -> list[RecordedTensor]:
    """Shards become one full tensor for each replica and microbatch. Plain tensors stay as they are."""
    tensors: list[RecordedTensor] = []
    shards_by_replica: dict[Hashable, list[tuple[RecordedTensor, Row]]] = defaultdict(list)
    for record, microbatch in records:
        placement = readers[record.rank].placements.get(record.placement or 0)
        if placement is None:
            tensors.append(record)
        elif record.rank in placement["mesh_ranks"]:
            replica = _mesh_coordinate(record.rank, placement, "Replicate")
            shards_by_replica[microbatch, tuple(placement["mesh_ranks"]), replica].append((record, placement))
    for shards in shards_by_replica.values():
        full = _full_tensor(shards)
        if full is not None:
            tensors.append(full)
    return tensors


def distinct(tensors: Sequence[RecordedTensor]) -> list[RecordedTensor]:
    """The first tensor with each value."""
    by_value: dict[Hashable, RecordedTensor] = {}
    for tensor in tensors:
        if tensor.hash is None:
            by_value.setdefault((tensor.magnitude, tensor.mean), tensor)
        else:
            by_value.setdefault((tensor.hash, tensor.numel), tensor)
    return list(by_value.values())


def pooled(shards: Sequence[RecordedTensor]) -> RecordedTensor:
    """Join shards whose positions in the full tensor are unknown. Only what doesn't depend on positions is left."""
    numel = sum(math.prod(shard.shape) for shard in shards)
    return _pool(shards, [numel])


def summed(terms: Sequence[RecordedTensor], weight: float = 1.0) -> RecordedTensor | None:
    """The element-wise sum, times `weight`. Only sketches and means add up, so it is None without sketches."""
    sketch = _sum_of_sketches(terms)
    if sketch is None:
        return None
    means = [term.mean for term in terms if term.mean is not None]
    total = replace(
        terms[0],
        min=None,
        max=None,
        mean=sum(means) if means else None,
        norm=None,
        num_nan=max(term.num_nan for term in terms),
        num_inf=max(term.num_inf for term in terms),
        num_zero=0,
        hash=None,
        sketch=sketch,
        parts=terms,
        joined_as="sum",
    )
    return total.scaled(weight)


def _mesh_coordinate(rank: int, placement: Row, kind: str) -> tuple[int, ...]:
    """The rank's indices along the mesh axes whose placement is of this kind."""
    axes = [axis for axis, name in enumerate(placement["placements"]) if name.startswith(kind)]
    if not axes:
        return ()
    indices = np.unravel_index(placement["mesh_ranks"].index(rank), placement["mesh_shape"])
    return tuple(int(indices[axis]) for axis in axes)


def _full_tensor(shards: list[tuple[RecordedTensor, Row]]) -> RecordedTensor | None:
    """Join along the `Shard` axes, then reduce along the `Partial` ones. None if a shard is missing."""
    shards_by_term: dict[tuple[int, ...], list[RecordedTensor]] = defaultdict(list)
    for record, placement in shards:
        shards_by_term[_mesh_coordinate(record.rank, placement, "Partial")].append(record)

    placement = shards[0][1]
    terms = []
    for records in shards_by_term.values():
        term = _join_shards(records, placement["global_shape"])
        if term is not None:
            terms.append(term)

    # By kind of `Partial` placement, how many terms its axes make.
    partial_sizes: dict[str, int] = {}
    for kind, size in zip(placement["placements"], placement["mesh_shape"], strict=True):
        if kind.startswith("Partial"):
            partial_sizes[kind] = partial_sizes.get(kind, 1) * size
    if len(terms) != math.prod(partial_sizes.values()):
        return None
    if len(terms) == 1:
        return terms[0]
    return _reduce(terms, partial_sizes)


def _reduce(terms: list[RecordedTensor], partial_sizes: dict[str, int]) -> RecordedTensor | None:
    """None for a reduction that can't be done on statistics."""
    if partial_sizes.keys() == {"Partial(norm 2)"} and terms[0].numel == 1:
        norm = math.hypot(*(term.magnitude for term in terms))
        return replace(terms[0], min=norm, max=norm, mean=norm, norm=norm, hash=None, sketch=None, parts=terms)
    if partial_sizes.keys() <= {"Partial(sum)", "Partial(avg)"}:
        return summed(terms, 1 / partial_sizes.get("Partial(avg)", 1))
    return None


def _join_shards(shards: list[RecordedTensor], shape: list[int]) -> RecordedTensor | None:
    if sum(math.prod(shard.shape) for shard in shards) != math.prod(shape):
        return None
    if len(shards) == 1:
        return shards[0]
    full = _pool(shards, shape)
    if all(shard.global_positions for shard in shards):
        # Hashes and sketches that are taken at global positions add up.
        full.hash = sum(shard.hash or 0 for shard in shards) % 2**64
        full.sketch = _sum_of_sketches(shards)
        full.joined_as = "shards"
    return full


def _sum_of_sketches(tensors: Sequence[RecordedTensor]) -> list[float] | None:
    sketches = [tensor.sketch for tensor in tensors if tensor.sketch is not None]
    if len(sketches) != len(tensors):
        return None
    return list(map(sum, zip(*sketches, strict=True)))


def _pool(shards: Sequence[RecordedTensor], shape: list[int]) -> RecordedTensor:
    full = replace(shards[0], shape=shape, placement=None, hash=None, sketch=None, parts=shards, joined_as="pool")
    full.min = full.max = full.mean = full.norm = None
    full.num_nan = full.num_inf = full.num_zero = 0
    # The shards that have finite elements, and how many.
    finite_counts: list[tuple[RecordedTensor, int]] = []
    for shard in shards:
        full.num_nan += shard.num_nan
        full.num_inf += shard.num_inf
        full.num_zero += shard.num_zero
        count = shard.numel - shard.num_nan - shard.num_inf
        if count > 0:
            finite_counts.append((shard, count))
    if not finite_counts or any(shard.norm is None for shard, _ in finite_counts):
        return full

    total = sum(count for _, count in finite_counts)
    full.min = min(shard.min or 0.0 for shard, _ in finite_counts)
    full.max = max(shard.max or 0.0 for shard, _ in finite_counts)
    full.mean = sum((shard.mean or 0.0) * (count / total) for shard, count in finite_counts)
    full.norm = math.hypot(*(shard.magnitude for shard, _ in finite_counts))
    return full
