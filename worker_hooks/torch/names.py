"""Finds the models of a process, and names their modules and parameters. It keeps none of them alive."""

import gc
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..patches import live_instances
from ..recorder import Recorder, Site
from . import private

# A search of all objects is slow, and some jobs make a new module at every step.
MAX_SEARCHES_FOR_MODELS = 32
MAX_SEARCHES_FOR_OTHERS = 3

# A wrapper, by the name of one of its classes, and the attribute that holds what it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "Float16Module": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


@dataclass(eq=False)
class Named:
    module: "weakref.ref[nn.Module]"
    site: Site
    model: "Named | None"
    has_parameters: bool
    # For a whole model: itself and each module inside it.
    members: "list[Named]" = field(default_factory=list)
    parameter_sites: dict[str, Site] = field(default_factory=dict)


def wrapped(module: nn.Module) -> nn.Module | None:
    attribute = next((_WRAPPERS[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in _WRAPPERS), None)
    return _children(module).get(attribute) if attribute else None


def _unwrap(module: nn.Module) -> nn.Module:
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


def _children(module: nn.Module) -> dict[str, nn.Module]:
    # An object that is still being built has no `_modules` yet.
    return {key: child for key, child in vars(module).get("_modules", {}).items() if child is not None}


def _class_of(module: nn.Module) -> type:
    """FSDP2 and parametrizations swap in a subclass of their own making."""
    made = ("torch.distributed.fsdp", "torch.nn.utils.parametrize", "torch.distributed._composable")
    return next((cls for cls in type(module).__mro__ if not cls.__module__.startswith(made)), type(module))


class Names:
    def __init__(self, recorder: Recorder) -> None:
        self.known: dict[int, Named] = {}
        self.models: list[Named] = []
        self.data_parallel_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.on_engine: Callable[[type], None] = lambda engine: None
        self.has_hidden_calls = False
        self._has_looked_for_optimizers = False
        self._recorder = recorder
        self._journalled: set[str] = set()
        self._searches: Counter[bool] = Counter()
        self._found_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def meet(self, module: nn.Module, caller: Site | None) -> Named:
        """Name a module that is called for the first time."""
        for model in list(self.models) if caller else ():
            if (root := model.module()) is not None and f"{caller and caller.name}.".startswith(f"{model.site.name}."):
                self._name_tree(root, model.site.name, None, model)
        if id(module) not in self.known:
            has_parameters = next(module.parameters(), None) is not None
            if (inner := self.known.get(id(_unwrap(module)))) is not None:
                self._name_tree(module, inner.site.name, None, inner.model or inner)
            elif caller and not has_parameters:
                self._name_tree(module, f"{caller.name}.{_class_of(module).__name__}", caller.name, None)
            else:
                self._add_model(self._outermost_holder(module, has_parameters))
        return self.known[id(module)]

    def meet_owners(self, parameter_ids: set[int]) -> None:
        """Name the models that hold these parameters, though none of their modules was called."""
        everything = self._search() if self._may_search(True) else []
        for module in everything:
            owns = any(id(parameter) in parameter_ids for parameter in vars(module).get("_parameters", {}).values())
            if owns and id(module) not in self.known:
                self.has_hidden_calls = True
                self._add_model(_outermost(module, everything))

    def look_for_optimizers(self) -> None:
        if not self._has_looked_for_optimizers:
            self._search()
        self._expect_optimizers()

    def parameters(self, model: Named | None = None) -> Iterator[tuple[Site, Any]]:
        """Of one model, or of all. They are looked up anew each time, since FSDP2 and others swap the objects."""
        return self._tensors("_parameters", self._members(model))

    def buffers(self, model: Named | None = None) -> Iterator[tuple[Site, Any]]:
        return self._tensors("_buffers", self._members(model))

    def _members(self, model: Named | None) -> list[Named]:
        return model.members if model else [member for each in self.models for member in each.members]

    def own_tensors(self, named: Named, attribute: str) -> Iterator[tuple[Site, Any]]:
        return self._tensors(attribute, [named])

    def _tensors(self, attribute: str, members: list[Named]) -> Iterator[tuple[Site, Any]]:
        seen = set()
        for member in members:
            held = getattr(member.module(), attribute, None)
            for key, tensor in list(held.items()) if held else ():
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    site = member.parameter_sites.get(key)
                    if site is None:
                        name = member.site.name
                        site = member.parameter_sites[key] = self._recorder.site("parameter", f"{name}.{key}", name)
                    yield site, tensor

    def _may_search(self, for_model: bool) -> bool:
        self._searches[for_model] += 1
        return self._searches[for_model] <= (MAX_SEARCHES_FOR_MODELS if for_model else MAX_SEARCHES_FOR_OTHERS)

    def _search(self) -> list[nn.Module]:
        self._has_looked_for_optimizers = True
        found = live_instances(nn.Module, torch.optim.Optimizer)
        # A mere stand-in, such as Accelerate's, has no groups. One that a real optimizer holds (ZeRO) is part of that.
        real = [each for each in found if isinstance(each, torch.optim.Optimizer) and "param_groups" in vars(each)]
        held = {id(value) for optimizer in real for value in vars(optimizer).values() if value is not optimizer}
        self._found_optimizers.update(optimizer for optimizer in real if id(optimizer) not in held)
        return [each for each in found if isinstance(each, nn.Module)]

    def _expect_optimizers(self) -> None:
        """Only those of the models that run: a notebook still holds the optimizers of earlier attempts."""
        ids = {id(each) for _, own in self.parameters() for each in (own, getattr(own, "main_param", own))}
        for optimizer in list(self._found_optimizers):
            if optimizer not in self._optimizers and ids & _parameter_ids(optimizer):
                self._watch(optimizer)
                self._recorder.clock.expect(id(optimizer))

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Another optimizer of the same parameters that has not stepped yet has probably been replaced by this one."""
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            self._watch(optimizer)
            ids = _parameter_ids(optimizer)
            if any(each.requires_grad and id(each) not in ids for _, each in self.parameters()):
                self.look_for_optimizers()
            for other in list(self._optimizers):
                if other not in self._stepped and _parameter_ids(other) <= ids:
                    self._recorder.clock.forget(id(other))

    def _watch(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            weakref.finalize(optimizer, _forget, weakref.ref(self._recorder), id(optimizer)).atexit = False

    def _outermost_holder(self, module: nn.Module, has_parameters: bool) -> nn.Module:
        if not self._may_search(has_parameters) or not _may_have_holder(module):
            return module
        return _outermost(module, self._search())

    def _add_model(self, root: nn.Module) -> None:
        if (known := self.known.get(id(_unwrap(root)))) is not None:
            self._name_tree(root, known.site.name, None, known.model or known)
            return
        self.models = [model for model in self.models if model.module() is not None]
        base = name = _class_of(_unwrap(root)).__name__
        taken, number = {model.site.name for model in self.models}, 1
        while name in taken:
            number += 1
            name = f"{base}#{number}"
        self._name_tree(root, name, None, None)
        self.models.append(self.known[id(_unwrap(root))])
        if self.models[-1].has_parameters:
            self._expect_optimizers()

    def _name_tree(self, root: nn.Module, name: str, parent: str | None, model: Named | None) -> None:
        if model is None:
            model = self._name(_unwrap(root), name, parent, None)
        visited: set[int] = set()
        unvisited = [(root, name, parent)]
        while unvisited:
            module, name, parent = unvisited.pop()
            if id(module) in visited:
                continue
            visited.add(id(module))
            if id(module) not in self.known:
                self._name(module, name, parent, model)
            inner = wrapped(module)
            for key, child in reversed(_children(module).items()):
                unvisited.append((child, name, parent) if child is inner else (child, f"{name}.{key}", name))

    def _name(self, module: nn.Module, name: str, parent: str | None, model: Named | None) -> Named:
        key, known = id(module), self.known
        site = self._recorder.site("module", name, name)
        reference = weakref.ref(module, lambda _: known.pop(key, None))
        named = known[key] = Named(reference, site, model, next(module.parameters(), None) is not None)
        (model or named).members.append(named)
        self.has_hidden_calls |= private.is_compiled(module)
        for cls in type(module).__mro__:
            if cls.__name__ == "DeepSpeedEngine":
                self.on_engine(cls)
        if isinstance(module, DistributedDataParallel):
            self.data_parallel_wrappers.add(module)
        if name not in self._journalled and wrapped(module) is None:
            self._journalled.add(name)
            cls = _class_of(module)
            code = getattr(inspect.unwrap(getattr(cls, "forward", cls)), "__code__", None)
            self._recorder.journal.row(
                "modules",
                name=name,
                parent=parent,
                type=f"{cls.__module__}.{cls.__qualname__}",
                source=code and f"{code.co_filename}:{code.co_firstlineno}",
                parameters=[key for key, parameter in module._parameters.items() if parameter is not None],
            )
        return named


def _parameter_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _forget(recorder: "weakref.ref[Recorder]", optimizer_id: int) -> None:
    if (alive := recorder()) is not None:
        alive.clock.forget(optimizer_id)


def _may_have_holder(module: nn.Module) -> bool:
    """Whether some dict looks like another module's `_modules`. It costs a quarter of a search."""
    return any(
        all(child is None or issubclass(type(child), nn.Module) for child in list(dict.values(referrer)))
        for referrer in gc.get_referrers(module)
        if issubclass(type(referrer), dict)
    )


def _outermost(module: nn.Module, everything: list[nn.Module]) -> nn.Module:
    holders: dict[int, nn.Module] = {}
    for holder in everything:
        for child in _children(holder).values():
            holders.setdefault(id(child), holder)
    visited = {id(module)}
    while (outer := holders.get(id(module))) is not None and id(outer) not in visited:
        visited.add(id(module := outer))
    return module
