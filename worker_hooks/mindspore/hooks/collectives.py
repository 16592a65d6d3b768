"""Sees the collectives and P2P operations that Python issues, through any of MindSpore's interfaces."""

import contextlib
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
from probe.worker_hooks.mindspore.hooks.primitives import Described
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder

_HANDLES = ("mindspore.communication.comm_func", "mindspore.ops.function.comm_func")


class Collectives:
    def __init__(self, recorder: Recorder, training: Training) -> None:
        self._recorder, self._communication, self._training = recorder, recorder.communication, training
        # On a device: by the id of a handle, the handle itself and the operations that it will complete.
        self._awaited: dict[int, tuple[Any, list[Pending]]] = {}
        recorder.clock.on_step_begin(self._let_go)

    def install(self, patches: Patches) -> None:
        patches.on_undo(self._let_go)
        for name in primitives.CLASSIC:
            cls = getattr(ops.operations.comm_ops, name)
            patches.replace(
                cls, "__call__", self._watching(cls.__call__, lambda *given: primitives.of_classic(given[0], given[1:]))
            )
        for name, cls in vars(compat.generated_primitives).items():
            if name == primitives.BATCH or primitives.generated_op(name):
                describe = functools.partial(_describe_generated, name, inspect.signature(cls.__call__))
                patches.replace(cls, "__call__", self._watching(cls.__call__, describe))
        for handle in (sys.modules[name].CommHandle for name in _HANDLES if name in sys.modules):
            patches.replace(handle, "wait", self._waiting(handle.wait))

    def reduce_gradients(self, reducer: Any, arguments: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        return self._run(lambda: primitives.of_reducer(reducer, arguments[0]), run)

    def _watching(self, original: Callable[..., Any], describe: Callable[..., list[Described]]) -> Callable[..., Any]:
        @functools.wraps(original)
        def __call__(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, *args, **kwargs)
            if not self._recorder.policy.is_on or compat.is_traced() or not communication.GlobalComm.INITED:
                return run()
            return self._run(functools.partial(describe, *args, **kwargs), run)

        return __call__

    def _run(self, describe: Callable[[], list[Described]], run: Callable[[], Any]) -> Any:
        """On the CPU all operators run in one queue, so waiting here blocks nothing that would have gone on."""
        recorder, is_on_cpu = self._recorder, ms.get_context("device_target") == "CPU"
        if recorder.policy.is_active:
            compat.catch_up()
        try:
            issued = [(each, self._issue(each)) for each in describe()]
        except Exception as error:
            recorder.diagnostics.fail("some collectives' calls", error, COLLECTIVE_SIGNALS, lost_collectives=True)
            return run()
        pending = [each for _, each in issued]
        try:
            result = run()
        except BaseException as error:
            for each in pending:
                recorder.diagnostics.note_raised(error, each.call)
                self._communication.complete(each, error=REFUSED + describe_error(error))
            raise
        for described, each in issued:
            if described.outputs is None:
                each.outputs = numbered(primitives.tensors_in(result))
        handle = result[-1] if isinstance(result, tuple) and result and hasattr(result[-1], "wait") else None
        if is_on_cpu or handle is None:
            self._complete(pending, compat.catch_up)
        else:
            self._awaited[id(handle)] = (handle, pending)
        return result

    def _issue(self, described: Described) -> Pending:
        op, name, members, inputs, outputs, columns = described
        group = self._communication.group(name, members, str(communication.GlobalComm.BACKEND), None)
        phase = self._recorder.context.current_phase(self._training.is_in_backward)
        pending = self._communication.issue(
            op, group, numbered(inputs), numbered(outputs or []), phase, sys._getframe(), **columns
        )
        pending.issued_at = None
        return pending

    def _complete(self, pending: list[Pending], wait: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as waits:
            for each in pending:
                waits.enter_context(self._communication.waiting(each))
            try:
                result = wait()
            except Exception as error:
                for each in pending:
                    self._recorder.diagnostics.note_raised(error, each.call)
                raise
        for each in pending:
            self._training.has_bad_gradients |= not self._communication.complete(each)
        return result

    def _waiting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wait(handle: Any) -> Any:
            _, pending = self._awaited.pop(id(getattr(handle, "handle", None)), (None, []))
            return self._complete(pending, functools.partial(original, handle))

        return wait

    def _let_go(self) -> None:
        """Those that nobody has waited for were ordered on the device's stream."""
        while self._awaited:
            for pending in self._awaited.popitem()[1][1]:
                self._communication.abandon(pending)


def _describe_generated(name: str, signature: inspect.Signature, *args: Any, **kwargs: Any) -> list[Described]:
    return primitives.of_generated(name, signature.bind(*args, **kwargs).arguments)
