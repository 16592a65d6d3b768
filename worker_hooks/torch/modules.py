"""Sees every module call by wrapping `nn.Module.__call__`, so that no model is touched and all can be copied."""

import functools
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from probe.storage.globs import matches

from ..kernels.statistics import is_finite
from ..patches import Patches
from ..recorder import FORWARD, RECOMPUTE, Call, Recorder, Written
from ..values import Found
from . import private
from .circumstances import Circumstances
from .collectives import Collectives
from .gradients import Gradients
from .names import Named, Names
from .training import Training

# Whether a side of a call was finite, and its tensors if an overflow may have to be saved.
Recorded = tuple[bool, list[Written]]
_FINITE: Recorded = (True, [])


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


class Modules:
    def __init__(
        self, recorder: Recorder, names: Names, gradients: Gradients, training: Training, collectives: Collectives
    ) -> None:
        self._recorder, self._names, self._gradients = recorder, names, gradients
        self._training, self._collectives = training, collectives
        self._circumstances = Circumstances(recorder)
        self._is_deep = recorder.capture.level != "step"
        self._scope = recorder.capture.scope
        self.wrapper_code: Any = None

    def install(self, patches: Patches) -> None:
        original, recorder, thread = nn.Module.__call__, self._recorder, self._recorder.thread
        enter, leave, is_deep = self._enter, self._leave, self._is_deep or bool(self._scope)
        is_compiling = torch.compiler.is_compiling

        @functools.wraps(original)
        @private.transparent
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not recorder.is_on or (thread.module and not (is_deep and recorder.is_active)):
                return original(module, *args, **kwargs)
            entered = enter(module, args, kwargs)
            if entered is None:
                return original(module, *args, **kwargs)
            try:
                output = original(module, *args, **kwargs)
            except BaseException as error:
                leave(entered, None, error)
                raise
            leave(entered, output, None)
            return output

        self.wrapper_code = __call__.__code__  # type: ignore[attr-defined]
        patches.replace(nn.Module, "__call__", __call__)

    def stack(self, frame: FrameType | None) -> int:
        """The stack of a frame inside the module that this thread is in."""
        recorder, inside = self._recorder, self._recorder.thread.module
        if inside is None or not inside.stack or not self._is_deep:
            return recorder.stacks.number(frame)
        return recorder.stacks.number(frame, inside.stack, self.wrapper_code)

    @private.never_compiled
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | None:
        recorder, thread = self._recorder, self._recorder.thread
        outer = thread.module
        try:
            named = self._names.known.get(id(module))
            if named is None:
                if private.is_being_traced() or _is_compiler_made(module):
                    return None
                named = self._meet(module, outer)
            site = named.site
            if (outer is not None and outer.site is site) or private.tracing_state():
                return None
            phase = FORWARD if private.graph_task_id() == -1 else RECOMPUTE
            is_model = outer is None and phase == FORWARD and named.has_parameters
            if is_model:
                self._training.before_forward(named)
            microbatch = outer.microbatch if outer else recorder.microbatch
            if self._scope and self._is_scope_end(0, site.name):
                recorder.in_scope = True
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
            first_node = private.sequence_number()
            entered = tuple.__new__(Entered, (named, call, thread.call, outer, inputs, first_node, state))
        except Exception as error:
            recorder.fail("module inputs", error)
            return None
        thread.call = thread.module = call
        return entered

    def _meet(self, module: nn.Module, outer: Call | None) -> Named:
        with private.unobserved():
            return self._names.meet(module, outer.site if outer else None)

    @private.never_compiled
    def _leave(self, entered: Entered, output: Any, error: BaseException | None) -> None:
        recorder, thread, call = self._recorder, self._recorder.thread, entered.call
        thread.call, thread.module = entered.outer_call, entered.outer_module
        try:
            if self._scope and self._is_scope_end(1, call.site.name):
                recorder.in_scope = False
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

    def _record(self, call: Call, role: str, found: Found, first_node: int | None) -> Recorded:
        recorder, is_input = self._recorder, first_node is None
        if not (recorder.wants_inputs if is_input else recorder.wants_outputs):
            return _FINITE
        if recorder.wants_backward and torch.is_grad_enabled():
            self._gradients.watch(call, "grad_input" if is_input else "grad_output", found, first_node)
        if not recorder.wants_forward:
            return _FINITE
        if recorder.communication.pending:
            found = self._collectives.postpone_unfinished(call, role, found)
        if not recorder.keeper.wants_births:
            return _FINITE if recorder.record_all(call, role, found) else (False, [])
        written = [recorder.record(call, role, slot, tensor) for slot, tensor in found]
        return all(is_finite(each.reading[1]) for each in written), written

    def _after_non_finite(self, entered: Entered, recorded: Recorded, outputs: list[Written]) -> None:
        recorder, (were_finite, inputs) = self._recorder, recorded
        module = entered.named.module()
        if module is not None and were_finite:
            # The job may not live to its next update, so look now whether the weights are to blame.
            for attribute, role in (("_parameters", "weight"), ("_buffers", "buffer")):
                for site, tensor in self._names.own_tensors(entered.named, attribute):
                    inputs = [*inputs, recorder.record(entered.call, role, "", tensor, site=site)]
        if recorder.keeper.wants_births:
            recorder.keeper.save_if_born(entered.call, inputs, outputs)

    def _is_scope_end(self, end: int, name: str) -> bool:
        assert self._scope is not None
        found = matches(self._scope[end], name, or_inside=False)
        if found:
            self._recorder.patterns["scope"].unmatched.discard(self._scope[end])
        return found


def _is_compiler_made(module: nn.Module) -> bool:
    """Dynamo's and AOTAutograd's graphs are modules, but no part of the model."""
    if not isinstance(module, torch.fx.GraphModule):
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and not any(part in frame.f_code.co_filename for part in ("/_dynamo/", "/_functorch/")):
        frame = frame.f_back
    return frame is not None
