"""Records each update: what went in and came out, with its hyperparameters and loss scale."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from probe.worker_hooks.calls import OPTIMIZER, USER, Call, Site
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.parameters import Parameter
from probe.worker_hooks.coverage import UPDATE_INPUT_SIGNALS, UPDATE_RESULT_SIGNALS, UPDATE_SIGNALS
from probe.worker_hooks.own_code import waits_for_device
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.parameter_names import ParameterNames
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers import observer
from probe.worker_hooks.torch.step_replay.replayer import Replayer


@dataclass
class Update:
    """A call of `optimizer.step` that is under way. It holds no tensor: no hook is told if the call raises."""

    optimizer_id: int
    # Of torch's wrapper around `step`, which is on the stack until the update returns or raises.
    frame_id: int
    call: Call
    outer_call: Call | None
    # By the id of the parameter.
    sites: dict[int, Site]
    # By the loss scaler, over a non-finite gradient.
    is_skipped: bool
    # A closure makes the gradients inside the update, so they are read at its end.
    awaits_gradients: bool
    has_closure: bool
    models: list[ModuleEntry]
    # An optimizer may step other ones, and they are part of its update.
    depth: int = 1


class LibraryScaler:
    """Stands in for the loss scaler of a library such as DeepSpeed, with as much of `GradScaler` as is looked at."""

    def __init__(self, scale: Any) -> None:
        self._scale = scale

    def get_scale(self) -> float:
        return float(self._scale)


class _ThreadState(threading.local):
    update: Update | None = None
    # The loss scaler whose `step` is under way.
    scaler: Any = None
    num_updates = 0
    # The last step in which a thread that trains aside has recorded its frozen parameters and its buffers.
    remaining_recorded_at: int | None = None


class Optimizers:
    """Sees every optimizer's `step` through torch's global hooks, and the updates that a loss scaler skips."""

    def __init__(
        self, recorder: Recorder, registry: TorchModuleRegistry, parameters: TorchParameters, replayer: Replayer
    ) -> None:
        self._recorder = recorder
        self._registry = registry
        self._parameters = parameters
        self._replayer = replayer
        self._parameter_names = ParameterNames(recorder, registry)
        self._thread = _ThreadState()
        # The parameters that this step has recorded.
        self._recorded_ids: set[int] = set()
        self._before_update: Callable[[], None] = lambda: None
        recorder.clock.on_step_begin(self._recorded_ids.clear)

    @property
    def is_updating(self) -> bool:
        return self._thread.update is not None

    @property
    def num_updates(self) -> int:
        """Of this thread, the skipped ones included."""
        return self._thread.num_updates

    @contextlib.contextmanager
    def scaled_by(self, scaler: LibraryScaler | None) -> Iterator[None]:
        """The updates inside, and `record_skip`, are this loss scaler's."""
        outer = self._thread.scaler
        self._thread.scaler = scaler
        try:
            yield
        finally:
            self._thread.scaler = outer

    def install(self, patches: Patches) -> None:
        pre_hook = register_optimizer_step_pre_hook(compat.never_traced(self._before))
        patches.on_undo(pre_hook.remove)
        post_hook = register_optimizer_step_post_hook(compat.never_traced(self._after))
        patches.on_undo(post_hook.remove)
        self.watch_scaler(torch.amp.GradScaler, patches)

    def on_update(self, listener: Callable[[], None]) -> None:
        """Call `listener` before each update, while the step clock does not know of it yet."""
        self._before_update = listener

    def watch_scaler(self, scaler_type: Any, patches: Patches) -> None:
        """Record the scale of this class of loss scaler, and the updates that it skips."""
        patches.replace(scaler_type, "step", self._wrap_scaler_step(scaler_type.step))

    def forget_failed_update(self, *, is_entering: bool = False) -> None:
        """An update that raised never reached its post-hook. A new one may have its frame at the same address."""
        update = self._thread.update
        if update is not None and update.frame_id not in _step_frame_ids()[is_entering:]:
            self._leave(update)
            self._recorder.coverage.miss(UPDATE_RESULT_SIGNALS)

    def note_backward(self) -> None:
        """A backward pass is about to run, perhaps in a closure."""
        self.forget_failed_update()
        if self._thread.update is not None:
            self._thread.update.awaits_gradients = True

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The pre-hook. `args` begin with the optimizer."""
        recorder = self._recorder
        if not recorder.policy.is_on or compat.is_being_traced() or recorder.context.is_isolated:
            return
        try:
            self.forget_failed_update(is_entering=True)
            if self._thread.update is not None:
                self._thread.update.depth += 1
                return
            is_skipped = self._thread.scaler is not None and _has_found_inf(optimizer)
            self._enter(optimizer, is_skipped, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))
        except Exception as error:
            recorder.diagnostics.fail("updates", error, UPDATE_SIGNALS)

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        update = self._thread.update
        if update is None or not self._recorder.policy.is_on or self._recorder.context.is_isolated:
            return
        update.depth -= 1
        if not update.depth:
            self._finish(update, optimizer)

    def _enter(self, optimizer: Optimizer, is_skipped: bool, *, has_closure: bool) -> Update:
        recorder = self._recorder
        context = recorder.context
        self._thread.num_updates += 1
        models = self._parameter_names.models_of(optimizer)
        self._parameters.note_training(models)
        self._registry.note_update(optimizer)
        awaits_gradients = has_closure and not recorder.clock.has_gradients
        self._before_update()
        recorder.clock.before_update(id(optimizer))
        kind = "skip" if is_skipped else "update"
        site = recorder.policy.sites.get(kind, f"{type(optimizer).__name__}.step")
        call = Call(-1, site, OPTIMIZER, recorder.clock.microbatch, 0)
        parameters: list[Parameter] = []
        try:
            if recorder.policy.is_active:
                parameters = self._parameter_names.resolve(optimizer)
                call = self._record_inputs(optimizer, site, parameters, awaits_gradients)
                scaler = self._thread.scaler
                self._look_for_trouble(
                    call,
                    observer.Update(
                        optimizer, site.name, call.stack, parameters, models, scaler, is_skipped, has_closure
                    ),
                )
            else:
                recorder.loop.note_gap()
                recorder.coverage.miss(UPDATE_INPUT_SIGNALS)
        except Exception as error:
            recorder.diagnostics.fail("the inputs of updates", error, UPDATE_INPUT_SIGNALS)
        sites = {id(parameter): site for site, parameter in parameters}
        frame_id = next(iter(_step_frame_ids()), 0)
        update = Update(
            id(optimizer), frame_id, call, context.call, sites, is_skipped, awaits_gradients, has_closure, models
        )
        self._thread.update = update
        context.phase = OPTIMIZER
        context.may_run_closure = has_closure
        # What a closure calls is no part of the update.
        if not has_closure:
            context.call = call
        return update

    def _record_inputs(
        self, optimizer: Optimizer, site: Site, parameters: list[Parameter], awaits_gradients: bool
    ) -> Call:
        recorder = self._recorder
        hyperparameters = [_hyperparameters(group) for group in optimizer.param_groups]
        tensors, arguments = recorder.pytree.value(hyperparameters)
        stack = recorder.stacks.number(sys._getframe())
        call = recorder.writer.begin(site, OPTIMIZER, recorder.clock.microbatch, stack, arguments)
        recorder.writer.record_all(call, "hyperparameter", tensors)
        scale = getattr(self._thread.scaler, "_scale", None)
        if scale is not None:
            _, packed = recorder.writer.record(call, "loss_scale", "", scale).stats
            recorder.spikes.note("loss_scale", call.seq, packed)
        copies = self._parameters.record_copies_of_masters(call, parameters)
        self._recorded_ids.update(id(copy) for _, copy in copies)
        if not recorder.policy.is_cheap_tier:
            self._parameters.record(call, "parameter", parameters)
        if not awaits_gradients:
            self._parameters.record_gradients(call, "grad", parameters)
        return call

    def _look_for_trouble(self, call: Call, update: observer.Update) -> None:
        """The last moment at which the weights are those of the forward pass."""
        recorder = self._recorder
        loss_scale = functools.partial(_scale_of, update.scaler) if update.is_skipped else None
        self._replayer.before_update(call, update.models, loss_scale=loss_scale)
        recorder.loop.tell("before_update", update)
        # Replicas that are synchronised after each update differ at its end, and must be compared here.
        were_written = self._parameters.written_at == recorder.clock.step and not recorder.threads.is_lone_process
        if recorder.policy.is_cheap_tier and (update.is_skipped or were_written or not self._parameters.takes_turns):
            self._parameters.record(call, "parameter", update.parameters)

    def _leave(self, update: Update) -> None:
        context = self._recorder.context
        self._thread.update = None
        context.call = update.outer_call
        context.phase = USER
        context.may_run_closure = False

    def _finish(self, update: Update, optimizer: Optimizer) -> None:
        recorder = self._recorder
        self._leave(update)
        try:
            self._parameters.declare_replicas()
            if recorder.policy.is_active and update.call.seq >= 0:
                self._record_results(update, optimizer)
            elif self._is_last(update):
                recorder.coverage.miss(UPDATE_SIGNALS)
            else:
                recorder.coverage.miss(UPDATE_RESULT_SIGNALS)
                if update.awaits_gradients:
                    recorder.coverage.miss(("gradients",))
        except Exception as error:
            recorder.diagnostics.fail("the results of updates", error, UPDATE_SIGNALS)
        try:
            recorder.clock.after_update(update.optimizer_id, skipped=update.is_skipped)
        except Exception as error:
            recorder.diagnostics.fail("the ends of steps", error)

    def _is_last(self, update: Update) -> bool:
        """Whether the tensors that no optimizer has are due. On a thread that trains aside, they are once a step."""
        clock = self._recorder.clock
        if self._recorder.threads.is_stepping:
            return clock.is_last_update(update.optimizer_id)
        is_due = self._thread.remaining_recorded_at != clock.step
        self._thread.remaining_recorded_at = clock.step
        return is_due

    def _record_results(self, update: Update, optimizer: Optimizer) -> None:
        parameters = []
        for parameter in self._registry.trained_by(optimizer):
            site = update.sites.get(id(parameter))
            if site is not None:
                parameters.append((site, parameter))
        if update.awaits_gradients:
            self._parameters.record_gradients(update.call, "grad", parameters)
        if not update.is_skipped:
            self._parameters.record_results(update.call, parameters)
            with self._parameters.sharing_launches():
                self._record_state(update.call, optimizer, self._parameters.with_state_due(parameters))
            self._replayer.after_update(update.call, optimizer, parameters, self._parameters.partitions)
        call = update.call
        self._recorder.loop.tell(
            "after_update",
            observer.Update(
                optimizer=optimizer,
                name=call.site.name,
                stack=call.stack,
                parameters=parameters,
                models=update.models,
                scaler=self._thread.scaler,
                is_skipped=update.is_skipped,
                has_closure=update.has_closure,
            ),
        )
        self._recorded_ids.update(update.sites)
        if self._is_last(update):
            self._record_remaining(update.call)

    def _record_state(self, call: Call, optimizer: Optimizer, parameters: Sequence[Parameter]) -> None:
        # By id, since a tensor's hash is a call into Python.
        state = {id(parameter): entries for parameter, entries in optimizer.state.items()}
        for site, parameter in parameters:
            entries = state.get(id(parameter))
            if not isinstance(entries, dict):
                continue
            for key, value in entries.items():
                if key != "step" and isinstance(value, torch.Tensor):
                    self._parameters.record_companion(call, "state", str(key), (site, parameter), value)

    def _record_remaining(self, call: Call) -> None:
        """What no optimizer has: frozen parameters, the low-precision ones behind master weights, and buffers."""
        remaining = [
            (site, tensor) for site, tensor in self._parameters.due_parameters() if id(tensor) not in self._recorded_ids
        ]
        if remaining:
            ids = {id(parameter) for _, parameter in remaining}
            self._recorded_ids.update(ids)
            self._parameters.record(call, "parameter", remaining)
            if not self._parameters.takes_turns:
                trained = [(site, tensor) for site, tensor in self._parameters.trained_only_here() if id(tensor) in ids]
                self._parameters.record_gradients(call, "model_grad", trained)
        self._parameters.record_buffers(call)

    def _wrap_scaler_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        thread = self._thread

        @functools.wraps(original)
        @compat.transparent
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._recorder.policy.is_on or not scaler.is_enabled():
                return original(scaler, optimizer, *args, **kwargs)
            thread.scaler = scaler
            updates_before = thread.num_updates
            try:
                result = original(scaler, optimizer, *args, **kwargs)
                if thread.num_updates == updates_before and not self.is_updating:
                    self.record_skip(optimizer)
                return result
            finally:
                thread.scaler = None

        return step

    @compat.hidden_from_modes
    def record_skip(self, optimizer: Any) -> None:
        """A loss scaler has kept the optimizer from being called."""
        try:
            if isinstance(optimizer, Optimizer):
                self._finish(self._enter(optimizer, is_skipped=True, has_closure=False), optimizer)
        except Exception as error:
            self._recorder.diagnostics.fail("skipped updates", error, UPDATE_SIGNALS)


@waits_for_device
def _has_found_inf(optimizer: Optimizer) -> bool:
    """A fused update is skipped inside its kernel."""
    found_inf = getattr(optimizer, "found_inf", None)
    with compat.unobserved():
        return found_inf is not None and bool(found_inf)


@waits_for_device
def _scale_of(scaler: Any) -> float:
    with compat.unobserved():
        return float(scaler.get_scale())


def _step_frame_ids() -> list[int]:
    """The ids of the frames of torch's wrapper around `step`, innermost first."""
    frames = reversed(stacks.walk(sys._getframe(1)))
    return [id(frame) for frame in frames if frame.f_code.co_name == "wrapper"]


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
