"""The actor that holds the rows of one host's ranks, and tells the coordinator a few numbers about each step."""

import contextlib
import math
import os
import pickle
import selectors
import socket
import tempfile
import threading
import time
from collections import deque
from typing import Any, NamedTuple

import ray

from probe.analysis.aggregation.host_buffer import HostBuffer
from probe.analysis.aggregation.pieces import ENDED, Header, Piece, PieceKey
from probe.live.channel import Channel
from probe.orchestrator import ray_context

# A report waits this long for the host's slowest rank.
MAX_DELAY_S = 0.5
CONNECT_TIMEOUT_S = 60.0
# A rank that halts in the middle of a message holds up the others for so long, and must then connect again.
MESSAGE_TIMEOUT_S = 1.0
# After a call, more are likely to follow.
STAY_AWAKE_S = 3.0
# So long a call may have to wait if it comes without a word to the waker, as a rank's does.
MAX_SLEEP_S = 10.0


class ReportReply(NamedTuple):
    """What the coordinator answers to a report."""

    # A pickled `CoordinatorReply`, for the ranks.
    orders: bytes | None = None
    # Of the pieces that have been reported: no body before the first is wanted, and no records before the second.
    first_pending_step: int = 0
    first_kept_step: int = 0


class Receipt(NamedTuple):
    """What an aggregator answers to a rank."""

    reply: ReportReply
    # Of the rank's pieces: how many the coordinator knows of, and how many it has taken in or passed over.
    num_reported: int
    num_consumed: int
    has_coordinator: bool


class _RankState:
    def __init__(self) -> None:
        self.next_step = 0
        self.num_received = 0
        self.num_reported = 0
        self.unconsumed: deque[Header] = deque()


