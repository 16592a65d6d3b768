"""Follows each collective call from its issue, through waits and callbacks, to the moment that its result is there."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from probe.worker_hooks.calls import BACKWARD, Call
from probe.worker_hooks.capture.communication import Pending, Wait, describe_error
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device.clocks import DeviceClock
from probe.worker_hooks.torch.reader import awaited_part

# A callback that runs while the interpreter shuts down aborts the process, so leaving waits this long for them.
DRAIN_S = 2.0
# Nothing tells when a back end's thread has let go of its last tensors.
SETTLE_S = 0.05
# An operation that nobody waits for lets go of its tensors after this many steps.
MAX_STEPS_PENDING = 2


@dataclass(eq=False)
class Issued:
    """A pending collective call, with the objects that torch knows it by."""

    pending: Pending
    # The group's global ranks.
    members: list[int]
    output_storages: set[int]
    is_from_any_source: bool
    # None for a call on the host.
    clock: DeviceClock | None
    # DDP waits in C++, at the end of the backward pass.
    is_ddps: bool = False
    work: Any = None
    # Only on the host, where it has our callback. A device's future is done as soon as the work is enqueued.
    future: Any = None
    # Only on a device: those that the job has asked for, and may wait on.
    futures_of_job: list[Any] = field(default_factory=list)


class OpenCalls:
    """A result is read once, by whichever comes first: a wait, a callback, or the end of the backward pass."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._communication = recorder.communication
        # By the call's `seq`, and by the id of a `Work`. Other threads change them, so loops go over copies.
        self._issued: dict[int, Issued] = {}
        self._by_work: dict[int, list[Issued]] = {}
        # The last backward pass that issued a collective.
        self._graph_task = -1
        self._wait_after_backward: Wait | None = None
        self._has_used_callbacks = False
        recorder.clock.on_step_begin(self._evict)

    def install(self, patches: Patches) -> None:
        """Wrap the ways to wait for a call."""
        patches.on_undo(self._drain)
        functional = torch.library.Library("_c10d_functional", "IMPL")
        patches.on_undo(functools.partial(compat.remove_kernels, functional))
        compat.add_kernel(functional, torch.ops._c10d_functional.wait_tensor.default, self._wait_tensor)
        self._get_future = dist.Work.get_future
        patches.replace(dist.Work, "wait", self._wrap_work_wait(dist.Work.wait))
        patches.replace(dist.Work, "get_future", self._wrap_get_future(dist.Work.get_future))
        patches.replace(*compat.FUTURE_WAIT, self._wrap_future_wait(getattr(*compat.FUTURE_WAIT)))
        patches.replace(dist.ProcessGroup, "shutdown", self._wrap_shutdown(dist.ProcessGroup.shutdown))

    def add(self, issued: Issued) -> None:
        """A call is about to start."""
        self._issued[issued.pending.call.seq] = issued
        if compat.is_in_backward() and self._graph_task != compat.graph_task_id():
            self._graph_task = compat.graph_task_id()
            compat.queue_after_backward(self._begin_wait_after_backward)

    def follow(self, calls: list[Issued], work: Any) -> None:
        """Arrange to learn when these calls complete. Several share a `Work` if they were launched together."""
        self._by_work[id(work)] = calls
        for issued in calls:
            issued.work = work
            if issued.clock is None:
                self._add_callback(issued)
            elif issued.pending.on_device is not None:
                query = functools.partial(issued.clock.devices.query, issued.clock.device, work.is_completed)
                issued.pending.on_device.has_finished = query

    def complete(self, issued: Issued, error: str | None = None) -> None:
        peer = None
        work = issued.work
        if issued.is_from_any_source and error is None and work is not None and issued.members:
            try:
                peer = issued.members[work._source_rank()]
            except (RuntimeError, IndexError) as failure:
                self._recorder.diagnostics.fail("the senders of receives from any source", failure)
        self._communication.complete(issued.pending, error=error, peer=peer)
        self._forget(issued)

    def is_in_flight(self, tensor: torch.Tensor) -> bool:
        """Whether a collective is still writing to the tensor's storage."""
        # DDP waits in C++, and may use the result before our callback has had its turn.
        for issued in self._writing_to(tensor):
            self._complete_if_done(issued)
        return bool(self._writing_to(tensor))

    def postpone_unfinished(self, call: Call, role: str, tensors: SlotTensors) -> SlotTensors:
        """Record the results of functional collectives once they are there. Returns the other tensors."""
        ready = []
        for slot, tensor in tensors:
            buffer = awaited_part(tensor)
            if buffer is not None:
                record = functools.partial(self._recorder.writer.record, call, role, slot, tensor)
                if self._run_on_completion(buffer, record):
                    continue
            ready.append((slot, tensor))
        return ready

    def after_backward(self, *, has_returned: bool) -> None:
        """DDP has waited in C++, and the job may now write to its buckets before our callback has run."""
        wait, self._wait_after_backward = self._wait_after_backward, None
        for issued in list(self._issued.values()):
            if issued.is_ddps and issued.clock is not None and wait is not None and has_returned:
                self.complete(issued)
            elif issued.pending.call.phase == BACKWARD:
                self._complete_if_done(issued)
        if wait is not None:
            self._communication.end_wait(wait)

    @compat.never_compiled
    def _begin_wait_after_backward(self) -> None:
        """It is queued before DDP's own callback, which waits."""
        calls = [issued.pending for issued in list(self._issued.values()) if issued.is_ddps and issued.work]
        if calls and self._wait_after_backward is None and self._recorder.policy.is_on:
            with compat.without_torch_function():
                self._wait_after_backward = self._communication.begin_wait(calls)

    def _add_callback(self, issued: Issued) -> None:
        try:
            issued.future = self._get_future(issued.work)
        except RuntimeError:  # gloo's send, recv and reduce_scatter have none
            issued.is_ddps = False
            return
        self._has_used_callbacks = True
        issued.future.add_done_callback(functools.partial(self._on_done, issued.pending.call.seq))

    def _run_on_completion(self, buffer: torch.Tensor, action: Callable[[], object]) -> bool:
        """Leave `action` with a collective that is writing to `buffer`. Returns whether there was one."""
        for issued in self._writing_to(buffer):
            with issued.pending.lock:
                if not issued.pending.is_done:
                    issued.pending.followers.append(action)
                    return True
        return False

    def _writing_to(self, tensor: torch.Tensor) -> list[Issued]:
        storage = self._recorder.reader.storage_id(tensor)
        writing = []
        for issued in list(self._issued.values()):
            if storage in issued.output_storages and not issued.pending.is_done:
                writing.append(issued)
        return writing

    @compat.never_compiled
    def _on_done(self, seq: int, future: Any) -> None:
        issued = self._issued.get(seq)
        if issued is not None:
            self._complete_if_done(issued)

    def _complete_if_done(self, issued: Issued) -> None:
        if issued.future is None or not issued.future.done():
            return
        try:
            issued.future.value()
        except Exception as error:
            self.complete(issued, error=describe_error(error))
        else:
            self.complete(issued)

    def _forget(self, issued: Issued) -> None:
        self._issued.pop(issued.pending.call.seq, None)
        self._by_work.pop(id(issued.work), None)

    @calls_the_job
    def _wait(self, waited: list[Issued], wait: Callable[[], Any]) -> Any:
        """Run `wait`, after which the thread, or its stream, has the results of all these calls."""
        if not waited or not self._recorder.policy.is_on:
            return wait()
        try:
            with self._communication.waiting([issued.pending for issued in waited]):
                result = wait()
                if result is not False:  # a wait that gave up
                    for issued in waited:
                        self.complete(issued)
                return result
        except Exception as error:
            self._recorder.exceptions.note(error, waited[0].pending.call)
            for issued in waited:
                self._forget(issued)
            raise

    def _wrap_work_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @compat.never_compiled
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            waited = self._by_work.get(id(work))
            if waited is None:
                return original(work, *args, **kwargs)
            return self._wait(waited, functools.partial(original, work, *args, **kwargs))

        return wait

    def _wrap_get_future(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @compat.never_compiled
        def get_future(work: Any) -> Any:
            future = original(work)
            for issued in self._by_work.get(id(work), ()):
                if issued.clock is not None:
                    issued.futures_of_job.append(future)
            return future

        return get_future

    def _wrap_future_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """On the host a future can't be traced to its call, so any that has one may be what the thread waits for."""

        @compat.never_compiled
        def wait(future: Any) -> Any:
            if not self._recorder.policy.is_on:
                return original(future)
            calls = list(self._issued.values())
            if on_device := [issued for issued in calls if any(own is future for own in issued.futures_of_job)]:
                return self._wait(on_device, functools.partial(original, future))
            candidates = [issued for issued in calls if issued.future is not None]
            begun = self._communication.begin_wait([candidates[0].pending]) if len(candidates) == 1 else None
            try:
                return original(future)
            finally:
                if begun is not None:
                    self._communication.end_wait(begun)
                for issued in candidates:
                    self._complete_if_done(issued)

        return wait

    def _wait_tensor(self, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        if not self._recorder.policy.is_on or not self._issued:
            return run()
        return self._wait(self._writing_to(args[0]), run)

    def _evict(self) -> None:
        for issued in list(self._issued.values()):
            if issued.pending.step + MAX_STEPS_PENDING <= self._recorder.clock.step and issued.future is None:
                self._release(issued)

    def _wrap_shutdown(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def shutdown(group: Any) -> Any:
            self._await_callbacks()
            return original(group)

        return shutdown

    def _await_callbacks(self) -> None:
        """A group that DDP frees joins gloo's threads with the GIL held, and they need it after our callbacks."""
        deadline = time.monotonic() + DRAIN_S
        while self._has_callbacks_left() and time.monotonic() < deadline:
            time.sleep(0.005)
        if self._has_used_callbacks:
            time.sleep(SETTLE_S)
        self._has_used_callbacks = False

    def _has_callbacks_left(self) -> bool:
        return any(issued.future is not None for issued in list(self._issued.values()))

    def _drain(self) -> None:
        self._await_callbacks()
        for issued in list(self._issued.values()):
            self._release(issued)

    def _release(self, issued: Issued) -> None:
        """No wait was seen. A device still tells when the call has completed, but not with what."""
        self._communication.abandon(issued.pending)
        self._forget(issued)
