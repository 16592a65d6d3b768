"""Journals what each backward pass adds to a few gradients, and what is applied, in a model's first updates."""

import functools
import weakref
from dataclasses import dataclass, field

from probe.storage import events
from probe.storage.schema import SKETCH_SIZE
from probe.worker_hooks.capture.module_registry import Location, ModuleEntry
from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.hooks.parameters import gradient_of
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Backward, Observer, Update, sample_of

NUM_UPDATES = 4
NUM_SAMPLES = 3
MAX_PASSES = 128
MAX_MODELS = 16

# One for each sample, and None where it has no gradient.
_Gradients = list[Reading | None]


@dataclass
class _Window:
    """A model's backward passes since its last update."""

    samples: list[Location]
    num_updates: int = 0
    first_step: int = 0
    before: list[_Gradients] = field(default_factory=list)
    after: list[_Gradients] = field(default_factory=list)
    stacks: list[int] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)

    def clear(self) -> None:
        self.before = []
        self.after = []
        self.stacks = []


class AccumulationObserver(Observer):
    """Sketches are linear, so a check can tell from them how much each microbatch has counted."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._windows: weakref.WeakKeyDictionary[ModuleEntry, _Window] = weakref.WeakKeyDictionary()
        self._num_models = 0
        self._in_backward: list[_Window] = []

    def before_backward(self, backward: Backward) -> None:
        self._in_backward = []
        for model in backward.models:
            window = self._window_of(model)
            if window is None:
                continue
            versions = [getattr(self._registry.parameter_at(sample), "_version", 0) for sample in window.samples]
            # Then these passes are no microbatches, as in SAM or L-BFGS.
            if versions != window.weight_versions or len(window.before) != len(window.after):
                window.clear()
            window.weight_versions = versions
            if not window.before:
                window.first_step = self._clock.step
            if len(window.before) == MAX_PASSES:
                window.num_updates = NUM_UPDATES
                continue
            window.before.append(self._read(window))
            window.stacks.append(backward.stack)
            self._in_backward.append(window)

    def after_backward(self) -> None:
        while self._in_backward:
            window = self._in_backward.pop()
            window.after.append(self._read(window))

    def before_update(self, update: Update) -> None:
        if not update.has_closure:
            self._close(update)

    def after_update(self, update: Update) -> None:
        if update.has_closure:
            self._close(update)

    def on_gap(self) -> None:
        self._in_backward = []
        for window in self._windows.values():
            window.clear()

    def _window_of(self, model: ModuleEntry) -> _Window | None:
        """None once its first updates are over."""
        if model not in self._windows and self._num_models < MAX_MODELS:
            self._num_models += 1
            self._windows[model] = _Window(self._samples_of(model))
        window = self._windows.get(model)
        if window is None or window.num_updates >= NUM_UPDATES or not window.samples:
            return None
        return window

    def _samples_of(self, model: ModuleEntry) -> list[Location]:
        """One from each part of the model."""
        trainable = [pair for pair in self._registry.locate_parameters([model]) if pair[1].requires_grad]
        size = -(-len(trainable) // NUM_SAMPLES) or 1
        samples = [sample_of(trainable[start : start + size]) for start in range(0, len(trainable), size)]
        return [sample for sample in samples if sample is not None]

    def _read(self, window: _Window) -> _Gradients:
        readings: _Gradients = []
        for sample in window.samples:
            parameter = self._registry.parameter_at(sample)
            gradient = None if parameter is None else gradient_of(parameter)
            is_dense = gradient is not None and not gradient.is_sparse
            readings.append(self._observations.read(gradient) if is_dense else None)
        return readings

    def _close(self, update: Update) -> None:
        for model, window in list(self._windows.items()):
            if not window.before:
                continue
            is_whole = len(window.before) == len(window.after) > 1 and not update.is_skipped
            if model in update.models and is_whole and self._may_see_gradients([model]):
                self._journal_when_read(model, window)
            # Another model's update has used these passes, as a generator's does those through its critic.
            window.clear()
            window.num_updates += model in update.models and not update.is_skipped

    def _journal_when_read(self, model: ModuleEntry, window: _Window) -> None:
        gradients = [*window.before, *window.after, self._read(window)]
        event = functools.partial(
            events.Accumulation,
            model=model.site.name,
            number=window.num_updates,
            first_step=window.first_step,
            names=tuple(sample.site.name for sample in window.samples),
            source=self._source(window.stacks[0]),
            has_one_call_site=len(set(map(self._source, window.stacks))) == 1,
        )
        num_passes = len(window.stacks)

        def journal() -> None:
            sketches = _sketches(gradients)
            if sketches is None:
                return
            pairs = zip(sketches[:num_passes], sketches[num_passes:-1], strict=True)
            added = tuple(tuple(new - old for old, new in zip(*pair, strict=True)) for pair in pairs)
            self._recorder.journal.event(event(added=added, applied=tuple(sketches[-1])))

        self._observations.when_read((reading for readings in gradients for reading in readings), journal)


def _sketches(moments: list[_Gradients]) -> list[list[float]] | None:
    """For each moment, the samples' sketches end to end. None if a gradient was not finite, or has been sharded."""
    for readings in zip(*moments, strict=True):
        present = [reading for reading in readings if reading is not None]
        if any(reading.statistics is None or not reading.is_like(present[0]) for reading in present):
            return None
    sketches = []
    for moment in moments:
        sketch: list[float] = []
        for reading in moment:
            statistics = reading and reading.statistics
            sketch += statistics.sketch if statistics else [0.0] * SKETCH_SIZE
        sketches.append(sketch)
    return sketches
