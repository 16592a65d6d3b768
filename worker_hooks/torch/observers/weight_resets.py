"""Notices weights that are replaced between two updates of one optimizer."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from probe.worker_hooks.capture.module_registry import Location, ModuleEntry
from probe.worker_hooks.capture.observations import Reading, cosine
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Observer, Update

# The sketches of unrelated tensors pass this about once in a thousand times.
MIN_RELATED_COSINE = 0.7
MIN_UPDATES = 2


def is_replaced(before: Statistics, after: Statistics) -> bool:
    """Clamping, pruning and averaging leave a weight's direction much as it was."""
    return before.hash != after.hash and before.norm > 0 and cosine(before.sketch, after.sketch) < MIN_RELATED_COSINE


@dataclass
class _Sample:
    """One weight of a model, which is read after each update and at each pass that follows one."""

    location: Location | None
    first: Reading | None = None
    # The optimizer that has made `updated`, unless it has been loaded since.
    optimizer: weakref.ref[Optimizer] | None = None
    num_updates: int = 0
    updated: Reading | None = None
    used: Reading | None = None
    # The loop is known to write the weights itself, as in meta-learning.
    is_managed: bool = False


class WeightResetObserver(Observer):
    """It also has level `auto` read the weights before an update, if they have been written since the last."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry, parameters: TorchParameters) -> None:
        super().__init__(recorder, registry)
        self._parameters = parameters
        self._samples: weakref.WeakKeyDictionary[ModuleEntry, _Sample] = weakref.WeakKeyDictionary()

    def after_optimizer_load(self, optimizer: Optimizer) -> None:
        for sample in self._samples.values():
            if sample.optimizer and sample.optimizer() is optimizer:
                sample.optimizer = None

    def before_update(self, update: Update) -> None:
        for model in update.models:
            sample = self._samples.get(model)
            if sample is None or sample.updated is None or sample.used is None:
                continue
            goes_on = sample.optimizer is not None and sample.optimizer() is update.optimizer
            goes_on &= sample.num_updates >= MIN_UPDATES
            readings = (sample.first, sample.updated, sample.used)
            judge = functools.partial(self._judge, model.site.name, sample, self._clock.step, goes_on, *readings)
            self._observations.when_read(readings, judge)

    def before_model(self, entry: ModuleEntry, inputs: SlotTensors) -> None:
        model = entry.model or entry
        sample = self._samples.get(model)
        if sample is None:
            sample = self._samples[model] = _Sample(self._sample_weight(model))
            sample.first = self._read(sample)
        # An evaluation may swap other weights in for a while.
        elif sample.updated is not None and sample.used is None and torch.is_grad_enabled():
            sample.used = self._read(sample)

    def after_update(self, update: Update) -> None:
        for model in update.models:
            sample = self._samples.get(model)
            if sample is None:
                continue
            if sample.optimizer is None or sample.optimizer() is not update.optimizer:
                if not _holds(update, self._weight_of(sample)):
                    continue
                sample.optimizer = weakref.ref(update.optimizer)
                sample.num_updates = 0
            sample.num_updates += 1
            sample.updated = self._read(sample)
            sample.used = None

    def on_gap(self) -> None:
        for sample in self._samples.values():
            sample.updated = None

    def _weight_of(self, sample: _Sample) -> Any:
        return sample.location and self._registry.parameter_at(sample.location)

    def _read(self, sample: _Sample) -> Reading | None:
        weight = self._weight_of(sample)
        return None if weight is None else self._observations.read(weight)

    def _judge(
        self,
        model: str,
        sample: _Sample,
        step: int,
        goes_on: bool,
        first: Reading | None,
        updated: Reading,
        used: Reading,
    ) -> None:
        before = updated.statistics
        after = used.statistics
        if before is None or after is None or before.hash == after.hash or not used.is_like(updated):
            return
        self._parameters.written_at = step
        initial = first.statistics if first else None
        names = [sample.location.site.name] if sample.location else []
        is_initial = initial is not None and initial.hash == after.hash
        if not is_initial and not is_replaced(before, after):
            sample.is_managed = True
            self._observations.withdraw("weights reset", model)
        elif goes_on and not sample.is_managed:
            values = "their initial values" if is_initial else "unrelated values"
            self._observations.report("weights reset", model, step, names=names, replaced_by=values)


def _holds(update: Update, weight: Any) -> bool:
    return any(parameter is weight for _, parameter in update.parameters)
