"""Collectives and P2P operations, from issue through wait to completion."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from probe.storage.schema import P2P_OPS, PHASES
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.pytree import Found

if TYPE_CHECKING:
    from probe.worker_hooks.recorder import Call, Recorder


@dataclass(eq=False)
class Pending:
    """An operation that was issued and has not been seen to complete."""

    call: "Call"
    outputs: Found
    is_recorded: bool
    step: int
    thread: int
    # Where the issuing thread stood. While it stays there, the framework is waiting on its behalf.
    issued_at: tuple[int, int, int] | None
    is_done: bool = False
    is_awaited: bool = False
    # On a device, a wait only orders the stream. This tells whether the stream has got past it.
    has_passed: Callable[[], bool] | None = None
    followers: list[Callable[[], object]] = field(default_factory=list)
    lock: threading.RLock = field(default_factory=threading.RLock)


class Communication:
    def __init__(self, recorder: "Recorder") -> None:
        self.pending: dict[int, Pending] = {}
        self.enqueued: dict[int, Callable[[], bool]] = {}
        self.num_events = 0
        self.before_issue: Callable[[], None] = recorder.journal.flush
        self._recorder = recorder
        self._groups: dict[tuple[str, tuple[int, ...]], str] = {}
        self._counts: Counter[str] = Counter()

    def group(self, name: str, members: Sequence[int], backend: str, description: str | None) -> str:
        """The group's id: its name, unless an earlier group of this process had that name and other members."""
        group = self._groups.get(key := (name, tuple(members)))
        if group is None:
            group = name if name not in self._groups.values() else f"{name}:{'-'.join(map(str, members))}"
            self._groups[key] = group
            row = {"members": list(members), "backend": backend, "description": description}
            self._recorder.journal.row("groups", group=group, **row)
        return group

    def issue(
        self, op: str, group: str, inputs: Found, outputs: Found, phase: int, frame: FrameType | None, **columns: Any
    ) -> Pending:
        """Journal an operation before it starts: the back end may abort the process over it."""
        recorder = self._recorder
        inside = recorder.thread.module
        module = inside.site.module if inside else None
        site = recorder.site("collective", op, module)
        stack = recorder.stacks.number(frame)
        call = recorder.begin(site, phase, recorder.microbatch, stack)
        if op not in (*P2P_OPS, "new_group"):
            self._counts[group] += 1
            columns["group_seq"] = self._counts[group]
        columns |= {"phase": PHASES[phase], "module": module, "stack": stack or None}
        recorder.journal.row("collectives", call.seq, time_ns=time.time_ns(), op=op, group=group, **columns)
        is_recorded = recorder.is_active and site.is_selected
        pending = Pending(
            call, outputs, is_recorded, recorder.clock.step, threading.get_ident(), stacks.position(frame)
        )
        self.pending[call.seq] = pending
        self.num_events += 1
        try:
            if is_recorded:
                recorder.record_all(call, "input", inputs)
        except Exception as error:
            recorder.fail("the inputs of collectives", error)
        self.before_issue()
        return pending

    def complete(self, pending: Pending, *, error: str | None = None, peer: int | None = None) -> bool:
        """Whichever thread comes first reads the result, and the others wait for it, so that none writes meanwhile.

        Returns False if it has read a result that is not finite.
        """
        recorder, is_finite = self._recorder, True
        with pending.lock:
            if pending.is_done:
                return True
            pending.is_done = True
            try:
                if recorder.is_on:
                    if pending.is_recorded and error is None:
                        is_finite = recorder.record_all(pending.call, "output", pending.outputs)
                    row = {"call": pending.call.seq, "peer": peer, "error": error}
                    if pending.has_passed and error is None and peer is None:
                        self.enqueued[pending.call.seq] = pending.has_passed
                    else:
                        recorder.journal.row("completions", time_ns=time.time_ns(), **row)
                    for follower in pending.followers if error is None else ():
                        follower()
            except Exception as failure:
                recorder.fail("the results of collectives", failure)
            finally:
                self.abandon(pending)
                self.num_events += 1
        return is_finite

    def poll_devices(self) -> None:
        for seq, has_passed in list(self.enqueued.items()):
            if has_passed() and self.enqueued.pop(seq, None) is not None:
                self._recorder.journal.row("completions", time_ns=time.time_ns(), call=seq)
                self.num_events += 1

    def abandon(self, pending: Pending) -> None:
        """Let go of the operation's tensors."""
        with pending.lock:
            pending.is_done, pending.outputs, pending.followers = True, [], []
            self.pending.pop(pending.call.seq, None)

    @contextmanager
    def waiting(self, pending: Pending) -> Iterator[None]:
        """Around a wait that blocks until the operation has completed."""
        pending.is_awaited, pending.thread = True, threading.get_ident()
        try:
            yield
        except Exception as error:
            self.complete(pending, error=describe_error(error))
            raise
        finally:
            pending.is_awaited = False

    def blocked(self) -> list[Pending]:
        frames = sys._current_frames()
        return [
            pending
            for pending in list(self.pending.values())
            if pending.is_awaited
            or (pending.issued_at and pending.issued_at == stacks.position(frames.get(pending.thread)))
        ]


def describe_error(error: BaseException) -> str:
    try:
        text = str(error).strip().partition("\n")[0][:500]
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
