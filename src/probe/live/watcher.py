"""The watcher: a process beside rank 0 that judges a job under `attach`. It shares no interpreter with the training."""

import contextlib
import os
import socket
import time
from collections.abc import Hashable
from pathlib import Path

from probe.analysis.diagnosis import collect_garbage_rarely
from probe.analysis.finding import Finding
from probe.live import notifier
from probe.live.assignment import CAUGHT_UP, LEAVING, TOLD, Assignment
from probe.live.channel import Channel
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
        # If the host runs out of memory, this process goes first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    collect_garbage_rarely()
    channel = Channel(socket.socket(fileno=descriptor))
    assignment = channel.receive(None)
    rank_0 = _Rank0(channel)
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
            rank_0.tell_caught_up()
        is_hopeless = watch.has_failure_settled or not watch.can_read
        if started_s - progress_at_s > (LINGER_AFTER_FAILURE_S if is_hopeless else LINGER_S):
            return
        is_awaited = assignment.options.on_error == "stop" or rank_0.is_waiting
        # Under half a core, unless it can't keep up. A longer pause makes a look cheaper for each step.
        rank_0.pause(max(SHORT_PAUSE_S if is_awaited else MIN_PAUSE_S, min(time.monotonic() - started_s, MAX_PAUSE_S)))


class _Rank0:
    """The watcher's view of rank 0."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._has_left = False
        self._is_unanswered = False
        self._has_sent_caught_up = False

    @property
    def is_waiting(self) -> bool:
        """For the verdict, after its block."""
        return self._has_left and not self._channel.is_closed

    def tell(self, finding: Finding, seen: set[Hashable]) -> None:
        # Nothing more is sent to a rank that is stuck, since a full socket would block.
        if self._is_unanswered or not self._channel.send((finding, seen)):
            notifier.log(finding)
            return
        self._is_unanswered = True
        deadline_s = time.monotonic() + ANSWER_TIMEOUT_S
        while self._is_unanswered and time.monotonic() < deadline_s and not self._channel.is_closed:
            self._receive(deadline_s - time.monotonic())
        if self._is_unanswered:
            notifier.log(finding)

    def tell_caught_up(self) -> None:
        if not self._has_sent_caught_up:
            self._has_sent_caught_up = True
            self._channel.send(CAUGHT_UP)

    def pause(self, seconds: float) -> None:
        """It ends early when rank 0 leaves its block."""
        if self._channel.is_closed:
            time.sleep(seconds)
        else:
            self._receive(seconds)

    def _receive(self, timeout_s: float) -> None:
        message = self._channel.receive(timeout_s)
        self._has_left |= message == LEAVING
        self._is_unanswered &= message != TOLD
