"""Sees every collective and P2P operation at the dispatcher, whether Python or C++ issued it."""

import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from probe.storage.schema import REFUSED
from probe.worker_hooks.calls import BACKWARD, Call, SideEffectError
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.communication import COLLECTIVE_SIGNALS, Pending, describe_error
from probe.worker_hooks.capture.pytree import Found, numbered
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device import device_reader
from probe.worker_hooks.torch.reader import awaited_part, dtype_name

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


class Issued:
    """What torch knows an operation by."""

    def __init__(self, pending: Pending, members: list[int], storages: set[int], is_from_anyone: bool) -> None:
        self.pending, self.members, self.storages, self.is_from_anyone = pending, members, storages, is_from_anyone
        self.work: Any = None
        self.future: Any = None
        self.has_callback = False
        self.device = torch.device("cpu")


def current_phase(recorder: Recorder) -> int:
    return recorder.context.current_phase(compat.graph_task_id() != -1)


class Collectives:
    def __init__(self, recorder: Recorder, devices: device_reader.DeviceReader) -> None:
        self._devices = devices
        self._recorder, self._communication = recorder, recorder.communication
        self._issued: dict[int, Issued] = {}
        self._by_work: dict[int, Issued] = {}
        self._inside = threading.local()
        self._graph_task, self._has_used_callbacks = -1, False
        self._new_group_parameters = inspect.signature(getattr(*compat.NEW_GROUP))
        recorder.clock.on_step_begin(self._evict)

    def install(self, patches: Patches) -> None:
        patches.on_undo(self._drain)
        collectives = torch.library.Library("c10d", "IMPL")
        functional = torch.library.Library("_c10d_functional", "IMPL")
        for library in (collectives, functional):
            patches.on_undo(functools.partial(compat.remove_kernels, library))
        for op, names in _OPS.items():
            for name in names:
                operator = getattr(torch.ops.c10d, name).default
                keys = [argument.name for argument in operator._schema.arguments]
                compat.add_kernel(collectives, operator, functools.partial(self._run, op, keys))
        compat.add_kernel(functional, torch.ops._c10d_functional.wait_tensor.default, self._wait_tensor)
        patches.replace(dist.Work, "wait", self._waiting_for_work(dist.Work.wait))
        patches.replace(*compat.FUTURE_WAIT, self._waiting_for_future(getattr(*compat.FUTURE_WAIT)))
        patches.replace(dist.ProcessGroup, "shutdown", self._shutting_down(dist.ProcessGroup.shutdown))
        patches.replace(*compat.NEW_GROUP, self._making_group(getattr(*compat.NEW_GROUP)))

    def is_in_flight(self, tensor: torch.Tensor) -> bool:
        # DDP waits in C++, and may use the result before our callback has had its turn.
        for issued in self._writing_to(tensor):
            if issued.has_callback and issued.future.done():
                self._complete_from_future(issued)
        return bool(self._writing_to(tensor))

    def postpone_unfinished(self, call: Call, role: str, found: Found) -> Found:
        """Record the results of functional collectives once they are there. Returns the other tensors."""
        ready = []
        for slot, tensor in found:
            buffer = awaited_part(tensor)
            for issued in self._writing_to(buffer) if buffer is not None else ():
                with issued.pending.lock:
                    if not issued.pending.is_done:
                        issued.pending.followers.append(
                            functools.partial(self._recorder.writer.record, call, role, slot, tensor)
                        )
                        break
            else:
                ready.append((slot, tensor))
        return ready

    def after_backward(self) -> None:
        """DDP has waited in C++, and the job may now write to its buckets before our callback has run."""
        for issued in list(self._issued.values()):
            issued.pending.is_awaited &= issued.pending.call.phase != BACKWARD
            if issued.future is not None and issued.future.done() and issued.pending.call.phase == BACKWARD:
                self._complete_from_future(issued)

    def _writing_to(self, tensor: torch.Tensor) -> list[Issued]:
        storage = self._recorder.reader.storage_id(tensor)
        return [each for each in list(self._issued.values()) if storage in each.storages and not each.pending.is_done]

    def _run(self, op: str, keys: list[str], run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        recorder = self._recorder
        if recorder.context.is_isolated:
            raise SideEffectError("it communicates")
        # A back end written in Python may be made of other collectives.
        if not recorder.policy.is_on or getattr(self._inside, "collective", False):
            return run()
        try:
            issued = self._issue(op, dict(zip(keys, args, strict=False)))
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
            prefix = "" if op == "monitored_barrier" else REFUSED
            self._complete(issued, error=prefix + describe_error(error))
            raise
        finally:
            self._inside.collective = False
        try:
            self._follow(issued, result[-1] if isinstance(result, tuple) else result)
        except Exception as error:
            recorder.diagnostics.fail("the results of collectives", error, COLLECTIVE_SIGNALS)
        return result

    def _issue(self, op: str, given: dict[str, Any]) -> Issued | None:
        if compat.is_being_traced():
            return None
        group = dist.ProcessGroup.unbox(given["process_group"])
        members = compat.group_members(group)
        name = group.group_name or f"unnamed-{id(group)}"
        group_id = self._communication.group(name, members, compat.backend_name(group), group.group_desc)
        inputs, outputs = _tensors(given, "input"), _tensors(given, "output")
        if "tensors" in given:
            inputs, outputs = ([] if op == "recv" else given["tensors"]), ([] if op == "send" else given["tensors"])
        with compat.without_torch_function():
            if any(tensor.is_meta for tensor in inputs + outputs):
                return None
            columns = _describe(op, given, inputs, outputs, members)
        is_root = given.get("root_rank") == group.rank()
        inputs = [] if op == "broadcast" and not is_root else inputs
        outputs = [] if op == "reduce" and not is_root else outputs
        phase = current_phase(self._recorder)
        pending = self._communication.issue(
            op, group_id, numbered(inputs), numbered(outputs), phase, _caller(), **columns
        )
        if compat.graph_task_id() != -1:
            self._expect_wait_after_backward(pending)
        storages = {self._recorder.reader.storage_id(tensor) for tensor in outputs}
        issued = self._issued[pending.call.seq] = Issued(
            pending, members, storages, op == "recv" and "src" not in given
        )
        issued.device = next((tensor.device for tensor in inputs + outputs), issued.device)
        return issued

    def _expect_wait_after_backward(self, pending: Pending) -> None:
        """The thread stands at one Python instruction for all of backward, but blocks only after the last node."""
        if (frame := _caller()) is None or frame.f_code.co_name == compat.RUN_BACKWARD[1]:
            pending.issued_at = None
        if self._graph_task != compat.graph_task_id():
            self._graph_task = compat.graph_task_id()
            compat.queue_after_backward(self._mark_awaited)

    @compat.never_compiled
    def _mark_awaited(self) -> None:
        for issued in list(self._issued.values()):
            issued.pending.is_awaited |= issued.pending.call.phase == BACKWARD and issued.future is not None

    def _follow(self, issued: Issued, boxed: Any) -> None:
        work = issued.work = None if boxed is None else dist.Work.unbox(boxed)
        if work is None:
            with self._communication.waiting(issued.pending):
                self._complete(issued)
            return
        self._by_work[id(work)] = issued
        try:
            issued.future = work.get_future()
        except RuntimeError:  # gloo's send, recv and reduce_scatter have none
            return
        # A device's future is done once the work is enqueued, and reading then would make the host wait.
        if issued.device.type not in device_reader.STREAMED:
            issued.has_callback = self._has_used_callbacks = True
            issued.future.add_done_callback(functools.partial(self._on_done, issued.pending.call.seq))

    @compat.never_compiled
    def _on_done(self, seq: int, future: Any) -> None:
        if (issued := self._issued.get(seq)) is not None:
            self._complete_from_future(issued)

    def _complete_from_future(self, issued: Issued) -> None:
        try:
            if (future := issued.future) is not None:
                future.value()
        except Exception as error:
            self._complete(issued, error=describe_error(error))
        else:
            self._complete(issued)

    def _complete(self, issued: Issued, error: str | None = None) -> None:
        peer, work = None, issued.work
        if issued.is_from_anyone and error is None and work is not None and issued.members:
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

    def _wait(self, waited: list[Issued], wait: Callable[[], Any]) -> Any:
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

    def _waiting_for_work(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @compat.never_compiled
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            issued = self._by_work.get(id(work))
            return self._wait([issued] if issued else [], lambda: original(work, *args, **kwargs))

        return wait

    def _waiting_for_future(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A future can't be traced to its operation, so any that has one may be what the thread waits for."""

        @compat.never_compiled
        def wait(future: Any) -> Any:
            candidates = [each for each in list(self._issued.values()) if each.future is not None]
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
        return self._wait(self._writing_to(args[0]) if self._recorder.policy.is_on and self._issued else [], run)

    def _making_group(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Making a group blocks until its members have all come, just as a collective does."""

        @functools.wraps(original)
        @compat.never_compiled
        def make_group(*args: Any, **kwargs: Any) -> Any:
            recorder, pending = self._recorder, None
            try:
                given = self._new_group_parameters.bind(*args, **kwargs).arguments
                members = list(given["global_ranks_in_group"])
                if recorder.policy.is_on and dist.is_initialized() and dist.get_rank() in members:
                    group = self._communication.group(
                        given["group_name"], members, str(given["backend"]), given.get("group_desc")
                    )
                    pending = self._communication.issue("new_group", group, [], [], recorder.context.phase, _caller())
            except Exception as error:
                recorder.diagnostics.fail("the making of groups", error)
            if pending is None:
                return original(*args, **kwargs)
            with self._communication.waiting(pending):
                made = original(*args, **kwargs)
            self._communication.complete(pending)
            return made

        return make_group

    def _evict(self) -> None:
        for issued in list(self._issued.values()):
            if issued.pending.step + MAX_STEPS_PENDING <= self._recorder.clock.step and not issued.has_callback:
                self._let_go(issued)

    def _shutting_down(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def shutdown(group: Any) -> Any:
            self._await_callbacks()
            return original(group)

        return shutdown

    def _await_callbacks(self) -> None:
        """A group that DDP frees joins gloo's threads with the GIL held, and they need it after our callbacks."""
        deadline = time.monotonic() + DRAIN_S
        while any(each.has_callback for each in list(self._issued.values())) and time.monotonic() < deadline:
            time.sleep(0.005)
        if self._has_used_callbacks:
            time.sleep(SETTLE_S)
        self._has_used_callbacks = False

    def _drain(self) -> None:
        self._await_callbacks()
        for issued in list(self._issued.values()):
            self._let_go(issued)

    def _let_go(self, issued: Issued) -> None:
        """No wait was seen, as when DDP waits in C++. A device can still tell that it completed, but not with what."""
        pending = issued.pending
        if issued.device.type in device_reader.STREAMED and issued.work is not None:
            pending.is_recorded, pending.followers = False, []
            pending.has_passed = self._devices.safely(issued.work.is_completed)
            self._communication.complete(pending)
        self._communication.abandon(pending)
        self._forget(issued)


def _caller() -> FrameType | None:
    """The frame that issued the operator, above our kernel and our dispatch mode."""

    def is_ours(frame: FrameType | None) -> bool:
        return frame is not None and stacks.is_launcher(frame.f_code.co_filename)

    frame: FrameType | None = sys._getframe()
    while frame is not None and (
        is_ours(frame) or (frame.f_code.co_filename == torch._ops.__file__ and is_ours(frame.f_back))
    ):
        frame = frame.f_back
    return frame


def _tensors(given: dict[str, Any], prefix: str) -> list[torch.Tensor]:
    def flatten(value: Any) -> Iterator[torch.Tensor]:
        return iter([value]) if isinstance(value, torch.Tensor) else (each for item in value for each in flatten(item))

    keys = [key for key in given if key.startswith(prefix) and not key.endswith("split_sizes")]
    return [tensor for key in keys for tensor in flatten(given[key])]


def _describe(
    op: str, given: dict[str, Any], inputs: list[torch.Tensor], outputs: list[torch.Tensor], members: list[int]
) -> dict[str, Any]:
    def global_rank(group_rank: int | None) -> int | None:
        return members[group_rank] if group_rank is not None and 0 <= group_rank < len(members) else None

    columns: dict[str, Any] = {
        "dtype": next((dtype_name(tensor.dtype) for tensor in inputs + outputs), None),
        "input_numels": [tensor.numel() for tensor in inputs],
        "output_numels": [tensor.numel() for tensor in outputs],
        "root": global_rank(given.get("root_rank")),
        "peer": global_rank(given.get("dst", given.get("src"))),
        "tag": given.get("tag"),
    }
    if "reduce_op" in given:
        columns["reduce_op"] = dist.ReduceOp.RedOpType(given["reduce_op"].op()).name
    if op == "all_to_all":
        for side, tensors in (("input", inputs), ("output", outputs)):
            columns[f"{side}_splits"] = _splits(tensors, given.get(f"{side}_split_sizes"), len(members))
    return columns


def _splits(tensors: list[torch.Tensor], rows: list[int] | None, num_members: int) -> list[int]:
    """The number of elements for each member."""
    if rows is None:
        return [tensor.numel() for tensor in tensors]
    if not rows:
        return [tensors[0].numel() // max(num_members, 1)] * num_members
    return [count * tensors[0].shape[1:].numel() for count in rows]
