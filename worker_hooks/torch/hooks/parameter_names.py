"""Names the parameters of an optimizer: as their model does, or else by their place in its groups."""

from collections import Counter
from typing import Any, NamedTuple

from torch.optim import Optimizer

from probe.storage.schema import MASTER_SUFFIX
from probe.worker_hooks.calls import Site
from probe.worker_hooks.capture.cheap_tier import NUM_TURNS
from probe.worker_hooks.capture.module_registry import Location, ModuleEntry
from probe.worker_hooks.capture.parameters import Parameter
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry

# A parameter of no module is never found, and there may be an optimizer for each.
MAX_INDEXINGS_PER_STEP = 4


class _Indexed(NamedTuple):
    location: Location
    # Megatron's optimizer updates the float32 copy in a parameter's `main_param`.
    is_master: bool
    site: Site


class ParameterNames:
    """Finds the site of each parameter that an optimizer updates, in a time that depends on no other parameters."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        self._sites = recorder.policy.sites
        self._policy = recorder.policy
        self._clock = recorder.clock
        self._registry = registry
        # By a parameter's id, which may since have gone to another object.
        self._index: dict[int, _Indexed] = {}
        self._num_indexings = 0
        # These know an optimizer by its id. The first has the ids and the sites of its parameters.
        self._resolved: dict[int, tuple[list[int], list[Site]]] = {}
        self._searched_for: set[int] = set()
        self._optimizer_numbers: dict[int, int] = {}
        self._num_groups_seen: Counter[int] = Counter()
        recorder.clock.on_step_begin(self._begin_step)

    def models_of(self, optimizer: Optimizer) -> list[ModuleEntry]:
        """The known models that hold the first parameter of one of its groups."""
        firsts = [parameter for group in optimizer.param_groups for parameter in group["params"][:1]]
        entries = [indexed.location.entry for indexed in self._look_up(firsts) if indexed]
        return list(dict.fromkeys(entry.model or entry for entry in entries))

    def resolve(self, optimizer: Optimizer) -> list[Parameter]:
        """The optimizer's parameters, with their sites."""
        parameters = list(self._registry.trained_by(optimizer))
        if not self._policy.is_cheap_tier or self._clock.is_held:
            return self._resolve(optimizer, parameters)
        ids = list(map(id, parameters))
        known_ids, sites = self._resolved.get(id(optimizer), ([], []))
        if ids != known_ids:
            sites = [site for site, _ in self._resolve(optimizer, parameters)]
            self._resolved[id(optimizer)] = (ids, sites)
        return list(zip(sites, parameters, strict=True))

    def _resolve(self, optimizer: Optimizer, parameters: list[Any]) -> list[Parameter]:
        found = self._look_up(parameters)
        if None in found and id(optimizer) not in self._searched_for:
            self._searched_for.add(id(optimizer))
            num_modules = len(self._registry.known)
            pairs = zip(parameters, found, strict=True)
            self._registry.register_owners({id(parameter) for parameter, indexed in pairs if indexed is None})
            if len(self._registry.known) != num_modules:
                self._build_index()
                found = self._look_up(parameters)
        return self._name_groups(optimizer, found)

    def _look_up(self, parameters: list[Any]) -> list[_Indexed | None]:
        found = list(map(self._find, parameters))
        if None in found and self._num_indexings < MAX_INDEXINGS_PER_STEP:
            self._num_indexings += 1
            self._build_index()
            found = list(map(self._find, parameters))
        return found

    def _find(self, parameter: Any) -> _Indexed | None:
        indexed = self._index.get(id(parameter))
        if indexed is None:
            return None
        held = self._registry.parameter_at(indexed.location)
        if indexed.is_master and held is not None:
            held = held.__dict__.get("main_param")
        return indexed if held is parameter else None

    def _build_index(self) -> None:
        index: dict[int, _Indexed] = {}
        for location, parameter in self._registry.locate_parameters(self._registry.models):
            site = location.site
            known = index.get(id(parameter))
            if known is None or known.is_master:
                index[id(parameter)] = _Indexed(location, False, site)
            master = parameter.__dict__.get("main_param")
            if master is not None and id(master) not in index:
                master_site = self._sites.get("parameter", site.name + MASTER_SUFFIX, site.module)
                index[id(master)] = _Indexed(location, True, master_site)
        self._index = index

    def _name_groups(self, optimizer: Optimizer, found: list[_Indexed | None]) -> list[Parameter]:
        # An optimizer that is shown one group at a time still numbers them all.
        first_group = self._num_groups_seen[id(optimizer)]
        if self._clock.is_held:
            self._num_groups_seen[id(optimizer)] += len(optimizer.param_groups)
        parameters: list[Parameter] = []
        for group_number, group in enumerate(optimizer.param_groups, first_group):
            for index, parameter in enumerate(group["params"]):
                indexed = found[len(parameters)]
                if indexed is not None:
                    site = indexed.site
                else:
                    name = f"{self._name_of(optimizer)}.param_groups.{group_number}.params.{index}"
                    site = self._sites.get("parameter", name)
                parameters.append((site, parameter))
        return parameters

    def _name_of(self, optimizer: Optimizer) -> str:
        number = self._optimizer_numbers.setdefault(id(optimizer), len(self._optimizer_numbers) + 1)
        if number == 1:
            return type(optimizer).__name__
        return f"{type(optimizer).__name__}#{number}"

    def _begin_step(self) -> None:
        self._num_groups_seen.clear()
        # An id may go to another parameter, so they are trusted for some steps only.
        if not self._clock.step % NUM_TURNS:
            self._resolved.clear()
        self._num_indexings = 0
