"""Records what goes into a MindSpore optimizer and what comes out, under the names that torch's have."""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mindspore as ms

from probe.worker_hooks.calls import OPTIMIZER, Call, Site
from probe.worker_hooks.capture.module_registry import ModuleRegistry
from probe.worker_hooks.capture.parameters import Parameter, Parameters
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.module_registry import OPTIMIZERS
from probe.worker_hooks.recorder import Recorder

_STATE_NAMES = {
    "moment1": "exp_avg",
    "moments1": "exp_avg",
    "moment2": "exp_avg_sq",
    "moments2": "exp_avg_sq",
    "moments": "momentum_buffer",
    "accum": "momentum_buffer",
}


class Updates:
    """Records an optimizer's hyperparameters, weights, gradients and state."""

    def __init__(self, recorder: Recorder, registry: ModuleRegistry, parameters: Parameters) -> None:
        self._recorder = recorder
        self._registry = registry
        self._parameters = parameters
        # The ids of the owners for whose weights the cells have been searched.
        self._searched_for: set[int] = set()

    def with_sites(self, weights: Sequence[Any], owner: Any) -> list[Parameter]:
        """Pair each weight with its site. One that belongs to no cell goes by its own name."""
        sites = self._sites_by_id()
        unknown = set(map(id, weights)) - sites.keys()
        if unknown and id(owner) not in self._searched_for:
            self._searched_for.add(id(owner))
            self._registry.register_owners(unknown)
            sites = self._sites_by_id()
        parameters = []
        for weight in weights:
            site = sites.get(id(weight)) or self._recorder.policy.sites.get("parameter", str(weight.name))
            parameters.append((site, weight))
        return parameters

    def parameters_of(self, optimizer: Any) -> list[Parameter]:
        """The weights that an optimizer trains, with their sites."""
        return self.with_sites(list(self._registry.trained_by(optimizer)), optimizer)

    def begin(self, optimizer: Any, kind: str, name: str) -> Call:
        """Journal the call of an update, with the hyperparameters of `optimizer` unless that is None."""
        recorder = self._recorder
        groups = []
        if optimizer is not None:
            groups = _hyperparameters(optimizer)
        _, arguments = recorder.pytree.value(groups)
        stack = recorder.stacks.number(sys._getframe())
        site = recorder.policy.sites.get(kind, name)
        return recorder.writer.begin(site, OPTIMIZER, recorder.clock.microbatch, stack, arguments)

    def record_inputs(self, call: Call, optimizer: Any, gradients: Sequence[Any]) -> None:
        """Record the weights and their gradients before an update."""
        parameters = self.parameters_of(optimizer)
        is_cheap_tier = self._recorder.policy.is_cheap_tier
        if not is_cheap_tier:
            self._parameters.record(call, "parameter", parameters)
        pairs = zip(parameters, gradients, strict=False)
        dense = ((site, gradient) for (site, _), gradient in pairs if isinstance(gradient, compat.BaseTensor))
        self._parameters.record(call, "grad", dense)
        self._recorder.triggers.assess(is_applied=True, is_scaled=False)
        if is_cheap_tier and not self._parameters.takes_turns:
            self._parameters.record(call, "parameter", parameters)

    def record_results(self, call: Call, optimizer: Any) -> None:
        """Record the weights and the state after an update. A step's last update adds frozen weights and buffers."""
        parameters = self.parameters_of(optimizer)
        weights = [weight for _, weight in parameters]
        self._parameters.record_results(call, parameters)
        due = {site.number for site, _ in self._parameters.with_state_due(parameters) if site.is_selected}
        for slot, tensors in _state(optimizer, weights):
            for (site, _), tensor in zip(parameters, tensors, strict=True):
                if site.number in due and isinstance(tensor, compat.BaseTensor):
                    self._recorder.writer.put(call, "state", slot, tensor, site)
        if self._recorder.clock.is_last_update(id(optimizer)):
            self._parameters.record(call, "parameter", self._frozen_parameters(weights))
            self._parameters.record_buffers(call)

    def _sites_by_id(self) -> dict[int, Site]:
        return {id(parameter): site for site, parameter in self._registry.parameters()}

    def _frozen_parameters(self, just_updated: list[Any]) -> list[Parameter]:
        trained = set(map(id, just_updated))
        for optimizer in self._registry.optimizers:
            trained.update(map(id, self._registry.trained_by(optimizer)))
        return [(site, weight) for site, weight in self._parameters.due_parameters() if id(weight) not in trained]


def _state(optimizer: Any, weights: list[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """Each kind of optimizer state: its name, and a value for each weight."""
    if not isinstance(optimizer, OPTIMIZERS):
        yield from _torch_style_state(optimizer, weights)
    for key, value in vars(optimizer).items():
        if key == "stat":  # SGD's mark that it has run before
            continue
        if not isinstance(value, ms.ParameterTuple) or len(value) != len(weights):
            continue
        if value[0] is not weights[0] and value[0].shape == weights[0].shape:
            yield _STATE_NAMES.get(key, key), value


def _torch_style_state(optimizer: Any, weights: list[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """MSAdapter's optimizers keep a dict for each parameter."""
    states = {id(parameter): state for parameter, state in optimizer.state.items()}
    for key in dict.fromkeys(itertools.chain.from_iterable(states.values())):
        if key != "step":
            yield key, [states.get(id(weight), {}).get(key) for weight in weights]


def _hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    """The numeric settings of each parameter group."""
    param_groups = vars(optimizer).get("param_groups")
    if param_groups:
        return [_numeric_settings(group) for group in param_groups]

    rates = [optimizer.learning_rate]
    if getattr(optimizer, "is_group_lr", False):
        rates = optimizer.learning_rate
    settings = {key: getattr(optimizer, key, None) for key in ("eps", "momentum", "weight_decay")}
    settings["betas"] = [getattr(optimizer, "beta1", None), getattr(optimizer, "beta2", None)]
    shared = _numeric_settings(settings)
    distinct_rates = dict.fromkeys(map(_as_number, rates))
    return [_numeric_settings({"lr": rate}) | shared for rate in distinct_rates]


def _numeric_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {}
    for key, value in group.items():
        if key == "params":
            continue
        number = _as_number(value)
        if number is not None:
            numbers[key] = number
    return numbers


def _as_number(value: Any) -> Any:
    """A number or a tuple of numbers. None for what would have to be run, such as a schedule."""
    if isinstance(value, compat.BaseTensor):
        if compat.numel(value) != 1:
            return None
        exact = float(value.asnumpy().item())
        return float(f"{exact:.7g}")  # float32's digits, so that 0.1 stays 0.1
    if isinstance(value, list | tuple):
        numbers = tuple(map(_as_number, value))
        if None in numbers:
            return None
        return numbers
    if isinstance(value, int | float):
        return value
    return None
