"""A rank's connection to its host's aggregator."""

import pickle
import socket
import time
from collections import deque
from typing import Any

import ray

from probe.analysis.aggregation.pieces import Piece
from probe.analysis.aggregation.splitter import Splitter
from probe.analysis.ingest import rank_updates
from probe.live.channel import Channel
from probe.orchestrator.aggregator import Receipt
from probe.orchestrator.coordinator_client import EMPTY_CALLS_PER_S, REPLY_TIMEOUT_S
from probe.storage.manifest import RankManifest
from probe.storage.schema import Batch
from probe.worker_hooks.output.flusher import CoordinatorReply

# With this much that the coordinator has not taken in, rows wait in the journal.
MAX_UNCONSUMED_BYTES = 16 << 20
# Kept for an aggregator that takes the place of a lost one.
MAX_KEPT_BYTES = 32 << 20
MAX_POLL_INTERVAL_S = 2.0
# Past this without an answer, the rank stops sending, and is judged from its files.
GIVE_UP_AFTER_S = 120.0
# The flusher has other work, so an aggregator that takes nothing for so long counts as lost.
SEND_TIMEOUT_S = 2.0
_RETRY_S = 0.05


def poll_interval_s(num_ranks: int) -> float:
    """Between calls that bring nothing, and only fetch orders."""
    return min(max(0.2, num_ranks / EMPTY_CALLS_PER_S), MAX_POLL_INTERVAL_S)


class AggregatorClient:
    """One call is in flight at a time. Without an aggregator or a coordinator, the training goes on."""

    def __init__(self, aggregator: Any, rank: int, num_ranks: int, first_step: int) -> None:
        self.reply = CoordinatorReply(judged_step=0)
        self.has_failed = False
        self._aggregator = aggregator
        self._rank = rank
        self._poll_interval_s = poll_interval_s(num_ranks)
        self._splitter = Splitter(rank, first_step)
        self._kept: deque[Piece] = deque()
        self._num_pieces = 0
        self._num_reported = 0
        self._num_consumed = 0
        self._has_ended = False
        self._channel: Channel | None = None
        # Without a channel, the call that asks for one.
        self._request: Any = None
        self._awaits_receipt = False
        self._sent_at_s = self._connected_at_s = time.monotonic()

    def is_ready(self, *, wait: bool) -> bool:
        """Whether it can take more. After the rank's end: whether the coordinator has heard of that."""
        deadline_s = time.monotonic() + REPLY_TIMEOUT_S
        while not self.has_failed:
            if self._collect(_RETRY_S if wait else 0):
                if self._has_room():
                    break
                self._call([])
                time.sleep(_RETRY_S if wait else 0)
            if self.has_failed or time.monotonic() > deadline_s:
                self._give_up()
            elif not wait:
                return self.has_failed
        return True

    def send(self, batch: Batch, manifest: RankManifest | None) -> None:
        if self.has_failed:
            return
        pieces = list(self._splitter.add(rank_updates.pack(batch))) if batch else []
        if manifest is not None and not self._num_pieces:
            pieces += self._splitter.start(manifest)
        if manifest is not None and manifest.ending.state != "running":
            pieces += self._splitter.end(manifest)
            self._has_ended = True
        self.send_pieces(pieces)

    def send_pieces(self, pieces: list[Piece]) -> None:
        self._kept += pieces
        self._num_pieces += len(pieces)
        if pieces or time.monotonic() >= self._sent_at_s + self._poll_interval_s:
            self._call(pieces)

    def _has_room(self) -> bool:
        if self._has_ended:
            return self._num_reported == self._num_pieces
        unconsumed = (piece for piece in self._kept if piece.header.number >= self._num_consumed)
        return sum(piece.num_bytes for piece in unconsumed) < MAX_UNCONSUMED_BYTES

    def _call(self, pieces: list[Piece]) -> None:
        """Without a channel, the pieces go with all others that are kept once there is one."""
        self._sent_at_s = time.monotonic()
        if self._channel is not None and self._channel.send(pieces):
            self._awaits_receipt = True
        else:
            self._disconnect()

    def _collect(self, timeout_s: float) -> bool:
        """Returns whether the last call has been answered."""
        if self._channel is None:
            self._connect(timeout_s)
        if self._channel is None:
            return False
        if self._awaits_receipt and (receipt := self._channel.receive(timeout_s)):
            self._awaits_receipt = False
            self._take_receipt(receipt)
        elif self._channel.is_closed:
            self._disconnect()
        return not self._awaits_receipt

    def _connect(self, timeout_s: float) -> None:
        if time.monotonic() > self._connected_at_s + GIVE_UP_AFTER_S:
            self._give_up()
            return
        self._request = self._request or self._aggregator.listen.remote(self._rank)
        if not ray.wait([self._request], timeout=timeout_s)[0]:
            return
        request, self._request = self._request, None
        end = socket.socket(socket.AF_UNIX)
        try:
            end.connect(ray.get(request))
        except (ray.exceptions.RayError, OSError):
            end.close()
            time.sleep(timeout_s)
            return
        self._channel = Channel(end, SEND_TIMEOUT_S)
        self._call(list(self._kept))

    def _disconnect(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None
            self._connected_at_s = time.monotonic()
        self._awaits_receipt = True

    def _take_receipt(self, receipt: Receipt) -> None:
        if not receipt.has_coordinator:
            self._give_up()
            return
        if receipt.reply.orders is not None:
            self.reply = pickle.loads(receipt.reply.orders)
        self._num_reported = max(self._num_reported, receipt.num_reported)
        self._num_consumed = max(self._num_consumed, receipt.num_consumed)
        kept = self._kept
        num_bytes = sum(piece.num_bytes for piece in kept)
        while kept and kept[0].header.number < self._num_consumed:
            if kept[0].header.step >= receipt.reply.first_kept_step and num_bytes <= MAX_KEPT_BYTES:
                break
            num_bytes -= kept.popleft().num_bytes

    def _give_up(self) -> None:
        self.has_failed = True
        self.reply = self.reply._replace(judged_step=None)
        self._kept.clear()
        self._disconnect()
