"""Joins the records that several ranks or microbatches have of one tensor."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from probe.analysis.ingest.rank_updates import Row
from probe.comparison.pairing.readers import RecordedRank
from probe.comparison.tensor import Tensor


def assemble(records: Iterable[tuple[Tensor, int]], ranks: Mapping[int, RecordedRank]) -> list[Tensor]:
    """Of records with their turns. Shards become one whole for each replica, and plain tensors stay as they are."""
    found: list[Tensor] = []
    meshes: dict[Hashable, list[tuple[Tensor, Row]]] = defaultdict(list)
    for record, turn in records:
        placement = ranks[record.rank].placements.get(record.placement or 0)
        if placement is None:
            found.append(record)
        elif record.rank in placement["mesh_ranks"]:
            replica = _coordinate(record.rank, placement, "Replicate")
            meshes[turn, tuple(placement["mesh_ranks"]), replica].append((record, placement))
    return found + [whole for shards in meshes.values() if (whole := _whole(shards)) is not None]


def distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    found: dict[Hashable, Tensor] = {}
    for tensor in tensors:
        found.setdefault((tensor.hash, tensor.numel) if tensor.hash is not None else (tensor.size, tensor.mean), tensor)
    return list(found.values())


def pooled(pieces: Sequence[Tensor]) -> Tensor:
    """Of pieces whose places in the whole are not known. What doesn't depend on positions is left."""
    numel = sum(math.prod(piece.shape) for piece in pieces)
    return replace(_joined(pieces), shape=[numel], hash=None, sketch=None, joined_as="pool")


def summed(terms: Sequence[Tensor], weight: float = 1.0) -> Tensor | None:
    sketch = _sum_of_sketches(terms)
    if sketch is None:
        return None
    means = [term.mean for term in terms if term.mean is not None]
    whole = replace(terms[0], min=None, max=None, norm=None, hash=None, num_zero=0, parts=terms, joined_as="sum")
    whole.sketch, whole.mean = sketch, sum(means) if means else None
    whole.num_nan, whole.num_inf = max(term.num_nan for term in terms), max(term.num_inf for term in terms)
    return whole.scaled(weight)


def _coordinate(rank: int, placement: Row, kind: str) -> tuple[int, ...]:
    """Along the mesh axes of one kind."""
    if not any(each.startswith(kind) for each in placement["placements"]):
        return ()
    indices = np.unravel_index(placement["mesh_ranks"].index(rank), placement["mesh_shape"])
    return tuple(int(i) for i, each in zip(indices, placement["placements"], strict=True) if each.startswith(kind))


def _whole(shards: list[tuple[Tensor, Row]]) -> Tensor | None:
    """None if a shard is missing, or the parts can't be added up."""
    placement = shards[0][1]
    axes = zip(placement["placements"], placement["mesh_shape"], strict=True)
    partial = [(kind, size) for kind, size in axes if kind.startswith("Partial")]
    by_term: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    for record, own in shards:
        by_term[_coordinate(record.rank, own, "Partial")].append(record)
    terms = [_of_shards(records, placement["global_shape"]) for records in by_term.values()]
    wholes = [term for term in terms if term is not None]
    if len(wholes) != math.prod(size for _, size in partial):
        return None
    kinds = {kind for kind, _ in partial}
    if len(wholes) == 1:
        return wholes[0]
    if kinds == {"Partial(norm 2)"} and wholes[0].numel == 1:
        norm = math.hypot(*(each.size for each in wholes))
        return replace(wholes[0], min=norm, max=norm, mean=norm, norm=norm, hash=None, sketch=None, parts=wholes)
    if kinds <= {"Partial(sum)", "Partial(avg)"}:
        return summed(wholes, 1 / math.prod(size for kind, size in partial if kind == "Partial(avg)"))
    return None


def _of_shards(shards: list[Tensor], shape: list[int]) -> Tensor | None:
    if sum(math.prod(shard.shape) for shard in shards) != math.prod(shape):
        return None
    if len(shards) == 1:
        return shards[0]
    whole = replace(_joined(shards), shape=shape, hash=None, sketch=None, joined_as="pool")
    if all(shard.global_positions for shard in shards):
        whole.hash = sum(shard.hash or 0 for shard in shards) % 2**64
        whole.sketch, whole.joined_as = _sum_of_sketches(shards), "shards"
    return whole


def _sum_of_sketches(tensors: Sequence[Tensor]) -> list[float] | None:
    sketches = [tensor.sketch for tensor in tensors if tensor.sketch is not None]
    return [sum(column) for column in zip(*sketches, strict=True)] if len(sketches) == len(tensors) else None


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    whole = replace(pieces[0], parts=pieces, placement=None, min=None, max=None, mean=None, norm=None)
    for name in ("num_nan", "num_inf", "num_zero"):
        setattr(whole, name, sum(getattr(piece, name) for piece in pieces))
    finite = [(piece, count) for piece in pieces if (count := piece.numel - piece.num_nan - piece.num_inf) > 0]
    if finite and all(piece.norm is not None for piece, _ in finite):
        whole.min, whole.max = min(each.min or 0.0 for each, _ in finite), max(each.max or 0.0 for each, _ in finite)
        total = sum(count for _, count in finite)
        whole.mean = sum((piece.mean or 0.0) * (count / total) for piece, count in finite)
        whole.norm = math.hypot(*(piece.size for piece, _ in finite))
    return whole
