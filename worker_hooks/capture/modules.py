"""Records a module's call: its inputs and outputs, and later their gradients."""

import abc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from probe.utils.globs import matches
from probe.worker_hooks.capture.module_registry import Held, Module, ModuleRegistry, Named
from probe.worker_hooks.capture.pytree import Found
from probe.worker_hooks.capture.rng_and_flags import RngAndFlags
from probe.worker_hooks.kernels.statistics import is_finite
from probe.worker_hooks.recorder import FORWARD, RECOMPUTE, Call, Recorder, SideEffectError, Written

# Whether a side of a call was finite, and its tensors if an overflow may have to be saved.
Recorded = tuple[bool, list[Written]]
_FINITE: Recorded = (True, [])
_OWN_ROLES: dict[Held, str] = {"parameters": "weight", "buffers": "buffer"}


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
        circumstances: RngAndFlags,
        before_model: Callable[[Named], None],
    ) -> None:
        self._recorder, self._names, self.gradients = recorder, names, gradients
        self._circumstances, self._before_model = circumstances, before_model
        self._is_deep = recorder.capture.level != "step"
        self._scope = recorder.capture.scope
        # Whether inner modules are followed, recorded or not. For fix mode that is so in every step.
        self.follows_all = self._is_deep or bool(self._scope or recorder.capture.monitors)
        self.follows_always = bool(recorder.capture.self_check.fix)
        self.on_enter: Callable[[Named, Module, tuple[Any, ...], dict[str, Any]], None] | None = None
        self.wrapper_code: Any = None

    def stack(self, frame: FrameType | None) -> int:
        """The stack of a frame inside the module that this thread is in."""
        recorder, inside = self._recorder, self._recorder.thread.module
        if inside is None or not inside.stack or not self._is_deep:
            return recorder.stacks.number(frame)
        return recorder.stacks.number(frame, inside.stack, self.wrapper_code)

    def enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | None:
        recorder, thread = self._recorder, self._recorder.thread
        outer = thread.module
        if thread.is_aside:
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
            microbatch = outer.microbatch if outer else recorder.microbatch
            if self._scope and self._is_scope_end(0, site.name):
                recorder.enter_scope(True)
            is_recorded = site.is_selected and recorder.in_scope and (self._is_deep or outer is None)
            inputs = state = None
            if recorder.is_active:
                found, arguments = recorder.walker.arguments(args, kwargs)
                if is_recorded or is_model:
                    call = recorder.begin(site, phase, microbatch, self.stack(sys._getframe(2)), arguments)
                    inputs = self._record(call, "input", found, None) if is_recorded else None
                    if is_model:
                        recorder.keeper.keep_batch(call, found)
                        state = self._circumstances.before_model()
                else:
                    call = Call(outer.seq if outer else -1, site, phase, microbatch, 0)
            else:
                call = Call(-1, site, phase, microbatch, 0)
            first_node = self.next_node()
            entered = tuple.__new__(Entered, (named, call, thread.call, outer, inputs, first_node, state))
        except Exception as error:
            recorder.fail("module inputs", error)
            return None
        thread.call = thread.module = call
        if self.on_enter is not None:
            self.on_enter(named, module, args, kwargs)
        return entered

    def call_function(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Record a function of the user's as an operator, with the gradients at its borders."""
        recorder, inside, call = self._recorder, self._recorder.thread.module, None
        try:
            site = recorder.site("op", name, inside.site.name if inside else None)
            if site.is_selected and recorder.in_scope and not self.is_traced():
                found, arguments = recorder.walker.arguments(args, kwargs)
                phase, stack = recorder.phase(self.is_in_backward()), recorder.stacks.number(sys._getframe())
                call, first_node = recorder.begin(site, phase, recorder.microbatch, stack, arguments), self.next_node()
                self._record(call, "input", found, None)
        except Exception as error:
            recorder.fail(f"the inputs of {name}", error)
        output = function(*args, **kwargs)
        try:
            if call is not None:
                self._record(call, "output", recorder.walker.value(output)[0], first_node)
        except Exception as error:
            recorder.fail(f"the outputs of {name}", error)
        return output

    def save(self, name: str, value: Any, *, with_gradient: bool) -> None:
        """`probe.save`."""
        if self.is_traced():
            return
        recorder = self._recorder
        inside, phase = recorder.thread.module, recorder.phase(self.is_in_backward())
        site = recorder.site("saved", name, inside.site.name if inside else None)._replace(is_saved=True)
        found, text = recorder.walker.value(value)
        call = recorder.begin(site, phase, recorder.microbatch, recorder.stacks.number(sys._getframe()), text)
        recorder.record_all(call, "value", found)
        if with_gradient and self.is_grad_enabled():
            self.gradients.watch(call, "gradient", found, with_parameters=True)

    @abc.abstractmethod
    def _meet(self, module: Module, outer: Call | None) -> Named | None:
        """None for a module that is no part of any model."""

    def _without_unfinished(self, call: Call, role: str, found: Found) -> Found:
        """While a collective is under way. What is left out must be recorded later."""
        return found

    def leave(self, entered: Entered, output: Any, error: BaseException | None) -> None:
        recorder, thread, call = self._recorder, self._recorder.thread, entered.call
        thread.call, thread.module = entered.outer_call, entered.outer_module
        try:
            if self._scope and self._is_scope_end(1, call.site.name):
                recorder.enter_scope(False)
            if error is not None:
                recorder.note_raised(error, call)
            elif entered.inputs is not None and recorder.is_active:
                is_all_finite, outputs = self._record(
                    call, "output", recorder.walker.value(output)[0], entered.first_node
                )
                if not is_all_finite:
                    self._after_non_finite(entered, entered.inputs, outputs)
            if entered.random_state and error is None and recorder.is_active:
                self._circumstances.after_model(call, entered.random_state)
        except Exception as failure:
            recorder.fail("module outputs", failure)
        if entered.outer_module is None and call.phase == FORWARD:
            recorder.end_pass()

    def _record(self, call: Call, role: str, found: Found, first_node: int | None) -> Recorded:
        recorder, is_input = self._recorder, first_node is None
        if not (recorder.wants_inputs if is_input else recorder.wants_outputs):
            return _FINITE
        if recorder.wants_backward and self.is_grad_enabled():
            self.gradients.watch(call, "grad_input" if is_input else "grad_output", found, first_node)
        if not recorder.wants_forward:
            return _FINITE
        if recorder.communication.pending:
            found = self._without_unfinished(call, role, found)
        if not recorder.keeper.wants_births:
            return _FINITE if recorder.record_all(call, role, found) else (False, [])
        written = [recorder.record(call, role, slot, tensor) for slot, tensor in found]
        return all(is_finite(each.reading[1]) for each in written), written

    def _after_non_finite(self, entered: Entered, recorded: Recorded, outputs: list[Written]) -> None:
        recorder, (were_finite, inputs) = self._recorder, recorded
        module = entered.named.module()
        if module is not None and were_finite:
            # The job may not live to its next update, so look now whether the weights are to blame.
            for what, role in _OWN_ROLES.items():
                for site, tensor in self._names.own_tensors(entered.named, what):
                    inputs = [*inputs, recorder.record(entered.call, role, "", tensor, site=site)]
        if recorder.keeper.wants_births:
            recorder.keeper.save_if_born(entered.call, inputs, outputs)

    def _is_scope_end(self, end: int, name: str) -> bool:
        assert self._scope is not None
        found = matches(self._scope[end], name, or_inside=False)
        if found:
            self._recorder.patterns["scope"].unmatched.discard(self._scope[end])
        return found
