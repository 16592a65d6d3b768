"""Hooks for PyTorch code on MindSpore. MSAdapter has MindSpore's tensors, but modules and optimizers like torch's."""

import contextlib
import sys
from typing import Any

from probe.worker_hooks.mindspore.hooks.cells import Cells
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.module_registry import MindSporeModuleRegistry
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


def watch_layer(
    layer: Any,
    recorder: Recorder,
    registry: MindSporeModuleRegistry,
    cells: Cells,
    training: Training,
    patches: Patches,
) -> None:
    """Hook the modules and optimizers of `layer`, a package that stands in for torch."""
    open_updates: list[contextlib.ExitStack] = []

    def before_update(optimizer: Any, *_: Any) -> None:
        if recorder.policy.is_on:
            update = contextlib.ExitStack()
            open_updates.append(update)
            gradients = [parameter.grad for parameter in registry.trained_by(optimizer)]
            update.enter_context(training.updating(optimizer, gradients))

    def after_update(*_: Any) -> None:
        if open_updates:
            open_updates.pop().close()

    try:
        module_type = layer.nn.Module
        optimizers = sys.modules[f"{layer.__name__}.optim.optimizer"]
        patches.on_undo(optimizers.register_optimizer_step_pre_hook(before_update).remove)
        patches.on_undo(optimizers.register_optimizer_step_post_hook(after_update).remove)
        registry.module_types += (module_type,)
        registry.optimizer_types += (optimizers.Optimizer,)
        cells.watch(module_type, patches)
    except (AttributeError, KeyError) as error:
        recorder.diagnostics.fail(f"the modules of this version of {layer.__name__}", error)
