"""What rank 0 and its watcher say to each other."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from probe.storage.processes import Process
from probe.storage.remote.stores import Store
from probe.worker_hooks.live_config import Live

# Besides findings, the watcher sends this: it has judged all that rank 0 has recorded, and has nothing to add for now.
CAUGHT_UP = "caught up"
# From rank 0: it has logged a finding, or has left its block.
TOLD = "told"
LEAVING = "leaving"


@dataclass
class Assignment:
    """The first message to a watcher."""

    store: Store
    attempt: int
    world: str
    options: Live
    rank_0: Process
    pickled_checks: bytes | None = None
    # The findings that an earlier watcher has told of.
    seen: set[Hashable] = field(default_factory=set)
