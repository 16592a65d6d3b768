"""Finds the children, parameters and buffers of MindSpore's cells and of MSAdapter's modules."""

from collections.abc import Iterable, Mapping
from typing import Any

from mindspore import nn
from mindspore.experimental import optim

from probe.worker_hooks.capture.module_registry import ModuleRegistry, TensorKind

OPTIMIZERS = (nn.Optimizer, optim.Optimizer)
_TRAINING_CELLS = (nn.WithLossCell, nn.WithEvalCell, nn.TrainOneStepCell)
# MindSpore keeps running statistics as parameters. They count as buffers, as in torch.
_BUFFER_PREFIXES = ("moving_", "running_", "num_batches_tracked")


def is_training_loop(cell: Any) -> bool:
    """A cell that joins a model with its loss or its optimizer is the training code, and no part of a model."""
    return isinstance(cell, _TRAINING_CELLS) or any(isinstance(child, OPTIMIZERS) for child in _cells(cell).values())


def _cells(cell: Any) -> dict[str, Any]:
    return vars(cell).get("_cells") or vars(cell).get("_modules") or {}


class MindSporeModuleRegistry(ModuleRegistry):
    """Names cells and their tensors. Optimizers and training loops are cells too, but count as empty."""

    module_types: tuple[type, ...] = (nn.Cell,)
    optimizer_types: tuple[type, ...] = OPTIMIZERS
    forward_names = ("construct", "forward")

    def children(self, module: Any) -> dict[str, Any]:
        if isinstance(module, OPTIMIZERS) or is_training_loop(module):
            return {}
        return {str(key): child for key, child in _cells(module).items() if child is not None}

    def direct_tensors(self, module: Any, what: TensorKind) -> Mapping[str, Any]:
        if isinstance(module, OPTIMIZERS) or is_training_loop(module):
            return {}
        attributes = vars(module)
        parameters = attributes.get("_params") or attributes.get("_parameters") or {}
        if what != "buffers":
            return {key: tensor for key, tensor in parameters.items() if not key.startswith(_BUFFER_PREFIXES)}
        statistics = {key: tensor for key, tensor in parameters.items() if key.startswith(_BUFFER_PREFIXES)}
        return statistics | (attributes.get("_buffers") or {})

    def trained_by(self, optimizer: Any) -> Iterable[Any]:
        attributes = vars(optimizer)
        parameters = attributes.get("parameters")
        if parameters:
            return parameters
        parameters = []
        for group in attributes.get("param_groups", ()):
            parameters.extend(group["params"])
        return parameters
