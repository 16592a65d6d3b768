"""A rank's line to the coordinator."""

from typing import Any

import ray

from probe.storage.manifest import RankManifest
from probe.storage.schema import Batch
from probe.worker_hooks.pump import Orders

# A rank that is done waits this long for the coordinator. Its rows are on disk anyway.
PATIENCE_S = 60.0


class Line:
    """One call is in flight at a time, which is the back-pressure. Without a coordinator, the training goes on."""

    def __init__(self, coordinator: Any, rank: int) -> None:
        self.orders = Orders()
        self.has_failed = False
        self._coordinator, self._rank = coordinator, rank
        self._reply: Any = None

    def is_ready(self, *, wait: bool) -> bool:
        if self._reply is not None:
            if ray.wait([self._reply], timeout=PATIENCE_S if wait else 0)[0]:
                try:
                    self.orders = ray.get(self._reply)
                except ray.exceptions.RayError:
                    self.has_failed = True
            elif wait:
                self.has_failed = True
            else:
                return False
            self._reply = None
        return True

    def send(self, batch: Batch, manifest: RankManifest | None) -> None:
        if not self.has_failed:
            self._reply = self._coordinator.take.remote(self._rank, batch, manifest)
