"""How far what activation checkpointing has computed again is from the forward pass."""

import math
from collections import defaultdict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# The first that differ are nearest to the cause.
MAX_RECOMPUTED = 16
MAX_FORWARD = 4096
_KEY = ("name", "role", "slot")


def recompute_distance(records: pa.Table, recomputed: NDArray[np.int64], forward: NDArray[np.int64]) -> float:
    """Of the records at these positions. Each is compared with the nearest forward record of the same tensor."""
    recomputed = recomputed[:MAX_RECOMPUTED]
    names = records["name"].chunk(0).indices.fill_null(-1).to_numpy()
    forward = forward[np.isin(names[forward], names[recomputed])]
    if len(forward) > MAX_FORWARD:
        return 0.0
    table = records.select([*_KEY, "sketch"])
    sketches = defaultdict(list)
    for row in table.take(forward).to_pylist():
        if row["sketch"]:
            sketches[tuple(map(row.get, _KEY))].append(row["sketch"])
    distances = [0.0]
    for row in table.take(recomputed).to_pylist():
        candidates = sketches[tuple(map(row.get, _KEY))]
        if candidates and row["sketch"] and (size := math.hypot(*row["sketch"])):
            distances.append(min(math.dist(row["sketch"], other) for other in candidates) / size)
    return max(filter(math.isfinite, distances))
