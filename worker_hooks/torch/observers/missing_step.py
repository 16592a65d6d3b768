"""Notices gradients that are made and cleared again and again, while no update is ever made."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Backward, Observer, PerObject, Update

MIN_CLEARINGS = 16
MAX_OWNERS = 64


@dataclass
class _Clearings:
    """Of the gradients of one optimizer or model, which its first parameter with a gradient stands for."""

    count: int = 0
    first_step: int = 0
    parameter_id: int = 0
    weight: Reading | None = None
    # The number of backward passes at the last one that counted.
    num_backwards: int = 0
    reported_as: str | None = None
    is_settled: bool = False


class MissingStepObserver(Observer):
    """The weights must have kept their bits too, since a loop may update them by hand."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._by_owner = PerObject(_Clearings)
        self._unsettled: list[_Clearings] = []
        self._num_backwards = 0

    def before_backward(self, backward: Backward) -> None:
        self._num_backwards += 1

    def before_zero_grad(self, owner: nn.Module | Optimizer) -> None:
        clearings = self._by_owner[owner]
        if clearings.is_settled or clearings.count >= MIN_CLEARINGS or clearings.num_backwards == self._num_backwards:
            return
        clearings.num_backwards = self._num_backwards
        parameter = self._first_with_gradient(owner)
        if parameter is None or (not clearings.count and len(self._unsettled) >= MAX_OWNERS):
            return
        clearings.count += 1
        if clearings.count == 1:
            clearings.first_step = self._clock.step
            clearings.parameter_id = id(parameter)
            clearings.weight = self._observations.read(parameter)
            self._unsettled.append(clearings)
        elif clearings.count == MIN_CLEARINGS and id(parameter) == clearings.parameter_id:
            self._judge(clearings, parameter)

    def before_update(self, update: Update) -> None:
        self._by_owner[update.optimizer].is_settled = True
        if not self._unsettled:
            return
        updated = {id(parameter) for _, parameter in update.parameters}
        for clearings in self._unsettled:
            clearings.is_settled |= clearings.parameter_id in updated
            if clearings.is_settled and clearings.reported_as:
                self._observations.withdraw("no update", clearings.reported_as)
        self._unsettled = [clearings for clearings in self._unsettled if not clearings.is_settled]

    def on_gap(self) -> None:
        """An update may go unseen."""
        for clearings in self._unsettled:
            clearings.is_settled = True

    def _first_with_gradient(self, owner: nn.Module | Optimizer) -> Any:
        if not self._may_see_gradients(self._registry.models):
            return None
        if isinstance(owner, Optimizer):
            parameters = self._registry.trained_by(owner) if "param_groups" in vars(owner) else iter(())
        else:
            parameters = nn.Module.parameters(owner)
        return next((parameter for parameter in parameters if parameter.is_leaf and parameter.grad is not None), None)

    def _judge(self, clearings: _Clearings, parameter: Any) -> None:
        self._registry.look_for_optimizers()
        optimizers = self._registry.optimizers
        holders = [optimizer for optimizer in optimizers if id(parameter) in optimizers.parameter_ids(optimizer)]
        if not holders:
            clearings.is_settled = True
            return
        where = f"{type(holders[0]).__name__}.step"
        first = clearings.weight
        now = self._observations.read(parameter)

        def compare() -> None:
            before = first and first.statistics
            after = now.statistics
            if before and after and before.hash == after.hash and not clearings.is_settled:
                clearings.reported_as = where
                self._observations.report("no update", where, clearings.first_step, count=clearings.count)
            else:
                clearings.is_settled = True

        self._observations.when_read([first, now], compare)
