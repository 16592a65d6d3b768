"""Level `op`: a dispatch mode that records every operator, and passes it on unchanged."""

import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from probe.worker_hooks.calls import BACKWARD, USER, Call
from probe.worker_hooks.capture.pytree import Found
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.collectives import Collectives, current_phase
from probe.worker_hooks.torch.hooks.modules import TorchModules
from probe.worker_hooks.writer import Written

MAX_REMEMBERED = 1_000_000
MAX_TEXTS = 20_000
_SLOTS = [str(index) for index in range(64)]
_Tensor = torch.Tensor

_UNRECORDED_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "profiler", "prim")
_ALLOCATING = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_")
_OVERWRITING = (
    *("copy_", "fill_", "zero_", "set_", "resize_", "resize_as_", "_foreach_copy_", "_foreach_zero_"),
    *("normal_", "uniform_", "bernoulli_", "random_", "exponential_"),
)
# Outputs, and the arguments that take them back, which hold more memory than the operator writes.
_WORKSPACES = {
    "mkldnn_rnn_layer": ("output", "3"),
    "mkldnn_rnn_layer_backward": ("input", "22"),
    "_ctc_loss": ("output", "1"),
    "_ctc_loss_backward": ("input", "6"),
    "_cudnn_rnn": ("output", "3"),
}


class Operator(NamedTuple):
    function: Any
    name: str
    is_recorded: bool = True
    is_view: bool = False
    allocates: bool = False
    # By position and by name.
    mutated: frozenset[str] = frozenset()
    overwritten: frozenset[str] = frozenset()
    workspace: tuple[str, str] | None = None
    # It only reads its inputs and fills its outputs.
    is_ordinary: bool = False
    # Its tensors are all positional arguments of their own.
    is_flat: bool = False

    @property
    def computes(self) -> bool:
        only_moves = self.is_view or self.allocates or self.name.endswith(("set_", "resize_as_"))
        return self.is_recorded and not only_moves and self.workspace is None


# The forward operator that made an autograd node: its module, microbatch, stack and call.
Origin = tuple[str | None, int, int, int]
# A call, its inputs if an overflow may have to be saved, and the arguments that it writes to.
Begun = tuple[Operator, Call, list[Written], Found]
# Takes an operator's name, its call, the operator and its arguments, and returns its result.
Runner = Callable[[str, Call | None, Any, Any, Any], Any]


def _describe(function: Any) -> Operator:
    schema = getattr(function, "_schema", None)
    if schema is None or not isinstance(function, torch._ops.OpOverload):  # a higher-order operator
        return Operator(function, f"higher_order.{function.name()}")
    namespace, _, name = schema.name.partition("::")
    mutated, overwritten = set(), set()
    for index, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            mutated |= {str(index), argument.name}
            if argument.is_out or (index == 0 and name in _OVERWRITING):
                overwritten |= {str(index), argument.name}
    is_view = function.is_view or torch.Tag.inplace_view in function.tags or name in ("_unsafe_view", "_reshape_alias")
    kinds = [(str(argument.type), argument.kwarg_only) for argument in schema.arguments]
    return Operator(
        function,
        f"{namespace}.{name}",
        namespace not in _UNRECORDED_NAMESPACES,
        is_view,
        name in _ALLOCATING,
        frozenset(mutated),
        frozenset(overwritten),
        _WORKSPACES.get(name),
        not (mutated or name in _ALLOCATING or name in _WORKSPACES),
        namespace == "aten"
        and not any("Storage" in kind or ("Tensor" in kind and (named or "List" in kind)) for kind, named in kinds),
    )


