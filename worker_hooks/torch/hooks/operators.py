"""Level `op`: a dispatch mode that records every operator, and passes it on unchanged."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from probe.worker_hooks.calls import BACKWARD, USER, Call
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.collectives import current_phase
from probe.worker_hooks.torch.hooks.modules import TorchModules
from probe.worker_hooks.torch.hooks.open_calls import OpenCalls
from probe.worker_hooks.torch.hooks.operator_arguments import OperatorArguments
from probe.worker_hooks.torch.hooks.operator_info import OperatorInfo, describe_operator
from probe.worker_hooks.torch.redispatch import call_operator, call_traced_operator
from probe.worker_hooks.writer import Written

MAX_ORIGINS = 1_000_000

_Tensor = torch.Tensor

# These two are plain tuples, since they are made for each operator.
# The forward operator that made an autograd node: its module, microbatch, stack and call.
Origin = tuple[str | None, int, int, int]
# An operator, its call, its inputs if an overflow may have to be saved, and the arguments that it writes to.
Begun = tuple[OperatorInfo, Call, list[Written], SlotTensors]

# Takes an operator's name, its call, the operator and its arguments, and returns its result.
Runner = Callable[[str, Call | None, Any, Any, Any], Any]


class Operators(compat.TorchDispatchMode):
    """Records each operator's inputs and outputs, and ties backward operators to their forward ones.

    `runner` is a task's own way to run the operators that compute something. It gets a call for selected ones.
    """

    supports_higher_order_operators = True

    def __init__(
        self, recorder: Recorder, modules: TorchModules, open_calls: OpenCalls, runner: Runner | None = None
    ) -> None:
        super().__init__()
        self._recorder = recorder
        self._modules = modules
        self._open_calls = open_calls
        self._policy = recorder.policy
        self._writer = recorder.writer
        self._context = recorder.context
        self._clock = recorder.clock
        self._site = recorder.policy.sites.get
        self._split_arguments = OperatorArguments(recorder.pytree).split
        self._runner = runner
        self._operators: dict[int, OperatorInfo] = {}
        # Of this step and the one before, by the autograd node's sequence number.
        self._origins: dict[int, Origin] = {}
        self._earlier_origins: dict[int, Origin] = {}
        # The ids of storages that were allocated and have not been written to.
        self._uninitialised: set[int] = set()
        self._clock.on_step_begin(self._begin_step)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does the same at no cost per call

    @calls_the_job
    @compat.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.has_function_modes():
            # The job has reached this operator past its function modes, as `Tensor.set_` does, and so must we.
            with compat.without_torch_function():
                return self.__torch_dispatch__(func, types, args, kwargs)
        recorder = self._recorder
        kwargs = kwargs or {}
        if types:
            if compat.is_being_traced() or any(issubclass(tensor_type, compat.FakeTensor) for tensor_type in types):
                return func(*args, **kwargs)
            if any(tensor_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for tensor_type in types):
                # A subclass goes first, and we see the operators that it runs on its inner tensors.
                return NotImplemented
        if compat.tracing_state():
            return call_traced_operator(func, args, kwargs)
        begun = None
        if self._policy.follows_operators:
            try:
                begun = self._before(func, args, kwargs)
            except Exception as error:
                recorder.diagnostics.fail("operator inputs", error, ("operators",))
        elif self._policy.is_paused:
            self._note_skipped(args)
        try:
            if self._runner and (operator := self._operator(func)).computes and not compat.is_being_traced():
                call = begun and begun[1]
                output = self._runner(operator.name, call, func, args, kwargs)
            else:
                output = call_operator(func, args, kwargs)
        except BaseException as error:
            if begun is not None:
                recorder.exceptions.note(error, begun[1])
            raise
        if begun is not None:
            try:
                self._after(*begun, output)
            except Exception as error:
                recorder.diagnostics.fail("operator outputs", error, ("operators",))
        return output

    def _before(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Begun | None:
        operator = self._operator(func)
        if not operator.is_recorded or compat.is_being_traced():
            return None
        begun = self._begin(operator, args, kwargs)
        if begun is None:
            return None
        call, tensors = begun
        if not operator.is_ordinary or self._needs_slow_path():
            return self._record_inputs(operator, call, tensors)
        if self._policy.wants_inputs:
            self._writer.record_all(call, "input", tensors)
        return operator, call, [], []

    def _note_skipped(self, args: tuple[Any, ...]) -> None:
        """Operators that are no part of a pass, a loss or an update, as in data loading, take no signal away."""
        with compat.without_torch_function():
            needs_gradient = any(isinstance(value, _Tensor) and value.requires_grad for value in args)
        if current_phase(self._recorder) != USER or (needs_gradient and torch.is_grad_enabled()):
            self._recorder.coverage.miss(("operators",))

    def _operator(self, func: Any) -> OperatorInfo:
        """By id, since an operator's hash is a call into Python. `OperatorInfo` keeps it alive."""
        return self._operators.get(id(func)) or self._operators.setdefault(id(func), describe_operator(func))

    def _needs_slow_path(self) -> bool:
        """Whether a tensor may be unsafe to read, or may have to be saved."""
        return bool(self._uninitialised or self._recorder.communication.pending or self._policy.saves_overflows)

    def _record_inputs(self, operator: OperatorInfo, call: Call, tensors: SlotTensors) -> Begun:
        inputs = []
        mutated = []
        for slot, tensor in tensors:
            argument = slot.partition(".")[0]
            if argument in operator.mutated:
                mutated.append((slot, tensor))
            if not self._policy.wants_inputs:
                continue
            if argument in operator.overwritten:
                self._record(operator, call, "overwritten", slot, tensor)
                continue
            written = self._record(operator, call, "input", slot, tensor)
            if written:
                if argument in operator.mutated:
                    written = self._snapshot(written)
                inputs.append(written)
        return operator, call, inputs, mutated

    def _begin(
        self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, SlotTensors] | None:
        """Journal the call, if it is wanted. Returns it, with its tensors."""
        phase = current_phase(self._recorder)
        if phase == BACKWARD:
            return self._begin_in_backward(operator, args, kwargs)
        if not self._policy.admits_operator(operator.name):
            if self._policy.holds_calls:
                self._note_skipped(args)
            return None
        module_call = self._context.module
        if module_call:
            module = module_call.site.name
            microbatch = module_call.microbatch
        else:
            module = None
            microbatch = self._clock.microbatch
        site = self._site("op", operator.name, module)
        stack = self._modules.stack(sys._getframe(3))  # the caller of `__torch_dispatch__`
        journalled = None
        seq = -1
        if site.is_selected and (self._policy.wants_forward or phase > BACKWARD):
            tensors, arguments = self._split_arguments(operator, args, kwargs, None)
            call = self._writer.begin(site, phase, microbatch, stack, arguments)
            journalled = (call, tensors)
            seq = call.seq
        # Autograd has made this operator's node already. Later operators that make none see the same number.
        number = compat.sequence_number() - 1
        if number not in self._origins and len(self._origins) < MAX_ORIGINS:
            self._origins[number] = (module, microbatch, stack, seq)
        return journalled

    def _begin_in_backward(
        self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, SlotTensors] | None:
        """The call takes its module and stack from the forward operator that made the running autograd node."""
        node = compat.current_node()
        node_name = ""
        origin = None
        if node is not None:
            node_name = type(node).__name__
            number = node._sequence_nr()
            origin = self._origins.get(number) or self._earlier_origins.get(number)
        if not self._policy.wants_backward:
            return None
        if origin is None:
            if self._policy.holds_calls:
                self._note_skipped(args)
                return None
            if self._recorder.capture.scope:
                return None
            origin = (None, self._clock.microbatch, self._backward_stack(), -1)
        module, microbatch, stack, forward_call = origin
        site = self._site("op", operator.name, module)
        if not site.is_selected:
            return None
        tensors, arguments = self._split_arguments(operator, args, kwargs, node_name)
        return self._writer.begin(site, BACKWARD, microbatch, stack, arguments, forward_call), tensors

    def _backward_stack(self) -> int:
        call = self._context.call
        return call.stack if call else 0

    def _after(
        self, operator: OperatorInfo, call: Call, inputs: list[Written], mutated: SlotTensors, output: Any
    ) -> None:
        recorder = self._recorder
        if type(output) is _Tensor and operator.is_ordinary and not self._needs_slow_path():
            if self._policy.wants_outputs:
                self._writer.put(call, "output", "", output)
            return
        tensors = recorder.pytree.value(output)[0]
        if mutated:
            returned = {id(tensor) for _, tensor in tensors}
            tensors += [(slot, tensor) for slot, tensor in mutated if id(tensor) not in returned]
        if operator.allocates:
            self._uninitialised.update(recorder.reader.storage_id(tensor) for _, tensor in tensors)
        if self._policy.wants_outputs:
            outputs = [self._record(operator, call, "output", slot, tensor) for slot, tensor in tensors]
            if self._policy.saves_overflows and not operator.only_fills:
                recorder.overflows.save_if_origin(call, inputs, list(filter(None, outputs)))

    def _record(self, operator: OperatorInfo, call: Call, role: str, slot: str, tensor: Any) -> Written | None:
        """Returns what was written only if an overflow may have to be saved."""
        recorder = self._recorder
        reason = None
        if operator.workspace == (role, slot):
            reason = "workspace"
        elif self._uninitialised:
            storage = recorder.reader.storage_id(tensor)
            if storage in self._uninitialised:
                if operator.is_view or operator.allocates or role == "overwritten":
                    reason = "uninitialised"
                else:
                    self._uninitialised.discard(storage)
        if reason is None and recorder.communication.pending and self._open_calls.is_in_flight(tensor):
            reason = "its collective has not completed"
        if reason:
            self._writer.record(call, role, slot, tensor, self._writer.unread(tensor, reason))
        elif self._policy.saves_overflows:
            return self._writer.record(call, role, slot, tensor)
        else:
            self._writer.put(call, role, slot, tensor)
        return None

    def _snapshot(self, written: Written) -> Written:
        """With a copy of the tensor, since the operator is about to write to it."""
        meta, _ = written.stats
        if meta.unread:
            return written
        return written._replace(tensor=self._recorder.dumper.to_array(written.tensor))

    def _begin_step(self) -> None:
        self._earlier_origins = self._origins
        self._origins = {}
        self._uninitialised.clear()
