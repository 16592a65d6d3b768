"""Sees the collectives and P2P operations that Python issues, through any of MindSpore's interfaces."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import communication, ops

from probe.storage.schema import REFUSED
from probe.worker_hooks.capture.communication import COLLECTIVE_SIGNALS, Pending, describe_error
from probe.worker_hooks.capture.pytree import numbered
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks import primitives
from probe.worker_hooks.mindspore.hooks.primitives import CollectiveSpec
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder

_MODULES_WITH_HANDLES = ("mindspore.communication.comm_func", "mindspore.ops.function.comm_func")


class Collectives:
    """Wraps the communication primitives, and journals when each call is issued, waited for and completed."""

    def __init__(self, recorder: Recorder, training: Training) -> None:
        self._recorder = recorder
        self._communication = recorder.communication
        self._training = training
        # On a device: by the id of a handle, the handle itself and the calls that it will complete.
        self._by_handle: dict[int, tuple[Any, list[Pending]]] = {}
        recorder.clock.on_step_begin(self._abandon_unwaited)

    def install(self, patches: Patches) -> None:
        """Wrap the classic primitives, the generated ones, and `wait` of the handles that they return."""
        patches.on_undo(self._abandon_unwaited)
        for name in primitives.CLASSIC:
            cls = getattr(ops.operations.comm_ops, name)
            patches.replace(cls, "__call__", self._wrap_call(cls.__call__, _describe_classic))
        for name, cls in vars(compat.generated_primitives).items():
            if name == primitives.BATCH or primitives.generated_op(name):
                describe = functools.partial(_describe_generated, name, inspect.signature(cls.__call__))
                patches.replace(cls, "__call__", self._wrap_call(cls.__call__, describe))
        for name in _MODULES_WITH_HANDLES:
            if name in sys.modules:
                handle_type = sys.modules[name].CommHandle
                patches.replace(handle_type, "wait", self._wrap_wait(handle_type.wait))

    def reduce_gradients(self, reducer: Any, arguments: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """Run a `DistributedGradReducer`, and record it as one all-reduce."""
        return self._run(lambda: primitives.describe_reducer(reducer, arguments[0]), run)

    def _wrap_call(
        self, original: Callable[..., Any], describe: Callable[..., list[CollectiveSpec]]
    ) -> Callable[..., Any]:
        @functools.wraps(original)
        def __call__(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, *args, **kwargs)
            if not self._recorder.policy.is_on or compat.is_traced() or not communication.GlobalComm.INITED:
                return run()
            return self._run(functools.partial(describe, *args, **kwargs), run)

        return __call__

    @calls_the_job
    def _run(self, describe: Callable[[], list[CollectiveSpec]], run: Callable[[], Any]) -> Any:
        recorder = self._recorder
        is_on_cpu = ms.get_context("device_target") == "CPU"
        if recorder.policy.is_active:
            compat.synchronize()
        try:
            specs = describe()
            issued = [self._issue(spec) for spec in specs]
        except Exception as error:
            recorder.diagnostics.fail("some collectives' calls", error, COLLECTIVE_SIGNALS, lost_collectives=True)
            return run()

        try:
            result = run()
        except BaseException as error:
            for pending in issued:
                recorder.exceptions.note(error, pending.call)
                self._communication.complete(pending, error=REFUSED + describe_error(error))
            raise

        for spec, pending in zip(specs, issued, strict=True):
            if spec.outputs is None:
                pending.outputs = numbered(primitives.tensors_in(result))
        handle = _handle_in(result)
        # On the CPU all operators run in one queue, so waiting here blocks nothing that would have gone on.
        if is_on_cpu or handle is None:
            self._complete(issued, compat.synchronize)
        else:
            self._by_handle[id(handle)] = (handle, issued)
        return result

    def _issue(self, spec: CollectiveSpec) -> Pending:
        group = self._communication.group(spec.group, spec.members, str(communication.GlobalComm.BACKEND), None)
        phase = self._recorder.context.current_phase(self._training.is_in_backward)
        inputs = numbered(spec.inputs)
        outputs = numbered(spec.outputs or [])
        pending = self._communication.issue(spec.op, group, inputs, outputs, phase, sys._getframe(), **spec.columns)
        pending.issued_at = None
        return pending

    @calls_the_job
    def _complete(self, issued: list[Pending], wait: Callable[[], Any]) -> Any:
        if not issued:
            return wait()
        with self._communication.waiting(issued):
            try:
                result = wait()
            except Exception as error:
                for pending in issued:
                    self._recorder.exceptions.note(error, pending.call)
                raise
        for pending in issued:
            is_finite = self._communication.complete(pending)
            if not is_finite:
                self._training.has_bad_gradients = True
        return result

    def _wrap_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wait(handle: Any) -> Any:
            inner_handle = getattr(handle, "handle", None)
            _, issued = self._by_handle.pop(id(inner_handle), (None, []))
            return self._complete(issued, functools.partial(original, handle))

        return wait

    def _abandon_unwaited(self) -> None:
        """Calls that nobody has waited for were ordered on the device's stream."""
        while self._by_handle:
            _, (_, issued) = self._by_handle.popitem()
            for pending in issued:
                self._communication.abandon(pending)


def _handle_in(result: Any) -> Any:
    """An asynchronous primitive returns its handle last. None if there is none."""
    if isinstance(result, tuple) and result and hasattr(result[-1], "wait"):
        return result[-1]
    return None


def _describe_classic(primitive: Any, /, *args: Any) -> list[CollectiveSpec]:
    return primitives.describe_classic(primitive, args)


def _describe_generated(name: str, signature: inspect.Signature, *args: Any, **kwargs: Any) -> list[CollectiveSpec]:
    return primitives.describe_generated(name, signature.bind(*args, **kwargs).arguments)
