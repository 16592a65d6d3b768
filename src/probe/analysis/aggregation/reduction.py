"""Tells from the headers of all ranks whether a step is healthy, and what is known of it then."""

import pickle
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from probe.analysis.ingest.buffer_hashes import BufferHashes
from probe.analysis.state.reduced_step import ReducedStep


def reduce(closing: NDArray[np.void], leads: NDArray[np.intp], buffers: Mapping[int, bytes]) -> ReducedStep | None:
    """`closing` has one header for each rank, and `leads` the position of each one's representative."""
    if closing["checksum"].sum(dtype=np.uint64) or (closing["digest"] != closing["digest"][leads]).any():
        return None
    ranks = closing["rank"]
    return ReducedStep(
        number=int(closing["step"][0]),
        end_times_ns=dict(zip(ranks.tolist(), closing["end_ns"].tolist(), strict=True)),
        ranks_by_batch=_ranks_by_batch(ranks, closing["first_batch"]),
        unequal_buffers=_unequal_buffers(closing["buffers"], leads, buffers),
    )


def _ranks_by_batch(ranks: NDArray[np.int64], batches: NDArray[np.uint64]) -> dict[int, list[int]]:
    _, inverse, counts = np.unique(batches, return_inverse=True, return_counts=True)
    is_shared = (counts[inverse] > 1) & (batches != 0)
    found = defaultdict(list)
    for batch, rank in zip(batches[is_shared].tolist(), ranks[is_shared].tolist(), strict=True):
        found[batch].append(rank)
    return dict(found)


def _unequal_buffers(keys: NDArray[np.uint64], leads: NDArray[np.intp], pickled: Mapping[int, bytes]) -> frozenset[str]:
    """A rank's buffers have the names that its representative's have."""
    differs = keys != keys[leads]
    by_lead: dict[int, set[int]] = defaultdict(set)
    for lead_key, key in zip(keys[leads][differs].tolist(), keys[differs].tolist(), strict=True):
        by_lead[lead_key].add(key)
    names: set[str] = set()
    for lead_key, others in by_lead.items():
        lead: BufferHashes = pickle.loads(pickled[lead_key])
        hashes = np.stack([pickle.loads(pickled[key]).hashes for key in others])
        names.update(lead.names[index] for index in np.flatnonzero((hashes != lead.hashes).any(axis=0)))
    return frozenset(names)
