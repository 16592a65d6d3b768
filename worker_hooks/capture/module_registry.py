"""Finds the models of a process, and names their modules and parameters. It keeps none of them alive."""

import abc
import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from probe.worker_hooks.calls import Site
from probe.worker_hooks.capture.blocks import find_blocks
from probe.worker_hooks.capture.optimizer_registry import Optimizer, OptimizerRegistry
from probe.worker_hooks.patches import live_instances, referrers
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.threads import Ownership

# A search of all objects is slow, and some jobs make a new module at every step.
MAX_SEARCHES_FOR_MODELS = 32
MAX_SEARCHES_FOR_OTHERS = 3
# So is a walk of a whole model, for a module that turns out to be no part of it.
MAX_FRUITLESS_WALKS = 16

TensorKind = Literal["parameters", "buffers"]
Module: TypeAlias = Any


@dataclass(eq=False)
class ModuleEntry:
    """The registry's entry for a module. `model` is the entry of the model around it, and None for a whole model."""

    module: weakref.ref[Module]
    site: Site
    model: "ModuleEntry | None"
    has_parameters: bool
    # That of the whole model.
    ownership: Ownership
    # For a whole model: itself and each module inside it, by id.
    members: "dict[int, ModuleEntry]" = field(default_factory=dict)
    parameter_sites: dict[str, Site] = field(default_factory=dict)
    # For a whole model: how many members it had when its blocks were found, and those that had buffers.
    num_surveyed: int = 0
    buffer_holders: "list[ModuleEntry]" = field(default_factory=list)


class Location(NamedTuple):
    """Where a module keeps a parameter. It leads to the parameter without keeping that alive."""

    entry: ModuleEntry
    key: str
    site: Site


