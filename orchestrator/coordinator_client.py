"""A rank's line to the coordinator."""

import pickle
import time
from typing import Any

import ray

from probe.analysis.ingest import rank_updates
from probe.storage.manifest import RankManifest
from probe.storage.schema import Batch
from probe.worker_hooks.output.flusher import CoordinatorReply

# A rank that is done waits this long for the coordinator. Its rows are on disk anyway.
PATIENCE_S = 20.0
# Calls that bring nothing, and only fetch orders, come from all ranks together at most this often.
EMPTY_CALLS_PER_S = 250


class CoordinatorClient:
    """One call is in flight at a time, which is the back-pressure. Without a coordinator, the training goes on."""

    def __init__(self, coordinator: Any, rank: int, num_ranks: int) -> None:
        self.reply = CoordinatorReply(judged_step=0)
        self.has_failed = False
        self._coordinator, self._rank = coordinator, rank
        self._pause_s, self._sent_at_s = num_ranks / EMPTY_CALLS_PER_S, 0.0
        self._reply: Any = None
        self._is_monitored = False

    def is_ready(self, *, wait: bool) -> bool:
        if self._reply is not None:
            if not wait and not ray.wait([self._reply], timeout=0)[0]:
                return False
            try:
                self.reply = ray.get(self._reply, timeout=PATIENCE_S)
            except ray.exceptions.RayError:
                self.has_failed, self.reply = True, self.reply._replace(judged_step=None)
            self._reply = None
        return True

    def send(self, batch: Batch, manifest: RankManifest | None) -> None:
        self._is_monitored |= bool(manifest and manifest.config.get("monitors"))
        if not self.has_failed and (batch or manifest or time.monotonic() >= self._sent_at_s + self._pause_s):
            self.send_update(pickle.dumps(rank_updates.pack(batch, with_sizes=self._is_monitored)), manifest)

    def send_update(self, pickled: bytes, manifest: RankManifest | None) -> None:
        """Left to Ray, a parcel's arrays would pin its object store for as long as the step is kept."""
        self._reply, self._sent_at_s = self._coordinator.take.remote(self._rank, pickled, manifest), time.monotonic()
