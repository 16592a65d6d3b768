"""What torch's modules, wrappers and optimizers look like."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from probe.worker_hooks.calls import Site
from probe.worker_hooks.capture.module_registry import ModuleEntry, ModuleRegistry, TensorKind
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat, zero3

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
_ATTRIBUTES = {"parameters": "_parameters", "buffers": "_buffers"}
# FSDP2 and parametrizations swap a module's class for a subclass that they make in these packages.
_SUBCLASSING_PACKAGES = ("torch.distributed.fsdp", "torch.nn.utils.parametrize", "torch.distributed._composable")

InstanceListener = Callable[[Any, type], None]


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    # An object that is still being built has no `_modules` yet.
    children = list(vars(module).get("_modules", {}).items())
    return {key: child for key, child in children if child is not None}


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside wrappers such as DDP, and any other module itself."""
    while (inner := _wrapped(module)) is not None:
        module = inner
    return module


def _wrapped(module: nn.Module) -> nn.Module | None:
    for cls in type(module).__mro__:
        if cls.__name__ in _WRAPPERS:
            return children_of(module).get(_WRAPPERS[cls.__name__])
    return None


class TorchModuleRegistry(ModuleRegistry):
    """Names `nn.Module`s and their parameters, and sees through wrappers such as DDP."""

    module_types = (nn.Module,)
    optimizer_types = (torch.optim.Optimizer,)
    forward_names = ("forward",)

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        # Those whose replicas are yet to be declared.
        self.new_data_parallel_wrappers: list[weakref.ref[DistributedDataParallel]] = []
        # By the name of a class.
        self._listeners: dict[str, InstanceListener] = {}
        # Those whose listener is yet to be called, once all inside them has a name too.
        self._new_instances: list[tuple[weakref.ref[nn.Module], type]] = []

    def on_instance_of(self, class_name: str, listener: InstanceListener) -> None:
        """Call `listener` with each module that has a class of this name, and that class, before its model runs."""
        self._listeners[class_name] = listener

    def announce_new_instances(self) -> None:
        if not self._new_instances:
            return
        with self._lock:
            while self._new_instances:
                reference, cls = self._new_instances.pop(0)
                if (module := reference()) is not None:
                    self._listeners[cls.__name__](module, cls)

    def own_tensors(self, entry: ModuleEntry, what: TensorKind) -> Iterator[tuple[Site, Any]]:
        return zero3.at_rest(super().own_tensors(entry, what))

    def children(self, module: nn.Module) -> dict[str, nn.Module]:
        return children_of(module)

    def direct_tensors(self, module: nn.Module, what: TensorKind) -> Mapping[str, Any]:
        tensors = vars(module).get(_ATTRIBUTES[what], {})
        if isinstance(tensors, dict):
            return tensors
        return dict(tensors.items())  # TorchScript's stand-in has only some of a mapping's methods

    def trained_by(self, optimizer: torch.optim.Optimizer) -> Iterator[Any]:
        for group in optimizer.param_groups:
            yield from group["params"]

    def wrapped(self, module: nn.Module) -> nn.Module | None:
        return _wrapped(module)

    def class_of(self, module: nn.Module) -> type:
        """The class that the user wrote."""
        for cls in type(module).__mro__:
            if not cls.__module__.startswith(_SUBCLASSING_PACKAGES):
                return cls
        return type(module)

    def real_optimizers(self, optimizers: list[Any]) -> list[Any]:
        """A stand-in, such as Accelerate's, has no groups. One that a real optimizer holds (ZeRO) is part of that."""
        real = [optimizer for optimizer in optimizers if "param_groups" in vars(optimizer)]
        held_ids = set()
        for optimizer in real:
            for value in list(vars(optimizer).values()):
                if value is not optimizer:
                    held_ids.add(id(value))
        return [optimizer for optimizer in real if id(optimizer) not in held_ids]

    def on_named(self, module: nn.Module) -> None:
        self.has_hidden_calls |= compat.is_compiled(module)
        for cls in type(module).__mro__:
            if cls.__name__ in self._listeners:
                self._new_instances.append((weakref.ref(module), cls))
        if isinstance(module, DistributedDataParallel):
            self.new_data_parallel_wrappers.append(weakref.ref(module))
