"""Notices a learning rate that stays at zero."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from probe.worker_hooks.patches import live_instances
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Observer, PerObject, Update

# A warm-up starts at zero, and a decay ends there.
MIN_UPDATES_AT_ZERO = 8
MAX_SEARCHES = 4


def rate_of(group: dict[str, Any]) -> float | None:
    """None if the group has no learning rate, or keeps it on a device."""
    rate = group.get("lr")
    if type(rate) is torch.Tensor and rate.is_cpu and rate.numel() == 1:
        with compat.unobserved():
            return float(rate)
    return float(rate) if isinstance(rate, int | float) else None


def is_zero(group: dict[str, Any]) -> bool:
    return rate_of(group) == 0


class SchedulerSearch:
    """An optimizer does not know its scheduler, so this looks through all objects, a few times at most."""

    def __init__(self) -> None:
        self._num_searches = 0

    def find(self, optimizer: Optimizer) -> LRScheduler | None:
        """Of several that take turns, the one that has gone furthest."""
        if "initial_lr" not in optimizer.param_groups[0] or self._num_searches >= MAX_SEARCHES:
            return None
        self._num_searches += 1
        found = []
        for scheduler in live_instances(LRScheduler):
            attributes = vars(scheduler)
            is_its_own = getattr(attributes.get("optimizer"), "param_groups", None) is optimizer.param_groups
            if is_its_own and "last_epoch" in attributes and not isinstance(scheduler, ReduceLROnPlateau):
                found.append(scheduler)
        return max(found, key=lambda scheduler: scheduler.last_epoch, default=None)


@dataclass
class _Count:
    num_updates: int = 0
    num_at_zero: int = 0
    zero_since: int = 0


class LearningRateObserver(Observer):
    """A single group at zero is a way to freeze it, so only an optimizer whose groups all are counts."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._counts = PerObject(_Count)
        self._schedulers = SchedulerSearch()

    def before_update(self, update: Update) -> None:
        if update.is_skipped:
            return
        count = self._counts[update.optimizer]
        count.num_updates += 1
        if not all(map(is_zero, update.optimizer.param_groups)):
            if count.num_at_zero >= MIN_UPDATES_AT_ZERO:
                self._observations.withdraw("zero learning rate", update.name)
            count.num_at_zero = 0
            return
        if not count.num_at_zero:
            count.zero_since = self._clock.step
        count.num_at_zero += 1
        if count.num_at_zero == MIN_UPDATES_AT_ZERO:
            self._report(update, count)

    def _report(self, update: Update, count: _Count) -> None:
        values: dict[str, Any] = {}
        if scheduler := self._schedulers.find(update.optimizer):
            values["scheduler"] = type(scheduler).__name__
            values["position"] = float(scheduler.last_epoch)
            values["num_updates"] = count.num_updates - 1
        source = self._source(update.stack)
        self._observations.report("zero learning rate", update.name, count.zero_since, source=source, **values)
