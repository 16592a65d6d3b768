"""The watcher: a process beside rank 0 that judges a job under `attach`. It shares no interpreter with the training."""

import contextlib
import os
import time
from collections.abc import Hashable
from multiprocessing.connection import Connection

from probe.analysis.diagnosis import collect_garbage_rarely
from probe.analysis.finding import Finding
from probe.live import notifier
from probe.live.assignment import CAUGHT_UP, LEAVING, Assignment
from probe.live.watch import Watch

NICENESS = 10
MIN_PAUSE_S = 1.0
MAX_PAUSE_S = 5.0
# While a rank may be waiting for the verdict, before it writes a checkpoint or ends.
SHORT_PAUSE_S = 0.2
# Rank 0 may hold the interpreter's lock, or be gone. The watcher then writes to the job's standard error itself.
ANSWER_TIMEOUT_S = 2.0
# Once rank 0 has ended, the watcher stays while other ranks send rows, and then for this long.
LINGER_S = 120.0
LINGER_AFTER_FAILURE_S = 5.0


def main(descriptor: int) -> None:
    """`descriptor` is the socket to rank 0."""
    with contextlib.suppress(OSError):
        os.nice(NICENESS)
    collect_garbage_rarely()
    rank_0 = _Rank0(Connection(descriptor))
    assignment = rank_0.assignment()
    if assignment is not None:
        with contextlib.closing(Watch(assignment, rank_0.tell, gives_orders=True)) as watch:
            _follow(watch, assignment, rank_0)


def _follow(watch: Watch, assignment: Assignment, rank_0: "_Rank0") -> None:
    progress = None
    progress_at_s = time.monotonic()
    while True:
        started_s = time.monotonic()
        watch.turn()
        if watch.is_over:
            return
        status = watch.status
        has_rank_0_ended = assignment.rank_0.is_alive() is False or bool(status and 0 in status.finished_ranks)
        latest = status and (status.num_records, status.lowest_step, len(status.finished_ranks))
        if latest != progress or not has_rank_0_ended:
            progress = latest
            progress_at_s = started_s
        if has_rank_0_ended:
            rank_0.send(CAUGHT_UP)
        is_hopeless = watch.has_failure_settled or not watch.can_read
        if started_s - progress_at_s > (LINGER_AFTER_FAILURE_S if is_hopeless else LINGER_S):
            return
        is_awaited = assignment.options.on_error == "stop" or rank_0.is_leaving
        # Under half a core, unless it can't keep up. A longer pause makes a look cheaper for each step.
        rank_0.pause(max(SHORT_PAUSE_S if is_awaited else MIN_PAUSE_S, min(time.monotonic() - started_s, MAX_PAUSE_S)))


class _Rank0:
    """The watcher's end of the socket."""

    def __init__(self, connection: Connection) -> None:
        self.is_leaving = False
        self._connection = connection
        self._num_unanswered = 0

    def assignment(self) -> Assignment | None:
        with contextlib.suppress(EOFError, OSError):
            return self._connection.recv()
        return None

    def tell(self, finding: Finding, seen: set[Hashable]) -> None:
        # Nothing more is sent to a rank that is stuck, since a full socket would block.
        is_sent = not self._num_unanswered and self.send((finding, seen))
        self._num_unanswered += is_sent
        deadline_s = time.monotonic() + ANSWER_TIMEOUT_S
        while is_sent and self._num_unanswered and time.monotonic() < deadline_s and not self._connection.closed:
            self._receive(deadline_s - time.monotonic())
        if not is_sent or self._num_unanswered:
            notifier.log(finding)

    def send(self, message: object) -> bool:
        with contextlib.suppress(OSError):
            self._connection.send(message)
            return True
        return False

    def pause(self, seconds: float) -> None:
        """It ends early when rank 0 leaves its block."""
        if self._connection.closed:
            time.sleep(seconds)
        else:
            self._receive(seconds)

    def _receive(self, timeout_s: float) -> None:
        try:
            if not self._connection.poll(timeout_s):
                return
            if self._connection.recv() == LEAVING:
                self.is_leaving = True
            else:
                self._num_unanswered -= 1
        except (EOFError, OSError):
            self._connection.close()
            self.is_leaving = False
