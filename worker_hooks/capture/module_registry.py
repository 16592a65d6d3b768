"""Finds the models of a process, and names their modules and parameters. It keeps none of them alive."""

import abc
import gc
import inspect
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from probe.worker_hooks.calls import Site
from probe.worker_hooks.capture.step_clock import StepClock
from probe.worker_hooks.patches import live_instances
from probe.worker_hooks.recorder import Recorder

# A search of all objects is slow, and some jobs make a new module at every step.
MAX_SEARCHES_FOR_MODELS = 32
MAX_SEARCHES_FOR_OTHERS = 3

TensorKind = Literal["parameters", "buffers"]
Module: TypeAlias = Any
Optimizer: TypeAlias = Any


@dataclass(eq=False)
class ModuleEntry:
    """The registry's entry for a module. `model` is the entry of the model around it, and None for a whole model."""

    module: weakref.ref[Module]
    site: Site
    model: "ModuleEntry | None"
    has_parameters: bool
    # For a whole model: itself and each module inside it.
    members: "list[ModuleEntry]" = field(default_factory=list)
    parameter_sites: dict[str, Site] = field(default_factory=dict)


class ModuleRegistry(abc.ABC):
    """Names modules by their path in their model, and tells the step clock which optimizers to expect.

    An adapter's subclass says what its framework's modules and optimizers look like.
    """

    module_types: tuple[type, ...]
    optimizer_types: tuple[type, ...]
    # The method that a module computes in is the first of these that it has.
    forward_names: ClassVar[tuple[str, ...]]

    def __init__(self, recorder: Recorder) -> None:
        # By the id of the module.
        self.known: dict[int, ModuleEntry] = {}
        self.models: list[ModuleEntry] = []
        # Some modules run where no hook sees them, as in a compiled graph.
        self.has_hidden_calls = False
        self._has_looked_for_optimizers = False
        self._recorder = recorder
        self._journalled: set[str] = set()
        # By whether the search was for a model.
        self._searches: Counter[bool] = Counter()
        # All that a search has found, whether or not their models run.
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @abc.abstractmethod
    def children(self, module: Module) -> dict[str, Module]:
        """A module's direct submodules, by attribute name."""

    @abc.abstractmethod
    def direct_tensors(self, module: Module, what: TensorKind) -> Mapping[str, Any]:
        """A module's own parameters or buffers, by attribute name. Any may be None."""

    @abc.abstractmethod
    def has_parameters(self, module: Module) -> bool:
        """Whether the module, or any module inside it, has a parameter."""

    @abc.abstractmethod
    def trained_by(self, optimizer: Optimizer) -> Iterable[Any]:
        """The parameters that an optimizer updates."""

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
        if caller:
            self._name_new_members(caller)
        if id(module) in self.known:
            return self.known[id(module)]

        has_parameters = self.has_parameters(module)
        inner = self.known.get(id(self._unwrap(module)))
        if inner is not None:
            self._name_wrapper(module, inner)
        elif caller and not has_parameters:
            name = f"{caller.name}.{self.class_of(module).__name__}"
            self._name_tree(module, name, caller.name, None)
        else:
            self._add_model(self._outermost_holder(module, has_parameters))
        return self.known[id(module)]

    def register_owners(self, parameter_ids: set[int]) -> None:
        """Name the models that hold these parameters, though none of their modules was called."""
        if not parameter_ids or not self._may_search(for_model=True):
            return
        all_modules = self._search()
        for module in all_modules:
            own_ids = map(id, self.direct_tensors(module, "parameters").values())
            if not parameter_ids.isdisjoint(own_ids) and id(module) not in self.known:
                self.has_hidden_calls = True
                self._add_model(self._outermost(module, all_modules))

    def look_for_optimizers(self, *, again: bool = False) -> None:
        """Have the step clock expect the optimizers of the known models. Only `again` repeats the slow search."""
        if not self._has_looked_for_optimizers or (again and self._may_search(for_model=True)):
            self._search()
        self._expect_optimizers()

    def parameters(self, model: ModuleEntry | None = None) -> Iterator[tuple[Site, Any]]:
        """Of one model, or of all. They are looked up anew each time, since FSDP2 and others swap the objects."""
        return self._tensors("parameters", self._members(model))

    def buffers(self, model: ModuleEntry | None = None) -> Iterator[tuple[Site, Any]]:
        """Of one model, or of all."""
        return self._tensors("buffers", self._members(model))

    def own_tensors(self, entry: ModuleEntry, what: TensorKind) -> Iterator[tuple[Site, Any]]:
        """A module's parameters or buffers, without those of its submodules."""
        return self._tensors(what, [entry])

    def note_update(self, optimizer: Optimizer) -> None:
        """Another optimizer of the same parameters that has not stepped yet has probably been replaced by this one."""
        if optimizer in self._stepped:
            return
        self._stepped.add(optimizer)
        self._watch(optimizer)
        ids = self._parameter_ids(optimizer)
        if any(parameter.requires_grad and id(parameter) not in ids for _, parameter in self.parameters()):
            self.look_for_optimizers()
        for other in list(self._watched):
            if other not in self._stepped and self._parameter_ids(other) <= ids:
                self._recorder.clock.forget(id(other))

    def _members(self, model: ModuleEntry | None) -> list[ModuleEntry]:
        if model:
            return model.members
        members = []
        for known_model in self.models:
            members += known_model.members
        return members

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
                site = member.parameter_sites.get(key)
                if site is None:
                    name = member.site.name
                    site = self._recorder.policy.sites.get("parameter", f"{name}.{key}", name)
                    member.parameter_sites[key] = site
                yield site, tensor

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
        self.optimizers.update(self.real_optimizers(optimizers))
        return [instance for instance in instances if isinstance(instance, self.module_types)]

    def _expect_optimizers(self) -> None:
        """Only those of the models that run: a notebook still holds the optimizers of earlier attempts."""
        ids = set()
        for _, parameter in self.parameters():
            ids.add(id(parameter))
            # Megatron's optimizer updates a float32 copy.
            ids.add(id(getattr(parameter, "main_param", parameter)))
        for optimizer in list(self.optimizers):
            if optimizer not in self._watched and ids & self._parameter_ids(optimizer):
                self._watch(optimizer)
                self._recorder.clock.expect(id(optimizer))

    def _watch(self, optimizer: Optimizer) -> None:
        """Have the step clock forget the optimizer once it is garbage collected."""
        if optimizer not in self._watched:
            self._watched.add(optimizer)
            finalizer = weakref.finalize(optimizer, _forget, weakref.ref(self._recorder.clock), id(optimizer))
            finalizer.atexit = False

    def _outermost_holder(self, module: Module, has_parameters: bool) -> Module:
        if not self._may_search(for_model=has_parameters) or not self._may_have_holder(module):
            return module
        return self._outermost(module, self._search())

    def _name_new_members(self, caller: Site) -> None:
        """Name the modules that have been added to the caller's model since it was named."""
        for model in list(self.models):
            root = model.module()
            if root is not None and f"{caller.name}.".startswith(f"{model.site.name}."):
                self._name_tree(root, model.site.name, None, model)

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
        self.models.append(added)
        if added.has_parameters:
            self._expect_optimizers()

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
        # The callback must hold neither the module nor the registry.
        key = id(module)
        known = self.known
        site = self._recorder.policy.sites.get("module", name, name)
        reference = weakref.ref(module, lambda _: known.pop(key, None))
        entry = ModuleEntry(reference, site, model, self.has_parameters(module))
        known[key] = entry
        (model or entry).members.append(entry)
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
            parameters=[key for key, parameter in parameters.items() if parameter is not None],
        )

    def _unwrap(self, module: Module) -> Module:
        while (inner := self.wrapped(module)) is not None:
            module = inner
        return module

    def _parameter_ids(self, optimizer: Optimizer) -> set[int]:
        return set(map(id, self.trained_by(optimizer)))

    def _may_have_holder(self, module: Module) -> bool:
        """Whether some dict looks like another module's children. It costs a quarter of a search."""
        for referrer in gc.get_referrers(module):
            if not issubclass(type(referrer), dict):
                continue
            children = list(dict.values(referrer))
            if all(child is None or issubclass(type(child), self.module_types) for child in children):
                return True
        return False

    def _outermost(self, module: Module, all_modules: list[Module]) -> Module:
        """The root of the module tree that `module` lies in."""
        holders: dict[int, Module] = {}
        for holder in all_modules:
            for child in self.children(holder).values():
                holders.setdefault(id(child), holder)
        visited = set()
        while True:
            visited.add(id(module))
            outer = holders.get(id(module))
            if outer is None or id(outer) in visited:
                return module
            module = outer


def _forget(clock_reference: "weakref.ref[StepClock]", optimizer_id: int) -> None:
    clock = clock_reference()
    if clock is not None:
        clock.forget(optimizer_id)
