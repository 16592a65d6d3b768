"""Sees every collective and P2P operation at the dispatcher, whether Python or C++ issued it."""

import functools
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from probe.storage.schema import REFUSED
from probe.worker_hooks.calls import BACKWARD, OPTIMIZER, USER, Call, SideEffectError
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.communication import COLLECTIVE_SIGNALS, Pending, describe_error
from probe.worker_hooks.capture.pytree import SlotTensors, numbered
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device import device_reader
from probe.worker_hooks.torch.hooks.collective_arguments import columns_of, inputs_and_outputs
from probe.worker_hooks.torch.reader import awaited_part

# The c10d operators behind each `op` of the table `collectives`.
_OPS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "barrier": ("barrier",),
    "monitored_barrier": ("monitored_barrier_",),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
}
# A callback that runs while the interpreter shuts down aborts the process, so leaving waits this long for them.
DRAIN_S = 2.0
# Nothing tells when a back end's thread has let go of its last tensors.
SETTLE_S = 0.05
# An operation that nobody waits for lets go of its tensors after this many steps.
MAX_STEPS_PENDING = 2


_CPU = torch.device("cpu")


@dataclass(eq=False)
class Issued:
    """A pending collective call, with the objects that torch knows it by."""

    pending: Pending
    # The group's global ranks.
    members: list[int]
    output_storages: set[int]
    is_from_any_source: bool
    device: torch.device = _CPU
    work: Any = None
    future: Any = None
    has_callback: bool = False


def current_phase(recorder: Recorder) -> int:
    """The phase of what the calling thread does now."""
    phase = recorder.context.current_phase(compat.graph_task_id() != -1)
    # Optimizers turn gradients on only for their closures.
    if phase == OPTIMIZER and recorder.context.may_run_closure and torch.is_grad_enabled():
        return USER
    return phase


