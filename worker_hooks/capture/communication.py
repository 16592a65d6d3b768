"""Journals collectives and P2P operations, from issue through wait to completion."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from probe.storage import events
from probe.storage.journal.writer import Journal
from probe.storage.schema import P2P_OPS, PHASES
from probe.worker_hooks.calls import Call, CallContext
from probe.worker_hooks.capture.cheap_tier import CheapTier
from probe.worker_hooks.capture.device_queue import DeviceQueue, Enqueued
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.capture.stacks import Stacks, caller_of_library, position
from probe.worker_hooks.capture.step_clock import StepClock
from probe.worker_hooks.capture.timings import HOST, Clock, Moment, StepTimer
from probe.worker_hooks.coverage import Coverage, Signals
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.policy import Policy
from probe.worker_hooks.threads import Threads
from probe.worker_hooks.writer import Writer

COLLECTIVE_SIGNALS: Signals = ("collective_values",)

# These take no turn in their group's sequence of collectives.
_UNNUMBERED_OPS = (*P2P_OPS, "new_group")
_OPS_WITHOUT_VALUES = ("barrier", "monitored_barrier", "new_group")


@dataclass(eq=False)
class Pending:
    """A collective call that was issued and has not been seen to complete."""

    call: Call
    outputs: SlotTensors
    is_recorded: bool
    step: int
    thread: int
    # Where the issuing thread stood. While it stays there, the framework is waiting on its behalf.
    issued_at: tuple[int, int, int] | None
    is_done: bool = False
    is_awaited: bool = False
    # Another of the job's threads than the training's has issued it.
    is_background: bool = False
    # On a device, a wait only orders the stream. The call is then done for the host, and the queue follows it on.
    on_device: Enqueued | None = None
    # They record other uses of the outputs, once those are there.
    followers: list[Callable[[], object]] = field(default_factory=list)
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def clock(self) -> Clock:
        return self.on_device.clock if self.on_device else HOST


class Wait(NamedTuple):
    """A wait that is under way, for calls that are all on the host or all on one device."""

    calls: Sequence[Pending]
    start: Moment | None


class Communication:
    """Writes the tables `groups`, `collectives` and `completions`, and knows which calls are under way."""

    def __init__(
        self,
        journal: Journal,
        policy: Policy,
        context: CallContext,
        writer: Writer,
        stacks: Stacks,
        clock: StepClock,
        coverage: Coverage,
        diagnostics: Diagnostics,
        cheap_tier: CheapTier,
        threads: Threads,
        timer: StepTimer,
        *,
        before_issue: Callable[[], None],
    ) -> None:
        # By the call's `seq`.
        self.pending: dict[int, Pending] = {}
        self.queue = DeviceQueue(journal)
        # The host's issues and completions so far.
        self.num_events = 0
        self._journal = journal
        self._policy = policy
        self._context = context
        self._writer = writer
        self._stacks = stacks
        self._clock = clock
        self._coverage = coverage
        self._diagnostics = diagnostics
        self._cheap_tier = cheap_tier
        self._threads = threads
        self._timer = timer
        self._before_issue = before_issue
        self._background_stacks: set[int] = set()
        self._groups: dict[tuple[str, tuple[int, ...]], str] = {}
        self._num_calls: Counter[str] = Counter()

    def group(self, name: str, members: Sequence[int], backend: str, description: str | None) -> str:
        """The group's id: its name, unless an earlier group of this process had that name and other members."""
        key = (name, tuple(members))
        if key in self._groups:
            return self._groups[key]
        group = name
        if name in self._groups.values():
            group = f"{name}:{'-'.join(map(str, members))}"
        self._groups[key] = group
        self._journal.row("groups", group=group, members=list(members), backend=backend, description=description)
        return group

    def issue(
        self,
        op: str,
        group: str,
        inputs: SlotTensors,
        outputs: SlotTensors,
        phase: int,
        frame: FrameType | None,
        clock: Clock = HOST,
        **columns: Any,
    ) -> Pending:
        """Journal a call before it starts: the back end may abort the process over it."""
        inside = self._context.module
        module = inside.site.module if inside else None
        site = self._policy.sites.get("collective", op, module)
        stack = self._stacks.number(frame)
        call = self._writer.begin(site, phase, self._clock.microbatch, stack)
        if op not in _UNNUMBERED_OPS:
            self._num_calls[group] += 1
            columns["group_seq"] = self._num_calls[group]
        columns |= {"phase": PHASES[phase], "module": module, "stack": stack or None}
        self._journal.row("collectives", call.seq, time_ns=time.time_ns(), op=op, group=group, **columns)

        is_active = self._policy.is_active
        if is_active and self._policy.is_cheap_tier:
            is_active = self._cheap_tier.may_read_collective(inputs + outputs)
        if not is_active and op not in _OPS_WITHOUT_VALUES:
            self._coverage.miss(COLLECTIVE_SIGNALS)
        is_recorded = is_active and site.is_selected
        pending = Pending(call, outputs, is_recorded, self._clock.step, threading.get_ident(), position(frame))
        if not self._threads.is_stepping and (thread := _python_thread()):
            pending.is_background = True
            self._note_thread(thread, stack, frame)
        else:
            self._timer.use(clock)
        self.pending[call.seq] = pending
        self.num_events += 1
        try:
            if is_recorded:
                self._writer.record_all(call, "input", inputs)
        except Exception as error:
            self._diagnostics.fail("the inputs of collectives", error, COLLECTIVE_SIGNALS)
        self._before_issue()
        return pending

    def complete(self, pending: Pending, *, error: str | None = None, peer: int | None = None) -> bool:
        """Whichever thread comes first reads the result, and the others wait for it, so that none writes meanwhile.

        Returns False if it has read a result that is not finite.
        """
        is_finite = True
        with pending.lock:
            if pending.is_done:
                return True
            pending.is_done = True
            try:
                if self._policy.is_on:
                    if pending.is_recorded and error is None:
                        is_finite = self._writer.record_all(pending.call, "output", pending.outputs)
                    self._journal_completion(pending, error, peer)
            except Exception as failure:
                self._diagnostics.fail("the results of collectives", failure, COLLECTIVE_SIGNALS)
            finally:
                self.abandon(pending)
                self.num_events += 1
        return is_finite

    def leave_unread(self, pending: Pending) -> None:
        """Nothing tells when its result is there."""
        if pending.is_recorded and pending.outputs:
            pending.is_recorded = False
            self._coverage.miss(COLLECTIVE_SIGNALS)

    def abandon(self, pending: Pending) -> None:
        """Let go of the call's tensors."""
        with pending.lock:
            pending.is_done = True
            pending.outputs = []
            pending.followers = []
            self.pending.pop(pending.call.seq, None)

    def begin_wait(self, calls: Sequence[Pending]) -> Wait:
        """The thread is about to wait for these calls, or to have its stream wait."""
        for pending in calls:
            pending.is_awaited = True
            pending.thread = threading.get_ident()
        clock = calls[0].clock
        start = self._now(clock)
        if clock is not HOST and start is not None:
            enqueued = [pending.on_device for pending in calls if pending.on_device]
            self.queue.note_awaited(enqueued, clock.stream(), start)
        return Wait(calls, start)

    def end_wait(self, wait: Wait) -> None:
        first = wait.calls[0]
        end = self._now(first.clock)
        for pending in wait.calls:
            pending.is_awaited = False
            if pending.on_device is not None and pending.is_done:
                pending.on_device.has_finished = (end or HOST.now()).has_passed
        if wait.start and end and not first.is_background:
            self._timer.add_wait(wait.start, end)

    @contextmanager
    def waiting(self, calls: Sequence[Pending]) -> Iterator[None]:
        """Around a wait for these calls. An error is theirs."""
        wait = self.begin_wait(calls)
        try:
            yield
        except Exception as error:
            for pending in calls:
                self.complete(pending, error=describe_error(error))
            raise
        finally:
            self.end_wait(wait)

    def blocked(self, frames: dict[int, FrameType]) -> list[Pending]:
        """The calls that a thread is waiting in. `frames` are the innermost ones of the other threads."""
        blocked = []
        for pending in list(self.pending.values()):
            has_not_moved = pending.issued_at and pending.issued_at == position(frames.get(pending.thread))
            if pending.is_awaited or has_not_moved:
                blocked.append(pending)
        return blocked

    def _now(self, clock: Clock) -> Moment | None:
        try:
            return clock.now()
        except Exception as error:
            self._diagnostics.fail("the completion of collectives on the device", error)
            return None

    def _note_thread(self, thread: threading.Thread, stack: int, frame: FrameType | None) -> None:
        if stack and stack not in self._background_stacks:
            self._background_stacks.add(stack)
            source = self._stacks.source(stack) or caller_of_library(frame)
            self._journal.event(events.BackgroundThread(stack, thread.name, source))

    def _journal_completion(self, pending: Pending, error: str | None, peer: int | None) -> None:
        if pending.on_device is None:
            self._journal.row("completions", time_ns=time.time_ns(), call=pending.call.seq, peer=peer, error=error)
        elif error is not None:
            self.queue.finish(pending.on_device, error)
        if error is None:
            for follower in pending.followers:
                follower()


def _python_thread() -> threading.Thread | None:
    """None on the threads of autograd and of back ends, which work for the training."""
    threads = (thread for thread in threading.enumerate() if thread.ident == threading.get_ident())
    return next((thread for thread in threads if not isinstance(thread, threading._DummyThread)), None)


def describe_error(error: BaseException) -> str:
    """An exception's type and first line."""
    try:
        text = str(error).strip().partition("\n")[0][:500]
    except Exception:
        text = ""
    if not text:
        return type(error).__name__
    return f"{type(error).__name__}: {text}"
