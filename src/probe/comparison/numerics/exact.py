"""Exact metrics, for a pair whose tensors were saved in both runs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.comparison.pairing.pairs import Pairing
from probe.comparison.pairing.readers import RecordedRank
from probe.comparison.tensor import Pair, Tensor
from probe.storage.reader.tensor_index import load_saved
from probe.utils.errors import DamagedFileError

CHUNK_NUMEL = 1 << 20


class Exact(NamedTuple):
    """Over the elements that are finite in both. Relative errors are to the reference's element, where it isn't 0."""

    cosine: float | None
    max_abs_error: float
    max_rel_error: float
    share_beyond_0_1_percent: float
    share_beyond_0_5_percent: float
    error_norm: float


def exact_metrics(pair: Pair, pairing: Pairing) -> Exact | None:
    sides = ((pair.run, pairing.run.recorded), (pair.reference, pairing.reference.recorded))
    if pair.run.numel != pair.reference.numel or not all(_is_saved(*side) for side in sides):
        return None
    own, other = (_load(*side) for side in sides)
    if own is None or other is None or own.size != other.size:
        return None
    return _metrics(own.reshape(-1), other.reshape(-1), pair.run.factor, pair.reference.factor)


def _is_saved(tensor: Tensor, ranks: Mapping[int, RecordedRank]) -> bool:
    if not ranks[tensor.rank].saved or tensor.sketch is None or tensor.joined_as not in (None, "shards"):
        return False
    return all(record.seq in ranks[record.rank].saved for record in tensor.records)


def _load(tensor: Tensor, ranks: Mapping[int, RecordedRank]) -> NDArray[Any] | None:
    rank = ranks[tensor.rank]
    if not tensor.parts:
        try:
            return load_saved(rank.stored, tensor.seq, rank.saved[tensor.seq])
        except DamagedFileError as error:
            rank.damage.append(str(error))
            return None
    whole = None
    for shard in tensor.parts:
        placement, values = ranks[shard.rank].placements[shard.placement or 0], _load(shard, ranks)
        if values is None or any(kind.startswith("Strided") for kind in placement["placements"]):
            return None
        whole = np.empty(tensor.shape, values.dtype) if whole is None else whole
        box = (slice(start, start + size) for start, size in zip(placement["offset"], values.shape, strict=True))
        whole[tuple(box)] = values
    return whole


def _metrics(own: NDArray[Any], other: NDArray[Any], own_factor: float, other_factor: float) -> Exact:
    wide = np.complex128 if "c" in (own.dtype.kind, other.dtype.kind) else np.float64
    sums, largest, counts = np.zeros(4), np.zeros(2), np.zeros(3)
    for start in range(0, own.size, CHUNK_NUMEL):
        with np.errstate(all="ignore"):
            x, y = (each[start : start + CHUNK_NUMEL].astype(wide) for each in (own, other))
            is_finite = np.isfinite(x) & np.isfinite(y)
            x, y = x[is_finite] * own_factor, y[is_finite] * other_factor
            error, size = np.abs(x - y), np.abs(y)
            sums += [np.vdot(a, b).real for a, b in ((x, y), (x, x), (y, y), (error, error))]
            largest = np.maximum(largest, [error.max(initial=0), (error / size)[size > 0].max(initial=0)])
            counts += [x.size, (error > 0.001 * size).sum(), (error > 0.005 * size).sum()]
    norms = math.sqrt(sums[1]) * math.sqrt(sums[2])
    cosine = min(1.0, float(sums[0] / norms)) if 0 < norms < math.inf else None
    shares = counts[1:] / max(counts[0], 1)
    return Exact(cosine, float(largest[0]), float(largest[1]), float(shares[0]), float(shares[1]), math.sqrt(sums[3]))