class Collectives:
    """Journals each collective call as it is issued, and follows it through waits and callbacks to its completion."""

    def __init__(self, recorder: Recorder, devices: device_reader.DeviceReader) -> None:
        self._recorder = recorder
        self._communication = recorder.communication
        self._devices = devices
        # By the call's `seq`, and by the id of its `Work`. Other threads change them, so loops go over copies.
        self._issued: dict[int, Issued] = {}
        self._by_work: dict[int, Issued] = {}
        self._inside = threading.local()
        # The last backward pass that issued a collective.
        self._graph_task = -1
        self._has_used_callbacks = False
        recorder.clock.on_step_begin(self._evict)

    def install(self, patches: Patches) -> None:
        """Add a kernel to each c10d operator, and wrap the ways to wait for one."""
        patches.on_undo(self._drain)
        collectives = torch.library.Library("c10d", "IMPL")
        functional = torch.library.Library("_c10d_functional", "IMPL")
        for library in (collectives, functional):
            patches.on_undo(functools.partial(compat.remove_kernels, library))
        for op, names in _OPS.items():
            for name in names:
                operator = getattr(torch.ops.c10d, name).default
                argument_names = [argument.name for argument in operator._schema.arguments]
                compat.add_kernel(collectives, operator, functools.partial(self._run, op, argument_names))
        compat.add_kernel(functional, torch.ops._c10d_functional.wait_tensor.default, self._wait_tensor)
        patches.replace(dist.Work, "wait", self._wrap_work_wait(dist.Work.wait))
        patches.replace(*compat.FUTURE_WAIT, self._wrap_future_wait(getattr(*compat.FUTURE_WAIT)))
        patches.replace(dist.ProcessGroup, "shutdown", self._wrap_shutdown(dist.ProcessGroup.shutdown))

    def is_in_flight(self, tensor: torch.Tensor) -> bool:
        """Whether a collective is still writing to the tensor's storage."""
        # DDP waits in C++, and may use the result before our callback has had its turn.
        for issued in self._writing_to(tensor):
            if issued.has_callback and issued.future.done():
                self._complete_from_future(issued)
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

    def after_backward(self) -> None:
        """DDP has waited in C++, and the job may now write to its buckets before our callback has run."""
        for issued in list(self._issued.values()):
            if issued.pending.call.phase != BACKWARD:
                continue
            issued.pending.is_awaited = False
            if issued.future is not None and issued.future.done():
                self._complete_from_future(issued)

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

    def _run(self, op: str, argument_names: list[str], run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        """Our kernel of a c10d operator. `run` carries the operator out."""
        recorder = self._recorder
        if recorder.context.is_isolated:
            if recorder.context.replay_gate is None:
                raise SideEffectError("it communicates")
            recorder.context.replay_gate(op, dict(zip(argument_names, args, strict=False)))
            return run()
        # A back end written in Python may be made of other collectives.
        if not recorder.policy.is_on or getattr(self._inside, "collective", False):
            return run()
        try:
            issued = self._issue(op, dict(zip(argument_names, args, strict=False)))
        except Exception as error:
            recorder.diagnostics.fail(f"some {op} calls", error, COLLECTIVE_SIGNALS, lost_collectives=True)
            issued = None
        if issued is None:
            return run()
        self._inside.collective = True
        try:
            result = run()
        except BaseException as error:
            recorder.diagnostics.note_raised(error, issued.pending.call)
            description = describe_error(error)
            if op != "monitored_barrier":  # which waits inside the call
                description = REFUSED + description
            self._complete(issued, error=description)
            raise
        finally:
            self._inside.collective = False
        try:
            boxed_work = result[-1] if isinstance(result, tuple) else result
            self._follow(issued, boxed_work)
        except Exception as error:
            recorder.diagnostics.fail("the results of collectives", error, COLLECTIVE_SIGNALS)
        return result

    @compat.hidden_from_modes
    def _issue(self, op: str, arguments: dict[str, Any]) -> Issued | None:
        """Journal a call that is about to start. None if it is only traced, or has no data."""
        if compat.is_being_traced():
            return None
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        members = compat.group_members(group)
        name = group.group_name or f"unnamed-{id(group)}"
        group_id = self._communication.group(name, members, compat.backend_name(group), group.group_desc)
        inputs, outputs = inputs_and_outputs(op, arguments)
        with compat.without_torch_function():
            if any(tensor.is_meta for tensor in inputs + outputs):
                return None
            columns = columns_of(op, arguments, inputs, outputs, members)
        is_root = arguments.get("root_rank") == group.rank()
        if op == "broadcast" and not is_root:
            inputs = []
        if op == "reduce" and not is_root:
            outputs = []

        phase = current_phase(self._recorder)
        pending = self._communication.issue(
            op, group_id, numbered(inputs), numbered(outputs), phase, issuing_frame(), **columns
        )
        if compat.is_in_backward():
            self._expect_wait_after_backward(pending)
        output_storages = {self._recorder.reader.storage_id(tensor) for tensor in outputs}
        is_from_any_source = op == "recv" and "src" not in arguments
        issued = Issued(pending, members, output_storages, is_from_any_source)
        self._issued[pending.call.seq] = issued
        if tensors := inputs or outputs:
            issued.device = tensors[0].device
        return issued

    def _expect_wait_after_backward(self, pending: Pending) -> None:
        """The thread stands at one Python instruction for all of backward, but blocks only after the last node."""
        frame = issuing_frame()
        if frame is None or frame.f_code.co_name == compat.RUN_BACKWARD[1]:
            pending.issued_at = None
        if self._graph_task != compat.graph_task_id():
            self._graph_task = compat.graph_task_id()
            compat.queue_after_backward(self._mark_awaited)

    @compat.never_compiled
    def _mark_awaited(self) -> None:
        for issued in list(self._issued.values()):
            if issued.pending.call.phase == BACKWARD and issued.future is not None:
                issued.pending.is_awaited = True

    @compat.hidden_from_modes
    def _follow(self, issued: Issued, boxed_work: Any) -> None:
        """Arrange to learn of the call's completion. One that has no `Work` is complete already."""
        work = None
        if boxed_work is not None:
            work = dist.Work.unbox(boxed_work)
        if work is None:
            with self._communication.waiting(issued.pending):
                self._complete(issued)
            return
        issued.work = work
        self._by_work[id(work)] = issued
        try:
            issued.future = work.get_future()
        except RuntimeError:  # gloo's send, recv and reduce_scatter have none
            return
        # A device's future is done once the work is enqueued, and reading then would make the host wait.
        if issued.device.type not in device_reader.STREAMED:
            issued.has_callback = True
            self._has_used_callbacks = True
            issued.future.add_done_callback(functools.partial(self._on_done, issued.pending.call.seq))

    @compat.never_compiled
    def _on_done(self, seq: int, future: Any) -> None:
        issued = self._issued.get(seq)
        if issued is not None:
            self._complete_from_future(issued)

    def _complete_from_future(self, issued: Issued) -> None:
        try:
            if issued.future is not None:
                issued.future.value()
        except Exception as error:
            self._complete(issued, error=describe_error(error))
        else:
            self._complete(issued)

    def _complete(self, issued: Issued, error: str | None = None) -> None:
        peer = None
        work = issued.work
        if issued.is_from_any_source and error is None and work is not None and issued.members:
            try:
                peer = issued.members[work._source_rank()]
            except (RuntimeError, IndexError) as failure:
                self._recorder.diagnostics.fail("the senders of receives from any source", failure)
        try:
            if issued.device.type in device_reader.STREAMED and error is None and not issued.pending.is_done:
                issued.pending.has_passed = self._devices.progress_of(issued.device)
        except RuntimeError as failure:
            self._recorder.diagnostics.fail("the completion of collectives on the device", failure)
        self._communication.complete(issued.pending, error=error, peer=peer)
        self._forget(issued)

    def _forget(self, issued: Issued) -> None:
        self._issued.pop(issued.pending.call.seq, None)
        if self._by_work.get(id(issued.work)) is issued:
            self._by_work.pop(id(issued.work), None)

    @calls_the_job
    def _wait(self, waited: list[Issued], wait: Callable[[], Any]) -> Any:
        """Run `wait`, which blocks until all of these calls have completed."""
        if not waited or not self._recorder.policy.is_on:
            return wait()
        try:
            with self._communication.waiting(waited[0].pending):
                result = self._wait(waited[1:], wait)
                if result is not False:  # a wait that gave up
                    self._complete(waited[0])
                return result
        except Exception as error:
            self._recorder.diagnostics.note_raised(error, waited[0].pending.call)
            self._forget(waited[0])
            raise

    def _wrap_work_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @compat.never_compiled
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            issued = self._by_work.get(id(work))
            if issued is None:
                return original(work, *args, **kwargs)
            return self._wait([issued], functools.partial(original, work, *args, **kwargs))

        return wait

    def _wrap_future_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A future can't be traced to its operation, so any that has one may be what the thread waits for."""

        @compat.never_compiled
        def wait(future: Any) -> Any:
            candidates = [issued for issued in list(self._issued.values()) if issued.future is not None]
            if not self._recorder.policy.is_on:
                return original(future)
            if len(candidates) == 1:
                candidates[0].pending.is_awaited = True
            try:
                return original(future)
            finally:
                for issued in candidates:
                    issued.pending.is_awaited = False
                    if issued.future.done():
                        self._complete_from_future(issued)

        return wait

    def _wait_tensor(self, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        if not self._recorder.policy.is_on or not self._issued:
            return run()
        return self._wait(self._writing_to(args[0]), run)

    def _evict(self) -> None:
        for issued in list(self._issued.values()):
            if issued.pending.step + MAX_STEPS_PENDING <= self._recorder.clock.step and not issued.has_callback:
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
        return any(issued.has_callback for issued in list(self._issued.values()))

    def _drain(self) -> None:
        self._await_callbacks()
        for issued in list(self._issued.values()):
            self._release(issued)

    def _release(self, issued: Issued) -> None:
        """No wait was seen, as when DDP waits in C++. A device can still tell that it completed, but not with what."""
        pending = issued.pending
        if issued.device.type in device_reader.STREAMED and issued.work is not None:
            pending.is_recorded = False
            pending.followers = []
            pending.has_passed = self._devices.guard_query(issued.work.is_completed)
            self._communication.complete(pending)
        self._communication.abandon(pending)
        self._forget(issued)


def issuing_frame() -> FrameType | None:
    """The frame that issued the operator, above our kernel and our dispatch mode."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_our_redispatch = frame.f_code.co_filename == torch._ops.__file__ and _is_ours(frame.f_back)
        if not is_our_redispatch and not _is_ours(frame):
            break
        frame = frame.f_back
    return frame


def _is_ours(frame: FrameType | None) -> bool:
    return frame is not None and stacks.is_launcher(frame.f_code.co_filename)
