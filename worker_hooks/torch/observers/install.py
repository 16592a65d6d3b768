"""Builds the observers, and adds the hooks that only they need."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.accumulation import AccumulationObserver
from probe.worker_hooks.torch.observers.autocast_cache import AutocastCacheObserver
from probe.worker_hooks.torch.observers.data_sources import DataSourceObserver
from probe.worker_hooks.torch.observers.eval_dropout import EvalDropoutObserver
from probe.worker_hooks.torch.observers.eval_mode import EvalModeObserver
from probe.worker_hooks.torch.observers.gradient_reuse import GradientReuseObserver
from probe.worker_hooks.torch.observers.learning_rate import LearningRateObserver
from probe.worker_hooks.torch.observers.loads import LoadObserver
from probe.worker_hooks.torch.observers.loss_form import LossFormObserver
from probe.worker_hooks.torch.observers.missing_step import MissingStepObserver
from probe.worker_hooks.torch.observers.observer import Loaded, Observer
from probe.worker_hooks.torch.observers.optimizer_start import OptimizerStartObserver
from probe.worker_hooks.torch.observers.received_weights import ReceivedWeightsObserver
from probe.worker_hooks.torch.observers.scaled_clip import ScaledClipObserver
from probe.worker_hooks.torch.observers.step_counts import StepCountObserver
from probe.worker_hooks.torch.observers.ties import TieObserver
from probe.worker_hooks.torch.observers.token_weights import TokenWeightObserver
from probe.worker_hooks.torch.observers.trainables import TrainableObserver
from probe.worker_hooks.torch.observers.unshifted_labels import UnshiftedLabelObserver
from probe.worker_hooks.torch.observers.weight_resets import WeightResetObserver

_EVENTS = [name for name in vars(Observer) if not name.startswith("_")]
_WITHOUT_HOOKS = (
    AccumulationObserver,
    AutocastCacheObserver,
    EvalModeObserver,
    GradientReuseObserver,
    LearningRateObserver,
    LossFormObserver,
    MissingStepObserver,
    ReceivedWeightsObserver,
    ScaledClipObserver,
    StepCountObserver,
    UnshiftedLabelObserver,
)


def install(recorder: Recorder, registry: TorchModuleRegistry, parameters: TorchParameters, patches: Patches) -> None:
    data_sources = DataSourceObserver(recorder, registry)
    data_sources.install(patches)
    ties = TieObserver(recorder, registry)
    ties.install(patches)
    eval_dropout = EvalDropoutObserver(recorder, registry)
    token_weights = TokenWeightObserver(recorder, registry)
    patches.on_undo(eval_dropout.on_gap)
    patches.on_undo(token_weights.on_gap)
    observers = [
        data_sources,
        ties,
        eval_dropout,
        token_weights,
        LoadObserver(recorder, registry, parameters),
        OptimizerStartObserver(recorder, registry, parameters),
        TrainableObserver(recorder, registry, parameters),
        WeightResetObserver(recorder, registry, parameters),
        *(observer_type(recorder, registry) for observer_type in _WITHOUT_HOOKS),
    ]
    for observer in observers:
        for event in _EVENTS:
            if event in vars(type(observer)):
                recorder.loop.subscribe(event, getattr(observer, event))
    recorder.loop.subscribe("after_load", functools.partial(_note_frozen_load, recorder))
    patches.replace(nn.Module, "load_state_dict", _wrap_module_load(recorder, nn.Module.load_state_dict))
    patches.replace(Optimizer, "load_state_dict", _wrap_optimizer_load(recorder, Optimizer.load_state_dict))


def _note_frozen_load(recorder: Recorder, module: nn.Module, loaded: Loaded) -> None:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        recorder.spikes.note_new_targets()


def _wrap_module_load(recorder: Recorder, original: Callable[..., Any]) -> Callable[..., Any]:
    tell = compat.hidden_from_modes(recorder.loop.tell)

    @functools.wraps(original)
    @compat.transparent
    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not recorder.policy.is_on or not isinstance(state_dict, Mapping):
            return original(self, state_dict, *args, **kwargs)
        tell("before_load", self)
        result = original(self, state_dict, *args, **kwargs)
        stack = recorder.stacks.number(sys._getframe(1))
        tell("after_load", self, Loaded(len(state_dict), result.missing_keys, result.unexpected_keys, stack))
        return result

    return load_state_dict


def _wrap_optimizer_load(recorder: Recorder, original: Callable[..., Any]) -> Callable[..., Any]:
    tell = compat.hidden_from_modes(recorder.loop.tell)

    @functools.wraps(original)
    @compat.transparent
    def load_state_dict(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            tell("after_optimizer_load", self)
        return result

    return load_state_dict
