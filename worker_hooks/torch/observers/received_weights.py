"""Notices a model that is sent new weights again and again, and keeps running on the same ones."""

import functools
import weakref
from collections import Counter
from dataclasses import dataclass

import torch

from probe.worker_hooks.capture.module_registry import Location, ModuleEntry
from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Backward, Observer

MIN_UNUSED_SYNCS = 4
# Of the longest run of syncs that the weights have outlasted before.
PATIENCE = 3
MAX_SHAPES = 4096


@dataclass
class _Sample:
    """One weight of a model that this rank does not train."""

    location: Location
    shape: tuple[int, ...]
    num_received: int = 0
    hash: int | None = None
    num_unused: int = 0
    unused_since: int = 0
    longest_unused: int = 0
    has_changed: bool = False


class ReceivedWeightsObserver(Observer):
    """A sync is the receipt of a tensor with the sample's shape. A check adds whether any rank trains that weight."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._num_received: Counter[tuple[int, ...]] = Counter()
        # None for a model that is trained here.
        self._samples: weakref.WeakKeyDictionary[ModuleEntry, _Sample | None] = weakref.WeakKeyDictionary()

    def on_receive(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            shape = tuple(tensor.shape)
            if len(shape) > 1 and (shape in self._num_received or len(self._num_received) < MAX_SHAPES):
                self._num_received[shape] += 1

    def before_backward(self, backward: Backward) -> None:
        for model in backward.models:
            if self._samples.get(model) is not None:
                self._observations.withdraw("received weights unused", model.site.name)
            self._samples[model] = None

    def before_model(self, entry: ModuleEntry, inputs: SlotTensors) -> None:
        if not self._num_received:
            return
        model = entry.model or entry
        if model not in self._samples:
            self._samples[model] = self._sample_of(model)
        sample = self._samples[model]
        if sample is None or self._num_received[sample.shape] == sample.num_received:
            return
        sample.num_received = self._num_received[sample.shape]
        weight = self._registry.parameter_at(sample.location)
        if weight is not None:
            reading = self._observations.read(weight)
            judge = functools.partial(self._judge, model.site.name, sample, reading, self._clock.step)
            self._observations.when_read([reading], judge)

    def _sample_of(self, model: ModuleEntry) -> _Sample | None:
        location = self._sample_weight(model)
        if location is None:
            return None
        return _Sample(location, tuple(self._registry.parameter_at(location).shape))

    def _judge(self, model: str, sample: _Sample, reading: Reading, step: int) -> None:
        statistics = reading.statistics
        if statistics is None:
            return
        if statistics.hash != sample.hash:
            sample.has_changed = sample.hash is not None
            sample.hash = statistics.hash
            sample.longest_unused = max(sample.longest_unused, sample.num_unused)
            sample.num_unused = 0
            for other, _ in self._alike(sample):
                self._observations.withdraw("received weights unused", other.site.name)
            return
        if not sample.num_unused:
            sample.unused_since = step
        sample.num_unused += 1
        # A reference model rightly keeps its weights, beside the one that takes the new ones.
        is_reference = any(other.has_changed and other is not sample for _, other in self._alike(sample))
        if sample.num_unused >= max(MIN_UNUSED_SYNCS, PATIENCE * sample.longest_unused) and not is_reference:
            names = [sample.location.site.name]
            self._observations.report("received weights unused", model, sample.unused_since, names=names)

    def _alike(self, sample: _Sample) -> list[tuple[ModuleEntry, _Sample]]:
        return [(model, other) for model, other in self._samples.items() if other and other.shape == sample.shape]
