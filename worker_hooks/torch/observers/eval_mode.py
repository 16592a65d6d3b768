"""Notices a model that is trained in eval mode, though it has layers that the mode switches off."""

import weakref
from dataclasses import dataclass

import torch
from torch import nn

from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Observer, Update

MIN_UPDATES = 3
# What modules call the rate of a dropout that they apply themselves.
_RATES = ("dropout", "attention_dropout", "drop_prob")


@dataclass
class _Modes:
    """Of a module that the loop calls."""

    has_trained_in_train_mode: bool = False
    # Since then, it has run in eval mode without gradients.
    was_evaluated: bool = False
    num_updates_in_eval_mode: int = 0
    first_step: int = 0


class EvalModeObserver(Observer):
    """A part of a model that is kept in eval mode is meant to be, so only the module that the loop calls counts."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._modes: weakref.WeakKeyDictionary[ModuleEntry, _Modes] = weakref.WeakKeyDictionary()
        # Those that have run with gradients since their last update, and whether any such pass was in train mode.
        self._passes: weakref.WeakKeyDictionary[ModuleEntry, bool] = weakref.WeakKeyDictionary()

    def before_model(self, entry: ModuleEntry, inputs: SlotTensors) -> None:
        entry = self._registry.unwrapped(entry)
        is_in_train_mode = getattr(entry.module(), "training", True)
        if torch.is_grad_enabled():
            self._passes[entry] = is_in_train_mode or self._passes.get(entry, False)
        elif not is_in_train_mode:
            self._modes.setdefault(entry, _Modes()).was_evaluated = True

    def after_update(self, update: Update) -> None:
        for entry, is_in_train_mode in list(self._passes.items()):
            if (entry.model or entry) not in update.models:
                continue
            del self._passes[entry]
            modes = self._modes.get(entry)
            if modes is None:
                modes = self._modes[entry] = _Modes()
            if is_in_train_mode:
                self._note_train_mode(modes)
                continue
            if not modes.num_updates_in_eval_mode:
                modes.first_step = self._clock.step
            modes.num_updates_in_eval_mode += 1
            if modes.num_updates_in_eval_mode == MIN_UPDATES:
                self._judge(entry, modes, update)

    def _note_train_mode(self, modes: _Modes) -> None:
        modes.has_trained_in_train_mode = True
        modes.was_evaluated = False
        modes.num_updates_in_eval_mode = 0

    def _judge(self, entry: ModuleEntry, modes: _Modes, update: Update) -> None:
        module = entry.module()
        if module is None:
            return
        updated = {id(parameter) for _, parameter in update.parameters if parameter.requires_grad}
        if updated.isdisjoint(map(id, nn.Module.parameters(module))):
            return
        idle = {name: inner for name, inner in nn.Module.named_modules(module) if _is_switched_off(inner)}
        has_batch_norm = any(isinstance(inner, compat.BatchNorm) for inner in idle.values())
        # Eval mode is also the usual way to freeze running statistics.
        is_left_over = modes.has_trained_in_train_mode and modes.was_evaluated
        if idle and (is_left_over or not has_batch_norm):
            name = entry.site.name
            names = [f"{name}.{key}".rstrip(".") for key in idle]
            self._observations.report("eval mode", name, modes.first_step, names=names)


def _is_switched_off(module: nn.Module) -> bool:
    if module.training:
        return False
    if isinstance(module, compat.BatchNorm):
        return module.track_running_stats
    if isinstance(module, compat.Dropout):
        return module.p > 0
    rates = [vars(module).get(name) for name in _RATES]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
