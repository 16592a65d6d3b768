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

Held = Literal["parameters", "buffers"]
Module: TypeAlias = Any
Optimizer: TypeAlias = Any


@dataclass(eq=False)
class Named:
    module: weakref.ref[Module]
    site: Site
    model: "Named | None"
    has_parameters: bool
    # For a whole model: itself and each module inside it.
    members: "list[Named]" = field(default_factory=list)
    parameter_sites: dict[str, Site] = field(default_factory=dict)


class ModuleRegistry(abc.ABC):
    """An adapter says what its framework's modules and optimizers look like."""

    module_types: tuple[type, ...]
    optimizer_types: tuple[type, ...]
    # The method that a module computes in is the first of these that it has.
    forward_names: ClassVar[tuple[str, ...]]

    def __init__(self, recorder: Recorder) -> None:
        self.known: dict[int, Named] = {}
        self.models: list[Named] = []
        self.has_hidden_calls = False
        self._has_looked_for_optimizers = False
        self._recorder = recorder
        self._journalled: set[str] = set()
        self._searches: Counter[bool] = Counter()
        # All that a search has found, whether or not their models run.
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @abc.abstractmethod
    def children(self, module: Module) -> dict[str, Module]: ...

    @abc.abstractmethod
    def held(self, module: Module, what: Held) -> Mapping[str, Any]:
        """A module's own. Any may be None."""

    @abc.abstractmethod
    def has_parameters(self, module: Module) -> bool:
        """Its own, or any child's."""

    @abc.abstractmethod
    def trained_by(self, optimizer: Optimizer) -> Iterable[Any]: ...

    def wrapped(self, module: Module) -> Module | None:
        """A wrapper leaves no trace in a name."""
        return None

    def forward_name(self, cls: type) -> str:
        return next((each for each in self.forward_names if hasattr(cls, each)), "__call__")

    def weight_of(self, module: Module) -> Any:
        """Never by `getattr`, which would run a parametrization. FSDP1 leaves a plain attribute."""
        weight = vars(module).get("weight")
        own = self.held(module, "parameters")
        return own.get("weight", own.get("embedding_table")) if not hasattr(weight, "shape") else weight

    def class_of(self, module: Module) -> type:
        return type(module)

    def real_optimizers(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        return optimizers

    def on_named(self, module: Module) -> None:  # noqa: B027
        pass

    def meet(self, module: Module, caller: Site | None) -> Named:
        """Name a module that is called for the first time."""
        for model in list(self.models) if caller else ():
            if (root := model.module()) is not None and f"{caller and caller.name}.".startswith(f"{model.site.name}."):
                self._name_tree(root, model.site.name, None, model)
        if id(module) not in self.known:
            has_parameters = self.has_parameters(module)
            if (inner := self.known.get(id(self._unwrap(module)))) is not None:
                self._name_tree(module, inner.site.name, None, inner.model or inner)
            elif caller and not has_parameters:
                self._name_tree(module, f"{caller.name}.{self.class_of(module).__name__}", caller.name, None)
            else:
                self._add_model(self._outermost_holder(module, has_parameters))
        return self.known[id(module)]

    def meet_owners(self, parameter_ids: set[int]) -> None:
        """Name the models that hold these parameters, though none of their modules was called."""
        everything = self._search() if parameter_ids and self._may_search(True) else []
        for module in everything:
            owns = any(id(parameter) in parameter_ids for parameter in self.held(module, "parameters").values())
            if owns and id(module) not in self.known:
                self.has_hidden_calls = True
                self._add_model(self._outermost(module, everything))

    def look_for_optimizers(self, *, again: bool = False) -> None:
        if not self._has_looked_for_optimizers or (again and self._may_search(True)):
            self._search()
        self._expect_optimizers()

    def parameters(self, model: Named | None = None) -> Iterator[tuple[Site, Any]]:
        """Of one model, or of all. They are looked up anew each time, since FSDP2 and others swap the objects."""
        return self._tensors("parameters", self._members(model))

    def buffers(self, model: Named | None = None) -> Iterator[tuple[Site, Any]]:
        return self._tensors("buffers", self._members(model))

    def _members(self, model: Named | None) -> list[Named]:
        return model.members if model else [member for each in self.models for member in each.members]

    def own_tensors(self, named: Named, what: Held) -> Iterator[tuple[Site, Any]]:
        return self._tensors(what, [named])

    def _tensors(self, what: Held, members: list[Named]) -> Iterator[tuple[Site, Any]]:
        seen = set()
        for member in members:
            held = None if (module := member.module()) is None else self.held(module, what)
            for key, tensor in list(held.items()) if held else ():
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    site = member.parameter_sites.get(key)
                    if site is None:
                        name = member.site.name
                        site = member.parameter_sites[key] = self._recorder.policy.sites.get(
                            "parameter", f"{name}.{key}", name
                        )
                    yield site, tensor

    def _may_search(self, for_model: bool) -> bool:
        self._searches[for_model] += 1
        return self._searches[for_model] <= (MAX_SEARCHES_FOR_MODELS if for_model else MAX_SEARCHES_FOR_OTHERS)

    def _search(self) -> list[Module]:
        self._has_looked_for_optimizers = True
        found = live_instances(*self.module_types, *self.optimizer_types)
        self.optimizers.update(self.real_optimizers([each for each in found if isinstance(each, self.optimizer_types)]))
        return [each for each in found if isinstance(each, self.module_types)]

    def _expect_optimizers(self) -> None:
        """Only those of the models that run: a notebook still holds the optimizers of earlier attempts."""
        ids = {id(each) for _, own in self.parameters() for each in (own, getattr(own, "main_param", own))}
        for optimizer in list(self.optimizers):
            if optimizer not in self._watched and ids & self._parameter_ids(optimizer):
                self._watch(optimizer)
                self._recorder.clock.expect(id(optimizer))

    def note_update(self, optimizer: Optimizer) -> None:
        """Another optimizer of the same parameters that has not stepped yet has probably been replaced by this one."""
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            self._watch(optimizer)
            ids = self._parameter_ids(optimizer)
            if any(each.requires_grad and id(each) not in ids for _, each in self.parameters()):
                self.look_for_optimizers()
            for other in list(self._watched):
                if other not in self._stepped and self._parameter_ids(other) <= ids:
                    self._recorder.clock.forget(id(other))

    def _watch(self, optimizer: Optimizer) -> None:
        if optimizer not in self._watched:
            self._watched.add(optimizer)
            weakref.finalize(optimizer, _forget, weakref.ref(self._recorder.clock), id(optimizer)).atexit = False

    def _outermost_holder(self, module: Module, has_parameters: bool) -> Module:
        if not self._may_search(has_parameters) or not self._may_have_holder(module):
            return module
        return self._outermost(module, self._search())

    def _add_model(self, root: Module) -> None:
        if (known := self.known.get(id(self._unwrap(root)))) is not None:
            self._name_tree(root, known.site.name, None, known.model or known)
            return
        self.models = [model for model in self.models if model.module() is not None]
        base = name = self.class_of(self._unwrap(root)).__name__
        taken, number = {model.site.name for model in self.models}, 1
        while name in taken:
            number += 1
            name = f"{base}#{number}"
        self._name_tree(root, name, None, None)
        self.models.append(self.known[id(self._unwrap(root))])
        if self.models[-1].has_parameters:
            self._expect_optimizers()

    def _name_tree(self, root: Module, name: str, parent: str | None, model: Named | None) -> None:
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
                unvisited.append((child, name, parent) if child is inner else (child, f"{name}.{key}", name))

    def _name(self, module: Module, name: str, parent: str | None, model: Named | None) -> Named:
        key, known = id(module), self.known
        site = self._recorder.policy.sites.get("module", name, name)
        reference = weakref.ref(module, lambda _: known.pop(key, None))
        named = known[key] = Named(reference, site, model, self.has_parameters(module))
        (model or named).members.append(named)
        self.on_named(module)
        if name not in self._journalled and self.wrapped(module) is None:
            self._journalled.add(name)
            cls = self.class_of(module)
            forward = getattr(cls, self.forward_name(cls), cls)
            code = getattr(inspect.unwrap(forward), "__code__", None)
            self._recorder.journal.row(
                "modules",
                name=name,
                parent=parent,
                type=f"{cls.__module__}.{cls.__qualname__}",
                source=code and f"{code.co_filename}:{code.co_firstlineno}",
                parameters=[key for key, each in self.held(module, "parameters").items() if each is not None],
            )
        return named

    def _unwrap(self, module: Module) -> Module:
        while (inner := self.wrapped(module)) is not None:
            module = inner
        return module

    def _parameter_ids(self, optimizer: Optimizer) -> set[int]:
        return set(map(id, self.trained_by(optimizer)))

    def _may_have_holder(self, module: Module) -> bool:
        """Whether some dict looks like another module's children. It costs a quarter of a search."""
        return any(
            all(child is None or issubclass(type(child), self.module_types) for child in list(dict.values(referrer)))
            for referrer in gc.get_referrers(module)
            if issubclass(type(referrer), dict)
        )

    def _outermost(self, module: Module, everything: list[Module]) -> Module:
        holders: dict[int, Module] = {}
        for holder in everything:
            for child in self.children(holder).values():
                holders.setdefault(id(child), holder)
        visited = {id(module)}
        while (outer := holders.get(id(module))) is not None and id(outer) not in visited:
            visited.add(id(module := outer))
        return module


def _forget(clock: "weakref.ref[StepClock]", optimizer_id: int) -> None:
    if (alive := clock()) is not None:
        alive.forget(optimizer_id)