class Operators(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, recorder: Recorder, modules: TorchModules, collectives: Collectives, instead: Runner | None = None
    ) -> None:
        super().__init__()
        self._recorder, self._modules, self._collectives = recorder, modules, collectives
        self._policy = recorder.policy
        self._writer = recorder.writer
        self._context = recorder.context
        self._clock = recorder.clock
        self._site = recorder.policy.sites.get
        # A task's own way to run each operator that computes something. It gets a call for those that are selected.
        self._instead = instead
        self._operators: dict[int, Operator] = {}
        self._texts: dict[tuple[str, str | None, str | None], str] = {}
        self._origins: dict[int, Origin] = {}
        self._earlier_origins: dict[int, Origin] = {}
        self._uninitialised: set[int] = set()
        self._clock.on_step_begin(self._begin_step)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does the same at no cost per call

    @compat.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if types:
            if any(issubclass(each, compat.FakeTensor) for each in types):
                return func(*args, **kwargs)
            if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
                # A subclass goes first, and we see the operators that it runs on its inner tensors.
                return NotImplemented
        begun = None
        if self._policy.follows_operators:
            try:
                begun = self._before(func, args, kwargs)
            except Exception as error:
                recorder.diagnostics.fail("operator inputs", error, ("operators",))
        elif self._policy.is_paused:
            self._note_skipped(args)
        try:
            if self._instead and (operator := self._operator(func)).computes and not compat.is_being_traced():
                output = self._instead(operator.name, begun and begun[1], func, args, kwargs)
            elif torch.is_inference_mode_enabled():
                output = compat.call_operator(func, args, kwargs)
            else:
                output = func(*args, **kwargs)
        except BaseException as error:
            if begun is not None:
                recorder.diagnostics.note_raised(error, begun[1])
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
        call, found = begun
        if not operator.is_ordinary or self._needs_care():
            return self._record_inputs(operator, call, found)
        if self._policy.wants_inputs:
            self._writer.record_all(call, "input", found)
        return operator, call, [], []

    def _note_skipped(self, args: tuple[Any, ...]) -> None:
        """Operators that are no part of a pass, a loss or an update, as in data loading, take no signal away."""
        with compat.without_torch_function():
            needs_gradient = any(isinstance(value, _Tensor) and value.requires_grad for value in args)
        if current_phase(self._recorder) != USER or (needs_gradient and torch.is_grad_enabled()):
            self._recorder.coverage.miss(("operators",))

    def _operator(self, func: Any) -> Operator:
        """By id, since an operator's hash is a call into Python. `Operator` keeps it alive."""
        return self._operators.get(id(func)) or self._operators.setdefault(id(func), _describe(func))

    def _needs_care(self) -> bool:
        return bool(self._uninitialised or self._recorder.communication.pending or self._policy.saves_overflows)

    def _record_inputs(self, operator: Operator, call: Call, found: Found) -> Begun:
        inputs, mutated = [], []
        for slot, tensor in found:
            argument = slot.partition(".")[0]
            if argument in operator.mutated:
                mutated.append((slot, tensor))
            if self._policy.wants_inputs:
                role = "overwritten" if argument in operator.overwritten else "input"
                written = self._record(operator, call, role, slot, tensor)
                if written and role == "input":
                    inputs.append(self._snapshot(written) if argument in operator.mutated else written)
        return operator, call, inputs, mutated

    def _begin(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Found] | None:
        recorder = self._recorder
        phase, inside = current_phase(recorder), self._context.module
        if phase == BACKWARD:
            return self._begin_in_backward(operator, args, kwargs)
        if not self._policy.in_scope:
            if self._policy.holds_calls:
                self._note_skipped(args)
            return None
        site = self._site("op", operator.name, inside.site.name if inside else None)
        microbatch = inside.microbatch if inside else self._clock.microbatch
        stack = self._modules.stack(sys._getframe(3))
        if site.is_selected and (self._policy.wants_forward or phase > BACKWARD):
            found, arguments = self._arguments(operator, args, kwargs, None)
            call = self._writer.begin(site, phase, microbatch, stack, arguments)
        else:
            call, found = Call(-1, site, phase, microbatch, stack), []
        # Autograd has made this operator's node already. Later operators that make none see the same number.
        number = compat.sequence_number() - 1
        if number not in self._origins and len(self._origins) < MAX_REMEMBERED:
            self._origins[number] = (inside.site.name if inside else None, call.microbatch, stack, call.seq)
        return None if call.seq < 0 else (call, found)

    def _begin_in_backward(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, Found] | None:
        recorder, node, origin = self._recorder, compat.current_node(), None
        if node is not None:
            number = node._sequence_nr()
            origin = self._origins.get(number) or self._earlier_origins.get(number)
        if not self._policy.wants_backward:
            return None
        if origin is None and self._policy.holds_calls:
            self._note_skipped(args)
            return None
        if origin is None and recorder.capture.scope:
            return None
        module, microbatch, stack, forward_call = origin or (None, self._clock.microbatch, self._backward_stack(), -1)
        site = self._site("op", operator.name, module)
        if not site.is_selected:
            return None
        found, arguments = self._arguments(operator, args, kwargs, type(node).__name__ if node is not None else "")
        return self._writer.begin(site, BACKWARD, microbatch, stack, arguments, forward_call), found

    def _backward_stack(self) -> int:
        call = self._context.call
        return call.stack if call else 0

    def _arguments(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], node: str | None
    ) -> tuple[Found, str]:
        """Most calls repeat, and their `repr` finds the text much sooner than a walk makes it."""
        key = None
        if operator.is_flat and len(args) <= len(_SLOTS):
            found, others = [], []
            for slot, value in zip(_SLOTS, args, strict=False):
                if isinstance(value, _Tensor):
                    found.append((slot, value))
                    value = ...
                others.append(value)
            key = (repr(others), repr(kwargs) if kwargs else None, node)
            if text := self._texts.get(key):
                return found, text
        found, text = self._recorder.pytree.arguments(args, kwargs)
        text = text if node is None else f'{text[:-1]},"node":{json.dumps(node)}}}'
        if key:
            if len(self._texts) >= MAX_TEXTS:
                self._texts.clear()
            self._texts[key] = text
        return found, text

    def _after(self, operator: Operator, call: Call, inputs: list[Written], mutated: Found, output: Any) -> None:
        recorder = self._recorder
        if type(output) is _Tensor and operator.is_ordinary and not self._needs_care():
            if self._policy.wants_outputs:
                self._writer.put(call, "output", "", output)
            return
        found = recorder.pytree.value(output)[0]
        if mutated:
            returned = {id(tensor) for _, tensor in found}
            found += [(slot, tensor) for slot, tensor in mutated if id(tensor) not in returned]
        if operator.allocates:
            self._uninitialised.update(recorder.reader.storage_id(tensor) for _, tensor in found)
        if self._policy.wants_outputs:
            outputs = [self._record(operator, call, "output", slot, tensor) for slot, tensor in found]
            if self._policy.saves_overflows and not _only_fills(operator):
                recorder.overflows.save_if_origin(call, inputs, list(filter(None, outputs)))

    def _record(self, operator: Operator, call: Call, role: str, slot: str, tensor: Any) -> Written | None:
        """Returns what was written only if an overflow may have to be saved."""
        recorder, reason = self._recorder, None
        if operator.workspace == (role, slot):
            reason = "workspace"
        elif self._uninitialised and (storage := recorder.reader.storage_id(tensor)) in self._uninitialised:
            if operator.is_view or operator.allocates or role == "overwritten":
                reason = "uninitialised"
            else:
                self._uninitialised.discard(storage)
        if reason is None and recorder.communication.pending and self._collectives.is_in_flight(tensor):
            reason = "its collective has not completed"
        if reason:
            self._writer.record(call, role, slot, tensor, self._writer.unread(tensor, reason))
        elif self._policy.saves_overflows:
            return self._writer.record(call, role, slot, tensor)
        else:
            self._writer.put(call, role, slot, tensor)
        return None

    def _snapshot(self, written: Written) -> Written:
        unread = written.stats[0].unread
        return written if unread else written._replace(tensor=self._recorder.dumper.to_array(written.tensor))

    def _begin_step(self) -> None:
        self._earlier_origins, self._origins = self._origins, {}
        self._uninitialised.clear()


def _only_fills(operator: Operator) -> bool:
    return any(word in operator.name for word in ("fill", "full", "scalar_tensor", "lift_fresh"))
