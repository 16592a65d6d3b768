"""Notices two places in a model that held one parameter, and hold two when the model is trained."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Observer, Update
from probe.worker_hooks.torch.reader import local_part

MAX_PARAMETERS = 50_000
MAX_TIES = 1000
# Ties are looked at after a load or a new tie, and once in so many steps.
STEPS_PER_LOOK = 32


class _Place(NamedTuple):
    module: weakref.ref[nn.Module]
    key: str

    @property
    def parameter(self) -> Any:
        module = self.module()
        parameters = None if module is None else vars(module).get("_parameters")
        return parameters.get(self.key) if isinstance(parameters, dict) else None


class TieObserver(Observer):
    """It learns of a tie when it is made, or when the model is about to be loaded."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        # By a parameter's id, which may since have gone to another.
        self._first_places: dict[int, _Place] = {}
        # By the second place's module and key.
        self._ties: dict[tuple[int, str], tuple[_Place, _Place]] = {}
        self._next_look = 0

    def install(self, patches: Patches) -> None:
        @compat.never_compiled
        def hook(module: nn.Module, key: str, parameter: Any) -> None:
            if not torch.compiler.is_compiling():
                self._note(module, key, parameter)

        patches.on_undo(register_module_parameter_registration_hook(hook).remove)

    def before_load(self, module: nn.Module) -> None:
        for inner in nn.Module.modules(module):
            for key, parameter in list(self._registry.direct_tensors(inner, "parameters").items()):
                self._note(inner, key, parameter)

    def before_update(self, update: Update) -> None:
        if not self._ties or self._clock.step < self._next_look:
            return
        self._next_look = self._clock.step + STEPS_PER_LOOK
        for key, (first, second) in list(self._ties.items()):
            if first.module() is None or second.module() is None:
                self._ties.pop(key, None)
            elif _are_apart(first.parameter, second.parameter):
                self._report(first, second)

    def _note(self, module: nn.Module, key: str, parameter: Any) -> None:
        """Any thread may build a model."""
        if parameter is None:
            return
        place = _Place(weakref.ref(module), key)
        first = self._first_places.get(id(parameter))
        if first is None or first.parameter is not parameter:
            if len(self._first_places) >= MAX_PARAMETERS:
                self._first_places.clear()
            self._first_places[id(parameter)] = place
        elif first.module() is not module and len(self._ties) < MAX_TIES:
            self._ties[id(module), key] = (first, place)
            self._next_look = 0

    def _report(self, first: _Place, second: _Place) -> None:
        entries = [self._registry.known.get(id(place.module())) for place in (first, second)]
        if entries[0] is None or entries[1] is None or _model_of(entries[0]) is not _model_of(entries[1]):
            return
        names = [f"{entries[0].site.name}.{first.key}", f"{entries[1].site.name}.{second.key}"]
        self._observations.report("tie lost", " and ".join(names), self._clock.step, names=names)


def _model_of(entry: ModuleEntry) -> ModuleEntry:
    return entry.model or entry


def _are_apart(first: Any, second: Any) -> bool:
    """One that is frozen, or has another shape now, was untied on purpose."""
    if first is None or second is None or first is second:
        return False
    if not (first.requires_grad and second.requires_grad) or first.shape != second.shape:
        return False
    return compat.data_address(local_part(first)) != compat.data_address(local_part(second))
