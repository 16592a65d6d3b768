"""Tells from the headers of all ranks whether a step is healthy, and what is known of it then."""

import pickle
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from probe.analysis.state.reduced_step import ReducedStep


def reduce(closing: NDArray[np.void], leads: NDArray[np.intp], buffers: Mapping[int, bytes]) -> ReducedStep | None:
    """`closing` has one header for each rank, and `leads` the position of each one's representative."""
    if closing["checksum"].sum(dtype=np.uint64) or (closing["digest"] != closing["digest"][leads]).any():
        return None
    ranks = closing["rank"]
    return ReducedStep(
        number=int(closing["step"][0]),
        end_times_ns=dict(zip(ranks.tolist(), closing["end_ns"].tolist(), strict=True)),
        longest_waits_ns=closing["longest_wait_ns"].copy(),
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
        own_names, own_hashes = pickle.loads(pickled[lead_key])
        content = b"".join(pickle.loads(pickled[key])[1] for key in others)
        hashes = np.frombuffer(content, np.uint64).reshape(len(others), -1)
        is_unequal = (hashes != np.frombuffer(own_hashes, np.uint64)).any(axis=0)
        names.update(own_names[index] for index in np.flatnonzero(is_unequal))
    return frozenset(names)
