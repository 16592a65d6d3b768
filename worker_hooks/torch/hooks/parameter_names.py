"""Names the parameters of an optimizer: as their model does, or else by their place in its groups."""

from collections import Counter

from torch.optim import Optimizer

from probe.worker_hooks.calls import Site
from probe.worker_hooks.capture.parameters import Parameter
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry


class ParameterNames:
    """Finds the site of each parameter that an optimizer updates."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        self._sites = recorder.policy.sites
        self._clock = recorder.clock
        self._registry = registry
        # These three know an optimizer by its id.
        self._searched_for: set[int] = set()
        self._optimizer_numbers: dict[int, int] = {}
        self._num_groups_seen: Counter[int] = Counter()
        recorder.clock.on_step_begin(self._num_groups_seen.clear)

    def resolve(self, optimizer: Optimizer) -> tuple[list[Parameter], list[Parameter]]:
        """The optimizer's parameters, and those of all known models."""
        model_parameters = list(self._registry.parameters())
        sites = self._sites_by_id(model_parameters)
        if id(optimizer) not in self._searched_for:
            unknown_ids = set(map(id, self._registry.trained_by(optimizer))) - sites.keys()
            if unknown_ids:
                self._searched_for.add(id(optimizer))
                self._registry.register_owners(unknown_ids)
                model_parameters = list(self._registry.parameters())
                sites = self._sites_by_id(model_parameters)
        return self._name_groups(optimizer, sites), model_parameters

    def _name_groups(self, optimizer: Optimizer, sites: dict[int, Site]) -> list[Parameter]:
        # An optimizer that is shown one group at a time still numbers them all.
        first_group = self._num_groups_seen[id(optimizer)]
        if self._clock.is_held:
            self._num_groups_seen[id(optimizer)] += len(optimizer.param_groups)
        parameters = []
        for group_number, group in enumerate(optimizer.param_groups, first_group):
            for index, parameter in enumerate(group["params"]):
                site = sites.get(id(parameter))
                if site is None:
                    name = f"{self._name_of(optimizer)}.param_groups.{group_number}.params.{index}"
                    site = self._sites.get("parameter", name)
                parameters.append((site, parameter))
        return parameters

    def _name_of(self, optimizer: Optimizer) -> str:
        number = self._optimizer_numbers.setdefault(id(optimizer), len(self._optimizer_numbers) + 1)
        if number == 1:
            return type(optimizer).__name__
        return f"{type(optimizer).__name__}#{number}"

    def _sites_by_id(self, model_parameters: list[Parameter]) -> dict[int, Site]:
        """With the master weights that Megatron keeps in `main_param`."""
        sites = {}
        for site, parameter in model_parameters:
            sites[id(parameter)] = site
            master = parameter.__dict__.get("main_param")
            if master is not None:
                master_site = self._sites.get("parameter", f"{site.name}.main_param", site.module)
                sites.setdefault(id(master), master_site)
        return sites
