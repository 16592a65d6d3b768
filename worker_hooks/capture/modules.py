"""Records a module's call: its inputs and outputs, and later their gradients."""

import abc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from probe.worker_hooks.calls import FORWARD, RECOMPUTE, Call, SideEffectError, Site
from probe.worker_hooks.capture.cheap_tier import MAX_ACTIVATION_NUMEL, numel
from probe.worker_hooks.capture.module_registry import Module, ModuleEntry, ModuleRegistry, TensorKind
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.capture.rng_and_flags import RngAndFlags
from probe.worker_hooks.coverage import FORWARD_AND_BACKWARD_SIGNALS, FORWARD_SIGNALS
from probe.worker_hooks.kernels.statistics import is_finite
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.writer import Written

# Whether a side of a call was finite, and its tensors if an overflow may have to be saved.
Recorded = tuple[bool, list[Written]]
_FINITE: Recorded = (True, [])
_OWN_ROLES: dict[TensorKind, str] = {"parameters": "weight", "buffers": "buffer"}
EnterListener = Callable[[ModuleEntry, Module, tuple[Any, ...], dict[str, Any]], None]


class ModuleCall(NamedTuple):
    """A module call that is under way: what `Modules.enter` passes to `Modules.leave`."""

    entry: ModuleEntry
    call: Call
    outer_call: Call | None
    outer_module: Call | None
    # None if the call is followed but not recorded.
    inputs: Recorded | None
    # The number of the first autograd node that the call may create.
    first_node: int
    # The state before the call, if this is a whole model.
    random_state: dict[str, Any] | None


class Gradients(Protocol):
    """Hooks tensors, so that their gradients are recorded under `call` when the backward pass reaches them."""

    def watch(
        self, call: Call, role: str, found: SlotTensors, first_node: int | None = None, *, with_parameters: bool = False
    ) -> None: ...


class PassListener(Protocol):
    """Is shown each recorded forward pass of a whole model."""

    def begin(
        self, call: Call, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], random_state: dict[str, Any]
    ) -> None: ...

    def end(self, call: Call, output: Any, *, has_returned: bool) -> None: ...


