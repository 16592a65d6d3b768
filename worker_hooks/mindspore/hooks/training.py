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
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


class Training(TrainingLoop):
    """Records losses and local gradients, and tells the step clock of backward passes and updates."""

    def __init__(self, recorder: Recorder, registry: ModuleRegistry, parameters: Parameters, updates: Updates) -> None:
        super().__init__(recorder, registry, parameters, compat.is_grad_enabled)
        self._updates = updates
        self.is_in_backward = False
        # The parameter that holds the loss scale.
        self._scale_parameter: Any = None
        # Its value at the last backward pass.
        self._scale: float | None = None
        # What the function that is being differentiated has returned.
        self._output: Any = None
        # Whether this step has had a non-finite gradient, for which a loss scaler skips the update.
        self.has_bad_gradients = False

    def install(self, patches: Patches) -> None:
        """Wrap the two calls of the executor that `ms.grad` makes: the end of the forward pass, and the backward."""
        recorder = self._recorder
        end_graph = compat.Executor.end_graph
        grad = compat.Executor.grad

        @functools.wraps(end_graph)
        def end_forward(executor: Any, function: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
            if recorder.policy.is_active:
                self._output = output
            else:
                self._output = None
                recorder.coverage.miss(("loss",))
            return end_graph(executor, function, output, *args, **kwargs)

        @functools.wraps(grad)
        def run_backward(executor: Any, function: Any, operation: Any, weights: Any, *args: Any) -> Any:
            run = functools.partial(grad, executor, function, operation, weights, *args)
            if not recorder.policy.is_on or self.is_in_backward:
                return run()
            grad_output = args[-1] if getattr(operation, "sens_param", False) else None
            return self._backward(weights, grad_output, run)

        patches.replace(compat.Executor, "end_graph", end_forward)
        patches.replace(compat.Executor, "grad", run_backward)
        patches.on_undo(self._reset)

    def note_scaler(self, scale: Any) -> None:
        """Remember the tensor that holds the loss scale. Any other value is ignored."""
        if _is_scalar(scale):
            self._scale_parameter = scale

    @contextlib.contextmanager
    def updating(self, optimizer: Any, gradients: Any) -> Iterator[None]:
        """Record the update that runs inside this context."""
        recorder = self._recorder
        context = recorder.context
        self.synchronize()
        call = self._before_update(optimizer, gradients)
        outer_call = context.call
        outer_phase = context.phase
        context.call = call or outer_call
        context.phase = OPTIMIZER
        try:
            yield
            self.synchronize()
        finally:
            context.call = outer_call
            context.phase = outer_phase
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
        if self._threads.is_stepping:
            self._end_step_if_over()
        super().user_step()

    def _record_manual_update(self) -> None:
        if self._recorder.policy.is_active:
            call = self._updates.begin(None, "update", "update by hand")
            self._parameters.record_results(call, list(self._registry.parameters()))
        else:
            self._recorder.coverage.miss(UPDATE_SIGNALS)

    def _before_update(self, optimizer: Any, gradients: Any) -> Call | None:
        try:
            self._parameters.note_training([])
            self._registry.note_update(optimizer)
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

    @calls_the_job
    def _backward(self, weights: Any, grad_output: Any, run: Callable[[], Any]) -> Any:
        recorder = self._recorder
        context = recorder.context
        self.synchronize()
        call = self._before_backward(weights is not None, grad_output)
        outer_call = context.call
        context.call = call or outer_call
        self.is_in_backward = True
        try:
            gradients = run()
            self.synchronize()
        except BaseException as error:
            if call is not None:
                recorder.exceptions.note_failed_pass(error, call)
            raise
        finally:
            context.call = outer_call
            self.is_in_backward = False
            recorder.end_pass()
        try:
            if call is not None and weights is not None and recorder.policy.wants_backward:
                self._record_gradients(weights, gradients)
            elif weights is not None:
                recorder.coverage.miss(("gradients",))
        except Exception as error:
            recorder.diagnostics.fail("gradients before their reduction", error, ("gradients",))
        return gradients

    def _before_backward(self, is_training: bool, grad_output: Any) -> Call | None:
        recorder = self._recorder
        output = self._output
        self._output = None
        try:
            if is_training:
                self._claim_forwarded_models()
                self._clock.backward()
                self._num_backwards += self._threads.is_stepping
            if not recorder.policy.is_active:
                recorder.coverage.miss(("loss",))
                return None
            self._scale = self._loss_scale()
            call = self._begin_backward(is_training)
            found, _ = recorder.pytree.value(output)
            loss = next((tensor for _, tensor in found if compat.numel(tensor) == 1), None)
            if loss is not None and call.site.is_selected:
                # A scalar `grad_output` counts as if the loss itself had been scaled.
                if _is_scalar(grad_output):
                    loss = np.asarray(_to_float(loss) * _to_float(grad_output), np.float32)
                self._record_backward_root(call, is_training, 0, loss)
        except Exception as error:
            recorder.diagnostics.fail("losses", error, ("loss",))
            return None
        return call

    def _record_gradients(self, weights: Any, gradients: Any) -> None:
        """Record what a backward pass returns for `weights`, which is one parameter or several."""
        recorder = self._recorder
        if isinstance(weights, ms.Parameter):
            weights = [weights]
        parameters = self._updates.with_sites(list(weights), self)
        found, _ = recorder.pytree.value(gradients)
        # The gradients of the inputs come first, if they were asked for.
        found = found[-len(parameters) :]
        if len(found) != len(parameters):
            return
        for (site, _), (_, gradient) in zip(reversed(parameters), reversed(found), strict=True):
            if not site.is_selected:
                continue
            call = Call(-1, site, BACKWARD, recorder.clock.microbatch, 0)
            is_finite = recorder.writer.put(call, "local_grad", "", gradient)
            if not is_finite:
                self.has_bad_gradients = True

    def _end_step_if_over(self) -> None:
        """MindSpore's loops skip an update by not calling the optimizer. Bad gradients or a lower scale show that."""
        if not self._clock.has_gradients or self._clock.is_manual or self._scale_parameter is None:
            return
        scale = self._loss_scale()
        has_scale_fallen = scale and self._scale and scale < self._scale
        if self.has_bad_gradients or has_scale_fallen:
            if self._recorder.policy.is_active:
                self._record_scale(self._updates.begin(None, "skip", "skipped update"))
            self._recorder.triggers.assess(is_applied=False, is_scaled=True)
            self._clock.skip()

    def _loss_scale(self) -> float | None:
        if self._scale_parameter is None:
            return None
        return _to_float(self._scale_parameter)

    def _record_scale(self, call: Call) -> None:
        if self._scale is not None:
            self._recorder.writer.record(call, "loss_scale", "", np.asarray(self._scale, np.float32))

    def synchronize(self) -> None:
        """Wait for the queued operators, if tensors are being read."""
        if self._recorder.policy.is_active:
            compat.synchronize()

    def _reset(self) -> None:
        super()._reset()
        self._output = None
        self._scale = None
        self.has_bad_gradients = False


def _is_scalar(value: Any) -> bool:
    return isinstance(value, compat.BaseTensor) and compat.numel(value) == 1


def _to_float(tensor: Any) -> float:
    return float(tensor.asnumpy().item())
