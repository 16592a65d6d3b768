"""A rank's connection to the coordinator."""

import pickle
import time
from typing import Any

import ray

from probe.analysis.ingest import rank_updates
from probe.storage.manifest import RankManifest
from probe.storage.schema import Batch
from probe.worker_hooks.output.flusher import CoordinatorReply

# A rank that is done waits this long for the coordinator. Its rows are on disk anyway.
REPLY_TIMEOUT_S = 20.0
# Calls that bring nothing, and only fetch a reply, come from all ranks together at most this often.
EMPTY_CALLS_PER_S = 250


class CoordinatorClient:
    """One call is in flight at a time, which is the back-pressure. Without a coordinator, the training goes on."""

    def __init__(self, coordinator: Any, rank: int, num_ranks: int) -> None:
        self.reply = CoordinatorReply(judged_step=0)
        self.has_failed = False
        self._coordinator = coordinator
        self._rank = rank
        self._poll_interval_s = num_ranks / EMPTY_CALLS_PER_S
        self._sent_at_s = 0.0
        self._request: Any = None
        self._is_monitored = False

    def is_ready(self, *, wait: bool) -> bool:
        """Whether the last call is over."""
        if self._request is None:
            return True
        if not wait and not ray.wait([self._request], timeout=0)[0]:
            return False
        try:
            self.reply = ray.get(self._request, timeout=REPLY_TIMEOUT_S)
        except ray.exceptions.RayError:
            self.has_failed = True
            self.reply = self.reply._replace(judged_step=None)
        self._request = None
        return True

    def send(self, batch: Batch, manifest: RankManifest | None) -> None:
        if manifest and manifest.config.get("monitors"):
            self._is_monitored = True
        is_poll_due = time.monotonic() >= self._sent_at_s + self._poll_interval_s
        if not self.has_failed and (batch or manifest or is_poll_due):
            self.send_update(pickle.dumps(rank_updates.pack(batch, with_magnitudes=self._is_monitored)), manifest)

    def send_update(self, pickled: bytes, manifest: RankManifest | None) -> None:
        """Left to Ray, an update's arrays would pin its object store for as long as the step is kept."""
        self._request = self._coordinator.take.remote(self._rank, pickled, manifest)
        self._sent_at_s = time.monotonic()