class Modules(abc.ABC):
    """Records module calls. An adapter's wrapper calls `enter` before each module, and `leave` after it.

    Those two run for every call, so they are not split into smaller functions.
    """

    # They run for each call, so an adapter gives its framework's own functions, with no frame in between.
    is_in_backward: Callable[[], bool]
    is_grad_enabled: Callable[[], bool]
    is_traced: Callable[[], object]
    next_node: Callable[[], int]

    def __init__(
        self,
        recorder: Recorder,
        registry: ModuleRegistry,
        gradients: Gradients,
        rng_and_flags: RngAndFlags,
        before_model: Callable[[ModuleEntry], None],
    ) -> None:
        self.gradients = gradients
        self._recorder = recorder
        self._registry = registry
        self._rng_and_flags = rng_and_flags
        self._before_model = before_model
        self._policy = recorder.policy
        self._context = recorder.context
        self._writer = recorder.writer
        self._clock = recorder.clock
        self._has_scope = recorder.capture.scope is not None
        self._on_enter: EnterListener | None = None
        self._passes: PassListener | None = None
        # The code of the adapter's wrapper. A stack is walked only up to it, since the rest is the outer module's.
        self.wrapper_code: Any = None

    def on_enter(self, listener: EnterListener) -> None:
        """Call `listener` with each module that is entered, and its arguments."""
        self._on_enter = listener

    def show_passes_to(self, listener: PassListener) -> None:
        self._passes = listener

    def note_skipped(self) -> None:
        """A module's call goes unrecorded, so the step has its signals only in part."""
        if self.is_grad_enabled():
            self._recorder.coverage.miss(FORWARD_AND_BACKWARD_SIGNALS)
        else:
            self._recorder.coverage.miss(FORWARD_SIGNALS)

    def stack(self, frame: FrameType | None) -> int:
        """The stack of a frame inside the module that this thread is in."""
        stacks = self._recorder.stacks
        inside = self._context.module
        if inside is None or not inside.stack or not self._policy.records_inner_modules:
            return stacks.number(frame)
        return stacks.number(frame, inside.stack, self.wrapper_code)

    def enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModuleCall | None:
        """Record a call's inputs, and make it this thread's current call. After None, `leave` must not be called."""
        recorder = self._recorder
        policy = self._policy
        context = self._context
        outer = context.module
        if context.is_isolated:
            if context.replay_gate is not None:
                return None
            raise SideEffectError("it calls a module")
        try:
            entry = self._registry.known.get(id(module)) or self._register(module, outer)
            if entry is None:
                return None
            site = entry.site
            if (outer is not None and outer.site is site) or self.is_traced():
                return None

            phase = RECOMPUTE if self.is_in_backward() else FORWARD
            is_model = outer is None and phase == FORWARD and entry.has_parameters
            if is_model:
                self._before_model(entry)
            microbatch = outer.microbatch if outer else self._clock.microbatch
            if self._has_scope:
                policy.enter_module(site.name)
            if policy.holds_calls or not policy.is_active:
                self.note_skipped()
            if outer is None and policy.skipped_by_level:
                recorder.coverage.miss(policy.skipped_by_level)

            if phase == RECOMPUTE:
                recorder.cheap_tier.note_recompute_start()
            is_only_compared = False
            if policy.is_cheap_tier:
                is_deep_enough = (outer is None and phase == FORWARD) or id(module) in self._registry.block_ids
                is_only_compared = not is_deep_enough and id(module) in recorder.cheap_tier.compared_ids
            else:
                is_deep_enough = policy.records_inner_modules or outer is None
            is_recorded = site.is_selected and policy.in_scope and is_deep_enough
            inputs = None
            random_state = None
            if policy.is_active:
                arguments = None
                if outer and policy.is_cheap_tier:
                    found = recorder.pytree.direct_arguments(args, kwargs)
                else:
                    found, arguments = recorder.pytree.arguments(args, kwargs)
                if is_only_compared and site.is_selected and policy.wants_forward:
                    call = self._writer.begin(site, phase, microbatch, 0, arguments)
                    self._writer.record_all(call, "input", found[:1])
                elif is_recorded or is_model:
                    # Two frames up, past the adapter's wrapper, is the module's caller.
                    stack = 0 if outer and policy.is_cheap_tier else self.stack(sys._getframe(2))
                    call = self._writer.begin(site, phase, microbatch, stack, arguments)
                    if is_recorded:
                        inputs = self._record(call, "input", found, None)
                    if is_model:
                        recorder.batches.keep(call, found)
                        recorder.timer.add_inputs(found)
                        random_state = self._rng_and_flags.before_model()
                        if self._passes is not None:
                            self._passes.begin(call, module, args, kwargs, random_state)
                        recorder.loop.tell("before_model", entry, found)
                else:
                    seq = outer.seq if outer else -1
                    call = Call(seq, site, phase, microbatch, 0)
            else:
                call = Call(-1, site, phase, microbatch, 0)
            first_node = self.next_node()
            # This skips the NamedTuple's constructor, which is a Python function.
            entered = tuple.__new__(ModuleCall, (entry, call, context.call, outer, inputs, first_node, random_state))
        except Exception as error:
            recorder.diagnostics.fail("module inputs", error, FORWARD_AND_BACKWARD_SIGNALS)
            return None
        context.call = context.module = call
        if self._on_enter is not None:
            self._on_enter(entry, module, args, kwargs)
        return entered

    @calls_the_job
    def call_function(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Record a function of the user's as an operator, with the gradients of its inputs and outputs."""
        recorder = self._recorder
        call = None
        try:
            site = self._site_in_current_module("op", name)
            if site.is_selected and self._policy.in_scope and not self.is_traced():
                found, arguments = recorder.pytree.arguments(args, kwargs)
                phase = self._context.current_phase(self.is_in_backward())
                stack = recorder.stacks.number(sys._getframe())
                first_node = self.next_node()
                call = self._writer.begin(site, phase, self._clock.microbatch, stack, arguments)
                self._record(call, "input", found, None)
        except Exception as error:
            recorder.diagnostics.fail(f"the inputs of {name}", error)
        output = function(*args, **kwargs)
        try:
            if call is not None:
                found, _ = recorder.pytree.value(output)
                self._record(call, "output", found, first_node)
        except Exception as error:
            recorder.diagnostics.fail(f"the outputs of {name}", error)
        return output

    def save(self, name: str, value: Any, *, with_gradient: bool) -> None:
        """`probe.save`: record and save the tensors in a value."""
        if self.is_traced():
            return
        recorder = self._recorder
        phase = self._context.current_phase(self.is_in_backward())
        site = self._site_in_current_module("saved", name)._replace(is_saved=True)
        found, text = recorder.pytree.value(value)
        stack = recorder.stacks.number(sys._getframe())
        call = self._writer.begin(site, phase, self._clock.microbatch, stack, text)
        self._writer.record_all(call, "value", found)
        if with_gradient and self.is_grad_enabled():
            self.gradients.watch(call, "gradient", found, with_parameters=True)

    def leave(self, entered: ModuleCall, output: Any, error: BaseException | None) -> None:
        """Record a call's outputs, or note its exception, and make the outer call the current one again."""
        recorder = self._recorder
        policy = self._policy
        context = self._context
        call = entered.call
        context.call = entered.outer_call
        context.module = entered.outer_module
        try:
            if self._has_scope:
                policy.leave_module(call.site.name)
            if error is not None:
                if entered.outer_module is None and call.phase == FORWARD:
                    recorder.exceptions.note_failed_pass(error, call)
                else:
                    recorder.exceptions.note(error, call)
                if call.phase == RECOMPUTE and policy.records_inner_modules:
                    recorder.cheap_tier.note_recompute_stop(id(entered.entry.module()), error)
            elif entered.inputs is not None and policy.is_active:
                found, _ = recorder.pytree.value(output)
                is_all_finite, outputs = self._record(call, "output", found, entered.first_node)
                if not is_all_finite:
                    self._after_non_finite(entered, entered.inputs, outputs)
            elif entered.inputs is not None:
                self.note_skipped()
            if entered.random_state:
                recorder.loop.tell("after_model", entered.entry, output, entered.random_state)
            if entered.random_state and error is None and policy.is_active:
                is_training = self.is_grad_enabled()
                self._rng_and_flags.after_model(entered.entry, call, entered.random_state, is_training=is_training)
            if entered.random_state and self._passes is not None:
                self._passes.end(call, output, has_returned=error is None)
        except Exception as failure:
            recorder.diagnostics.fail("module outputs", failure, FORWARD_AND_BACKWARD_SIGNALS)
        if entered.outer_module is None and call.phase == FORWARD:
            recorder.cheap_tier.end_pass()
            recorder.end_pass()

    @abc.abstractmethod
    def _register(self, module: Module, outer: Call | None) -> ModuleEntry | None:
        """Register a module at its first call. None for a module that is no part of any model."""

    def _without_unfinished(self, call: Call, role: str, found: SlotTensors) -> SlotTensors:
        """Leave out the tensors that a pending collective still writes to. Those must be recorded later."""
        return found

    def _site_in_current_module(self, kind: str, name: str) -> Site:
        inside = self._context.module
        if inside is None:
            return self._policy.sites.get(kind, name)
        return self._policy.sites.get(kind, name, inside.site.name)

    def _record(self, call: Call, role: str, found: SlotTensors, first_node: int | None) -> Recorded:
        """Record one side of a call, and hook its gradients. `first_node` is None for the inputs."""
        policy = self._policy
        if first_node is None:
            is_wanted = policy.wants_inputs
            gradient_role = "grad_input"
        else:
            is_wanted = policy.wants_outputs
            gradient_role = "grad_output"
        if not is_wanted:
            return _FINITE
        if policy.is_cheap_tier and self.is_grad_enabled():
            found = self._without_huge(call, role, found)
        if policy.wants_backward and self.is_grad_enabled():
            self.gradients.watch(call, gradient_role, found, first_node)
        if not policy.wants_forward:
            return _FINITE
        if policy.is_cheap_tier:
            found = self._worth_reading(call, role, found)
        if self._recorder.communication.pending:
            found = self._without_unfinished(call, role, found)
        if not policy.saves_overflows:
            if self._writer.record_all(call, role, found):
                return _FINITE
            return False, []
        written = [self._writer.record(call, role, slot, tensor) for slot, tensor in found]
        return all(is_finite(record.stats[1]) for record in written), written

    def _without_huge(self, call: Call, role: str, found: SlotTensors) -> SlotTensors:
        """Those that are left out get a record without values."""
        kept = []
        for slot, tensor in found:
            if numel(tensor) <= MAX_ACTIVATION_NUMEL or not isinstance(tensor, self._recorder.reader.tensor_type):
                kept.append((slot, tensor))
            else:
                self._writer.record(call, role, slot, tensor, self._writer.unread(tensor, "too large for level auto"))
        return kept

    def _worth_reading(self, call: Call, role: str, found: SlotTensors) -> SlotTensors:
        """All outputs, and the inputs that this forward pass has not read yet."""
        if call.phase == RECOMPUTE:
            return found if role == "output" else []
        unread = self._recorder.cheap_tier.not_yet_read(found)
        return found if role == "output" else unread

    def _after_non_finite(self, entered: ModuleCall, recorded_inputs: Recorded, outputs: list[Written]) -> None:
        were_inputs_finite, inputs = recorded_inputs
        module = entered.entry.module()
        if module is not None and were_inputs_finite:
            # The job may not live to its next update, so look now whether the weights are to blame.
            inputs = inputs + self._record_own_tensors(entered)
        if self._policy.saves_overflows:
            self._recorder.overflows.save_if_origin(entered.call, inputs, outputs)

    def _record_own_tensors(self, entered: ModuleCall) -> list[Written]:
        written = []
        for what, role in _OWN_ROLES.items():
            for site, tensor in self._registry.own_tensors(entered.entry, what):
                written.append(self._writer.record(entered.call, role, "", tensor, site=site))
        return written
