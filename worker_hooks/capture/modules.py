"""Records a module's call: its inputs and outputs, and later their gradients."""

import abc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from probe.worker_hooks.calls import FORWARD, RECOMPUTE, Call, SideEffectError
from probe.worker_hooks.capture.module_registry import Held, Module, ModuleRegistry, Named
from probe.worker_hooks.capture.pytree import Found
from probe.worker_hooks.capture.rng_and_flags import RngAndFlags
from probe.worker_hooks.coverage import FORWARD_AND_BACKWARD_SIGNALS, FORWARD_SIGNALS
from probe.worker_hooks.kernels.statistics import is_finite
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.writer import Written

# Whether a side of a call was finite, and its tensors if an overflow may have to be saved.
Recorded = tuple[bool, list[Written]]
_FINITE: Recorded = (True, [])
_OWN_ROLES: dict[Held, str] = {"parameters": "weight", "buffers": "buffer"}
EnterListener = Callable[[Named, Module, tuple[Any, ...], dict[str, Any]], None]


class Entered(NamedTuple):
    named: Named
    call: Call
    outer_call: Call | None
    outer_module: Call | None
    # None if the call is followed but not recorded.
    inputs: Recorded | None
    first_node: int
    # Of a whole model.
    random_state: dict[str, Any] | None


class Gradients(Protocol):
    def watch(
        self, call: Call, role: str, found: Found, first_node: int | None = None, *, with_parameters: bool = False
    ) -> None: ...


