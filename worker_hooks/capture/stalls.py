"""Notices when a rank stops making progress, and journals where it stands."""

import sys
import threading
import time

from probe.storage import events
from probe.storage.journal.writer import Journal
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.communication import Communication
from probe.worker_hooks.capture.step_clock import StepClock

BLOCKED_AFTER_S = 1.0
QUIET_AFTER_S = 10.0

# Threads whose innermost frames are in these files only wait, and will never issue a collective.
_IDLE_FILES = ("tqdm/_monitor.py", "multiprocessing/queues.py", "_utils/pin_memory.py", "event_file_writer.py")


class StallWatch:
    """Progress is a step, or a collective that is issued or completes."""

    def __init__(
        self,
        journal: Journal,
        clock: StepClock,
        communication: Communication,
        known_stacks: stacks.Stacks,
        hang_timeout_s: float | None,
    ) -> None:
        self._journal = journal
        self._clock = clock
        self._communication = communication
        self._stacks = known_stacks
        self._timeout_s = hang_timeout_s
        self._training_thread = threading.get_ident()
        self._earlier_threads = {thread.ident for thread in threading.enumerate()} if hang_timeout_s else set()
        self._progress: object = None
        self._position: object = None
        self._progress_at = self._moved_at = time.monotonic()
        self._reported: tuple[float, list[int]] | None = None

    def check(self) -> None:
        now = time.monotonic()
        self._communication.poll_devices()
        progress = (self._clock.step, self._communication.num_events)
        if progress != self._progress:
            self._progress, self._progress_at, self._moved_at = progress, now, now
            if self._reported:
                self._reported = None
                self._journal.event(events.Resume())
                self._clock.commit_so_far()
            return
        frame = sys._current_frames().get(self._training_thread)
        position = (stacks.position(frame), self._journal.num_rows)
        if position != self._position:
            self._position, self._moved_at = position, now
        quiet_s, calls = now - self._progress_at, [pending.call.seq for pending in self._communication.blocked()]
        calls += list(self._communication.enqueued)[:1]
        if self._is_due(quiet_s, now - self._moved_at, calls):
            self._reported = (quiet_s, calls)
            self.report()
            # Others may be waiting for this rank, so the collectives that it has issued can't stay out of sight.
            if self._communication.num_events or quiet_s >= (self._timeout_s or float("inf")):
                self._clock.commit_now()

    def report(self, event_type: type[events.Stall] = events.Stall) -> None:
        now = time.monotonic()
        blocked = self._communication.blocked()
        on_device = list(self._communication.enqueued)[:1]
        walked = stacks.walk(sys._current_frames().get(self._training_thread))
        frames, source = self._stacks.describe((each, each.f_lineno) for each in walked)
        self._journal.event(
            event_type(
                quiet_s=round(now - self._progress_at, 2),
                still_s=round(now - self._moved_at, 2),
                blocked_in=[pending.call.seq for pending in blocked] or on_device,
                is_on_device=bool(on_device and not blocked),
                other_threads=self._other_threads({pending.thread for pending in blocked}),
                source=source,
                frames=frames,
            )
        )

    def _is_due(self, quiet_s: float, still_s: float, calls: list[int]) -> bool:
        timeout_s = self._timeout_s or float("inf")
        if self._reported is None:
            return quiet_s >= min(BLOCKED_AFTER_S if calls else QUIET_AFTER_S, timeout_s / 2)
        reported_s, reported_calls = self._reported
        still_when_reported_s = still_s - (quiet_s - reported_s)
        reaches_timeout = reported_s < timeout_s <= quiet_s or still_when_reported_s < timeout_s <= still_s
        return quiet_s >= 2 * reported_s or reaches_timeout or calls != reported_calls

    def _other_threads(self, blocked_threads: set[int]) -> list[str]:
        """The threads that might yet issue what a peer is waiting for."""
        frames, names = sys._current_frames(), []
        for thread in threading.enumerate():
            is_ours = thread.name.startswith("probe-") or thread.ident in self._earlier_threads
            if thread.ident in blocked_threads or (is_ours and thread.ident != self._training_thread):
                continue
            walked = stacks.walk(frames.get(thread.ident or 0))
            source = self._stacks.describe((each, each.f_lineno) for each in walked)[1]
            if source and not any(each.f_code.co_filename.endswith(_IDLE_FILES) for each in walked):
                names.append(thread.name)
        return names
