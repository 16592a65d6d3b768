"""What MindSpore's cells and optimizers, and those of MSAdapter, look like."""

from collections.abc import Iterable, Mapping
from typing import Any

from mindspore import nn
from mindspore.experimental import optim

from probe.worker_hooks.capture.module_registry import Held, ModuleRegistry

OPTIMIZERS = (nn.Optimizer, optim.Optimizer)
_LOOPS = (nn.WithLossCell, nn.WithEvalCell, nn.TrainOneStepCell)
# MindSpore keeps running statistics as parameters.
_STATISTICS = ("moving_", "running_", "num_batches_tracked")


def is_training_loop(cell: Any) -> bool:
    """A cell that joins a model with its loss or its optimizer is the training code, and no part of a model."""
    return isinstance(cell, _LOOPS) or any(isinstance(each, OPTIMIZERS) for each in _cells(cell).values())


def _cells(cell: Any) -> dict[str, Any]:
    return vars(cell).get("_cells") or vars(cell).get("_modules") or {}


class MindSporeModuleRegistry(ModuleRegistry):
    module_types: tuple[type, ...] = (nn.Cell,)
    optimizer_types: tuple[type, ...] = OPTIMIZERS
    forward_names = ("construct", "forward")

    def children(self, module: Any) -> dict[str, Any]:
        if isinstance(module, OPTIMIZERS) or is_training_loop(module):
            return {}
        return {str(key): child for key, child in _cells(module).items() if child is not None}

    def held(self, module: Any, what: Held) -> Mapping[str, Any]:
        if isinstance(module, OPTIMIZERS) or is_training_loop(module):
            return {}
        own = vars(module).get("_params") or vars(module).get("_parameters") or {}
        found = {key: each for key, each in own.items() if key.startswith(_STATISTICS) == (what == "buffers")}
        return found | (vars(module).get("_buffers") or {}) if what == "buffers" else found

    def has_parameters(self, module: Any) -> bool:
        unvisited, visited = [module], set()
        while unvisited:
            if id(cell := unvisited.pop()) not in visited:
                visited.add(id(cell))
                if any(each is not None for each in self.held(cell, "parameters").values()):
                    return True
                unvisited += self.children(cell).values()
        return False

    def trained_by(self, optimizer: Any) -> Iterable[Any]:
        own = vars(optimizer)
        return own.get("parameters") or [each for group in own.get("param_groups", ()) for each in group["params"]]
