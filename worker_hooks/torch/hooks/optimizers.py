"""Records each update: what went in and came out, with its hyperparameters and loss scale."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from probe.worker_hooks.calls import OPTIMIZER, USER, Call, Site
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.parameters import Parameter
from probe.worker_hooks.coverage import UPDATE_INPUT_SIGNALS, UPDATE_RESULT_SIGNALS, UPDATE_SIGNALS
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.parameter_names import ParameterNames
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry


@dataclass
class Update:
    """A call of `optimizer.step` that is under way."""

    optimizer: Optimizer
    # Of torch's wrapper around `step`, which is on the stack until the update returns or raises.
    frame_id: int
    call: Call
    outer_call: Call | None
    parameters: list[Parameter]
    # By the loss scaler, over a non-finite gradient.
    is_skipped: bool
    # An optimizer may step other ones, and they are part of its update.
    depth: int = 1


class Optimizers:
    """Sees every optimizer's `step` through torch's global hooks, and the updates that a loss scaler skips."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry, parameters: TorchParameters) -> None:
        self._recorder = recorder
        self._registry = registry
        self._parameters = parameters
        self._parameter_names = ParameterNames(recorder, registry)
        self._update: Update | None = None
        # The loss scaler whose `step` is under way.
        self._scaler: Any = None
        self._num_updates = 0
        # The parameters that this step has recorded.
        self._recorded_ids: set[int] = set()
        # Held only during an update, so that models can be freed.
        self._model_parameters: list[Parameter] = []
        recorder.clock.on_step_begin(self._recorded_ids.clear)

    @property
    def is_updating(self) -> bool:
        return self._update is not None

    def install(self, patches: Patches) -> None:
        pre_hook = register_optimizer_step_pre_hook(compat.never_traced(self._before))
        patches.on_undo(pre_hook.remove)
        post_hook = register_optimizer_step_post_hook(compat.never_traced(self._after))
        patches.on_undo(post_hook.remove)
        self.watch_scaler(torch.amp.GradScaler, patches)

    def watch_scaler(self, scaler_type: Any, patches: Patches) -> None:
        """Record the scale of this class of loss scaler, and the updates that it skips."""
        patches.replace(scaler_type, "step", self._wrap_scaler_step(scaler_type.step))

    def forget_failed_update(self) -> None:
        """An update that raised never reached its post-hook."""
        update = self._update
        if update is not None and all(id(frame) != update.frame_id for frame in stacks.walk(sys._getframe())):
            self._leave(update)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The pre-hook. `args` begin with the optimizer. Returns new arguments, if a closure must be wrapped."""
        recorder = self._recorder
        if not recorder.policy.is_on or compat.is_being_traced():
            return None
        try:
            self.forget_failed_update()
            if self._update is not None:
                self._update.depth += 1
                return None
            found_inf = getattr(optimizer, "found_inf", None)  # a fused update is skipped inside its kernel
            with compat.unobserved():
                is_skipped = self._scaler is not None and found_inf is not None and bool(found_inf)
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            update = self._enter(optimizer, is_skipped, has_gradients=not callable(closure))
            if not callable(closure):
                return None
            watched = self._wrap_closure(update, closure)
            if len(args) > 1:
                return (args[0], watched, *args[2:]), kwargs
            return args, kwargs | {"closure": watched}
        except Exception as error:
            recorder.diagnostics.fail("updates", error, UPDATE_SIGNALS)
            return None

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        update = self._update
        if update is None or not self._recorder.policy.is_on:
            return
        update.depth -= 1
        if not update.depth:
            self._finish(update)

    def _enter(self, optimizer: Optimizer, is_skipped: bool, *, has_gradients: bool) -> Update:
        recorder = self._recorder
        context = recorder.context
        self._num_updates += 1
        self._registry.note_update(optimizer)
        recorder.clock.before_update(id(optimizer))
        kind = "skip" if is_skipped else "update"
        site = recorder.policy.sites.get(kind, f"{type(optimizer).__name__}.step")
        call = Call(-1, site, OPTIMIZER, recorder.clock.microbatch, 0)
        parameters: list[Parameter] = []
        try:
            if recorder.policy.is_active:
                parameters, self._model_parameters = self._parameter_names.resolve(optimizer)
                call = self._record_inputs(optimizer, site, parameters, has_gradients)
            else:
                recorder.coverage.miss(UPDATE_INPUT_SIGNALS)
        except Exception as error:
            recorder.diagnostics.fail("the inputs of updates", error, UPDATE_INPUT_SIGNALS)
        self._update = Update(optimizer, _step_frame_id(), call, context.call, parameters, is_skipped)
        context.call = call
        context.phase = OPTIMIZER
        return self._update

    def _record_inputs(
        self, optimizer: Optimizer, site: Site, parameters: list[Parameter], has_gradients: bool
    ) -> Call:
        recorder = self._recorder
        hyperparameters = [_hyperparameters(group) for group in optimizer.param_groups]
        tensors, arguments = recorder.pytree.value(hyperparameters)
        stack = recorder.stacks.number(sys._getframe())
        call = recorder.writer.begin(site, OPTIMIZER, recorder.clock.microbatch, stack, arguments)
        recorder.writer.record_all(call, "hyperparameter", tensors)
        if getattr(self._scaler, "_scale", None) is not None:
            recorder.writer.record(call, "loss_scale", "", self._scaler._scale)
        self._parameters.record(call, "parameter", parameters)
        if has_gradients:
            self._parameters.record_gradients(call, "grad", parameters)
        return call

    def _leave(self, update: Update) -> None:
        self._update = None
        self._recorder.context.call = update.outer_call
        self._recorder.context.phase = USER

    def _finish(self, update: Update) -> None:
        recorder = self._recorder
        self._leave(update)
        try:
            self._parameters.declare_replicas()
            if recorder.policy.is_active and update.call.seq >= 0:
                self._record_results(update)
            elif recorder.clock.is_last_update(id(update.optimizer)):
                recorder.coverage.miss(UPDATE_SIGNALS)
            else:
                recorder.coverage.miss(UPDATE_RESULT_SIGNALS)
        except Exception as error:
            recorder.diagnostics.fail("the results of updates", error, UPDATE_SIGNALS)
        self._model_parameters = []
        try:
            recorder.clock.after_update(id(update.optimizer), skipped=update.is_skipped)
        except Exception as error:
            recorder.diagnostics.fail("the ends of steps", error)

    def _record_results(self, update: Update) -> None:
        if not update.is_skipped:
            self._parameters.record_results(update.call, update.parameters)
            with self._parameters.sharing_launches():
                self._record_state(update)
        self._recorded_ids.update(id(parameter) for _, parameter in update.parameters)
        if self._recorder.clock.is_last_update(id(update.optimizer)):
            self._record_remaining(update.call)

    def _record_state(self, update: Update) -> None:
        call = update.call
        put = self._recorder.writer.put
        # By id, since a tensor's hash is a call into Python.
        state = {id(parameter): entries for parameter, entries in update.optimizer.state.items()}
        for site, parameter in update.parameters:
            if not site.is_selected:
                continue
            entries = state.get(id(parameter))
            if not isinstance(entries, dict):
                continue
            for key, value in entries.items():
                if key != "step" and isinstance(value, torch.Tensor):
                    put(call, "state", str(key), value, site)

    def _record_remaining(self, call: Call) -> None:
        """What no optimizer has: frozen parameters, the low-precision ones behind master weights, and buffers."""
        remaining = []
        for site, parameter in self._model_parameters:
            if id(parameter) not in self._recorded_ids:
                remaining.append((site, parameter))
        self._recorded_ids.update(id(parameter) for _, parameter in remaining)
        self._parameters.record(call, "parameter", remaining)
        self._parameters.record_gradients(call, "model_grad", remaining)
        self._parameters.record(call, "buffer", self._registry.buffers())

    def _wrap_closure(self, update: Update, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure is the user's code, and the gradients are there only once it has run."""
        recorder = self._recorder
        context = recorder.context

        @functools.wraps(closure)
        @compat.transparent
        def watched(*args: Any, **kwargs: Any) -> Any:
            context.call = update.outer_call
            context.phase = USER
            try:
                loss = closure(*args, **kwargs)
            finally:
                context.call = update.call
                context.phase = OPTIMIZER
            try:
                if recorder.policy.is_active and update.call.seq >= 0:
                    self._parameters.record_gradients(update.call, "grad", update.parameters)
                else:
                    recorder.coverage.miss(("gradients",))
            except Exception as error:
                recorder.diagnostics.fail("gradients from closures", error, ("gradients",))
            return loss

        return watched

    def _wrap_scaler_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        @compat.transparent
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._recorder.policy.is_on or not scaler.is_enabled():
                return original(scaler, optimizer, *args, **kwargs)
            self._scaler = scaler
            updates_before = self._num_updates
            try:
                result = original(scaler, optimizer, *args, **kwargs)
                if self._num_updates == updates_before and not self.is_updating:
                    self._record_skip(optimizer)
                return result
            finally:
                self._scaler = None

        return step

    @compat.never_compiled
    def _record_skip(self, optimizer: Optimizer) -> None:
        try:
            if isinstance(optimizer, Optimizer):
                update = self._enter(optimizer, is_skipped=True, has_gradients=True)
                self._finish(update)
        except Exception as error:
            self._recorder.diagnostics.fail("skipped updates", error, UPDATE_SIGNALS)


def _step_frame_id() -> int:
    """The id of the innermost frame of torch's wrapper around `step`, or that of None outside one."""
    for frame in reversed(stacks.walk(sys._getframe(1))):
        if frame.f_code.co_name == "wrapper":
            return id(frame)
    return id(None)


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