class ModuleRegistry(abc.ABC):
    """Names modules by their path in their model, and finds the optimizers of the models.

    An adapter's subclass says what its framework's modules and optimizers look like. Any thread may use it.
    """

    module_types: tuple[type, ...]
    optimizer_types: tuple[type, ...]
    # The method that a module computes in is the first of these that it has.
    forward_names: ClassVar[tuple[str, ...]]

    def __init__(self, recorder: Recorder) -> None:
        # By the id of the module.
        self.known: dict[int, ModuleEntry] = {}
        self.block_ids: set[int] = set()
        self.models: list[ModuleEntry] = []
        # Some modules run where no hook sees them, as in a compiled graph.
        self.has_hidden_calls = False
        self._has_looked_for_optimizers = False
        self._recorder = recorder
        self._journalled: set[str] = set()
        # By whether the search was for a model.
        self._searches: Counter[bool] = Counter()
        self.optimizers = OptimizerRegistry(recorder.clock, self.trained_by)
        # The step at which the optimizers were last matched with all parameters, unless there are new ones since.
        self._matched_at: int | None = None
        self._by_site: weakref.WeakValueDictionary[int, ModuleEntry] = weakref.WeakValueDictionary()
        # The site of a caller, and the class of a module that it makes anew for each call.
        self._temporaries: set[tuple[int, str]] = set()
        self._num_fruitless_walks = 0
        self._lock = threading.RLock()

    @abc.abstractmethod
    def children(self, module: Module) -> dict[str, Module]:
        """A module's direct submodules, by attribute name."""

    @abc.abstractmethod
    def direct_tensors(self, module: Module, what: TensorKind) -> Mapping[str, Any]:
        """A module's own parameters or buffers, by attribute name. Any may be None."""

    @abc.abstractmethod
    def trained_by(self, optimizer: Optimizer) -> Iterable[Any]:
        """The parameters that an optimizer updates."""

    def has_parameters(self, module: Module) -> bool:
        """Whether the module, or any module inside it, has a parameter."""
        unvisited = [module]
        visited = set()
        while unvisited:
            module = unvisited.pop()
            if id(module) in visited:
                continue
            visited.add(id(module))
            for parameter in list(self.direct_tensors(module, "parameters").values()):
                if parameter is not None:
                    return True
            unvisited += self.children(module).values()
        return False

    def wrapped(self, module: Module) -> Module | None:
        """The module inside a wrapper such as DDP, and None for any other. A wrapper leaves no trace in a name."""
        return None

    def forward_name(self, cls: type) -> str:
        """The name of the method that modules of this class compute in."""
        for name in self.forward_names:
            if hasattr(cls, name):
                return name
        return "__call__"

    def weight_of(self, module: Module) -> Any:
        """A module's weight, if it has one. `getattr` is avoided, since it would run a parametrization."""
        weight = vars(module).get("weight")
        if hasattr(weight, "shape"):  # FSDP1 leaves a plain attribute
            return weight
        own = self.direct_tensors(module, "parameters")
        return own.get("weight", own.get("embedding_table"))

    def class_of(self, module: Module) -> type:
        """The class that the user knows the module by."""
        return type(module)

    def real_optimizers(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        """Leave out those that only wrap another optimizer, or are part of one."""
        return optimizers

    def on_named(self, module: Module) -> None:  # noqa: B027
        """Called once for each module, when it gets its name."""

    def register(self, module: Module, caller: Site | None) -> ModuleEntry:
        """Name a module that is called for the first time."""
        with self._lock:
            if caller:
                self._name_if_new_member(module, caller)
            if id(module) not in self.known:
                self._name_stranger(module, caller)
            return self.known[id(module)]

    def survey(self, model: ModuleEntry) -> None:
        """Find a model's blocks and buffers for level `auto`, unless it has not changed."""
        if model.num_surveyed == len(model.members) or (root := model.module()) is None:
            return
        with self._lock:
            model.num_surveyed = len(model.members)
            self.block_ids.difference_update(list(model.members))
            for block in find_blocks(self, root):
                self.block_ids.update(id(module) for module in block if id(module) in self.known)
            model.buffer_holders = [member for member in _members([model]) if self._has_buffers(member)]

    def register_owners(self, parameter_ids: set[int]) -> None:
        """Name the models that hold these parameters, though none of their modules was called."""
        with self._lock:
            if not parameter_ids or not self._may_search(for_model=True):
                return
            all_modules = self._search()
            for module in all_modules:
                own_ids = map(id, self.direct_tensors(module, "parameters").values())
                if not parameter_ids.isdisjoint(own_ids) and id(module) not in self.known:
                    self.has_hidden_calls = True
                    self._add_model(outermost(module, all_modules, self.children))

    def look_for_optimizers(self, *, again: bool = False) -> None:
        """Have the step clock expect the optimizers of this thread's models. Only `again` repeats the slow search."""
        with self._lock:
            if not self._has_looked_for_optimizers or (again and self._may_search(for_model=True)):
                self._search()
            step = self._recorder.clock.step
            if self._matched_at != step and self._recorder.threads.is_stepping:
                self._matched_at = step
                self._expect_optimizers(self.parameters())

    def note_training(self, models: Iterable[ModuleEntry]) -> None:
        """This thread is about to run a backward pass or an update of these models."""
        if self._recorder.threads.note_training(model.ownership for model in models):
            self._matched_at = None

    def note_update(self, optimizer: Optimizer) -> None:
        """At an optimizer's first update, find out which others the step must wait for."""
        if self.optimizers.has_stepped(optimizer) or not self._recorder.threads.is_stepping:
            return
        with self._lock:
            self.optimizers.note_first_update(optimizer)
            if self._matched_at != self._recorder.clock.step and self._has_others_to_train(optimizer):
                self.look_for_optimizers()
            self.optimizers.forget_replaced_by(optimizer)

    def own_models(self) -> list[ModuleEntry]:
        """The models whose parameters and buffers this thread may read."""
        thread = self._recorder.threads.current
        return [model for model in self.models if model.ownership.owner is thread]

    def is_trained_only_here(self, model: ModuleEntry) -> bool:
        """Whether this thread may look at its gradients unasked. Another trainer could free one meanwhile."""
        thread = self._recorder.threads.current
        return model.ownership.owner is thread and not model.ownership.has_other_trainer(thread)

    def parameters(self, *models: ModuleEntry) -> Iterator[tuple[Site, Any]]:
        """Of these models, or of this thread's. They are looked up each time, since FSDP2 swaps the objects."""
        return self._tensors("parameters", _members(models or self.own_models()))

    def buffers(self, *models: ModuleEntry) -> Iterator[tuple[Site, Any]]:
        """Of these models, or of this thread's."""
        return self._tensors("buffers", _members(models or self.own_models()))

    def members(self) -> list[ModuleEntry]:
        """All modules of this thread's models."""
        return _members(self.own_models())

    def tensors_of(self, members: Iterable[ModuleEntry], what: TensorKind) -> Iterator[tuple[Site, Any]]:
        """The parameters or buffers of these modules, without those of their submodules."""
        return self._tensors(what, list(members))

    def own_tensors(self, entry: ModuleEntry, what: TensorKind) -> Iterator[tuple[Site, Any]]:
        """A module's parameters or buffers, without those of its submodules."""
        return self._tensors(what, [entry])

    def locate_parameters(self, models: Iterable[ModuleEntry]) -> Iterator[tuple[Location, Any]]:
        """A parameter that several modules share comes once for each."""
        for member in _members(models):
            module = member.module()
            if module is None:
                continue
            for key, parameter in list(self.direct_tensors(module, "parameters").items()):
                if parameter is not None:
                    yield Location(member, key, self._site_of(member, key)), parameter

    def parameter_at(self, location: Location) -> Any:
        """None if the parameter or its module is gone."""
        module = location.entry.module()
        if module is None:
            return None
        return self.direct_tensors(module, "parameters").get(location.key)

    def unwrapped(self, entry: ModuleEntry) -> ModuleEntry:
        """The entry of the module inside a wrapper, and any other entry itself."""
        if entry.model is not None and entry.site is entry.model.site:
            return entry.model
        return entry

    def _tensors(self, what: TensorKind, members: list[ModuleEntry]) -> Iterator[tuple[Site, Any]]:
        """A tensor that several modules share comes once, under its first name."""
        seen = set()
        for member in members:
            module = member.module()
            if module is None:
                continue
            direct_tensors = self.direct_tensors(module, what)
            if not direct_tensors:
                continue
            for key, tensor in list(direct_tensors.items()):
                if tensor is None or id(tensor) in seen:
                    continue
                seen.add(id(tensor))
                yield member.parameter_sites.get(key) or self._site_of(member, key), tensor

    def _has_buffers(self, member: ModuleEntry) -> bool:
        module = member.module()
        return module is not None and bool(self.direct_tensors(module, "buffers"))

    def _site_of(self, member: ModuleEntry, key: str) -> Site:
        site = member.parameter_sites.get(key)
        if site is None:
            name = member.site.name
            site = member.parameter_sites[key] = self._recorder.policy.sites.get("parameter", f"{name}.{key}", name)
        return site

    def _has_others_to_train(self, optimizer: Optimizer) -> bool:
        ids = self.optimizers.parameter_ids(optimizer)
        return any(parameter.requires_grad and id(parameter) not in ids for _, parameter in self.parameters())

    def _may_search(self, *, for_model: bool) -> bool:
        """Count a search against its limit."""
        self._searches[for_model] += 1
        limit = MAX_SEARCHES_FOR_MODELS if for_model else MAX_SEARCHES_FOR_OTHERS
        return self._searches[for_model] <= limit

    def _search(self) -> list[Module]:
        """Go through all objects of the process. Returns the modules, and adds the optimizers to `optimizers`."""
        self._has_looked_for_optimizers = True
        instances = live_instances(*self.module_types, *self.optimizer_types)
        optimizers = [instance for instance in instances if isinstance(instance, self.optimizer_types)]
        self.optimizers.add(self.real_optimizers(optimizers))
        self._matched_at = None
        return [instance for instance in instances if isinstance(instance, self.module_types)]

    def _expect_optimizers(self, parameters: Iterable[tuple[Site, Any]]) -> None:
        if not self.optimizers.has_unexpected:
            return
        ids = set()
        for _, parameter in parameters:
            ids.add(id(parameter))
            # Megatron's optimizer updates a float32 copy.
            ids.add(id(getattr(parameter, "main_param", parameter)))
        self.optimizers.expect_those_of(ids)

    def _outermost_holder(self, module: Module, has_parameters: bool) -> Module:
        if not self._may_search(for_model=has_parameters) or not self._may_have_holder(module):
            return module
        return outermost(module, self._search(), self.children)

    def _name_if_new_member(self, module: Module, caller: Site) -> None:
        """The module may have been added to the caller's model since that was named."""
        key = (caller.number, type(module).__qualname__)
        entry = self._by_site.get(caller.number)
        if entry is None or key in self._temporaries:
            return
        model = entry.model or entry
        self._name_new_modules(entry, model)
        if id(module) not in self.known and self._num_fruitless_walks < MAX_FRUITLESS_WALKS:
            self._name_new_modules(model, model)
            self._num_fruitless_walks += id(module) not in self.known
        if id(module) not in self.known:
            self._temporaries.add(key)

    def _name_new_modules(self, below: ModuleEntry, model: ModuleEntry) -> None:
        root = below.module()
        if root is not None:
            self._name_tree(root, below.site.name, None, model)

    def _name_stranger(self, module: Module, caller: Site | None) -> None:
        """Name a module that is no part of a known model."""
        has_parameters = self.has_parameters(module)
        inner = self.known.get(id(self._unwrap(module)))
        if inner is not None:
            self._name_wrapper(module, inner)
        elif caller and not has_parameters:
            name = f"{caller.name}.{self.class_of(module).__name__}"
            self._name_tree(module, name, caller.name, None)
        else:
            self._add_model(self._outermost_holder(module, has_parameters))

    def _name_wrapper(self, wrapper: Module, inner: ModuleEntry) -> None:
        self._name_tree(wrapper, inner.site.name, None, inner.model or inner)

    def _add_model(self, root: Module) -> None:
        unwrapped = self._unwrap(root)
        inner = self.known.get(id(unwrapped))
        if inner is not None:
            self._name_wrapper(root, inner)
            return
        self.models = [model for model in self.models if model.module() is not None]
        name = self._unused_model_name(self.class_of(unwrapped).__name__)
        self._name_tree(root, name, None, None)
        added = self.known[id(unwrapped)]
        self.models = [*self.models, added]
        if added.has_parameters and self._recorder.threads.is_stepping:
            self._expect_optimizers(self.parameters(added))
        self._matched_at = None

    def _unused_model_name(self, class_name: str) -> str:
        """The second model of a class is `Name#2`."""
        taken = {model.site.name for model in self.models}
        name = class_name
        number = 1
        while name in taken:
            number += 1
            name = f"{class_name}#{number}"
        return name

    def _name_tree(self, root: Module, name: str, parent: str | None, model: ModuleEntry | None) -> None:
        """Name all below `root` that has no name yet, depth first. Without a `model`, `root` is a new one."""
        if model is None:
            model = self._name(self._unwrap(root), name, parent, None)
        visited: set[int] = set()
        unvisited = [(root, name, parent)]
        while unvisited:
            module, name, parent = unvisited.pop()
            if id(module) in visited:
                continue
            visited.add(id(module))
            if id(module) not in self.known:
                self._name(module, name, parent, model)
            inner = self.wrapped(module)
            for key, child in reversed(self.children(module).items()):
                if child is inner:
                    unvisited.append((child, name, parent))
                else:
                    unvisited.append((child, f"{name}.{key}", name))

    def _name(self, module: Module, name: str, parent: str | None, model: ModuleEntry | None) -> ModuleEntry:
        key = id(module)
        known = self.known
        block_ids = self.block_ids
        members = model.members if model else {}

        # It must hold neither the module nor the registry.
        def forget(_: object) -> None:
            known.pop(key, None)
            members.pop(key, None)
            block_ids.discard(key)

        site = self._recorder.policy.sites.get("module", name, name)
        ownership = model.ownership if model else Ownership(self._recorder.threads.current)
        entry = ModuleEntry(weakref.ref(module, forget), site, model, self.has_parameters(module), ownership)
        if model is None:
            entry.members = members
        known[key] = members[key] = entry
        if self.wrapped(module) is None:
            self._by_site[site.number] = entry
        self.on_named(module)
        if name not in self._journalled and self.wrapped(module) is None:
            self._journalled.add(name)
            self._journal_module(module, name, parent)
        return entry

    def _journal_module(self, module: Module, name: str, parent: str | None) -> None:
        cls = self.class_of(module)
        forward = getattr(cls, self.forward_name(cls), cls)
        code = getattr(inspect.unwrap(forward), "__code__", None)
        source = None
        if code is not None:
            source = f"{code.co_filename}:{code.co_firstlineno}"
        parameters = self.direct_tensors(module, "parameters")
        self._recorder.journal.row(
            "modules",
            name=name,
            parent=parent,
            type=f"{cls.__module__}.{cls.__qualname__}",
            source=source,
            parameters=[key for key, parameter in list(parameters.items()) if parameter is not None],
        )

    def _unwrap(self, module: Module) -> Module:
        while (inner := self.wrapped(module)) is not None:
            module = inner
        return module

    def _may_have_holder(self, module: Module) -> bool:
        """Whether some dict looks like another module's children."""
        for referrer in referrers(module, dict):
            children = list(dict.values(referrer))
            if all(child is None or issubclass(type(child), self.module_types) for child in children):
                return True
        return False


def outermost(module: Module, all_modules: list[Module], children: Callable[[Module], dict[str, Module]]) -> Module:
    """The root of the module tree that `module` lies in."""
    holders: dict[int, Module] = {}
    for holder in all_modules:
        for child in children(holder).values():
            holders.setdefault(id(child), holder)
    visited = set()
    while True:
        visited.add(id(module))
        outer = holders.get(id(module))
        if outer is None or id(outer) in visited:
            return module
        module = outer


def _members(models: Iterable[ModuleEntry]) -> list[ModuleEntry]:
    members: list[ModuleEntry] = []
    for model in models:
        members += model.members.values()
    return members
