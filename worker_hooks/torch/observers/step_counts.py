"""Notices an optimizer that has moments for a parameter, and has counted no update of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Observer, PerObject, Update

MAX_LOOKS = 32


def count_of(entries: dict[str, Any]) -> float | None:
    """Of a parameter's state or of a group. None if it has no count of steps, or keeps it on a device."""
    count = entries.get("step")
    if type(count) is torch.Tensor and count.is_cpu and count.numel() == 1:
        with compat.unobserved():
            return float(count)
    return count if isinstance(count, int | float) else None


@dataclass
class _Updates:
    # Since the optimizer was built or loaded.
    count: int = 0


class StepCountObserver(Observer):
    """It looks before the first two updates of an optimizer that is new or has been loaded."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._updates = PerObject(_Updates)
        self._num_looks = 0

    def after_optimizer_load(self, optimizer: Optimizer) -> None:
        self._updates.pop(optimizer)

    def before_update(self, update: Update) -> None:
        updates = self._updates[update.optimizer]
        updates.count += 1
        if updates.count > 2 or self._num_looks >= MAX_LOOKS:
            return
        self._num_looks += 1
        moments = _uncounted_moments(update.optimizer)
        names = [site.name for site, parameter in update.parameters if id(parameter) in moments]
        if not names:
            return
        reading = self._observations.read(next(iter(moments.values())))
        name = update.name
        source = self._source(update.stack)
        step = self._clock.step

        def judge() -> None:
            if (statistics := reading.statistics) and statistics.norm > 0:
                self._observations.report("step count lost", name, step, names=names, source=source)

        self._observations.when_read([reading], judge)


def _uncounted_moments(optimizer: Optimizer) -> dict[int, torch.Tensor]:
    """By the id of their parameter. Fused optimizers keep the count in the group."""
    states = {id(parameter): entries for parameter, entries in optimizer.state.items()}
    moments = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            entries = states.get(id(parameter))
            if not isinstance(entries, dict) or not isinstance(entries.get("exp_avg"), torch.Tensor):
                continue
            if {count_of(holder) for holder in (entries, group) if "step" in holder} == {0}:
                moments[id(parameter)] = entries["exp_avg"]
    return moments
