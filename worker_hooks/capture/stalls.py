"""Notices when a rank stops making progress, and journals where it stands."""

import math
import threading
import time
from types import FrameType

from probe.storage import events
from probe.storage.journal.writer import Journal
from probe.worker_hooks import kernels
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.communication import Communication, Pending
from probe.worker_hooks.capture.step_clock import StepClock
from probe.worker_hooks.own_code import is_waiting_for_device

BLOCKED_AFTER_S = 1.0
QUIET_AFTER_S = 10.0

# Threads whose innermost frames are in these files only wait, and will never issue a collective.
_IDLE_FILES = ("tqdm/_monitor.py", "multiprocessing/queues.py", "_utils/pin_memory.py", "event_file_writer.py")


class StallWatch:
    """Polled from a background thread. Progress is a step, or a collective that is issued or completes.

    It never calls a device, and takes no lock that is held across such a call.

    A rank is quiet while it makes no progress. It is also still while its training thread stays at one instruction
    and records nothing.
    """

    def __init__(
        self,
        journal: Journal,
        clock: StepClock,
        communication: Communication,
        known_stacks: stacks.Stacks,
        hang_timeout_s: float | None,
        *,
        is_launched: bool,
    ) -> None:
        self._journal = journal
        self._clock = clock
        self._communication = communication
        self._stacks = known_stacks
        self._timeout_s = hang_timeout_s or math.inf
        self._training_thread = threading.get_ident()
        self._earlier_threads: set[int | None] = set()
        # Under `attach` they may be the job's own.
        if is_launched:
            self._earlier_threads = {thread.ident for thread in threading.enumerate()}
        self._progress: object = None
        self._position: object = None
        self._progress_at = self._moved_at = time.monotonic()
        # Of the last report on this stall: how long the rank had been quiet, and the calls that it waited for.
        self._reported: tuple[float, list[int]] | None = None

    def check(self, frames: dict[int, FrameType]) -> None:
        """Journal a stall if a report is due, or the end of one that was reported. `frames` are the other threads'."""
        now = time.monotonic()
        progress = (self._clock.step, self._communication.num_events, self._communication.queue.num_events)
        if progress != self._progress:
            self._progress = progress
            self._progress_at = self._moved_at = now
            self._report_resume()
            return

        frame = frames.get(self._training_thread)
        position = (stacks.position(frame), self._journal.num_rows)
        if position != self._position:
            self._position = position
            self._moved_at = now

        quiet_s = now - self._progress_at
        still_s = now - self._moved_at
        blocked, device = self._waits(frame, frames)
        calls = [pending.call.seq for pending in blocked] + (device.waits_in if device else [])
        if self._is_due(quiet_s, still_s, calls):
            self._reported = (quiet_s, calls)
            self._report(events.Stall, frame, frames)
            # Others may be waiting for this rank, so the collectives that it has issued can't stay out of sight.
            if self._communication.num_events or quiet_s >= self._timeout_s:
                self._clock.commit_now()

    def report(self, event_type: type[events.Stall]) -> None:
        """Journal the training thread's stack, and the collectives that the rank is waiting for."""
        # That thread itself may be the caller.
        frame = kernels.current_frames().get(self._training_thread)
        self._report(event_type, frame, stacks.frames_of_other_threads())

    def _report(self, event_type: type[events.Stall], frame: FrameType | None, frames: dict[int, FrameType]) -> None:
        now = time.monotonic()
        blocked, device = self._waits(frame, frames)
        on_device = device.waits_in if device else []
        texts, source = self._stacks.describe_frames(stacks.walk(frame))
        blocked_calls = [pending.call.seq for pending in blocked]
        # If only the device waits, the training thread's next calls line up behind that one.
        blocked_threads = {pending.thread for pending in blocked} or {self._training_thread}
        self._journal.event(
            event_type(
                quiet_s=round(now - self._progress_at, 2),
                still_s=round(now - self._moved_at, 2),
                blocked_in=blocked_calls or on_device,
                is_on_device=bool(on_device and not blocked),
                other_threads=self._other_threads(blocked_threads, frames),
                source=source,
                frames=texts,
                device=device,
            )
        )

    def _report_resume(self) -> None:
        if self._reported:
            self._reported = None
            self._journal.event(events.Resume())
            self._clock.commit_so_far()

    def _waits(
        self, frame: FrameType | None, frames: dict[int, FrameType]
    ) -> tuple[list[Pending], events.DevicePosition | None]:
        """The calls that a thread can't leave until they have ended, and where the device stands."""
        device = self._communication.queue.position(is_host_waiting=is_waiting_for_device(frame))
        blocked = self._communication.blocked(frames)
        return [pending for pending in blocked if device is None or not _may_await_room(pending)], device

    def _is_due(self, quiet_s: float, still_s: float, calls: list[int]) -> bool:
        """After the first report, another is due when the time has doubled, at the timeout, or if the calls change."""
        timeout_s = self._timeout_s
        if self._reported is None:
            first_after_s = BLOCKED_AFTER_S if calls else QUIET_AFTER_S
            return quiet_s >= min(first_after_s, timeout_s / 2)
        reported_s, reported_calls = self._reported
        still_when_reported_s = still_s - (quiet_s - reported_s)
        reaches_timeout = reported_s < timeout_s <= quiet_s or still_when_reported_s < timeout_s <= still_s
        return quiet_s >= 2 * reported_s or reaches_timeout or calls != reported_calls

    def _other_threads(self, blocked_threads: set[int], innermost_frames: dict[int, FrameType]) -> list[str]:
        """The threads that might yet issue what a peer is waiting for."""
        names = []
        for thread in threading.enumerate():
            if thread.ident in blocked_threads or not self._belongs_to_job(thread):
                continue
            frames = stacks.walk(innermost_frames.get(thread.ident or 0))
            _, source = self._stacks.describe_frames(frames)
            if source and not _is_idle(frames):
                names.append(thread.name)
        return names

    def _belongs_to_job(self, thread: threading.Thread) -> bool:
        if thread.ident == self._training_thread:
            return True
        return not thread.name.startswith("probe-") and thread.ident not in self._earlier_threads


def _is_idle(frames: list[FrameType]) -> bool:
    return any(frame.f_code.co_filename.endswith(_IDLE_FILES) for frame in frames)


def _may_await_room(pending: Pending) -> bool:
    """A thread that stands in such a call may only have met a full launch queue."""
    return pending.on_device is not None and not pending.on_device.is_connecting and pending.call.site.name != "barrier"