class Modules(abc.ABC):
    """An adapter's wrapper calls `enter` before each module, and `leave` after it."""

    # They run for each call, so an adapter gives its framework's own functions, with no frame in between.
    is_in_backward: Callable[[], bool]
    is_grad_enabled: Callable[[], bool]
    is_traced: Callable[[], object]
    next_node: Callable[[], int]

    def __init__(
        self,
        recorder: Recorder,
        names: ModuleRegistry,
        gradients: Gradients,
        rng_and_flags: RngAndFlags,
        before_model: Callable[[Named], None],
    ) -> None:
        self._recorder, self._names, self.gradients = recorder, names, gradients
        self._rng_and_flags, self._before_model = rng_and_flags, before_model
        self._policy = recorder.policy
        self._context = recorder.context
        self._writer = recorder.writer
        self._clock = recorder.clock
        self._has_scope = recorder.capture.scope is not None
        self._on_enter: EnterListener | None = None
        self.wrapper_code: Any = None

    def on_enter(self, listener: EnterListener) -> None:
        """Call `listener` with each module that is entered, and its arguments."""
        self._on_enter = listener

    def note_skipped(self) -> None:
        """A module's call goes unrecorded, so the step has its signals only in part."""
        if self.is_grad_enabled():
            self._recorder.coverage.miss(FORWARD_AND_BACKWARD_SIGNALS)
        else:
            self._recorder.coverage.miss(FORWARD_SIGNALS)

    def stack(self, frame: FrameType | None) -> int:
        """The stack of a frame inside the module that this thread is in."""
        recorder, inside = self._recorder, self._context.module
        if inside is None or not inside.stack or not self._policy.records_inner_modules:
            return recorder.stacks.number(frame)
        return recorder.stacks.number(frame, inside.stack, self.wrapper_code)

    def enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | None:
        recorder = self._recorder
        policy = self._policy
        context = self._context
        outer = context.module
        if context.is_isolated:
            raise SideEffectError("it calls a module")
        try:
            named = self._names.known.get(id(module)) or self._meet(module, outer)
            if named is None:
                return None
            site = named.site
            if (outer is not None and outer.site is site) or self.is_traced():
                return None
            phase = RECOMPUTE if self.is_in_backward() else FORWARD
            is_model = outer is None and phase == FORWARD and named.has_parameters
            if is_model:
                self._before_model(named)
            microbatch = outer.microbatch if outer else self._clock.microbatch
            if self._has_scope:
                policy.enter_module(site.name)
            if policy.holds_calls or not policy.is_active:
                self.note_skipped()
            if outer is None and policy.skipped_by_level:
                recorder.coverage.miss(policy.skipped_by_level)
            is_recorded = site.is_selected and policy.in_scope and (policy.records_inner_modules or outer is None)
            inputs = state = None
            if policy.is_active:
                found, arguments = recorder.pytree.arguments(args, kwargs)
                if is_recorded or is_model:
                    call = self._writer.begin(site, phase, microbatch, self.stack(sys._getframe(2)), arguments)
                    inputs = self._record(call, "input", found, None) if is_recorded else None
                    if is_model:
                        recorder.batches.keep(call, found)
                        state = self._rng_and_flags.before_model()
                else:
                    call = Call(outer.seq if outer else -1, site, phase, microbatch, 0)
            else:
                call = Call(-1, site, phase, microbatch, 0)
            first_node = self.next_node()
            entered = tuple.__new__(Entered, (named, call, context.call, outer, inputs, first_node, state))
        except Exception as error:
            recorder.diagnostics.fail("module inputs", error, FORWARD_AND_BACKWARD_SIGNALS)
            return None
        context.call = context.module = call
        if self._on_enter is not None:
            self._on_enter(named, module, args, kwargs)
        return entered

    def call_function(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Record a function of the user's as an operator, with the gradients at its borders."""
        recorder, inside, call = self._recorder, self._context.module, None
        try:
            site = recorder.policy.sites.get("op", name, inside.site.name if inside else None)
            if site.is_selected and recorder.policy.in_scope and not self.is_traced():
                found, arguments = recorder.pytree.arguments(args, kwargs)
                phase, stack = (
                    recorder.context.current_phase(self.is_in_backward()),
                    recorder.stacks.number(sys._getframe()),
                )
                call, first_node = (
                    recorder.writer.begin(site, phase, recorder.clock.microbatch, stack, arguments),
                    self.next_node(),
                )
                self._record(call, "input", found, None)
        except Exception as error:
            recorder.diagnostics.fail(f"the inputs of {name}", error)
        output = function(*args, **kwargs)
        try:
            if call is not None:
                self._record(call, "output", recorder.pytree.value(output)[0], first_node)
        except Exception as error:
            recorder.diagnostics.fail(f"the outputs of {name}", error)
        return output

    def save(self, name: str, value: Any, *, with_gradient: bool) -> None:
        """`probe.save`."""
        if self.is_traced():
            return
        recorder = self._recorder
        inside, phase = recorder.context.module, recorder.context.current_phase(self.is_in_backward())
        site = recorder.policy.sites.get("saved", name, inside.site.name if inside else None)._replace(is_saved=True)
        found, text = recorder.pytree.value(value)
        call = recorder.writer.begin(
            site, phase, recorder.clock.microbatch, recorder.stacks.number(sys._getframe()), text
        )
        recorder.writer.record_all(call, "value", found)
        if with_gradient and self.is_grad_enabled():
            self.gradients.watch(call, "gradient", found, with_parameters=True)

    @abc.abstractmethod
    def _meet(self, module: Module, outer: Call | None) -> Named | None:
        """None for a module that is no part of any model."""

    def _without_unfinished(self, call: Call, role: str, found: Found) -> Found:
        """While a collective is under way. What is left out must be recorded later."""
        return found

    def leave(self, entered: Entered, output: Any, error: BaseException | None) -> None:
        recorder = self._recorder
        policy = self._policy
        context = self._context
        call = entered.call
        context.call, context.module = entered.outer_call, entered.outer_module
        try:
            if self._has_scope:
                policy.leave_module(call.site.name)
            if error is not None:
                recorder.diagnostics.note_raised(error, call)
            elif entered.inputs is not None and policy.is_active:
                is_all_finite, outputs = self._record(
                    call, "output", recorder.pytree.value(output)[0], entered.first_node
                )
                if not is_all_finite:
                    self._after_non_finite(entered, entered.inputs, outputs)
            elif entered.inputs is not None:
                self.note_skipped()
            if entered.random_state and error is None and policy.is_active:
                self._rng_and_flags.after_model(call, entered.random_state)
        except Exception as failure:
            recorder.diagnostics.fail("module outputs", failure, FORWARD_AND_BACKWARD_SIGNALS)
        if entered.outer_module is None and call.phase == FORWARD:
            recorder.end_pass()

    def _record(self, call: Call, role: str, found: Found, first_node: int | None) -> Recorded:
        policy = self._policy
        is_input = first_node is None
        if not (policy.wants_inputs if is_input else policy.wants_outputs):
            return _FINITE
        if policy.wants_backward and self.is_grad_enabled():
            self.gradients.watch(call, "grad_input" if is_input else "grad_output", found, first_node)
        if not policy.wants_forward:
            return _FINITE
        if self._recorder.communication.pending:
            found = self._without_unfinished(call, role, found)
        if not policy.saves_overflows:
            return _FINITE if self._writer.record_all(call, role, found) else (False, [])
        written = [self._writer.record(call, role, slot, tensor) for slot, tensor in found]
        return all(is_finite(each.stats[1]) for each in written), written

    def _after_non_finite(self, entered: Entered, recorded: Recorded, outputs: list[Written]) -> None:
        recorder, (were_finite, inputs) = self._recorder, recorded
        module = entered.named.module()
        if module is not None and were_finite:
            # The job may not live to its next update, so look now whether the weights are to blame.
            for what, role in _OWN_ROLES.items():
                for site, tensor in self._names.own_tensors(entered.named, what):
                    inputs = [*inputs, recorder.writer.record(entered.call, role, "", tensor, site=site)]
        if recorder.policy.saves_overflows:
            recorder.overflows.save_if_origin(entered.call, inputs, outputs)
