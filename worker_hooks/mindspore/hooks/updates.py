"""Records what goes into a MindSpore optimizer and what comes out, under the names that torch's have."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms

from probe.worker_hooks.calls import OPTIMIZER, Call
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
    def __init__(self, recorder: Recorder, names: ModuleRegistry, parameters: Parameters) -> None:
        self._recorder, self._names, self._parameters = recorder, names, parameters
        self._searched_for: set[int] = set()

    def named(self, weights: Sequence[Any], owner: Any) -> list[Parameter]:
        """A parameter of no cell goes by its own name."""
        sites = {id(parameter): site for site, parameter in self._names.parameters()}
        if (unknown := set(map(id, weights)) - sites.keys()) and id(owner) not in self._searched_for:
            self._searched_for.add(id(owner))
            self._names.meet_owners(unknown)
            sites = {id(parameter): site for site, parameter in self._names.parameters()}
        return [
            (sites.get(id(each)) or self._recorder.policy.sites.get("parameter", str(each.name)), each)
            for each in weights
        ]

    def begin(self, optimizer: Any, kind: str, name: str) -> Call:
        recorder = self._recorder
        arguments = recorder.pytree.value(_settings(optimizer) if optimizer is not None else [])[1]
        stack = recorder.stacks.number(sys._getframe())
        return recorder.writer.begin(
            recorder.policy.sites.get(kind, name), OPTIMIZER, recorder.clock.microbatch, stack, arguments
        )

    def record_inputs(self, call: Call, optimizer: Any, gradients: Sequence[Any]) -> None:
        parameters = self.named(list(self._names.trained_by(optimizer)), optimizer)
        self._parameters.record(call, "parameter", parameters)
        given = zip(parameters, gradients, strict=False)
        self._parameters.record(call, "grad", ((site, g) for (site, _), g in given if isinstance(g, compat.BaseTensor)))

    def record_results(self, call: Call, optimizer: Any) -> None:
        parameters = self.named(list(self._names.trained_by(optimizer)), optimizer)
        self._parameters.record_results(call, parameters)
        for slot, tensors in _state(optimizer, [each for _, each in parameters]):
            for (site, _), tensor in zip(parameters, tensors, strict=True):
                if site.is_selected and isinstance(tensor, compat.BaseTensor):
                    self._recorder.writer.put(call, "state", slot, tensor, site)
        if self._recorder.clock.is_last_update(id(optimizer)):
            trained = {id(each) for other in self._names.optimizers for each in self._names.trained_by(other)}
            trained |= {id(each) for _, each in parameters}
            frozen = [(site, each) for site, each in self._names.parameters() if id(each) not in trained]
            self._parameters.record(call, "parameter", frozen)
            self._parameters.record(call, "buffer", self._names.buffers())


def _state(optimizer: Any, own: list[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    if not isinstance(optimizer, OPTIMIZERS):  # MSAdapter's
        entries = {id(parameter): each for parameter, each in optimizer.state.items()}
        for key in dict.fromkeys(key for each in entries.values() for key in each if key != "step"):
            yield key, [entries.get(id(each), {}).get(key) for each in own]
    for key, value in vars(optimizer).items():
        is_alike = isinstance(value, ms.ParameterTuple) and len(value) == len(own) and value[0] is not own[0]
        if is_alike and value[0].shape == own[0].shape and key != "stat":  # SGD's mark that it has run before
            yield _STATE_NAMES.get(key, key), value


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    if groups := vars(optimizer).get("param_groups"):
        found = [{key: _number(value) for key, value in group.items() if key != "params"} for group in groups]
    else:
        rates = optimizer.learning_rate if getattr(optimizer, "is_group_lr", False) else [optimizer.learning_rate]
        common = {key: _number(getattr(optimizer, key, None)) for key in ("eps", "momentum", "weight_decay")}
        common["betas"] = _number([getattr(optimizer, key, None) for key in ("beta1", "beta2")])
        found = [{"lr": rate, **common} for rate in dict.fromkeys(map(_number, rates))]
    return [{key: value for key, value in group.items() if value is not None} for group in found]


def _number(value: Any) -> Any:
    """None for what only running it would tell, such as a schedule."""
    if isinstance(value, compat.BaseTensor):
        return float(f"{float(value.asnumpy().item()):.7g}") if compat.numel(value) == 1 else None
    if isinstance(value, list | tuple):
        numbers = tuple(map(_number, value))
        return None if None in numbers else numbers
    return value if isinstance(value, int | float) else None
