"""Element-wise metrics, for a pair whose tensors were saved in both runs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.comparison.pairing.pairs import StepPairing
from probe.comparison.pairing.readers import RankReader
from probe.comparison.tensor import RecordedTensor, TensorPair
from probe.storage.reader.tensor_index import load_saved
from probe.storage.schema import FLAT_SHARD
from probe.utils.errors import DamagedFileError

CHUNK_NUMEL = 1 << 20

# The same elements of the run's tensor and of the reference's, flat.
Chunks = tuple[NDArray[Any], NDArray[Any]]


class ExactMetrics(NamedTuple):
    """Over the elements that are finite in both. Relative errors are to the reference's element, where it isn't 0."""

    cosine: float | None
    max_abs_error: float
    max_rel_error: float
    share_beyond_0_1_percent: float
    share_beyond_0_5_percent: float
    error_norm: float
    norm: float
    reference_norm: float


def exact_metrics(pair: TensorPair, pairing: StepPairing) -> ExactMetrics | None:
    """None unless both tensors are saved in full, with equally many elements."""
    if not _is_saved(pair.run, pairing.run.readers) or not _is_saved(pair.reference, pairing.reference.readers):
        return None
    if pair.run.numel != pair.reference.numel:
        return None
    run = _load(pair.run, pairing.run.readers)
    reference = _load(pair.reference, pairing.reference.readers)
    if run is None or reference is None or run.size != reference.size:
        return None
    starts = range(CHUNK_NUMEL, run.size, CHUNK_NUMEL)
    chunks = zip(np.split(run.reshape(-1), starts), np.split(reference.reshape(-1), starts), strict=True)
    return over_chunks(chunks, pair.run.scaled_by, pair.reference.scaled_by)


def _is_saved(tensor: RecordedTensor, readers: Mapping[int, RankReader]) -> bool:
    if not readers[tensor.rank].saved_dtypes or tensor.sketch is None or tensor.joined_as not in (None, "shards"):
        return False
    return all(record.seq in readers[record.rank].saved_dtypes for record in tensor.records)


def _load(tensor: RecordedTensor, readers: Mapping[int, RankReader]) -> NDArray[Any] | None:
    if tensor.parts:
        return _load_shards(tensor, readers)
    reader = readers[tensor.rank]
    try:
        return load_saved(reader.stored, tensor.seq, reader.saved_dtypes[tensor.seq])
    except DamagedFileError as error:
        reader.damage.append(str(error))
        return None


def _load_shards(tensor: RecordedTensor, readers: Mapping[int, RankReader]) -> NDArray[Any] | None:
    full = None
    for shard in tensor.parts:
        placement = readers[shard.rank].placements[shard.placement or 0]
        values = _load(shard, readers)
        if values is None or any(kind.startswith("Strided") for kind in placement["placements"]):
            return None
        if full is None:
            full = np.empty(tensor.shape, values.dtype)
        if list(placement["placements"]) == [FLAT_SHARD]:
            (start,) = placement["offset"]
            full.reshape(-1)[start : start + values.size] = values
            continue
        region = [slice(start, start + size) for start, size in zip(placement["offset"], values.shape, strict=True)]
        full[tuple(region)] = values
    return full


def widened(chunks: Chunks) -> Chunks:
    """In double precision."""
    run, reference = chunks
    is_complex = "c" in (run.dtype.kind, reference.dtype.kind)
    dtype = np.complex128 if is_complex else np.float64
    return run.astype(dtype, copy=False), reference.astype(dtype, copy=False)


def over_chunks(chunks: Iterable[Chunks], run_factor: float = 1.0, reference_factor: float = 1.0) -> ExactMetrics:
    """In chunks, so that the copies in double precision stay small."""
    dot = run_square = reference_square = error_square = 0.0
    max_abs_error = max_rel_error = 0.0
    num_finite = num_beyond_0_1_percent = num_beyond_0_5_percent = 0
    with np.errstate(all="ignore"):
        for actual, expected in map(widened, chunks):
            is_finite = np.isfinite(actual) & np.isfinite(expected)
            actual = actual[is_finite] * run_factor
            expected = expected[is_finite] * reference_factor
            error = np.abs(actual - expected)
            size = np.abs(expected)

            dot += np.vdot(actual, expected).real
            run_square += np.vdot(actual, actual).real
            reference_square += np.vdot(expected, expected).real
            error_square += np.vdot(error, error).real
            max_abs_error = np.maximum(max_abs_error, error.max(initial=0))
            max_rel_error = np.maximum(max_rel_error, (error / size)[size > 0].max(initial=0))
            num_finite += actual.size
            num_beyond_0_1_percent += int((error > 0.001 * size).sum())
            num_beyond_0_5_percent += int((error > 0.005 * size).sum())

    norm_product = math.sqrt(run_square) * math.sqrt(reference_square)
    cosine = None
    if 0 < norm_product < math.inf:
        cosine = min(1.0, float(dot / norm_product))
    return ExactMetrics(
        cosine=cosine,
        max_abs_error=float(max_abs_error),
        max_rel_error=float(max_rel_error),
        share_beyond_0_1_percent=num_beyond_0_1_percent / max(num_finite, 1),
        share_beyond_0_5_percent=num_beyond_0_5_percent / max(num_finite, 1),
        error_norm=math.sqrt(error_square),
        norm=math.sqrt(run_square),
        reference_norm=math.sqrt(reference_square),
    )
