"""Notices a `load_state_dict` that has no effect: it matches no key, or what it loads is overwritten."""

import functools
import math
import weakref
from dataclasses import dataclass, field

import torch
from torch import nn

from probe.storage import events
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Loaded, Observer, PerObject, Update, sample_of
from probe.worker_hooks.torch.observers.weight_resets import is_replaced

# A job may save up so many loads that are followed, and earns one in every so many steps.
MAX_LOADS = 16
STEPS_PER_LOAD = 100
# Libraries load a large model a layer at a time, and those loads come before any step.
MAX_LOADS_AT_START = 10_000
MAX_STEPS_FOLLOWED = 16
MAX_KEYS = 3


@dataclass
class _Load:
    """What is known of a module's last load."""

    step: int = 0
    source: str | None = None
    # By the parameter's key: its id, and its loaded value.
    weights: dict[str, tuple[int, Reading]] = field(default_factory=dict)
    # It has loaded nothing.
    is_void: bool = False
    unmatched_keys: list[str] = field(default_factory=list)
    # One parameter's key, and its value before the load.
    sample: tuple[str, Reading] | None = None
    received_shapes: set[tuple[int, ...] | None] = field(default_factory=set)
    has_run: bool = False
    # An optimizer that does not hold the sample has made an update since.
    has_foreign_update: bool = False


class LoadObserver(Observer):
    """It compares what was loaded with the weights of the next forward pass, and of the pass after the next update."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry, parameters: TorchParameters) -> None:
        super().__init__(recorder, registry)
        self._parameters = parameters
        self._loads = PerObject(_Load)
        # By a parameter's id. A part of a model may be loaded after the whole, or before it.
        self._last_loads: weakref.WeakValueDictionary[int, _Load] = weakref.WeakValueDictionary()
        self._num_loads = 0
        self._has_run_model = False
        self._sample_before: tuple[str, Reading] | None = None

    def before_load(self, module: nn.Module) -> None:
        self._sample_before = None
        if self._has_budget():
            parameters = _parameters_of(module)
            if key := sample_of(parameters.items()):
                self._sample_before = (key, self._observations.read(parameters[key]))

    def after_load(self, module: nn.Module, loaded: Loaded) -> None:
        earlier = self._loads.pop(module)
        if not self._has_budget():
            # It may take the place of any of them.
            self.on_gap()
            return
        self._num_loads += self._has_run_model
        load = self._loads[module]
        load.step = self._clock.step
        load.source = self._source(loaded.stack)
        load.sample = self._sample_before
        missing = set(loaded.missing_keys)
        load.unmatched_keys = loaded.unexpected_keys[:MAX_KEYS]
        # A checkpoint may come in parts, of which not all are for this module.
        has_loaded_before = earlier is not None and not earlier.is_void and not earlier.has_run
        load.is_void = len(loaded.unexpected_keys) >= loaded.num_keys and bool(missing) and not has_loaded_before
        with self._parameters.sharing_launches():
            for key, parameter in _parameters_of(module).items():
                if key not in missing:
                    load.weights[key] = (id(parameter), self._observations.read(parameter))
                    self._last_loads[id(parameter)] = load

    def before_model(self, entry: ModuleEntry, inputs: SlotTensors) -> None:
        self._has_run_model = True
        if not self._loads:
            return
        members = (entry.model or entry).members
        for module, load in self._loads.items():
            member = members.get(id(module))
            if member is not None and not load.has_run:
                load.has_run = True
                self._compare_with_loaded(member.site.name, module, load)
            elif member is not None and load.has_foreign_update:
                self._loads.pop(module)
                self._compare_with_unloaded(member.site.name, module, load)
            elif self._clock.step > load.step + MAX_STEPS_FOLLOWED:
                self._loads.pop(module)

    def after_update(self, update: Update) -> None:
        if not self._loads or update.is_skipped:
            return
        updated = {id(parameter) for _, parameter in update.parameters}
        for module, load in self._loads.items():
            key, _ = load.sample or (None, None)
            if key in load.weights and load.weights[key][0] not in updated and load.has_run:
                load.has_foreign_update = True
            else:
                self._loads.pop(module)

    def on_receive(self, tensors: list[torch.Tensor]) -> None:
        """A weight that is sent by another rank is meant to take the loaded one's place."""
        shapes = {tuple(tensor.shape) for tensor in tensors}
        for _, load in self._loads.items():
            if not load.has_run:
                load.received_shapes |= shapes

    def on_gap(self) -> None:
        self._loads.clear()

    def _has_budget(self) -> bool:
        if not self._has_run_model:
            return len(self._loads) < MAX_LOADS_AT_START
        num_steps = self._clock.step - self._recorder.capture.first_step
        return self._num_loads < MAX_LOADS + num_steps / STEPS_PER_LOAD

    def _compare_with_loaded(self, name: str, module: nn.Module, load: _Load) -> None:
        if load.is_void:
            sign: events.Sign = "nothing loaded" if load.unmatched_keys else "empty load"
            self._observations.report(sign, name, load.step, names=load.unmatched_keys, source=load.source)
            return
        pairs = {}
        with self._parameters.sharing_launches():
            for key, parameter in _parameters_of(module).items():
                parameter_id, loaded = load.weights.get(key, (None, None))
                if loaded is not None and parameter_id == id(parameter) and self._last_loads.get(parameter_id) is load:
                    pairs[f"{name}.{key}"] = (loaded, self._observations.read(parameter))
        judge = functools.partial(self._judge_overwritten, name, load, pairs)
        self._observations.when_read((reading for pair in pairs.values() for reading in pair), judge)

    def _judge_overwritten(self, name: str, load: _Load, pairs: dict[str, tuple[Reading, Reading]]) -> None:
        names = []
        # Training may have left the loaded values much like those that the same seed gives again.
        unloaded = load.sample[1].statistics if load.sample else None
        for parameter, (loaded, used) in pairs.items():
            before = loaded.statistics
            after = used.statistics
            is_comparable = used.is_like(loaded) and loaded.meta.shape not in load.received_shapes
            if not (before and after and is_comparable) or before.hash == after.hash:
                continue
            if is_replaced(before, after) or (unloaded and unloaded.hash == after.hash):
                names.append(parameter)
        if names:
            self._observations.report("load overwritten", name, load.step, names=names, source=load.source)

    def _compare_with_unloaded(self, name: str, module: nn.Module, load: _Load) -> None:
        assert load.sample is not None
        key, unloaded = load.sample
        parameter = _parameters_of(module).get(key)
        if parameter is None:
            return
        _, loaded = load.weights[key]
        used = self._observations.read(parameter)

        def judge() -> None:
            old, new, now = (reading.statistics for reading in (unloaded, loaded, used))
            if not (old and new and now and used.is_like(loaded) and used.is_like(unloaded)):
                return
            if 2 * math.dist(now.sketch, old.sketch) < math.dist(now.sketch, new.sketch):
                self._observations.report("load undone", name, load.step, names=[f"{name}.{key}"], source=load.source)

        self._observations.when_read([unloaded, loaded, used], judge)


def _parameters_of(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(nn.Module.named_parameters(module))
