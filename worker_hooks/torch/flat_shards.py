"""A shard that is a range of the flattened whole tensor, as DeepSpeed's ZeRO-3 cuts them."""

from dataclasses import dataclass
from typing import Any

from probe.worker_hooks.capture.placements import FlatRange


@dataclass(slots=True)
class FlatShard:
    """It can be recorded like a DTensor, and its hash and sketch add up with those of the other shards."""

    # A plain tensor of one dim, without padding.
    values: Any
    range: FlatRange
