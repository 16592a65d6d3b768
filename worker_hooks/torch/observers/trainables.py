"""Journals which parameters are meant to learn, and which are meant to rest."""

from typing import Any

import torch
from torch.optim import Optimizer

from probe.storage import events
from probe.worker_hooks.capture.module_registry import Location
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.hooks.parameters import TorchParameters, gradient_of
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.learning_rate import is_zero
from probe.worker_hooks.torch.observers.observer import Observer, PerObject, Update

# All parameters are looked at in the first steps, once in so many steps, and when an optimizer's have changed.
NUM_FIRST_STEPS = 2
STEPS_PER_SURVEY = 8
_LOW_PRECISION = (torch.float16, torch.bfloat16)


class TrainableObserver(Observer):
    """Writes the event `trainable` whenever it would differ from the last."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry, parameters: TorchParameters) -> None:
        super().__init__(recorder, registry)
        self._parameters = parameters
        # Of each optimizer: whether each parameter wants a gradient, and then whether each group's rate is zero.
        self._flags: PerObject[list[bool]] = PerObject(list)
        # As of their own optimizer's update, since a GAN's loop freezes each model during the other's.
        self._wants_gradient: dict[str, bool] = {}
        self._num_surveys = 0
        self._surveyed_at: int | None = None
        self._has_changed = False
        self._last: events.Trainable | None = None

    def before_update(self, update: Update) -> None:
        flags = [parameter.requires_grad for _, parameter in update.parameters]
        flags += map(is_zero, update.optimizer.param_groups)
        known = self._flags[update.optimizer]
        if flags != known:
            known[:] = flags
            self._wants_gradient.update((site.name, parameter.requires_grad) for site, parameter in update.parameters)
            self._has_changed = True

    def after_update(self, update: Update) -> None:
        step = self._clock.step
        is_due = self._has_changed or self._num_surveys < NUM_FIRST_STEPS or step % STEPS_PER_SURVEY == 0
        if not is_due or step == self._surveyed_at:
            return
        self._surveyed_at = step
        self._num_surveys += 1
        self._has_changed = False
        trainable = self._survey(update)
        if trainable != self._last:
            self._last = trainable
            self._recorder.journal.event(trainable)

    def _survey(self, update: Update) -> events.Trainable:
        held = self._held_by_optimizers()
        names, frozen, unoptimized, in_eval_mode, at_zero_rate, low_precision = (set[str]() for _ in range(6))
        working_copies = []
        seen = set()
        for location, parameter in self._registry.locate_parameters(self._registry.own_models()):
            name = location.site.name
            if id(parameter) in seen or not location.site.is_selected:
                continue
            seen.add(id(parameter))
            is_held = id(parameter) in held
            if not (self._wants_gradient.get(name, True) if is_held else parameter.requires_grad):
                if is_held:
                    frozen.add(name)
                continue
            names.add(name)
            if not getattr(location.entry.module(), "training", True):
                in_eval_mode.add(name)
            if parameter.dtype in _LOW_PRECISION:
                low_precision.add(name)
            if is_held and held[id(parameter)]:
                at_zero_rate.add(name)
            if not is_held and self._gets_gradient(location, parameter):
                unoptimized.add(name)
                working_copies.append(location)
        self._parameters.working_copies = working_copies
        return events.Trainable(
            names=frozenset(names),
            frozen=frozenset(frozen),
            unoptimized=frozenset(unoptimized),
            in_eval_mode=frozenset(in_eval_mode),
            at_zero_rate=frozenset(at_zero_rate),
            low_precision=frozenset(low_precision),
            num_strays=sum(id(parameter) not in seen for _, parameter in update.parameters),
        )

    def _held_by_optimizers(self) -> dict[int, bool]:
        """By the parameter's id, whether its learning rate is zero."""
        optimizers: list[Optimizer] = [*self._registry.optimizers, *(stepped for stepped, _ in self._flags.items())]
        held: dict[int, bool] = {}
        for optimizer in {id(optimizer): optimizer for optimizer in optimizers}.values():
            for group in optimizer.param_groups:
                held.update(dict.fromkeys(map(id, group["params"]), is_zero(group)))
        return held

    def _gets_gradient(self, location: Location, parameter: Any) -> bool:
        if "main_param" in parameter.__dict__:
            return True
        return self._may_see_gradients([location.entry]) and gradient_of(parameter) is not None
