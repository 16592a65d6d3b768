"""Notices a gradient that is applied more than once: never cleared, or given to two updates."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Backward, Observer, PerObject, Update

# The gradients of an optimizer's first updates are followed to its next update, and then those of one in so many.
NUM_FIRST_UPDATES = 4
UPDATES_PER_LOOK = 32
# In a row. A loop may carry gradients over once, as at the end of an epoch.
MIN_TIMES = 2
MAX_OPTIMIZERS_FOLLOWED = 8

# A gradient's id and version.
_Mark = tuple[int, int]


@dataclass
class _Applied:
    """The gradients that an update has applied, as far as only backward passes have written to them since."""

    # By the id of the parameter.
    marks: dict[int, _Mark] = field(default_factory=dict)
    models: list[ModuleEntry] = field(default_factory=list)
    update_name: str = ""
    # Before each backward pass, of one of them. A write through `.data` leaves the version as it is.
    readings: list[Reading] = field(default_factory=list)
    # The parameters whose gradient a backward pass has added to.
    added_to: set[int] = field(default_factory=set)
    first_backward_step: int | None = None
    has_new_gradients: bool = False


@dataclass
class _History:
    num_updates: int = 0
    # Of the whole job, at its last update.
    num_backwards: int = 0
    num_uncleared: int = 0
    uncleared_since: int = 0
    # The last look found a suspect, so the next follows at once.
    is_suspect: bool = False


class GradientReuseObserver(Observer):
    """A gradient that backward passes add to and that is cleared later, as a GAN's critic has, is healthy."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._histories = PerObject(_History)
        self._applied = PerObject(_Applied)
        self._num_backwards = 0
        # By the update's name, the steps in which it has applied a gradient for the second time.
        self._second_uses: dict[str, list[int]] = defaultdict(list)

    def before_backward(self, backward: Backward) -> None:
        self._num_backwards += 1
        for optimizer, applied in self._followed():
            applied.has_new_gradients = True
            if applied.first_backward_step is None:
                applied.first_backward_step = self._clock.step
            gradients = self._untouched(optimizer, applied)
            applied.marks = {key: applied.marks[key] for key in gradients}
            if gradients:
                applied.readings.append(self._observations.read(min(gradients.values(), key=_numel)))
            else:
                self._applied.pop(optimizer)
                history = self._histories[optimizer]
                history.num_uncleared = 0
                history.is_suspect = False

    def after_backward(self) -> None:
        for optimizer, applied in self._followed():
            marks = _marks(self._registry.trained_by(optimizer))
            applied.added_to.update(key for key, mark in applied.marks.items() if marks.get(key) != mark)
            applied.marks = {key: marks[key] for key in applied.marks if key in marks}

    def on_autograd_grad(self) -> None:
        """Its results may be put into `.grad` by hand, and a new tensor may get an old one's id."""
        for optimizer, applied in self._followed():
            if not applied.readings:
                self._applied.pop(optimizer)

    def before_update(self, update: Update) -> None:
        if self._histories[update.optimizer].num_updates == 0:
            self._look_for_duplicates(update)
        if self._applied and not update.has_closure and not update.is_skipped and not self._clock.is_held:
            self._look_for_second_use(update)

    def after_update(self, update: Update) -> None:
        history = self._histories[update.optimizer]
        applied = self._applied.pop(update.optimizer)
        if applied and (names := _still_applied(applied, update)):
            judge = functools.partial(self._judge, history, applied, names, self._source(update.stack))
            self._observations.when_read(applied.readings, judge)
        is_due = history.num_updates < NUM_FIRST_UPDATES or history.num_updates % UPDATES_PER_LOOK == 0
        history.num_updates += 1
        has_had_backward = history.num_backwards != self._num_backwards
        history.num_backwards = self._num_backwards
        if not (is_due or history.is_suspect) or not has_had_backward or not self._may_see_gradients(update.models):
            return
        if len(self._followed()) < MAX_OPTIMIZERS_FOLLOWED:
            applied = self._applied[update.optimizer]
            applied.marks = _marks(parameter for _, parameter in update.parameters if parameter.requires_grad)
            applied.models = update.models
            applied.update_name = update.name

    def on_gap(self) -> None:
        self._applied.clear()

    def _followed(self) -> list[tuple[Optimizer, _Applied]]:
        if not self._applied:
            return []
        followed = self._applied.items()
        return [(optimizer, applied) for optimizer, applied in followed if self._may_see_gradients(applied.models)]

    def _untouched(self, optimizer: Optimizer, applied: _Applied) -> dict[int, Any]:
        """The gradients, by the id of their parameter."""
        untouched = {}
        for parameter in self._registry.trained_by(optimizer):
            gradient = parameter.grad if id(parameter) in applied.marks else None
            if gradient is not None and applied.marks[id(parameter)] == (id(gradient), gradient._version):
                untouched[id(parameter)] = gradient
        return untouched

    def _judge(self, history: _History, applied: _Applied, names: list[str], source: str | None) -> None:
        values = [reading.statistics for reading in applied.readings]
        if not all(statistics and statistics.norm > 0 for statistics in values):
            history.num_uncleared = 0
            history.is_suspect = False
            return
        if not history.num_uncleared:
            history.uncleared_since = applied.first_backward_step or 0
        history.num_uncleared += 1
        history.is_suspect = history.num_uncleared < MIN_TIMES
        if history.num_uncleared == MIN_TIMES:
            step = history.uncleared_since
            self._observations.report("not cleared", applied.update_name, step, names=names, source=source)

    def _look_for_duplicates(self, update: Update) -> None:
        counts = Counter(id(parameter) for _, parameter in update.parameters if parameter.requires_grad)
        names = list({site.name: None for site, parameter in update.parameters if counts[id(parameter)] > 1})
        if names:
            source = self._source(update.stack)
            self._observations.report("listed twice", update.name, self._clock.step, names=names, source=source)

    def _look_for_second_use(self, update: Update) -> None:
        for optimizer, applied in self._followed():
            if applied.has_new_gradients:
                continue
            untouched = self._untouched(optimizer, applied)
            names = [site.name for site, parameter in update.parameters if id(parameter) in untouched]
            steps = self._second_uses[update.name]
            if not names or len(steps) >= MIN_TIMES:
                continue
            steps.append(self._clock.step)
            if len(steps) == MIN_TIMES:
                source = self._source(update.stack)
                earlier = applied.update_name
                self._observations.report(
                    "applied twice", update.name, steps[0], names=names, source=source, earlier=earlier
                )


def _still_applied(applied: _Applied, update: Update) -> list[str]:
    """The names of the parameters whose old gradient is part of what this update has applied."""
    keys = applied.added_to & applied.marks.keys()
    suspects = [(site, parameter) for site, parameter in update.parameters if id(parameter) in keys]
    return [site.name for site, parameter in suspects if applied.marks[id(parameter)][0] == id(parameter.grad)]


def _marks(parameters: Iterable[Any]) -> dict[int, _Mark]:
    marks = {}
    for parameter in parameters:
        gradient = parameter.grad if parameter.is_leaf else None
        if gradient is not None and not gradient.is_inference():
            marks[id(parameter)] = (id(gradient), gradient._version)
    return marks


def _numel(tensor: Any) -> int:
    return tensor.numel() or 1 << 62