class Aggregator:
    """Ray starts a new one in the place of one that is lost, and its ranks then send again what they have kept."""

    def __init__(self, coordinator: Any, waker: Any, host: int, num_ranks: int, poll_interval_s: float) -> None:
        self._coordinator = coordinator
        self._waker = waker
        self._host = host
        self._handle = ray.get_runtime_context().current_actor
        self._wake_request: Any = None
        self._num_ranks = num_ranks
        self._poll_interval_s = poll_interval_s
        self._buffer = HostBuffer()
        self._ranks: dict[int, _RankState] = {}
        self._reply = ReportReply()
        self._has_coordinator = True
        self._reported_step = 0
        # By the monotonic clock.
        self._report_at_s = time.monotonic() + poll_interval_s
        self._sleep_at_s = time.monotonic() + STAY_AWAKE_S
        self._changed = threading.Condition()
        self._connections = selectors.DefaultSelector()
        threading.Thread(target=self._serve, name="probe-ranks", daemon=True).start()
        threading.Thread(target=self._report, name="probe-reporter", daemon=True).start()

    def listen(self, rank: int) -> str:
        """The path of a socket for one connection of this rank. A call through Ray costs several times as much."""
        self._stay_awake()
        folder = tempfile.TemporaryDirectory(prefix="probe-", dir=ray_context.temp_folder())
        path = os.path.join(folder.name, "socket")
        listener = socket.create_server(path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=(rank, listener, folder), name="probe-accept", daemon=True).start()
        return path

    def bodies(self, keys: list[PieceKey]) -> bytes:
        """Left to Ray, large ones would pin its object store."""
        self._stay_awake()
        with self._changed:
            return pickle.dumps(self._buffer.bodies(keys))

    def records(self, key: PieceKey) -> bytes | None:
        self._stay_awake()
        with self._changed:
            return self._buffer.records(key)

    def sleep(self) -> None:
        """Other calls wait until it is woken."""
        if time.monotonic() < self._sleep_at_s < math.inf:
            return
        self._wake_request = self._wake_request or self._waker.wait.remote(self._host)
        if ray.wait([self._wake_request], timeout=MAX_SLEEP_S, fetch_local=False)[0]:
            self._wake_request = None
            self._stay_awake()
        else:
            # Calls that wait are served first.
            self._handle.sleep.remote()

    def _stay_awake(self) -> None:
        self._sleep_at_s = time.monotonic() + STAY_AWAKE_S

    def _accept(self, rank: int, listener: socket.socket, folder: tempfile.TemporaryDirectory[str]) -> None:
        """Only this user can enter the folder."""
        listener.settimeout(CONNECT_TIMEOUT_S)
        with contextlib.suppress(OSError), folder, listener:
            end, _ = listener.accept()
            self._connections.register(end, selectors.EVENT_READ, (rank, Channel(end, MESSAGE_TIMEOUT_S)))

    def _serve(self) -> None:
        """Each list of pieces is answered with a `Receipt`."""
        while True:
            for connection, _ in self._connections.select():
                rank, channel = connection.data
                pieces = channel.read()
                if pieces is None or not channel.send(self._take(rank, pieces)):
                    self._connections.unregister(connection.fileobj)
                    channel.close()

    def _take(self, rank: int, pieces: list[Piece]) -> Receipt:
        with self._changed:
            state = self._ranks.setdefault(rank, _RankState())
            if self._has_coordinator:
                self._add(state, pieces)
            num_consumed = state.unconsumed[0].number if state.unconsumed else state.num_received
            return Receipt(self._reply, state.num_reported, num_consumed, self._has_coordinator)

    def _add(self, state: _RankState, pieces: list[Piece]) -> None:
        new = [piece for piece in pieces if piece.header.number >= state.num_received]
        for piece in new:
            self._buffer.add(piece)
            state.unconsumed.append(piece.header)
            state.num_received = piece.header.number + 1
            state.next_step = piece.header.next_step
        if not new:
            return
        is_step_whole = len(self._ranks) == self._num_ranks and self._lowest_step() > self._reported_step
        due_s = time.monotonic() + (0 if is_step_whole or state.next_step == ENDED else MAX_DELAY_S)
        if due_s < self._report_at_s:
            self._report_at_s = due_s
            self._changed.notify()

    def _lowest_step(self) -> int:
        return min((state.next_step for state in self._ranks.values()), default=0)

    def _report(self) -> None:
        """One call is in flight at a time. Even an empty report brings the latest orders."""
        while self._has_coordinator:
            with self._changed:
                while (wait_s := self._report_at_s - time.monotonic()) > 0:
                    self._changed.wait(wait_s)
                self._report_at_s = time.monotonic() + self._poll_interval_s
                self._reported_step = self._lowest_step()
                report = pickle.dumps(self._buffer.report())
                num_reported = {rank: state.num_received for rank, state in self._ranks.items()}
            reply = self._send(report)
            with self._changed:
                self._take_reply(reply, num_reported)
            if time.monotonic() >= self._sleep_at_s:
                self._sleep_at_s = math.inf
                self._handle.sleep.remote()

    def _send(self, report: bytes) -> ReportReply | None:
        """The coordinator leaves out what it has had before, so a call may be repeated."""
        while True:
            try:
                reply: ReportReply = pickle.loads(ray.get(self._coordinator.take_report.remote(report)))
            except ray.exceptions.ActorUnavailableError:
                time.sleep(MAX_DELAY_S)
            except ray.exceptions.RayError:
                return None
            else:
                return reply

    def _take_reply(self, reply: ReportReply | None, num_reported: dict[int, int]) -> None:
        if reply is None:
            self._has_coordinator = False
            self._buffer = HostBuffer()
            return
        self._reply = reply
        self._buffer.release(reply.first_kept_step)
        for rank, count in num_reported.items():
            state = self._ranks[rank]
            state.num_reported = count
            waiting = state.unconsumed
            while waiting and waiting[0].number < count and waiting[0].step < reply.first_pending_step:
                waiting.popleft()
