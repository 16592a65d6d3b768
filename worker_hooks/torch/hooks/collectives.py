"""Sees every collective and P2P operation at the dispatcher, whether Python or C++ issued it."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from probe.storage.schema import P2P_OPS, REFUSED
from probe.worker_hooks.calls import OPTIMIZER, USER, SideEffectError
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.communication import COLLECTIVE_SIGNALS, Wait, describe_error
from probe.worker_hooks.capture.device_queue import Enqueued
from probe.worker_hooks.capture.pytree import numbered
from probe.worker_hooks.capture.timings import HOST
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device import device_reader
from probe.worker_hooks.torch.device.clocks import DeviceClock
from probe.worker_hooks.torch.hooks.collective_arguments import columns_of, inputs_and_outputs
from probe.worker_hooks.torch.hooks.open_calls import Issued, OpenCalls

# The c10d operators behind each `op` of the table `collectives`. No version of torch has them all.
OPERATORS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_", "gather_into_tensor_"),
    "scatter": ("scatter_",),
    "barrier": ("barrier",),
    "monitored_barrier": ("monitored_barrier_",),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
}
# These call C++ code that broadcasts weights or buffers, and waits for that before it returns.
_FILES_OF_DDP = ("torch/nn/parallel/distributed.py", "torch/distributed/utils.py")


class _ThreadState(threading.local):
    is_in_operator = False

    def __init__(self) -> None:
        # By the name of a group that is coalescing, the calls that it has yet to launch.
        self.batches: dict[str, list[Issued]] = {}


def current_phase(recorder: Recorder) -> int:
    """The phase of what the calling thread does now."""
    phase = recorder.context.current_phase(compat.graph_task_id() != -1)
    # Optimizers turn gradients on only for their closures.
    if phase == OPTIMIZER and recorder.context.may_run_closure and torch.is_grad_enabled():
        return USER
    return phase


class Collectives:
    """Journals each collective call as it is issued, and hands it to `OpenCalls`."""

    def __init__(self, recorder: Recorder, devices: device_reader.DeviceReader, open_calls: OpenCalls) -> None:
        self._recorder = recorder
        self._communication = recorder.communication
        self._open_calls = open_calls
        self._clock_of = functools.cache(functools.partial(DeviceClock, devices))
        self._thread = _ThreadState()

    def install(self, patches: Patches) -> None:
        """Add a kernel to each c10d operator, and wrap the calls around a batch."""
        library = torch.library.Library("c10d", "IMPL")
        patches.on_undo(functools.partial(compat.remove_kernels, library))
        for op, names in OPERATORS.items():
            for name in filter(functools.partial(hasattr, torch.ops.c10d), names):
                operator = getattr(torch.ops.c10d, name).default
                argument_names = [argument.name for argument in operator._schema.arguments]
                compat.add_kernel(library, operator, functools.partial(self._run, op, argument_names))
        patches.replace(*compat.START_COALESCING, self._wrap_start(getattr(*compat.START_COALESCING)))
        patches.replace(*compat.END_COALESCING, self._wrap_end(getattr(*compat.END_COALESCING)))

    def _run(self, op: str, argument_names: list[str], run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        """Our kernel of a c10d operator. `run` carries the operator out."""
        return self.run_call(op, dict(zip(argument_names, args, strict=False)), run)

    def run_call(self, op: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Journal a call around `run`, which carries it out. `arguments` are named as in the schemas of c10d."""
        recorder = self._recorder
        if recorder.context.is_isolated:
            self._pass_replay_gate(op, arguments)
            return run()
        # A back end written in Python may be made of other collectives.
        if not recorder.policy.is_on or self._thread.is_in_operator:
            return run()
        try:
            issued, batch = self._issue(op, arguments)
        except Exception as error:
            recorder.diagnostics.fail(f"some {op} calls", error, COLLECTIVE_SIGNALS, lost_collectives=True)
            issued = batch = None
        if issued is None:
            return run()
        is_synchronous = batch is None and not arguments.get("async_op", True)
        return self._launch([issued], run, is_synchronous=is_synchronous, is_deferred=batch is not None)

    def run_batch(self, group: Any, calls: list[tuple[str, dict[str, Any]]], run: Callable[[], Any]) -> Any:
        """As `run_call`, for the sends and receives that one call of a back end launches together."""
        batch: list[Issued] = []
        self._thread.batches[_name_of(group)] = batch
        try:
            for op, arguments in calls:
                self.run_call(op, arguments, lambda: None)
        finally:
            del self._thread.batches[_name_of(group)]
        if not batch:
            return run()
        return self._launch(batch, run, is_synchronous=False, is_deferred=False)

    def _pass_replay_gate(self, op: str, arguments: dict[str, Any]) -> None:
        gate = self._recorder.context.replay_gate
        if gate is None:
            raise SideEffectError("it communicates")
        gate(op, arguments)

    @calls_the_job
    def _launch(self, calls: list[Issued], run: Callable[[], Any], *, is_synchronous: bool, is_deferred: bool) -> Any:
        """A barrier and a communicator's first call block in here. A deferred call is only added to a batch."""
        recorder = self._recorder
        pendings = [issued.pending for issued in calls]
        wait = self._communication.begin_wait(pendings) if is_synchronous else None
        try:
            self._thread.is_in_operator = True
            for pending in pendings:
                pending.is_awaited = True
            result = run()
        except BaseException as error:
            for issued in calls:
                recorder.exceptions.note(error, issued.pending.call)
                # Only this one waits inside the call.
                prefix = "" if issued.pending.call.site.name == "monitored_barrier" else REFUSED
                self._open_calls.complete(issued, error=prefix + describe_error(error))
            raise
        finally:
            self._thread.is_in_operator = False
            for pending in pendings:
                pending.is_awaited = False
        try:
            if not is_deferred:
                self._follow(calls, result[-1] if isinstance(result, tuple) else result, wait)
        except Exception as error:
            recorder.diagnostics.fail("the results of collectives", error, COLLECTIVE_SIGNALS)
        return result

    @compat.hidden_from_modes
    def _issue(self, op: str, arguments: dict[str, Any]) -> tuple[Issued | None, list[Issued] | None]:
        """Journal a call that is about to start, unless it is only traced or has no data. Also returns its batch."""
        if compat.is_being_traced():
            return None, None
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        members = compat.group_members(group)
        name = _name_of(group)
        backend = compat.backend_name(group)
        group_id = self._communication.group(name, members, backend, group.group_desc)
        inputs, outputs = inputs_and_outputs(op, arguments)
        with compat.without_torch_function():
            if any(tensor.is_meta for tensor in inputs + outputs):
                return None, None
            columns = columns_of(op, arguments, inputs, outputs, members)
            # A barrier has a tensor only to name its device.
            clock = self._device_clock(next(iter(inputs or outputs), arguments.get("tensor")))
        is_root = arguments.get("root_rank") == group.rank()
        if op == "broadcast" and not is_root:
            inputs = []
        if op in ("broadcast", "recv") and not inputs:
            self._recorder.loop.tell("on_receive", outputs)
        if op in ("reduce", "gather") and not is_root:
            outputs = []
        if clock is not None and op in P2P_OPS:
            columns["tag"] = None  # the back ends of devices ignore it

        frame = issuing_frame()
        phase = current_phase(self._recorder)
        pending = self._communication.issue(
            op, group_id, numbered(inputs), numbered(outputs), phase, frame, clock or HOST, **columns
        )
        output_storages = {self._recorder.reader.storage_id(tensor) for tensor in outputs}
        issued = Issued(pending, members, output_storages, op == "recv" and "src" not in arguments, clock)
        if compat.is_in_backward():
            _note_backward(issued, frame, is_async=arguments.get("async_op", True))
        self._open_calls.add(issued)
        batch = self._thread.batches.get(name)
        if batch is not None:
            batch.append(issued)
        # gloo takes a GPU's tensors too, but makes the host wait for them.
        if clock is not None and backend != "gloo" and not clock.devices.is_capturing_on(clock.device):
            is_ddps_own = frame is not None and frame.f_code.co_filename.endswith(_FILES_OF_DDP)
            self._enqueue(issued, clock, group_id, columns["peer"], batch, is_awaited_natively=is_ddps_own)
        return issued, batch

    def _device_clock(self, tensor: torch.Tensor | None) -> DeviceClock | None:
        if tensor is None or tensor.device.type not in device_reader.STREAMED:
            return None
        return self._clock_of(tensor.device)

    def _enqueue(
        self,
        issued: Issued,
        clock: DeviceClock,
        group: str,
        peer: int | None,
        batch: list[Issued] | None,
        *,
        is_awaited_natively: bool,
    ) -> None:
        """Outside a batch, two ranks have a communicator of their own for sends and receives."""
        pending = issued.pending
        communicator = (group, peer if batch is None else None)
        first = (batch or [issued])[0].pending.call.seq
        pending.on_device = Enqueued(pending.call.seq, group, communicator, first, clock.stream(), clock)
        self._communication.queue.add(pending.on_device)
        if is_awaited_natively:
            self._communication.queue.note_awaited([pending.on_device], clock.stream(), None)

    @compat.hidden_from_modes
    def _follow(self, calls: list[Issued], work: Any, wait: Wait | None) -> None:
        """Without a `Work`, a call is complete, or in the thread's own stream."""
        for issued in calls:
            if issued.pending.on_device is not None:
                self._communication.queue.note_launched(issued.pending.on_device)
        if isinstance(work, torch.ScriptObject):
            work = dist.Work.unbox(work)
        if work is not None:
            self._open_calls.follow(calls, work)
            if wait is not None:
                self._communication.end_wait(wait)
            return
        wait = wait or self._communication.begin_wait([issued.pending for issued in calls])
        try:
            for issued in calls:
                issued.pending.is_awaited = True
                # It is in a batch that was begun in C++, and has not run yet.
                if issued.pending.call.site.name in P2P_OPS and issued.pending.on_device and len(calls) == 1:
                    self._communication.leave_unread(issued.pending)
                self._open_calls.complete(issued)
        finally:
            self._communication.end_wait(wait)

    def _wrap_start(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @compat.never_compiled
        def start_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(group, *args, **kwargs)
            self._thread.batches[_name_of(group)] = []
            return result

        return start_coalescing

    def _wrap_end(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @compat.never_compiled
        def end_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, group, *args, **kwargs)
            calls = self._thread.batches.pop(_name_of(group), None)
            if not calls or not self._recorder.policy.is_on:
                return run()
            return self._launch(calls, run, is_synchronous=False, is_deferred=False)

        return end_coalescing


def _name_of(group: Any) -> str:
    return group.group_name or f"unnamed-{id(group)}"


def _note_backward(issued: Issued, frame: FrameType | None, *, is_async: bool) -> None:
    """The thread stands at one Python instruction for all of backward, but blocks only after the last node."""
    is_native = frame is None or frame.f_code.co_name == compat.RUN_BACKWARD[1]
    if is_native:
        issued.pending.issued_at = None
    # On the host a future says when it is done. On a device, a result must not be read before the job's own wait.
    issued.is_ddps = is_async and (issued.clock is None or is_native or _is_in_communication_hook(frame))


def _is_in_communication_hook(frame: FrameType | None) -> bool:
    """Whether the function that autograd has called is one that DDP gives a bucket to."""
    while frame is not None and frame.f_back is not None and frame.f_back.f_code.co_name != compat.RUN_BACKWARD[1]:
        frame = frame.f_back
    return frame is not None and any(type(value) is dist.GradBucket for value in frame.f_locals.values())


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
