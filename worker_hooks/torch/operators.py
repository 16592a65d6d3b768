"""Level `op`: a dispatch mode that records every operator, and passes it on unchanged."""

import sys
from typing import Any, NamedTuple

import torch

from ..recorder import BACKWARD, Call, Recorder, Written
from ..values import Found
from . import private
from .collectives import Collectives, current_phase
from .modules import Modules

MAX_REMEMBERED = 1_000_000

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
    name: str
    is_recorded: bool
    is_view: bool
    allocates: bool
    # By position and by name.
    mutated: frozenset[str]
    overwritten: frozenset[str]
    workspace: tuple[str, str] | None


class Origin(NamedTuple):
    """The forward operator that made an autograd node."""

    module: Call | None
    call: Call


def _describe(function: Any) -> Operator:
    schema = getattr(function, "_schema", None)
    if schema is None or not isinstance(function, torch._ops.OpOverload):  # a higher-order operator
        return Operator(f"higher_order.{function.name()}", True, False, False, frozenset(), frozenset(), None)
    namespace, _, name = schema.name.partition("::")
    mutated, overwritten = set(), set()
    for index, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            mutated |= {str(index), argument.name}
            if argument.is_out or (index == 0 and name in _OVERWRITING):
                overwritten |= {str(index), argument.name}
    is_view = function.is_view or name in ("_unsafe_view", "_reshape_alias")
    return Operator(
        f"{namespace}.{name}",
        namespace not in _UNRECORDED_NAMESPACES,
        is_view,
        name in _ALLOCATING,
        frozenset(mutated),
        frozenset(overwritten),
        _WORKSPACES.get(name),
    )


class Operators(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, modules: Modules, collectives: Collectives) -> None:
        super().__init__()
        self._recorder, self._modules, self._collectives = recorder, modules, collectives
        self._operators: dict[Any, Operator] = {}
        self._origins: dict[int, Origin] = {}
        self._earlier_origins: dict[int, Origin] = {}
        self._uninitialised: set[int] = set()
        recorder.step_listeners.append(self._begin_step)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does the same at no cost per call

    @private.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if types:
            if any(issubclass(each, private.FakeTensor) for each in types):
                return func(*args, **kwargs)
            if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
                # A subclass goes first, and we see the operators that it runs on its inner tensors.
                return NotImplemented
        begun = None
        if recorder.is_active:
            try:
                begun = self._before(func, args, kwargs)
            except Exception as error:
                recorder.fail("operator inputs", error)
        try:
            if torch.is_inference_mode_enabled():
                output = private.call_with_view_tracking(func, args, kwargs)
            else:
                output = func(*args, **kwargs)
        except BaseException as error:
            if begun is not None:
                recorder.note_raised(error, begun[1])
            raise
        if begun is not None:
            try:
                self._after(*begun, output)
            except Exception as error:
                recorder.fail("operator outputs", error)
        return output

    def _before(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Operator, Call, list[Written], Found] | None:
        recorder = self._recorder
        operator = self._operators.get(func) or self._operators.setdefault(func, _describe(func))
        if not operator.is_recorded or private.is_being_traced():
            return None
        begun = self._begin(operator, args, kwargs)
        if begun is None:
            return None
        call, found = begun
        inputs, mutated = [], []
        for slot, tensor in found:
            argument = slot.partition(".")[0] if operator.mutated else ""
            if argument in operator.mutated:
                mutated.append((slot, tensor))
            if recorder.wants_inputs:
                role = "overwritten" if argument in operator.overwritten else "input"
                written = self._record(operator, call, role, slot, tensor)
                if role == "input":
                    inputs.append(written)
        if recorder.keeper.wants_births and mutated:
            inputs = [self._snapshot(each) if any(each.tensor is t for _, t in mutated) else each for each in inputs]
        return operator, call, inputs, mutated

    def _begin(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Found] | None:
        recorder = self._recorder
        phase, inside = current_phase(recorder), recorder.thread.module
        node = private.current_node() if phase == BACKWARD else None
        origin = None
        if node is not None:
            number = node._sequence_nr()
            origin = self._origins.get(number) or self._earlier_origins.get(number)
            inside = origin.module if origin else None
        site = recorder.site("op", operator.name, inside.site.name if inside else None)
        if phase == BACKWARD:
            is_in_scope = recorder.capture.scope is None or origin is not None
            if not (site.is_selected and recorder.wants_backward and is_in_scope):
                return None
            found, arguments = recorder.walker.arguments(args, kwargs)
            arguments = f'{arguments[:-1]},"node":"{_node_name(node)}"}}'
            if origin is None:
                stack = recorder.stacks.number(sys._getframe(3))
                return recorder.begin(site, phase, recorder.microbatch, stack, arguments), found
            forward = origin.call
            return recorder.begin(site, phase, forward.microbatch, forward.stack, arguments, forward.seq), found
        if not recorder.in_scope:
            return None
        microbatch = inside.microbatch if inside else recorder.microbatch
        stack = self._modules.stack(sys._getframe(3))
        call, found = Call(-1, site, phase, microbatch, stack), []
        if site.is_selected and (recorder.wants_forward or phase > BACKWARD):
            found, arguments = recorder.walker.arguments(args, kwargs)
            call = recorder.begin(site, phase, microbatch, stack, arguments)
        if len(self._origins) < MAX_REMEMBERED:
            # Autograd has made this operator's node already. Later operators that make none see the same number.
            self._origins.setdefault(private.sequence_number() - 1, Origin(inside, call))
        return None if call.seq < 0 else (call, found)

    def _after(self, operator: Operator, call: Call, inputs: list[Written], mutated: Found, output: Any) -> None:
        recorder = self._recorder
        found = recorder.walker.value(output)[0]
        returned = {id(tensor) for _, tensor in found}
        found += [(slot, tensor) for slot, tensor in mutated if id(tensor) not in returned]
        if operator.allocates:
            self._uninitialised.update(recorder.reader.storage_id(tensor) for _, tensor in found)
        if recorder.wants_outputs:
            outputs = [self._record(operator, call, "output", slot, tensor) for slot, tensor in found]
            if recorder.keeper.wants_births and not _only_fills(operator):
                recorder.keeper.save_if_born(call, inputs, outputs)

    def _record(self, operator: Operator, call: Call, role: str, slot: str, tensor: Any) -> Written:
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
        return recorder.record(call, role, slot, tensor, recorder.unread(tensor, reason) if reason else None)

    def _snapshot(self, written: Written) -> Written:
        unread = written.reading[0].unread
        return written if unread else written._replace(tensor=self._recorder.keeper.to_array(written.tensor))

    def _begin_step(self) -> None:
        self._earlier_origins, self._origins = self._origins, {}
        self._uninitialised.clear()


def _only_fills(operator: Operator) -> bool:
    return any(word in operator.name for word in ("fill", "full", "scalar_tensor", "lift_fresh"))


def _node_name(node: Any) -> str:
    return "" if node is None else "".join(filter(str.isalnum, node.name().rpartition("::")[2]))
