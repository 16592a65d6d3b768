"""Journals the state that an optimizer starts from: at its first update, and at the first after a load."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from probe.storage import events
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.learning_rate import SchedulerSearch, rate_of
from probe.worker_hooks.torch.observers.observer import Loaded, Observer, PerObject, Update, sample_of
from probe.worker_hooks.torch.observers.step_counts import count_of
from probe.worker_hooks.torch.reader import local_part

MAX_STARTS = 64
_NOT_SETTINGS = ("params", "param_names", "lr", "initial_lr")


@dataclass
class _State:
    has_started: bool = False
    was_loaded: bool = False
    loaded_rate: float | None = None
    # While its update is under way.
    start: tuple[Callable[..., events.OptimizerStart], Reading] | None = None


class OptimizerStartObserver(Observer):
    """Whether the training was meant to go on, a check tells from the weights: it knows those of earlier steps."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry, parameters: TorchParameters) -> None:
        super().__init__(recorder, registry)
        self._partitions = parameters.partitions
        self._states = PerObject(_State)
        # Those that have been updated, and not loaded since.
        self._trained_models: weakref.WeakSet[ModuleEntry] = weakref.WeakSet()
        self._schedulers = SchedulerSearch()
        self._num_starts = 0
        self._has_missed_updates = False

    def after_load(self, module: nn.Module, loaded: Loaded) -> None:
        if entry := self._registry.known.get(id(module)):
            self._trained_models.discard(entry.model or entry)

    def after_optimizer_load(self, optimizer: Optimizer) -> None:
        state = self._states[optimizer]
        state.has_started = False
        state.was_loaded = True
        state.loaded_rate = rate_of(optimizer.param_groups[0])

    def before_update(self, update: Update) -> None:
        state = self._states[update.optimizer]
        if state.has_started or update.is_skipped:
            return
        state.has_started = True
        if self._num_starts < MAX_STARTS and not self._has_missed_updates:
            self._num_starts += 1
            state.start = self._describe(update, state)

    def after_update(self, update: Update) -> None:
        self._trained_models.update(update.models)
        state = self._states[update.optimizer]
        if state.start is None:
            return
        event, weight = state.start
        state.start = None
        keeps_state = _has_state(update)

        def journal() -> None:
            if statistics := weight.statistics:
                self._recorder.journal.event(event(hash=statistics.hash, keeps_state=keeps_state))

        self._observations.when_read([weight], journal)

    def on_gap(self) -> None:
        """A load may go unseen too."""
        self._has_missed_updates |= self._clock.has_applied_update

    def _describe(self, update: Update, state: _State) -> tuple[Callable[..., events.OptimizerStart], Reading] | None:
        sample = sample_of((pair, pair[1]) for pair in update.parameters)
        if sample is None:
            return None
        site, parameter = sample
        # ZeRO-3's flat tensors are recorded by parameter.
        parts = self._partitions.split(site, parameter, parameter)
        site, weight = max(parts, key=lambda part: local_part(part[1]).numel())
        optimizer = update.optimizer
        scheduler = self._schedulers.find(optimizer)
        scheduled_rates = getattr(scheduler, "_last_lr", None) or [None]
        event = functools.partial(
            events.OptimizerStart,
            update=update.name,
            step=self._clock.step,
            source=self._source(update.stack),
            parameter=site.name,
            settings=_digest(update),
            has_state=_has_state(update),
            num_updates=_num_updates(optimizer.state.get(parameter)),
            was_loaded=state.was_loaded,
            has_new_weights=not any(model in self._trained_models for model in update.models),
            rate=rate_of(optimizer.param_groups[0]),
            loaded_rate=state.loaded_rate,
            scheduler=type(scheduler).__name__ if scheduler else None,
            is_schedule_at_start=scheduler is not None and scheduler.last_epoch <= 0,
            scheduled_rate=rate_of({"lr": scheduled_rates[0]}),
        )
        return event, self._observations.read(weight)


def _has_state(update: Update) -> bool:
    """Whether it remembers any update of its present parameters."""
    states = {id(parameter): entries for parameter, entries in update.optimizer.state.items()}
    return any(_remembers(states.get(id(parameter))) for _, parameter in update.parameters)


def _num_updates(entries: Any) -> int | None:
    count = count_of(entries) if isinstance(entries, dict) else None
    return int(count) if count is not None and math.isfinite(count) else None


def _remembers(entries: Any) -> bool:
    if not isinstance(entries, dict):
        return False
    count = count_of(entries)
    if count is not None:
        return count > 0
    return any(isinstance(value, torch.Tensor) for value in entries.values())


def _digest(update: Update) -> int:
    """Of the settings that a resumed job would have again, and of the sizes of the trainable parameters."""
    parts: list[Any] = [parameter.numel() for _, parameter in update.parameters if _is_sized(parameter)]
    for group in update.optimizer.param_groups:
        parts.append(rate_of({"lr": group.get("initial_lr", group.get("lr"))}))
        parts += [value for key, value in group.items() if key not in _NOT_SETTINGS and isinstance(value, int | float)]
    return zlib.crc32(repr(parts).encode())


def _is_sized(parameter: Any) -> bool:
    return parameter.requires_grad and not nn.parameter.is_lazy(parameter)
