"""A healthy step of a large world, of which only some ranks' rows have been fetched."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class ReducedStep(NamedTuple):
    """What is known of all ranks. Their collectives have matched, and each has the hashes of its representative."""

    number: int
    # By rank.
    end_times_ns: dict[int, int]
    # In the same order: how long each rank's longest collective took.
    longest_waits_ns: NDArray[np.int64]
    # By the hash of the first batch that they train on, where more than one rank has it.
    ranks_by_batch: dict[int, list[int]]
    # The buffers that some rank holds other bits of than its representative.
    unequal_buffers: frozenset[str]
