"""Records each update: what went in and came out, with its hyperparameters, clipping and loss scale."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from probe.worker_hooks.calls import CLIP, OPTIMIZER, USER, Call, Site
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.parameters import Parameter
from probe.worker_hooks.coverage import UPDATE_INPUT_SIGNALS, UPDATE_RESULT_SIGNALS, UPDATE_SIGNALS
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry


@dataclass
class Update:
    optimizer: Optimizer
    frame_id: int
    call: Call
    outer_call: Call | None
    parameters: list[Parameter]
    is_skipped: bool
    depth: int = 1


class Optimizers:
    def __init__(self, recorder: Recorder, names: TorchModuleRegistry, parameters: TorchParameters) -> None:
        self._recorder, self._names, self._parameters = recorder, names, parameters
        self._update: Update | None = None
        self._scaler: Any = None
        self._num_updates = 0
        self._searched_for: set[int] = set()
        self._numbers: dict[int, int] = {}
        self._recorded: set[int] = set()
        # The models' parameters, during an update.
        self._known: list[Parameter] = []
        self._num_groups_seen: Counter[int] = Counter()
        recorder.clock.on_step_begin(self._recorded.clear)
        recorder.clock.on_step_begin(self._num_groups_seen.clear)

    @property
    def is_busy(self) -> bool:
        return self._update is not None

    def install(self, patches: Patches) -> None:
        patches.on_undo(register_optimizer_step_pre_hook(compat.never_traced(self._before)).remove)
        patches.on_undo(register_optimizer_step_post_hook(compat.never_traced(self._after)).remove)
        self.watch_scaler(torch.amp.GradScaler, patches)
        for (owner, name), label in (
            (compat.TOTAL_NORM, "total_norm"),
            (compat.CLIP_BY_NORM, "clip_grad_norm_"),
            ((torch.nn.utils, "clip_grad_value_"), "clip_grad_value_"),
        ):
            patches.replace(owner, name, self._clipping(getattr(owner, name), label))

        self._names.on_first_engine(lambda engine: self._hold_during_step(engine, patches))

    def watch_scaler(self, scaler_type: Any, patches: Patches) -> None:
        patches.replace(scaler_type, "step", self._watching_scaler(scaler_type.step))

    def _hold_during_step(self, engine: type, patches: Patches) -> None:
        """DeepSpeed steps its optimizer once per parameter group, and then gathers the weights."""
        recorder, original = self._recorder, vars(engine)["step"]

        @functools.wraps(original)
        @compat.transparent
        def step(running: Any, *args: Any, **kwargs: Any) -> Any:
            num_steps = getattr(running, "global_steps", None)
            recorder.clock.hold()
            try:
                return original(running, *args, **kwargs)
            finally:
                try:
                    if recorder.policy.is_on:
                        recorder.clock.release(has_advanced=getattr(running, "global_steps", None) != num_steps)
                except Exception as error:
                    recorder.diagnostics.fail("the ends of steps", error)

        recorder.clock.note_engine()
        patches.replace(engine, "step", step)

    def forget_failed_update(self) -> None:
        """An update that raised never reached its post-hook."""
        update = self._update
        if update is not None and all(id(frame) != update.frame_id for frame in stacks.walk(sys._getframe())):
            self._leave(update)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
            watched = self._watching_closure(update, closure)
            return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": watched})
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
        recorder, context = self._recorder, self._recorder.context
        self._num_updates += 1
        self._names.note_update(optimizer)
        recorder.clock.before_update(id(optimizer))
        site = recorder.policy.sites.get("skip" if is_skipped else "update", f"{type(optimizer).__name__}.step")
        call = Call(-1, site, OPTIMIZER, recorder.clock.microbatch, 0)
        parameters: list[Parameter] = []
        try:
            if recorder.policy.is_active:
                parameters = list(self._name_parameters(optimizer))
                call = self._record_inputs(optimizer, site, parameters, has_gradients)
            else:
                recorder.coverage.miss(UPDATE_INPUT_SIGNALS)
        except Exception as error:
            recorder.diagnostics.fail("the inputs of updates", error, UPDATE_INPUT_SIGNALS)
        frame = next((each for each in stacks.walk(sys._getframe())[::-1] if each.f_code.co_name == "wrapper"), None)
        self._update = Update(optimizer, id(frame), call, context.call, parameters, is_skipped)
        context.call, context.phase = call, OPTIMIZER
        return self._update

    def _record_inputs(
        self, optimizer: Optimizer, site: Site, parameters: list[Parameter], has_gradients: bool
    ) -> Call:
        recorder = self._recorder
        tensors, arguments = recorder.pytree.value([_settings(group) for group in optimizer.param_groups])
        call = recorder.writer.begin(
            site, OPTIMIZER, recorder.clock.microbatch, recorder.stacks.number(sys._getframe()), arguments
        )
        recorder.writer.record_all(call, "hyperparameter", tensors)
        if getattr(self._scaler, "_scale", None) is not None:
            recorder.writer.record(call, "loss_scale", "", self._scaler._scale)
        self._parameters.record(call, "parameter", parameters)
        if has_gradients:
            self._parameters.record_gradients(call, "grad", parameters)
        return call

    def _leave(self, update: Update) -> None:
        self._update = None
        self._recorder.context.call, self._recorder.context.phase = update.outer_call, USER

    def _finish(self, update: Update) -> None:
        recorder, call = self._recorder, update.call
        self._leave(update)
        try:
            self._parameters.declare_replicas()
            if recorder.policy.is_active and call.seq >= 0:
                if not update.is_skipped:
                    self._parameters.record_results(call, update.parameters)
                    with self._parameters.sharing_launches():
                        self._record_state(update)
                self._recorded.update(id(parameter) for _, parameter in update.parameters)
                if recorder.clock.is_last_update(id(update.optimizer)):
                    self._record_the_rest(call)
            elif recorder.clock.is_last_update(id(update.optimizer)):
                recorder.coverage.miss(UPDATE_SIGNALS)
            else:
                recorder.coverage.miss(UPDATE_RESULT_SIGNALS)
        except Exception as error:
            recorder.diagnostics.fail("the results of updates", error, UPDATE_SIGNALS)
        self._known = []
        try:
            recorder.clock.after_update(id(update.optimizer), skipped=update.is_skipped)
        except Exception as error:
            recorder.diagnostics.fail("the ends of steps", error)

    def _record_state(self, update: Update) -> None:
        call, put = update.call, self._recorder.writer.put
        # By id, since a tensor's hash is a call into Python.
        state = {id(parameter): entries for parameter, entries in update.optimizer.state.items()}
        for site, parameter in update.parameters:
            entries = state.get(id(parameter)) if site.is_selected else None
            for key, value in entries.items() if isinstance(entries, dict) else ():
                if key != "step" and isinstance(value, torch.Tensor):
                    put(call, "state", str(key), value, site)

    def _record_the_rest(self, call: Call) -> None:
        """Frozen parameters, the low-precision ones behind master weights, and buffers."""
        rest = [(site, parameter) for site, parameter in self._known if id(parameter) not in self._recorded]
        self._recorded.update(id(parameter) for _, parameter in rest)
        self._parameters.record(call, "parameter", rest)
        self._parameters.record_gradients(call, "model_grad", rest)
        self._parameters.record(call, "buffer", self._names.buffers())

    def _name_parameters(self, optimizer: Optimizer) -> Iterator[Parameter]:
        sites = self._sites_by_id()
        unknown = {id(each) for group in optimizer.param_groups for each in group["params"]} - sites.keys()
        if unknown and id(optimizer) not in self._searched_for:
            self._searched_for.add(id(optimizer))
            self._names.meet_owners(unknown)
            sites = self._sites_by_id()
        # An optimizer that is shown one group at a time still numbers them all.
        first_group = self._num_groups_seen[id(optimizer)]
        self._num_groups_seen[id(optimizer)] += len(optimizer.param_groups) * self._recorder.clock.is_held
        for group_index, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                site = sites.get(id(parameter))
                if site is None:
                    number = self._numbers.setdefault(id(optimizer), len(self._numbers) + 1)
                    owner = type(optimizer).__name__ + (f"#{number}" if number > 1 else "")
                    group_number = first_group + group_index
                    site = self._recorder.policy.sites.get(
                        "parameter", f"{owner}.param_groups.{group_number}.params.{index}"
                    )
                yield site, parameter

    def _sites_by_id(self) -> dict[int, Site]:
        sites = {}
        self._known = list(self._names.parameters())
        for site, parameter in self._known:
            sites[id(parameter)] = site
            if (master := parameter.__dict__.get("main_param")) is not None:
                sites.setdefault(
                    id(master), self._recorder.policy.sites.get("parameter", f"{site.name}.main_param", site.module)
                )
        return sites

    def _watching_closure(self, update: Update, closure: Callable[..., Any]) -> Callable[..., Any]:
        recorder, context = self._recorder, self._recorder.context

        @functools.wraps(closure)
        @compat.transparent
        def watched(*args: Any, **kwargs: Any) -> Any:
            context.call, context.phase = update.outer_call, USER
            try:
                loss = closure(*args, **kwargs)
            finally:
                context.call, context.phase = update.call, OPTIMIZER
            try:
                if recorder.policy.is_active and update.call.seq >= 0:
                    self._parameters.record_gradients(update.call, "grad", update.parameters)
                else:
                    recorder.coverage.miss(("gradients",))
            except Exception as error:
                recorder.diagnostics.fail("gradients from closures", error, ("gradients",))
            return loss

        return watched

    def _watching_scaler(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        @compat.transparent
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._recorder.policy.is_on or not scaler.is_enabled():
                return original(scaler, optimizer, *args, **kwargs)
            self._scaler, num_updates = scaler, self._num_updates
            try:
                result = original(scaler, optimizer, *args, **kwargs)
                if self._num_updates == num_updates and not self.is_busy:
                    self._record_skip(optimizer)
                return result
            finally:
                self._scaler = None

        return step

    @compat.never_compiled
    def _record_skip(self, optimizer: Optimizer) -> None:
        try:
            if isinstance(optimizer, Optimizer):
                self._finish(self._enter(optimizer, True, has_gradients=True))
        except Exception as error:
            self._recorder.diagnostics.fail("skipped updates", error, UPDATE_SIGNALS)

    def _clipping(self, original: Callable[..., Any], label: str) -> Callable[..., Any]:
        recorder, context = self._recorder, self._recorder.context

        @compat.never_compiled
        def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
            try:
                settings = {key: value for key, value in kwargs.items() if key not in ("parameters", "tensors")}
                found, arguments = recorder.pytree.arguments((None, *args[1:]), settings)
                stack = recorder.stacks.number(sys._getframe(2))
                call = recorder.writer.begin(
                    recorder.policy.sites.get("clip", label), CLIP, recorder.clock.microbatch, stack, arguments
                )
                for _, tensor in found:
                    recorder.writer.record(call, "total_norm", "", tensor)
                return call
            except Exception as error:
                recorder.diagnostics.fail("gradient clipping", error)
                return None

        @functools.wraps(original)
        @compat.transparent
        def clip(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not recorder.policy.is_active:
                return original(*args, **kwargs)
            outer = context.call, context.phase
            context.call, context.phase = begin(args, kwargs) or context.call, CLIP
            try:
                return original(*args, **kwargs)
            finally:
                context.call, context.phase = outer

        return clip


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
