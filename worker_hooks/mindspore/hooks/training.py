"""Follows the training loop: backward passes, updates, and the updates that a loss scaler skips."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms
import numpy as np

from probe.worker_hooks.calls import BACKWARD, OPTIMIZER, Call
from probe.worker_hooks.capture.module_registry import ModuleRegistry
from probe.worker_hooks.capture.parameters import Parameters
from probe.worker_hooks.capture.training_loop import TrainingLoop
from probe.worker_hooks.coverage import UPDATE_INPUT_SIGNALS, UPDATE_RESULT_SIGNALS, UPDATE_SIGNALS
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks.updates import Updates
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


class Training(TrainingLoop):
    def __init__(self, recorder: Recorder, names: ModuleRegistry, parameters: Parameters, updates: Updates) -> None:
        super().__init__(recorder, names, parameters, compat.is_grad_enabled)
        self._updates = updates
        self.is_in_backward = False
        # The parameter that holds the loss scale.
        self._scaler: Any = None
        self._scale: float | None = None
        self._output: Any = None
        self.has_bad_gradients = False

    def install(self, patches: Patches) -> None:
        end_graph, grad, recorder = compat.Executor.end_graph, compat.Executor.grad, self._recorder

        @functools.wraps(end_graph)
        def end_forward(executor: Any, function: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
            self._output = output if recorder.policy.is_active else None
            if not recorder.policy.is_active:
                recorder.coverage.miss(("loss",))
            return end_graph(executor, function, output, *args, **kwargs)

        @functools.wraps(grad)
        def run_backward(executor: Any, function: Any, operation: Any, weights: Any, *args: Any) -> Any:
            run = functools.partial(grad, executor, function, operation, weights, *args)
            if not recorder.policy.is_on or self.is_in_backward:
                return run()
            return self._backward(weights, args[-1] if getattr(operation, "sens_param", False) else None, run)

        patches.replace(compat.Executor, "end_graph", end_forward)
        patches.replace(compat.Executor, "grad", run_backward)
        patches.on_undo(self._reset)

    def note_scaler(self, scale: Any) -> None:
        if isinstance(scale, compat.BaseTensor) and compat.numel(scale) == 1:
            self._scaler = scale

    @contextlib.contextmanager
    def updating(self, optimizer: Any, gradients: Any) -> Iterator[None]:
        recorder, context = self._recorder, self._recorder.context
        self.catch_up()
        call = self._before_update(optimizer, gradients)
        outer = context.call, context.phase
        context.call, context.phase = call or context.call, OPTIMIZER
        try:
            yield
            self.catch_up()
        finally:
            context.call, context.phase = outer
        try:
            if call is not None and recorder.policy.is_active:
                self._updates.record_results(call, optimizer)
            elif self._clock.is_last_update(id(optimizer)):
                recorder.coverage.miss(UPDATE_SIGNALS)
            else:
                recorder.coverage.miss(UPDATE_RESULT_SIGNALS)
        except Exception as error:
            recorder.diagnostics.fail("the results of updates", error, UPDATE_SIGNALS)
        self._clock.after_update(id(optimizer), skipped=False)

    def user_step(self) -> None:
        self._settle()
        super().user_step()

    def _record_update_by_hand(self) -> None:
        if self._recorder.policy.is_active:
            call = self._updates.begin(None, "update", "update by hand")
            self._parameters.record_results(call, list(self._names.parameters()))
        else:
            self._recorder.coverage.miss(UPDATE_SIGNALS)

    def _before_update(self, optimizer: Any, gradients: Any) -> Call | None:
        try:
            self._names.note_update(optimizer)
            self._clock.before_update(id(optimizer))
            if not self._recorder.policy.is_active:
                self._recorder.coverage.miss(UPDATE_INPUT_SIGNALS)
                return None
            call = self._updates.begin(optimizer, "update", f"{type(optimizer).__name__}.step")
            self._record_scale(call)
            self._updates.record_inputs(call, optimizer, gradients)
        except Exception as error:
            self._recorder.diagnostics.fail("the inputs of updates", error, UPDATE_INPUT_SIGNALS)
            return None
        return call

    def _backward(self, weights: Any, seed: Any, run: Callable[[], Any]) -> Any:
        recorder, context = self._recorder, self._recorder.context
        self.catch_up()
        call = self._before_backward(weights is not None, seed)
        outer, context.call, self.is_in_backward = context.call, call or context.call, True
        try:
            gradients = run()
            self.catch_up()
        except BaseException as error:
            if call is not None:
                recorder.diagnostics.note_raised(error, call)
            raise
        finally:
            context.call, self.is_in_backward = outer, False
            recorder.end_pass()
        try:
            if call is not None and weights is not None and recorder.policy.wants_backward:
                self._record_gradients([weights] if isinstance(weights, ms.Parameter) else list(weights), gradients)
            elif weights is not None:
                recorder.coverage.miss(("gradients",))
        except Exception as error:
            recorder.diagnostics.fail("gradients before their reduction", error, ("gradients",))
        return gradients

    def _before_backward(self, is_training: bool, seed: Any) -> Call | None:
        recorder, output, self._output = self._recorder, self._output, None
        try:
            if is_training:
                self._clock.backward()
                self._num_backwards += 1
            if not recorder.policy.is_active:
                recorder.coverage.miss(("loss",))
                return None
            self._scale = self._loss_scale()
            call = self._begin_backward(is_training)
            loss = next((each for _, each in recorder.pytree.value(output)[0] if compat.numel(each) == 1), None)
            if loss is not None and call.site.is_selected:
                # A seed counts as if the loss itself had been scaled.
                if isinstance(seed, compat.BaseTensor) and compat.numel(seed) == 1:
                    loss = np.asarray(float(loss.asnumpy().item()) * float(seed.asnumpy().item()), np.float32)
                self._record_root(call, is_training, 0, loss)
        except Exception as error:
            recorder.diagnostics.fail("losses", error, ("loss",))
            return None
        return call

    def _record_gradients(self, weights: list[Any], gradients: Any) -> None:
        """Those of the inputs come first, if they were asked for."""
        recorder = self._recorder
        found = [tensor for _, tensor in recorder.pytree.value(gradients)[0]][-len(weights) :]
        named = self._updates.named(weights, self)
        for (site, _), gradient in reversed(list(zip(named, found, strict=True))) if len(found) == len(named) else ():
            call = Call(-1, site, BACKWARD, recorder.clock.microbatch, 0)
            self.has_bad_gradients |= site.is_selected and not recorder.writer.put(call, "local_grad", "", gradient)

    def _settle(self) -> None:
        """MindSpore's loops skip an update by not calling the optimizer. A scale that has fallen tells of it too."""
        if self._clock.has_gradients and not self._clock.is_manual and self._scaler is not None:
            scale = self._loss_scale()
            if self.has_bad_gradients or (scale and self._scale and scale < self._scale):
                if self._recorder.policy.is_active:
                    self._record_scale(self._updates.begin(None, "skip", "skipped update"))
                self._clock.skip()

    def _loss_scale(self) -> float | None:
        return None if self._scaler is None else float(self._scaler.asnumpy().item())

    def _record_scale(self, call: Call) -> None:
        if self._scale is not None:
            self._recorder.writer.record(call, "loss_scale", "", np.asarray(self._scale, np.float32))

    def catch_up(self) -> None:
        if self._recorder.policy.is_active:
            compat.catch_up()

    def _reset(self) -> None:
        super()._reset()
        self._output, self.has_bad_gradients, self._scale = None, False, None
