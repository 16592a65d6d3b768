"""Rank 0's side of the watcher: starts it, starts it again if it dies, and passes its findings on in the job."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from probe.live.assignment import CAUGHT_UP, LEAVING, TOLD, Assignment
from probe.live.channel import Channel
from probe.storage import orders
from probe.utils import formatting
from probe.utils.logs import get_logger

if TYPE_CHECKING:
    from probe.analysis.finding import Finding

logger = get_logger(__name__)

# A job that is over sooner is judged at its end, which costs less than a process.
START_AFTER_S = 3.0
# Before each new start of a watcher that died young. After the last, the job goes on without one.
RESTART_AFTER_S = (0.0, 1.0, 5.0, 30.0, 120.0)
YOUNG_S = 60.0
# At its end, rank 0 waits this long for its peers to end too, and in all for the verdict.
AWAIT_PEERS_S = 2.0
AWAIT_VERDICT_S = 15.0
# It forks, so that it is no child of the job: a job may wait for all its children, or count them.
_PROGRAM = (
    "import os, sys; os.fork() and os._exit(0); sys.path[:] = sys.argv[2:]; "
    "from probe.live.watcher import main; main(int(sys.argv[1]))"
)


class WatcherClient:
    """One thread calls `serve` again and again, and `close` comes after the last call."""

    def __init__(self, assignment: Assignment, on_finding: Callable[[Any], object] | None, *, is_urgent: bool) -> None:
        self._assignment = assignment
        self._callbacks = _Callbacks(on_finding) if on_finding else None
        self._channel: Channel | None = None
        self._start_at_s: float | None = time.monotonic() + (0 if is_urgent else START_AFTER_S)
        self._started_at_s: float | None = None
        self._num_young_deaths = 0
        self._is_leaving = False
        self._caught_up_at_s: float | None = None

    def serve(self) -> None:
        """It does not wait."""
        if self._start_at_s is not None and time.monotonic() >= self._start_at_s:
            self._start()
        while self._receive(0):
            pass

    def close(self, *, waits: bool, has_failed: bool) -> None:
        """Rank 0's files are complete. The peers of a failed rank may be waiting for it to go."""
        if waits:
            self.serve()
        self._is_leaving = True
        await_peers_s = 0 if has_failed else AWAIT_PEERS_S
        if waits and self._started_at_s is None:
            self._judge_here(await_peers_s)
        elif waits:
            self._await_verdict(await_peers_s)
        self.abandon()
        if self._callbacks:
            self._callbacks.close(AWAIT_VERDICT_S if waits else 0)

    def abandon(self) -> None:
        """The watcher goes on by itself."""
        self._start_at_s = None
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _start(self) -> None:
        self._start_at_s = None
        # A frozen program's executable is the job itself.
        if getattr(sys, "frozen", False) or not sys.executable:
            return
        self._started_at_s = time.monotonic()
        path = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
        try:
            environment = {name: value for name, value in os.environ.items() if name != "PROBE_OUTPUT"}
            ours, theirs = socket.socketpair()
            self._channel = Channel(ours)
            with theirs:
                subprocess.run(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *path],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=environment | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._channel.send(self._assignment)
        except (OSError, RuntimeError, KeyError) as error:  # the job may be changing its variables
            self._on_loss(formatting.error_summary(error))

    def _receive(self, timeout_s: float) -> bool:
        """Returns whether a message has come."""
        channel = self._channel
        if channel is None:
            return False
        message = channel.receive(timeout_s)
        if channel.is_closed:
            self._on_loss("it has died")
        elif message == CAUGHT_UP:
            self._caught_up_at_s = time.monotonic()
        elif message is not None:
            self._tell(*message)
            channel.send(TOLD)
        return message is not None

    def _tell(self, finding: "Finding", seen: set[Hashable]) -> None:
        from probe.live import notifier

        self._assignment.seen = seen
        notifier.log(finding)
        if self._callbacks:
            self._callbacks.add(finding)

    def _on_loss(self, reason: str) -> None:
        self.abandon()
        assignment = self._assignment
        last = orders.read(assignment.store, assignment.attempt, assignment.world)
        if self._is_leaving or (last is not None and last.is_final):
            return
        now_s = time.monotonic()
        is_young = now_s - (self._started_at_s or now_s) < YOUNG_S
        self._num_young_deaths = self._num_young_deaths + 1 if is_young else 0
        if self._num_young_deaths < len(RESTART_AFTER_S):
            self._start_at_s = now_s + RESTART_AFTER_S[self._num_young_deaths]
        else:
            logger.warning("the job is still recorded, but no longer judged live: the watcher is lost (%s)", reason)

    def _await_verdict(self, await_peers_s: float) -> None:
        if self._channel is not None:
            self._channel.send(LEAVING)
        deadline_s = time.monotonic() + AWAIT_VERDICT_S
        while self._channel is not None and time.monotonic() < deadline_s:
            if self._caught_up_at_s is not None and time.monotonic() - self._caught_up_at_s >= await_peers_s:
                return
            self._receive(0.05)

    def _judge_here(self, await_peers_s: float) -> None:
        from probe.live.watch import Watch

        deadline_s = time.monotonic() + await_peers_s
        watch = Watch(self._assignment, self._tell, gives_orders=False)
        # The job may have asked numpy to raise.
        with contextlib.closing(watch), np.errstate(all="ignore"):
            watch.turn()
            while not watch.is_over and not watch.has_failure_settled and time.monotonic() < deadline_s:
                time.sleep(0.05)
                watch.turn()


class _Callbacks:
    """Calls `on_finding` on a thread of its own, so that a slow one holds up nothing else."""

    def __init__(self, on_finding: Callable[[Any], object]) -> None:
        self._on_finding = on_finding
        self._findings: queue.SimpleQueue[Finding | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="probe-on-finding", daemon=True)
        self._thread.start()

    def add(self, finding: "Finding") -> None:
        self._findings.put(finding)

    def close(self, timeout_s: float) -> None:
        self._findings.put(None)
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while finding := self._findings.get():
            from probe.live import notifier

            notifier.call_back(self._on_finding, finding)
