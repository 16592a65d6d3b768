"""What torch's modules, wrappers and optimizers look like."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from probe.worker_hooks.capture.module_registry import Held, ModuleRegistry
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat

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


class TorchModuleRegistry(ModuleRegistry):
    module_types, optimizer_types, forward_names = (nn.Module,), (torch.optim.Optimizer,), ("forward",)

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.data_parallel_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._on_engine: Callable[[type], None] | None = None

    def on_first_engine(self, listener: Callable[[type], None]) -> None:
        """Call `listener` with the class of the first DeepSpeed engine that is met."""
        self._on_engine = listener

    def children(self, module: nn.Module) -> dict[str, nn.Module]:
        # An object that is still being built has no `_modules` yet.
        return {key: child for key, child in vars(module).get("_modules", {}).items() if child is not None}

    def held(self, module: nn.Module, what: Held) -> Mapping[str, Any]:
        return vars(module).get(_ATTRIBUTES[what], {})

    def has_parameters(self, module: nn.Module) -> bool:
        return next(module.parameters(), None) is not None

    def trained_by(self, optimizer: torch.optim.Optimizer) -> Iterator[Any]:
        return (parameter for group in optimizer.param_groups for parameter in group["params"])

    def wrapped(self, module: nn.Module) -> nn.Module | None:
        attribute = next((_WRAPPERS[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in _WRAPPERS), None)
        return self.children(module).get(attribute) if attribute else None

    def class_of(self, module: nn.Module) -> type:
        """FSDP2 and parametrizations swap in a subclass of their own making."""
        made = ("torch.distributed.fsdp", "torch.nn.utils.parametrize", "torch.distributed._composable")
        return next((cls for cls in type(module).__mro__ if not cls.__module__.startswith(made)), type(module))

    def real_optimizers(self, optimizers: list[Any]) -> list[Any]:
        """A stand-in, such as Accelerate's, has no groups. One that a real optimizer holds (ZeRO) is part of that."""
        real = [each for each in optimizers if "param_groups" in vars(each)]
        held = {id(value) for optimizer in real for value in vars(optimizer).values() if value is not optimizer}
        return [optimizer for optimizer in real if id(optimizer) not in held]

    def on_named(self, module: nn.Module) -> None:
        self.has_hidden_calls |= compat.is_compiled(module)
        for cls in type(module).__mro__:
            if cls.__name__ == "DeepSpeedEngine" and self._on_engine is not None:
                listener, self._on_engine = self._on_engine, None
                listener(cls)
        if isinstance(module, DistributedDataParallel):
            self.data_parallel_wrappers.add(module)
