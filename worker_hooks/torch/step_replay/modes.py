"""The dispatch modes of a replay. One follows non-finite values, one widens to float32, and both protect the job."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from probe.storage.events import ReplayOutcome, ReplayPart
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.arguments import tensors_in, written_by
from probe.worker_hooks.torch.hooks.operator_info import OperatorInfo, describe_operator
from probe.worker_hooks.torch.redispatch import call_operator
from probe.worker_hooks.torch.step_replay.kept_arguments import CannotReplayError
from probe.worker_hooks.torch.step_replay.line_tracer import Position
from probe.worker_hooks.torch.step_replay.origins import (
    Inspector,
    OperatorCall,
    Origin,
    Values,
    floats_in,
    has_low_precision,
    in_float32,
)

_MASKING = ("where", "triu", "tril", "pad", "index_put")

# The name of the module, and the line, that a frame is in.
Place = tuple[str | None, Position]


class GuardMode(compat.TorchDispatchMode):
    """Lets operators run, and afterwards undoes what they have done to the job's tensors and generators."""

    supports_higher_order_operators = True

    def __init__(self, inspector: Inspector) -> None:
        super().__init__()
        self.has_written_to_job = False
        self.has_drawn = False
        self.has_own_generator = False
        self.has_low_precision = False
        self._inspector = inspector
        self._operators: dict[int, OperatorInfo] = {}
        # The ids of the storages that the replay has made.
        self._owned: set[int] = set()
        self._undo: list[Callable[[], object]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def own(self, tensors: Iterable[torch.Tensor]) -> None:
        """These are copies, which may be written to."""
        self._owned.update(map(self._inspector.storage_id, tensors))

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        compat.push_mode_at_bottom(self)
        try:
            yield
        finally:
            compat.remove_mode(self)
            with compat.unobserved():
                while self._undo:
                    self._undo.pop()()

    @calls_the_job
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_being_traced() or any(issubclass(kind, compat.FakeTensor) for kind in types):
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        operator = self._operators.get(id(func)) or self._operators.setdefault(id(func), describe_operator(func))
        self._protect(operator, args, kwargs)
        output = self._run(operator, args, kwargs)
        given = set(map(self._inspector.storage_id, tensors_in((args, kwargs))))
        if operator.name == "aten.lift_fresh":
            given.clear()
        self._owned |= set(map(self._inspector.storage_id, tensors_in(output))) - given
        return output

    def _run(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call_operator(operator.function, args, kwargs)

    def _protect(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.has_low_precision = self.has_low_precision or has_low_precision((args, kwargs))
        self.has_drawn |= _draws(operator, args, kwargs)
        for value in (*args, *kwargs.values()):
            if isinstance(value, compat.Generator):
                self.has_own_generator = True
                state = value.get_state()
                self._undo.append(lambda generator=value, state=state: generator.set_state(state))  # type: ignore[misc]
        for tensor in _written(operator, args, kwargs):
            if self._inspector.storage_id(tensor) in self._owned or not tensor.numel():
                continue
            if operator.is_view or not operator.is_recorded:
                raise CannotReplayError(f"{operator.name} would change a tensor that outlives the pass")
            self.has_written_to_job = True
            self._undo.append(_restorer_of(tensor))


class Float32Mode(GuardMode):
    """Runs a forward pass in float32. Weights are widened as they are used, so that it takes little more memory."""

    def _run(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.is_view or operator.mutated:
            return call_operator(operator.function, args, kwargs)
        args, kwargs = tree_map(in_float32, (args, kwargs))
        return tree_map(in_float32, call_operator(operator.function, args, kwargs))


class OriginMode(GuardMode):
    """Knows, for each non-finite tensor, where its value first appeared. One that does no harm is never asked about."""

    def __init__(
        self, inspector: Inspector, locate: Callable[[FrameType], Place], part: ReplayPart, batch_size: int | None
    ) -> None:
        super().__init__(inspector)
        self._locate = locate
        self._part = part
        self._batch_size = batch_size
        # Both by the id of a storage. The second has what the replay was given: its outcome and name.
        self._origins: dict[int, Origin] = {}
        self._given: dict[int, tuple[ReplayOutcome, str | None]] = {}
        # By the number of an autograd node, the forward operator that made it.
        self._places: dict[int, Place] = {}

    def label(self, tensors: Iterable[torch.Tensor], outcome: ReplayOutcome, name: str | None = None) -> None:
        """What it means if these are not finite."""
        for tensor in tensors:
            self._given[self._inspector.storage_id(tensor)] = (outcome, name)

    def origin_of(self, tensors: Any) -> Origin | None:
        """Of the worst value in a nest of tensors. None if they are finite, but for masks."""
        origin = self._worst([(tensor, self._inspector.values(tensor)) for tensor in floats_in(tensors)], None)
        return None if origin is None or origin.is_mask else origin

    def _run(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not compat.is_in_backward():
            self._places.setdefault(compat.sequence_number() - 1, self._locate(sys._getframe()))
        if operator.is_view and operator.name != "aten.lift_fresh":
            return call_operator(operator.function, args, kwargs)
        if not operator.is_recorded:
            return self._run_unread(operator, args, kwargs)
        written = _written(operator, args, kwargs)
        copies = {id(tensor): tensor.clone() for tensor in written}
        output = call_operator(operator.function, args, kwargs)
        results = floats_in(output)
        if operator.workspace is not None and operator.workspace[0] == "output":
            results = floats_in(output[: int(operator.workspace[1])])
        results += [tensor for tensor in floats_in(written) if not any(tensor is result for result in results)]
        for result in results:
            storage = self._inspector.storage_id(result)
            values = Values() if operator.allocates else self._inspector.values(result)
            if not values.is_finite:
                self._origins[storage] = self._explain(operator, (args, kwargs), copies, result, values)
            elif id(result) not in copies:
                self._origins.pop(storage, None)
                self._given.pop(storage, None)
        return output

    def _run_unread(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A collective's results can't be read yet. What is wrong in them is this rank's only if it has put it in."""
        tensors = floats_in((args, kwargs))
        if (
            not tensors
            or operator.name.endswith(("wait_tensor", "_wrap_tensor_autograd"))
            or "c10d" not in operator.name
        ):
            return call_operator(operator.function, args, kwargs)
        known = [tensor for tensor in tensors if self._inspector.storage_id(tensor) in self._origins]
        origin = self.origin_of(known) or Origin("received", self._current_part())
        output = call_operator(operator.function, args, kwargs)
        for result in floats_in(output) or tensors:
            self._origins[self._inspector.storage_id(result)] = origin
        return output

    def _explain(
        self,
        operator: OperatorInfo,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        copies: dict[int, torch.Tensor],
        result: torch.Tensor,
        values: Values,
    ) -> Origin:
        """`copies` hold, by id, what was in the arguments that the operator has written to."""
        inputs = [
            (tensor, self._inspector.values(copies.get(id(tensor), tensor))) for tensor in read_by(operator, *arguments)
        ]
        origin = self._worst(inputs, operator)
        if origin is None or (origin.is_mask and values.is_broken):
            origin = self._new_origin("operator", operator, values)
            origin.inputs = [given for _, given in inputs]
            origin.is_mask = not values.is_broken and _makes_masks(operator, values)
            if not origin.is_mask and hasattr(operator.function, "_schema"):
                before = tree_map_only(torch.Tensor, lambda tensor: copies.get(id(tensor), tensor), arguments)
                origin.call = OperatorCall(operator.function, *before)
        if origin.samples is None and not origin.is_mask:
            origin.samples = self._inspector.bad_samples(result, self._batch_size)
        return origin

    def _worst(self, tensors: list[tuple[torch.Tensor, Values]], user: OperatorInfo | None) -> Origin | None:
        """What the replay has made counts before what it was given: the first run may have spoilt a buffer."""
        origins = [self._look_up(tensor, values, user) for tensor, values in tensors if not values.is_finite]
        return min(origins, key=lambda origin: (origin.is_mask, origin.outcome != "operator"), default=None)

    def _look_up(self, tensor: torch.Tensor, values: Values, user: OperatorInfo | None) -> Origin:
        storage = self._inspector.storage_id(tensor)
        if storage not in self._origins:
            outcome, name = self._given.get(storage, ("before", None))
            origin = self._origins[storage] = self._new_origin(outcome, user, values)
            origin.module = name or origin.module
            origin.is_mask = not values.is_broken and (outcome != "before" or _is_otherwise_zero(values))
            origin.samples = () if outcome == "stored" else self._inspector.bad_samples(tensor, self._batch_size)
        return self._origins[storage]

    def _new_origin(self, outcome: ReplayOutcome, operator: OperatorInfo | None, values: Values) -> Origin:
        origin = Origin(outcome, self._current_part(), operator=operator and operator.name, values=values)
        origin.module, origin.position = self._locate(sys._getframe())
        if origin.part == "backward" and (node := compat.current_node()) is not None:
            origin.node = type(node).__name__
            origin.module, forward_position = self._places.get(node._sequence_nr(), (None, Position()))
            # A hook or a custom function has lines of its own.
            if origin.position.source is None:
                origin.position = forward_position
        return origin

    def _current_part(self) -> ReplayPart:
        """A checkpoint's recompute runs inside the backward pass, with gradients on."""
        return "backward" if compat.is_in_backward() and not torch.is_grad_enabled() else self._part


def _written(operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if operator.mutated:
        return written_by(operator.function, (args, kwargs))
    # Their schemas don't say that they update the running statistics.
    if operator.name.endswith("batch_norm"):
        return tensors_in(args[3:5])
    return []


def read_by(operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that can hold a NaN, and whose values it uses."""
    if operator.name == "aten.lift_fresh" or operator.name.endswith("_like"):
        return []
    unread = set(operator.overwritten)
    if operator.workspace is not None and operator.workspace[0] == "input":
        unread.add(operator.workspace[1])
    named = [*zip(map(str, range(len(args))), args, strict=True), *kwargs.items()]
    return floats_in([value for name, value in named if name not in unread])


def _draws(operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Fused attention has the tag even without dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator.function, "tags", ()):
        return False
    names = [argument.name for argument in operator.function._schema.arguments]
    return "dropout_p" not in names or bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))


def _makes_masks(operator: OperatorInfo, values: Values) -> bool:
    return operator.only_fills or any(word in operator.name for word in _MASKING) or _is_otherwise_zero(values)


def _is_otherwise_zero(values: Values) -> bool:
    statistics = values.statistics
    return values.numel > 1 and statistics.num_zero + statistics.num_neg_inf == values.numel


def _restorer_of(tensor: torch.Tensor) -> Callable[[], None]:
    """The mode is below the key that counts versions, so this sees the one from before the write."""
    version = None if tensor.is_inference() else tensor._version
    saved = tensor.clone()

    def restore() -> None:
        with torch.inference_mode(version is None):
            tensor.detach().copy_(saved)
        if version is not None:
            compat.set_version(tensor, version)

    return restore
