"""The interface of an observer, and what it is shown."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from probe.worker_hooks.capture.module_registry import Location, ModuleEntry
from probe.worker_hooks.capture.parameters import Parameter
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry

T = TypeVar("T")

# The sketch of a smaller tensor has empty buckets.
MIN_SAMPLE_NUMEL = 16


class Backward(NamedTuple):
    """A backward pass that accumulates gradients."""

    roots: Sequence[Any]
    # Those that only this thread trains.
    models: list[ModuleEntry]
    stack: int
    # If not, it is compiled or builds a graph, and its nodes must be left alone.
    has_plain_graph: bool


class Update(NamedTuple):
    """A call of `optimizer.step`, or one that a loss scaler skips."""

    optimizer: Optimizer
    # As in "AdamW.step".
    name: str
    stack: int
    parameters: list[Parameter]
    models: list[ModuleEntry]
    scaler: Any
    is_skipped: bool
    # If so, the gradients may be made inside the call.
    has_closure: bool


class Observer:
    """Override the events that it needs. It must keep no tensor, module or optimizer alive, and wait for no device."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        self._recorder = recorder
        self._registry = registry
        self._clock = recorder.clock
        self._observations = recorder.observations

    def before_model(self, entry: ModuleEntry, inputs: SlotTensors) -> None:
        """A module with parameters is called, outside any other."""

    def after_model(self, entry: ModuleEntry, output: Any, random_state: dict[str, Any]) -> None:
        """`random_state` is that from before the call. After an exception, `output` is None."""

    def before_backward(self, backward: Backward) -> None: ...

    def after_backward(self) -> None: ...

    def on_autograd_grad(self) -> None:
        """Gradients are computed, and not accumulated."""

    def before_zero_grad(self, owner: nn.Module | Optimizer) -> None: ...

    def on_clip(self, name: str, limit: Any, stack: int) -> None: ...

    def before_update(self, update: Update) -> None: ...

    def after_update(self, update: Update) -> None: ...

    def before_load(self, module: nn.Module) -> None:
        """`load_state_dict` is called."""

    def after_load(self, module: nn.Module, loaded: "Loaded") -> None: ...

    def after_optimizer_load(self, optimizer: Optimizer) -> None: ...

    def on_receive(self, tensors: list[torch.Tensor]) -> None:
        """A broadcast or a receive is about to fill these."""

    def on_gap(self) -> None:
        """Events go unseen from now on, as in a pause. What spans several of them must start afresh."""

    def _source(self, stack: int) -> str | None:
        return self._recorder.stacks.source(stack)

    def _may_see_gradients(self, models: Iterable[ModuleEntry]) -> bool:
        """Another thread that trains the model could free one meanwhile."""
        return all(map(self._registry.is_trained_only_here, models))

    def _sample_weight(self, model: ModuleEntry) -> Location | None:
        """One parameter that stands for all of a model's."""
        return sample_of(self._registry.locate_parameters([model]))


class Loaded(NamedTuple):
    """What `load_state_dict` has done."""

    num_keys: int
    missing_keys: list[str]
    unexpected_keys: list[str]
    stack: int


def sample_of(named: Iterable[tuple[T, Any]]) -> T | None:
    """The name of the smallest trainable matrix, which is quick to read and starts with random values."""
    best: tuple[tuple[bool, bool, int], T] | None = None
    for name, parameter in named:
        if nn.parameter.is_lazy(parameter) or parameter.is_nested:
            continue
        numel = parameter.numel()
        is_poor = parameter.dim() < 2 or numel < MIN_SAMPLE_NUMEL
        order = (not parameter.requires_grad, is_poor, numel)
        if numel and (best is None or order < best[0]):
            best = (order, name)
    return best and best[1]


class PerObject(Generic[T]):
    """A state for each object, for as long as that lives. An optimizer or a module may have no hash."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._states: dict[int, tuple[weakref.ref[Any], T]] = {}

    def __getitem__(self, owner: object) -> T:
        key = id(owner)
        states = self._states
        if key not in states:
            states[key] = (weakref.ref(owner, lambda _: states.pop(key, None)), self._make())
        return states[key][1]

    def __len__(self) -> int:
        return len(self._states)

    def pop(self, owner: object) -> T | None:
        _, state = self._states.pop(id(owner), (None, None))
        return state

    def items(self) -> Iterator[tuple[Any, T]]:
        for reference, state in list(self._states.values()):
            owner = reference()
            if owner is not None:
                yield owner, state

    def clear(self) -> None:
        self._states.clear()
